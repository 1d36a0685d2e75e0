"""One parameter's whole state, lent to a block of the program on every rank."""

import contextlib
import io
import pickle
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import xxhash

from zerorng._compat.tensors import is_dtensor, local_tensor
from zerorng._errors import RankMismatchError
from zerorng._grads.comms import Comms
from zerorng._grads.lifecycle import Status
from zerorng._grads.params import SPLIT, ShardedParam
from zerorng._protocol.requests import Barrier
from zerorng.comm._bounded import Collectives
from zerorng.comm._bytes import as_bytes
from zerorng.comm._control.differences import all_or_none, group_equal, require_equal
from zerorng.optim._runtime import Runtime
from zerorng.optim._state_format import MASTER
from zerorng.optim._state_shard import StateShard
from zerorng.optim._state_slice import plain

_ENTER, _EXIT = "optimizer.full_state()", "the end of optimizer.full_state()"
_CURE = "Nothing was kept. Make the same edit on every rank, and draw its random numbers from a seed that all share."


@contextlib.contextmanager
def full_state(runtime: Runtime, tensor: torch.Tensor) -> Iterator[dict[str, Any]]:
    """Give the block a copy, and keep the keys that it has changed: on all ranks, or on none. Collective."""
    parts, state = runtime.parts(Status.DETACHED), runtime.state
    comms = parts.comms

    def vote(call: str, facts: dict[str, Any]) -> None:
        parts.engine.barrier(Barrier(call, facts), comms.data)

    with all_or_none(partial(vote, _ENTER)) as facts:
        param = state.find(tensor)
        facts |= {"the optimizer": parts.grads.optimizer_id, "the parameter": param.name}
        own = state.export_one(param)
        packed = _pack(own.kept | own.whole, param) if param.leads else None
    with torch.inference_mode(False), torch.no_grad():
        values = _gather(own, packed, param, comms)
    given, steps = dict(values), runtime.history.steps
    before = {key: _pack(value, param).copy() for key, value in values.items()}

    written: dict[str, Any] = {}

    def compare(facts: dict[str, Any]) -> None:
        vote(_EXIT, {})
        _require_same_writes(facts, param, comms)

    with all_or_none(compare) as facts:
        yield values
        after = {key: _pack(value, param) for key, value in values.items()}
        written = {key: values[key] for key in after if key not in before or not after[key].equals(before[key])}
        removed = [key for key in before if key not in after]
        _check(runtime, param, written, has_stepped=bool(written or removed) and runtime.history.steps != steps)
        facts |= {f"state[{key!r}]": "deleted" for key in removed}
        facts |= {f"state[{key!r}]": after[key].digest() for key in written}
    if written or removed:
        in_place = {key for key, value in written.items() if value is given.get(key)}
        plan = partial(state.plan_edit, param, written, removed, in_place)
        state.changes.make(comms.data, _EXIT, plan, lambda: None)
        state.hand_over()


def _check(runtime: Runtime, param: ShardedParam, written: dict[str, Any], *, has_stepped: bool) -> None:
    if has_stepped:
        raise ValueError(
            f"The optimizer stepped inside full_state(), so keeping the block's edits of {param.name} would undo that "
            "step. Nothing was kept. Leave the block before calling step()."
        )
    if MASTER in written:
        raise ValueError(f"The key {MASTER!r} is taken by the FP32 copies of 16-bit weights. Use another name.")
    for key, value in written.items():
        if runtime.state.is_cut(key, value) and local_tensor(value).shape != param.shape:
            raise ValueError(
                f"state[{key!r}] was given the shape {tuple(value.shape)}, but {param.name} has "
                f"{tuple(param.tensor.shape)}. Nothing was kept. Inside full_state(), use the parameter's shape."
            )


def _require_same_writes(facts: dict[str, Any], param: ShardedParam, comms: Comms) -> None:
    """Raise on all replicas, and all ranks of their tensor groups, unless those that share the state wrote alike."""
    what, problem = f"what full_state() wrote for {param.name}", None
    try:
        require_equal(comms.data.distinct(facts, _EXIT), what, _CURE)
    except RankMismatchError as error:
        problem = str(error)
    if comms.tensor is not None:
        found = comms.tensor.distinct([problem, None if param.placement == SPLIT else facts], _EXIT)
        if not (problem := next((text for (text, _), *_ in found if text), None)):
            require_equal([[its_facts, *ranks] for (_, its_facts), *ranks in found], what, _CURE)
    if problem:
        raise RankMismatchError(problem)


def _gather(own: StateShard, packed: "_Packed | None", param: ShardedParam, comms: Comms) -> dict[str, Any]:
    """What the parameter's first holder has whole, and all holders' slices. Masters are no part of torch's state."""
    data, collectives = comms.data, Collectives(comms.data, comms.chunk_bytes)
    slices = {key: tensor for key, tensor in own.sharded.items() if key != MASTER}
    start, stop = param.element_range()
    layout = sorted([key, str(each.dtype), each.numel() == stop - start] for key, each in slices.items())

    def merge(rows: list[Any]) -> list[Any]:
        leader = next(rank for rank, (_, text) in enumerate(rows) if text is not None)
        holders = [rank for rank, (its_layout, _) in enumerate(rows) if its_layout is not None]
        layouts = group_equal([rows[rank][0] for rank in holders], tuple(data.ranks[rank] for rank in holders))
        return [leader, rows[leader][1], layouts]

    row = [layout if param.holds_state else None, packed and packed.text.hex()]
    leader, text, layouts = data.reduce(row, merge, _ENTER)
    require_equal(layouts, f"the state of {param.name}", "Edit optimizer.state in the same way on every rank.")
    if misfits := [key for key, _, fits in layouts[0][0] if not fits]:
        raise ValueError(f"state[{misfits[0]!r}] has neither the shape of {param.name} nor that of its slice.")
    with data.abort_on_error(_ENTER):
        sources = iter(packed.tensors if packed is not None and data.group_rank == leader else ())

        def receive(tensor: torch.Tensor) -> torch.Tensor:
            if (source := next(sources, None)) is not None:
                tensor.copy_(source)
            collectives.broadcast([tensor], leader)
            return tensor

        values: dict[str, Any] = _Unpickler(bytes.fromhex(text), param, receive).load()
        for key, dtype_name, _ in layouts[0][0]:
            dtype = getattr(torch, dtype_name.removeprefix("torch."))
            values[key] = param.as_param(_join(slices.get(key), dtype, param, collectives))
    return values


def _join(own: torch.Tensor | None, dtype: torch.dtype, param: ShardedParam, collectives: Collectives) -> torch.Tensor:
    """All ranks' slices of one tensor, in the parameter's shape."""
    lengths = (param.partition.lengths() // (2 if param.dtype.is_complex else 1)).tolist()
    rows = torch.empty(len(lengths), max(lengths), dtype=dtype, device=param.device)
    padded = torch.zeros_like(rows[0])
    if own is not None:
        padded[: own.numel()] = own.reshape(-1)
    collectives.all_gather(rows, padded)
    return torch.cat([row[:length] for row, length in zip(rows, lengths, strict=True)]).view(param.shape)


class _Packed(NamedTuple):
    """A value as a pickle, and apart from it the contents of its tensors."""

    text: bytes
    tensors: list[torch.Tensor]

    def copy(self) -> "_Packed":
        return _Packed(self.text, [tensor.clone() for tensor in self.tensors])

    def equals(self, other: "_Packed") -> bool:
        pairs = zip(self.tensors, other.tensors, strict=True)
        return self.text == other.text and all(torch.equal(as_bytes(a), as_bytes(b)) for a, b in pairs)

    def digest(self) -> str:
        digest = xxhash.xxh3_64(self.text)
        for tensor in self.tensors:
            digest.update(as_bytes(tensor).cpu().numpy().data)
        return f"a value with the checksum {digest.hexdigest()}"


def _pack(value: Any, param: ShardedParam) -> _Packed:
    file = io.BytesIO()
    pickler = _Pickler(file, param)
    pickler.dump(value)
    return _Packed(file.getvalue(), pickler.tensors)


class _Pickler(pickle.Pickler):
    """A pickler whose output is equal for equal values on any rank, whatever that rank's device is called."""

    def __init__(self, file: io.BytesIO, param: ShardedParam) -> None:
        super().__init__(file)
        self.fast = True  # No record of which objects are the same ones.
        self.tensors: list[torch.Tensor] = []
        self._param = param

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, torch.device) and obj == self._param.device:
            return "device"
        local = plain(local_tensor(obj))
        if type(local) not in (torch.Tensor, torch.nn.Parameter):
            return None
        local = local.detach().to_dense().resolve_conj().resolve_neg()
        is_spread = is_dtensor(obj) and obj.shape == self._param.tensor.shape
        form = tuple(local.shape), local.dtype, local.is_cpu, is_spread
        if local.is_cpu and local.numel() == 1:  # A count.
            return *form, as_bytes(local).numpy().tobytes()
        self.tensors.append(local)
        return *form, None


class _Unpickler(pickle.Unpickler):
    """The reader of a `_Pickler`'s output, which comes from a rank of this job. `receive` fills its tensors."""

    def __init__(self, text: bytes, param: ShardedParam, receive: Any) -> None:
        super().__init__(io.BytesIO(text))
        self._param, self._receive = param, receive

    def persistent_load(self, pid: Any) -> Any:
        if pid == "device":
            return self._param.device
        shape, dtype, is_cpu, is_spread, data = pid
        if data is None:
            tensor = self._receive(torch.empty(shape, dtype=dtype, device=self._param.device))
            tensor = tensor.cpu() if is_cpu else tensor
        else:
            tensor = torch.frombuffer(bytearray(data), dtype=dtype).view(shape).clone()
        return self._param.as_param(tensor) if is_spread else tensor
