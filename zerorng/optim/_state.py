"""This rank's part of an optimizer's state."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from zerorng import _ops
from zerorng._compat.callers import distributed_checkpoint_options
from zerorng._compat.interrupts import undisturbed
from zerorng._grads.lifecycle import Lifecycle, Status
from zerorng._grads.params import ParamTable, ShardedParam
from zerorng.comm._control.channel import Channel
from zerorng.comm._streams import SideStream
from zerorng.optim._state_format import MASTER, StateFormat

Entries = dict[torch.Tensor, dict[str, Any]]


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


@dataclass
class StateShard:
    """One parameter's state on one rank.

    `sharded` holds flat tensors of the parameter's `element_range`; a 16-bit parameter's FP32 master is among them.
    `whole` holds the rest: step counts, and under partition="tensors" all of the owner's state but the master.
    """

    sharded: dict[str, torch.Tensor] = field(default_factory=dict)
    whole: dict[str, Any] = field(default_factory=dict)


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
        self.masters = _ops.TensorTable(0, device)
        self.version = 0  # How many times the state has changed.
        self._changed = threading.Condition()
        self._stream = SideStream(device)

    def extend(self, new: ParamTable, first_entries: Entries) -> None:
        self.params += new
        self.masters.grow(len(self.params))
        self.entries.update(first_entries)

    def set_entry(self, param: ShardedParam, entry: dict[str, Any]) -> None:
        if entry:
            self.entries[param.tensor] = entry
        else:
            self.entries.pop(param.tensor, None)

    def make_masters(self, params: list[ShardedParam], weights: _ops.TensorTable) -> None:
        """Give a master to each of these parameters that needs one and has none, in one allocation."""
        lacking = [param for param in params if param.needs_master and self.masters.tensors[param.index] is None]
        made = _ops.persistent_zeros([param.stop - param.start for param in lacking], torch.float32, weights.device)
        for param, master in zip(lacking, made, strict=True):
            self.masters.put(param.index, master.copy_(param.own_elements(weights[param.index])), param.start)

    def export(self) -> list[StateShard]:
        """Every parameter's shard, empty where this rank holds none. The tensors are the live ones."""
        self._lifecycle.require(Status.DETACHED)
        self.settle()
        shards = [StateShard() for _ in self.params]
        for param, master, shard in zip(self.params, self.masters.tensors, shards, strict=False):
            if param.holds_state:
                for key, value in self.entries.get(param.tensor, {}).items():
                    (shard.sharded if self.format.is_sharded(key, value) else shard.whole)[key] = value
                if master is not None:
                    shard.sharded[MASTER] = master
        return shards

    def replace(self, shards: list[StateShard]) -> None:
        """Take over the tensors in `shards`, which has one for every parameter."""
        self.clear()
        for param, shard in zip(self.params, shards, strict=True):
            values = shard.whole | shard.sharded if param.holds_state else {}
            if (master := values.pop(MASTER, None)) is not None and param.needs_master:
                self.masters.put(param.index, master.to(self.masters.device, torch.float32), param.start)
            self.set_entry(param, {key: self.format.as_loaded(param, key, value) for key, value in values.items()})

    def move_to_host(self) -> None:
        """Keep the state in the host's memory, for an optimizer that will not step again."""
        self.settle()
        masters = _ops.TensorTable(len(self.params), torch.device("cpu"))
        for param, master in zip(self.params, self.masters.tensors, strict=True):
            if master is not None:
                masters.put(param.index, master.cpu(), param.start)
        for entry in self.entries.values():
            entry.update({key: value.cpu() for key, value in entry.items() if isinstance(value, torch.Tensor)})
        self.masters = masters

    def clear(self) -> None:
        self.entries.clear()
        self.masters.drop_all(list(range(len(self.params))))

    def change(
        self, channel: Channel, what: str, plan: Callable[[], Callable[[], None]], cancel: Callable[[], None]
    ) -> None:
        """Call `plan`, which allocates, and then the function that it returns, which writes.

        With one replica an exception leaves the change made or not made. Before the writes it means `cancel`, and
        dropping the state that the plan has added. After that the writes are called again, and must finish their work.
        """
        if channel.size > 1:
            with self.changing(channel, what):
                plan()()
        else:
            undisturbed(self._change_alone, what, plan, cancel)

    def _change_alone(self, what: str, plan: Callable[[], Callable[[], None]], cancel: Callable[[], None]) -> None:
        write, known = None, len(self.entries)
        with torch.inference_mode(False), torch.no_grad():
            try:
                write = plan()
                write()
            except BaseException as error:
                try:
                    (write or cancel)()
                except BaseException:
                    self._break(what, error)
                while write is None and len(self.entries) > known:
                    self.entries.popitem()
                raise

    def _break(self, what: str, error: BaseException) -> None:
        self._lifecycle.advance(
            Status.BROKEN,
            f"This optimizer failed during {what} with {error!r}, and is half updated. It will neither step nor "
            "save. Build a new one, and load the last checkpoint.",
        )

    @contextlib.contextmanager
    def changing(self, channel: Channel, what: str) -> Iterator[None]:
        """A stretch whose failure leaves the state half changed, so that it must never be used or saved."""
        try:
            with channel.abort_on_error(what), torch.inference_mode(False), torch.no_grad():
                yield
        except BaseException as error:
            self._break(what, error)
            raise
        finally:
            with self._changed:
                self._stream.wait_for_current()
                self.version += 1
                self._changed.notify_all()

    def snapshot(self, version: int, timeout_s: float) -> tuple[list[StateShard], SideStream]:
        """For the state server's thread."""
        with self._changed:
            self._changed.wait_for(lambda: self.version >= version, timeout_s)
            if self.version != version:
                raise RuntimeError(f"its state has changed {self.version} times, and the asking rank's {version} times")
            return self.export(), self._stream
