"""This rank's part of an optimizer's state."""

import contextlib
import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from zerorng import _ops
from zerorng._compat.callers import distributed_checkpoint_options
from zerorng._compat.tensors import local_tensor
from zerorng._grads.lifecycle import Lifecycle, Status
from zerorng._grads.params import ParamTable, ShardedParam
from zerorng._ops import compact
from zerorng.comm._control.channel import Channel
from zerorng.comm._state_server import Answerer
from zerorng.comm._streams import SideStream
from zerorng.optim._packing import pack
from zerorng.optim._scale import StepScale
from zerorng.optim._state_changes import StateChanges
from zerorng.optim._state_codes import CodedMoment, stored
from zerorng.optim._state_copies import CopyWatch
from zerorng.optim._state_edits import EditCounter, Edits
from zerorng.optim._state_format import MASTER, StateFormat
from zerorng.optim._state_format import Entries as Entries
from zerorng.optim._state_keys import StateKeys
from zerorng.optim._state_outlines import Outline, Outlines
from zerorng.optim._state_shard import StateShard, for_a_peer, for_saving, in_32_bits
from zerorng.optim._state_slice import Origin, StateSlice, plain


class _Entries(defaultdict[torch.Tensor, Any]):
    """The dict that programs see as `optimizer.state`."""

    def __bool__(self) -> bool:
        # torch.distributed.checkpoint takes a hidden step on an optimizer whose state is empty.
        options = distributed_checkpoint_options()
        if options is not None and options.flatten_optimizer_state_dict:
            raise ValueError(
                "flatten_optimizer_state_dict=True would load only the state that this rank holds already. "
                "Leave it off, or use zerorng.save() and zerorng.load()."
            )
        return options is not None or len(self) > 0


class ShardedState:
    """This rank's shards of an optimizer's moments, step counts and masters.

    `entries` is torch's own `optimizer.state`, which programs and optimizer classes may edit. A master counts only
    where it rounds to the parameter: anywhere else someone has written to the parameter, which wins. That is checked at
    the step, so weights may be swapped out and back, or loaded in any order. This object outlives its optimizer until
    every rank has let go, since a peer may still ask for it.
    """

    def __init__(
        self, format: StateFormat, device: torch.device, lifecycle: Lifecycle, settle: Callable[[], None]
    ) -> None:
        self.format, self._lifecycle = format, lifecycle
        self.settle = settle  # Waits until no step count includes a step that the device may have skipped.
        self.params: ParamTable = ()
        self.entries: Entries = _Entries(dict)
        self.masters = _ops.StateTable(0, format.device_for(device))
        self.changes = StateChanges(self.entries, device, lifecycle)
        self.copies = CopyWatch()
        self.edits = EditCounter(self.entries, device)
        self._by_id: dict[int, ShardedParam] = {}
        self._keys = StateKeys(format)
        self._outlines = Outlines(format, self._keys, self.entries)
        self._is_shown = False  # Until the program has seen `entries`, a step need not prepare for that.
        self._has_bare_slices = False
        self._forms: dict[tuple[int, str], tuple[torch.device, torch.dtype]] = {}  # as the class left each tensor
        self._told: set[str] = set()
        self._moved_keys: set[str] = set()  # Those whose tensors `move_to_host` has taken off the device.

    def extend(self, new: ParamTable, first_entries: Entries) -> None:
        self.params += new
        self._by_id |= {id(param.tensor): param for param in new}
        self.masters.grow(len(self.params))
        self._outlines.extend(new)
        for param in new:
            if param.tensor in first_entries:
                self.set_entry(param, first_entries[param.tensor])

    def replace_params(self, params: ParamTable) -> None:
        """Take the same parameters, of which some that have no state have new shapes."""
        self.params, self._by_id = params, {id(param.tensor): param for param in params}
        self._outlines = Outlines(self.format, self._keys, self.entries)
        self._outlines.extend(params)

    def find(self, tensor: torch.Tensor) -> ShardedParam:
        if (param := self._by_id.get(id(tensor))) is None:
            raise ValueError(
                f"This optimizer does not hold that {type(tensor).__name__}. Pass one of its own parameters."
            )
        return param

    def show(self) -> Entries:
        """The entries, for the program. It may keep them, so from now on every step leaves them up to date."""
        self.settle()
        self._outlines.catch_up()
        self._has_bare_slices |= not self._is_shown
        self._is_shown = True
        self.hand_over()
        return self.entries

    def hand_over(self) -> None:
        """After a change, make the entries ready for a program that has seen them, and start to count its edits."""
        if self._is_shown and (self._has_bare_slices or self.edits.version != self.changes.version):
            with self.taken_back():
                pass

    @contextlib.contextmanager
    def taken_back(self) -> Iterator[None]:
        """A stretch on this rank alone, in which the values that zerorng replaces are no edits of the program's."""
        has_peers = not self.format.everywhere and any(param.partition.ranks > 1 for param in self.params[:1])
        with self.edits.uncounted(self.params if self._is_shown and has_peers else (), self.changes.version):
            yield
            if self._is_shown:
                self._mark_slices()

    def count_step(self, present: npt.NDArray[np.bool_], scale: StepScale, channel: Channel) -> None:
        """After an update, do for the entries what the updater has left undone. Collective."""
        self.copies.check()
        if channel.size > 1:
            self._outlines.count(present, scale, channel, at_once=self._is_shown)
        self.hand_over()

    def entry_to_update(self, param: ShardedParam) -> dict[str, Any]:
        """A held parameter's entry, with any whole tensor that the program has put under a key of the class's cut."""
        entry, self._has_bare_slices = self.entries[param.tensor], True
        if self._is_shown:
            for key, value in list(entry.items()):
                is_moment = self._keys.is_class_key(key) and key != "step" and key not in self.format.scalars
                if is_moment and not isinstance(value, StateSlice):
                    entry[key] = self._as_assigned(param, key, value)
        return entry

    def entry_for_class(self, param: ShardedParam) -> dict[str, Any]:
        """As `entry_to_update`, with ordinary tensors only. The class's step must be followed by `set_entry`."""
        entry = self.entry_to_update(param)
        if self._is_shown:
            self._keys.note_given(entry)
            entry.update({key: plain(value) for key, value in entry.items()})
        return entry

    def set_entry(self, param: ShardedParam, entry: dict[str, Any]) -> None:
        self._keys.note_made(entry)
        self._has_bare_slices = True
        if entry:
            self.entries[param.tensor] = entry
        else:
            self.entries.pop(param.tensor, None)

    def make_masters(self, params: list[ShardedParam], weights: _ops.TensorTable) -> None:
        """Give these parameters the masters or remainders that they lack, in one allocation for each dtype."""
        lacking = defaultdict[torch.dtype, list[ShardedParam]](list)
        for param in (param for param in params if param.needs_master):
            found, dtype = self.masters.tensors[param.index], self.format.master_dtype(param)
            if found is None or found.dtype != dtype:
                lacking[dtype].append(param)
        for dtype, alike in lacking.items():
            made = _ops.persistent_zeros([param.stop - param.start for param in alike], dtype, self.masters.device)
            for param, master in zip(alike, made, strict=True):
                own, loaded = param.own_elements(weights[param.index]), self.masters.tensors[param.index]
                if dtype.is_floating_point:
                    master.copy_(own if loaded is None else compact.with_remainder(own.to(loaded.device), loaded))
                self.masters.put(param.index, master, param.start)

    def kept_keys(self) -> list[Any] | None:
        """The keys under which the program keeps whole values of its own; None if it has no keys at all."""
        return self._keys.kept(self.params, self.entries)

    def is_cut(self, key: str, value: Any) -> bool:
        """Whether a whole value that is put under this key has to be cut into shards."""
        return self._keys.is_class_key(key) and self.format.is_sharded(key, value)

    def is_class_key(self, key: Any) -> bool:
        return self._keys.is_class_key(key)

    def export(self) -> list[StateShard]:
        """Every parameter's shard, empty where this rank holds none.

        The tensors are the live ones, but 8-bit moments come as bfloat16 copies on the host, which are exact.
        """
        self._lifecycle.require(Status.DETACHED)
        self.settle()
        kept = self.kept_keys() or []
        shards = [self._export(param, kept, for_saving) for param in self.params]
        for shard in shards if self.format.packages else ():
            shard.whole.update(pack(shard.whole, self.format.packages))
        return shards

    def export_one(self, param: ShardedParam) -> StateShard:
        """As `export`, in a time that does not grow with the model unless the program has keys of its own."""
        self.settle()
        self._outlines.catch_up()
        is_usual = all(map(self._keys.is_class_key, self.entries.get(param.tensor, {})))
        return self._export(param, [] if is_usual else self.kept_keys() or [], in_32_bits)

    def _export(self, param: ShardedParam, kept: list[Any], expand: Callable[[Any], Any]) -> StateShard:
        shard = StateShard()
        for key, value in list(self.entries.get(param.tensor, {}).items()):
            value = expand(value) if param.state_bits != 32 and key in self.format.keys else value
            if key in kept:
                shard.kept[key] = plain(value)
            elif param.holds_state and self.format.is_sharded(key, value):
                shard.sharded[key] = self.format.own_part(param, value)
            elif param.holds_state:
                shard.whole[key] = plain(local_tensor(value))
        if param.holds_state and (master := self.masters.tensors[param.index]) is not None:
            shard.sharded[MASTER] = master
        return shard

    def replace(self, shards: list[StateShard]) -> None:
        """Take over the class's tensors in `shards`, which has one for every parameter."""
        self.clear()
        for param, shard in zip(self.params, shards, strict=True):
            values = shard.whole | shard.sharded
            if (master := values.pop(MASTER, None)) is not None and param.needs_master and param.holds_state:
                self.masters.put(param.index, self.format.as_master(param, master).to(self.masters.device), param.start)
            self.set_entry(param, self._as_loaded(param, values))

    def keep(self, shards: list[StateShard]) -> None:
        """After `replace`, take over the program's own values too."""
        for param, shard in zip(self.params, shards, strict=True):
            self._keys.note_given(shard.kept)
            for key, value in shard.kept.items():
                self.entries[param.tensor][key] = _on_device(param, value)

    def plan_edit(
        self, param: ShardedParam, written: dict[str, Any], removed: list[str], in_place: set[str]
    ) -> Callable[[], None]:
        """A plan to take this rank's part of whole values. Those `in_place` go into the tensors that are there."""
        self.settle()
        self._outlines.catch_up()
        entry = self.entries.get(param.tensor, {})
        foreign = [key for key in written if not self._keys.is_class_key(key)]
        whole = self.kept_keys() or [] if foreign else []
        kept = {key: written[key] for key in foreign if key in whole or key not in entry}
        values = {key: value for key, value in written.items() if key not in kept}
        if param.holds_state:
            self._note_forms(param, entry)
            values = {key: self._as_assigned(param, key, value) for key, value in values.items()}
        else:
            values = self._as_loaded(param, values)
        values |= kept
        targets = {key for key in in_place & values.keys() if _is_alike(entry.get(key), values[key])}
        copies = {key: copy_of(value) for key, value in values.items() if key not in targets}

        def write() -> None:
            for key in targets:
                stored(plain(entry[key])).copy_(stored(values[key]))
            for key in removed:
                entry.pop(key, None)
            entry.update(copies)
            self._keys.note_given(kept)
            self.set_entry(param, entry)

        return write

    def _as_loaded(self, param: ShardedParam, values: dict[str, Any]) -> dict[str, Any]:
        """Values of the class's as this rank keeps them: only their outline, if it holds none of the parameter."""
        if not param.holds_state:
            values = Outline.of(self.format, param, values).entry(self.format, param)
        return {key: self.format.as_loaded(param, key, value) for key, value in values.items()}

    def _as_assigned(self, param: ShardedParam, key: str, value: Any) -> Any:
        """A value of the program's, under a key of the class's, in the form that the class had or would load there."""
        if key == "step" or key in self.format.scalars:
            return self.format.as_loaded(param, key, value)
        if not _is_plain(value) or local_tensor(value).shape != param.shape:
            return value
        part = self.format.own_part(param, value)
        form = self._forms.get((param.index, key))
        part = self.format.as_loaded(param, key, part) if form is None else part.to(*form)
        return part.clone() if part.numel() < param.shape.numel() and type(part) is not CodedMoment else part

    def _note_forms(self, param: ShardedParam, entry: dict[str, Any]) -> None:
        for key, value in entry.items():
            if type(value) is torch.Tensor and self._has_bare_slices:
                self._forms[param.index, key] = value.device, value.dtype

    def _mark_slices(self) -> None:
        """Put a `StateSlice` in the place of each tensor that is not what plain torch would have there."""
        if not self._has_bare_slices:
            return
        kept = self.kept_keys() or []
        for param in self.params:
            self._note_forms(param, entry := self.entries.get(param.tensor, {}))
            if (shape := self.format.shape(param)) != param.shape:
                for key, value in list(entry.items()):
                    if isinstance(value, CodedMoment):
                        value.mark_as_slice(self._origin(param))
                    is_slice = type(value) is torch.Tensor and value.shape == shape
                    if is_slice and key != "step" and key not in self.format.scalars and key not in kept:
                        entry[key] = StateSlice.of(value, self._origin(param))
        self._has_bare_slices = False

    def _origin(self, param: ShardedParam) -> Origin:
        return Origin(param, self._told, weakref.ref(self.entries), self.edits.through_data)

    def move_to_host(self) -> None:
        """Keep the state in the host's memory, for an optimizer that will not step until `move_back`."""
        self.settle()
        self._move_masters(torch.device("cpu"))
        with self.taken_back():
            for entry in (self.entries.get(param.tensor, {}) for param in self.params):
                for key, value in list(entry.items()):
                    if isinstance(value, torch.Tensor) and not value.is_cpu:
                        entry[key] = for_saving(value).cpu()
                        self._moved_keys.add(key)

    def move_back(self, device: torch.device) -> None:
        """Undo `move_to_host`, if it was called."""
        self._move_masters(self.format.device_for(device))
        with self.taken_back():
            for entry in (self.entries.get(param.tensor, {}) for param in self.params):
                moved = {key: entry[key] for key in self._moved_keys & entry.keys()}
                entry.update({key: value.to(device) for key, value in moved.items() if isinstance(value, torch.Tensor)})
        self._moved_keys.clear()

    def _move_masters(self, device: torch.device) -> None:
        if self.masters.device != device:
            masters = _ops.StateTable(len(self.params), device)
            for param, master in zip(self.params, self.masters.tensors, strict=True):
                if master is not None:
                    masters.put(param.index, master.to(device), param.start)
            self.masters = masters

    def clear(self) -> None:
        self._outlines.forget_counts()
        self.copies.forget()
        self.entries.clear()
        self.masters.drop_all(list(range(len(self.params))))

    def answerers(self) -> dict[str, Answerer]:
        """What the state server's thread is to call for a peer's `state_dict()`."""
        return {"state": self._shards_for_a_peer, "edits": self._edits_for_a_peer}

    def _shards_for_a_peer(self, version: int, timeout_s: float) -> tuple[list[StateShard], SideStream]:
        with self.changes.reading(version, timeout_s) as stream:
            return list(map(for_a_peer, self.params, self.export())), stream

    def _edits_for_a_peer(self, version: int, timeout_s: float) -> tuple[Edits, SideStream]:
        with self.changes.reading(version, timeout_s) as stream:
            return self.edits.report(version), stream


def _is_plain(tensor: Any) -> bool:
    """A class's own kind of tensor, such as a quantised one, is left as it is."""
    return type(local_tensor(tensor)) in (torch.Tensor, torch.nn.Parameter)


def _is_alike(a: Any, b: Any) -> bool:
    a = plain(a)
    return type(a) is type(b) in (torch.Tensor, CodedMoment) and (a.shape, a.dtype, a.device) == (
        b.shape,
        b.dtype,
        b.device,
    )


def _on_device(param: ShardedParam, value: Any) -> Any:
    return value.to(param.device) if isinstance(value, torch.Tensor) else value


def copy_of(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
