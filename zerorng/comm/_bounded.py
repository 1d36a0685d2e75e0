"""Collectives on tensors of any size, in messages that never exceed a limit."""

from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from zerorng._compat.distributed import accelerator_type, all_gather_single
from zerorng._compat.tensors import local_tensor
from zerorng._plan.chunks import segment_numel
from zerorng.comm._bytes import as_bytes
from zerorng.comm._control.channel import Channel
from zerorng.comm._control.registry import open_channel
from zerorng.comm._groups import finish, private_group
from zerorng.comm._launch import warn_if_unjoined
from zerorng.comm._limits import parse_chunk_bytes, parse_timeout

_COMBINE: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}


class Collectives:
    """Chunked collectives on tensors, for callers that have checked that all ranks give the same shapes."""

    def __init__(self, channel: Channel, chunk_bytes: int) -> None:
        self._channel, self._chunk_bytes = channel, chunk_bytes

    def broadcast(self, tensors: Iterable[torch.Tensor], source: int) -> None:
        """Copy `tensors` from the group rank `source`. They go as bytes, so any dtype works."""
        if self._channel.size == 1:
            return
        for batch in self._batches(local_tensor(tensor).detach() for tensor in tensors):
            flats = [as_bytes(tensor) for tensor in batch]
            data = flats[0] if len(flats) == 1 else torch.cat(flats)
            for part in data.split(self._chunk_bytes):
                self._run("a broadcast", partial(dist.broadcast, group_src=source, async_op=True), part)
            for tensor, flat, received in zip(batch, flats, data.split([len(flat) for flat in flats]), strict=True):
                if self._channel.group_rank != source and received.data_ptr() != tensor.data_ptr():
                    tensor.copy_(flat.copy_(received).view(tensor.dtype).view(tensor.shape))

    def reduce_scatter(self, output: torch.Tensor, rows: torch.Tensor, op: str) -> None:
        """Combine every rank's `rows[group_rank]` into `output`, in rank order; `rows` is [W, n] and `output` [n]."""
        for part in self._parts(rows):
            output[part] = _combine(self._all_to_all(rows[:, part]), op)

    def all_gather(self, rows: torch.Tensor, own: torch.Tensor) -> None:
        """Fill `rows`, [W, n], with every rank's `own`, [n]."""
        for part in self._parts(rows):
            rows[:, part] = self._all_gather(own[part])

    def all_reduce(self, flat: torch.Tensor, op: str) -> None:
        """Combine `flat` in place, in rank order, so that the bits don't depend on the limit."""
        size = self._channel.size
        if not flat.numel():
            return
        for part in flat.split(size * segment_numel(self._chunk_bytes, size, flat.dtype)):
            rows = torch.cat([part, part.new_zeros(-len(part) % size)]).view(size, -1)
            part.copy_(self._all_gather(_combine(self._all_to_all(rows), op)).view(-1)[: len(part)])

    def _all_to_all(self, rows: torch.Tensor) -> torch.Tensor:
        if self._channel.size == 1:
            return rows
        received, sent = rows.new_empty(rows.shape), as_bytes(rows)
        self._run("a reduce-scatter", partial(dist.all_to_all_single, async_op=True), as_bytes(received), sent)
        return received

    def _all_gather(self, own: torch.Tensor) -> torch.Tensor:
        if self._channel.size == 1:
            return own[None]
        rows = own.new_empty(self._channel.size, len(own))
        self._run("an all-gather", all_gather_single, as_bytes(rows), as_bytes(own))
        return rows

    def _parts(self, rows: torch.Tensor) -> Iterator[slice]:
        step = segment_numel(self._chunk_bytes, self._channel.size, rows.dtype)
        return (slice(start, start + step) for start in range(0, rows.shape[1], step))

    def _batches(self, tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
        """Runs of tensors that fit in one message together, and larger ones alone."""
        batch: list[torch.Tensor] = []
        used = 0
        for tensor in filter(torch.Tensor.numel, tensors):
            if batch and (used + tensor.nbytes > self._chunk_bytes or tensor.device != batch[0].device):
                yield batch
                batch, used = [], 0
            batch.append(tensor)
            used += tensor.nbytes
        if batch:
            yield batch

    def _run(self, what: str, start: Callable[..., Any], *tensors: torch.Tensor) -> None:
        device = tensors[0].device
        with self._channel.abort_on_error(what):
            finish(start(*tensors, group=private_group(self._channel, device)), device, self._channel, what)


def _combine(rows: torch.Tensor, op: str) -> torch.Tensor:
    wide = rows.float() if rows.dtype in (torch.float16, torch.bfloat16) else rows
    total = wide[0]
    for row in wide[1:]:
        total = _COMBINE[op](total, row)
    return (total / len(rows) if op == "avg" else total).to(rows.dtype)


class BoundedCommunicator:
    """Collectives over `group` (None is the world) in which no message exceeds `max_chunk_bytes`.

    Every call first checks that all ranks gave the same limit, shape and dtype. Reductions add in rank order,
    16-bit floats in FP32, so results are the same at any limit. `inner` is the process group that was given.
    """

    def __init__(
        self, group: dist.ProcessGroup | None, max_chunk_bytes: int | str, *, timeout: float | timedelta | None = None
    ) -> None:
        warn_if_unjoined("BoundedCommunicator")
        started = dist.is_initialized()
        if started and group is not None and dist.get_rank(group) < 0:
            raise ValueError(f"Rank {dist.get_rank()} is not in this group. Make the communicator on its members only.")
        self.inner = group if group is not None or not started else dist.group.WORLD
        self.max_chunk_bytes = parse_chunk_bytes(max_chunk_bytes)
        self._ranks = tuple(dist.get_process_group_ranks(self.inner)) if started else (0,)
        self._timeout_s = parse_timeout(timeout)
        segment_numel(self.max_chunk_bytes, len(self._ranks), torch.uint8)
        self._rank = self._ranks.index(dist.get_rank()) if started else 0
        self._device = _device_of(self.inner)

    @property
    def rank(self) -> int:
        """This process's number within the group."""
        return self._rank

    @property
    def world_size(self) -> int:
        """How many ranks the group has."""
        return len(self._ranks)

    @property
    def device(self) -> torch.device:
        """Where the group's tensors belong: this rank's accelerator if the group has a backend for it, else the CPU."""
        return self._device

    def broadcast(self, tensor: torch.Tensor, src: int = 0) -> None:
        """Copy `tensor`, in place, from the rank whose number within the group is `src`."""
        problem = None if 0 <= src < len(self._ranks) else f"src={src} must be from 0 to {len(self._ranks) - 1}."
        self._checked("broadcast", tensor, problem, src=src).broadcast([tensor], src)

    def all_reduce(self, tensor: torch.Tensor, op: str | dist.ReduceOp.RedOpType = "sum") -> None:
        """Combine `tensor` in place. `op` is "sum", "avg", "product", "max" or "min", or that `ReduceOp`."""
        name, problem = _read_op(op, tensor)
        flat = tensor.detach().contiguous().view(-1)
        self._checked("all_reduce", tensor, problem, op=name).all_reduce(flat, name)
        _write(tensor, flat)

    def reduce_scatter(
        self, output: torch.Tensor, input: torch.Tensor, op: str | dist.ReduceOp.RedOpType = "sum"
    ) -> None:
        """Give rank r, in `output`, the combination of the r-th equal part of every rank's `input`."""
        name, problem = _read_op(op, input)
        collectives = self._checked("reduce_scatter", input, problem or self._misfit(input, output), op=name)
        flat = output.detach().contiguous().view(-1)
        collectives.reduce_scatter(flat, input.detach().reshape(len(self._ranks), len(flat)), name)
        _write(output, flat)

    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> None:
        """Fill `output` with every rank's `input`, one after another."""
        collectives = self._checked("all_gather", input, self._misfit(output, input))
        rows = output.detach().contiguous().view(len(self._ranks), input.numel())
        collectives.all_gather(rows, input.detach().reshape(-1))
        _write(output, rows)

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        """Every rank's `data`, of any length. It is for metadata: the limit does not apply."""
        gathered = self._channel().reduce(bytes(data).hex(), list, "all_gather_bytes()")
        return [bytes.fromhex(text) for text in gathered]

    def _channel(self) -> Channel:
        return open_channel(self._ranks, "bounded", self._timeout_s)

    def _misfit(self, whole: torch.Tensor, part: torch.Tensor) -> str | None:
        if whole.numel() == len(self._ranks) * part.numel() and whole.dtype == part.dtype:
            return None
        return (
            f"The larger tensor has {whole.numel()} elements of {whole.dtype}. With {len(self._ranks)} ranks it "
            f"must have {len(self._ranks) * part.numel()} of {part.dtype}."
        )

    def _checked(self, call: str, tensor: torch.Tensor, problem: str | None, **arguments: object) -> Collectives:
        facts = {"max_chunk_bytes": self.max_chunk_bytes, "numel": tensor.numel(), "dtype": str(tensor.dtype)}
        channel = self._channel()
        facts = {"error": problem} if problem else facts | arguments
        channel.require_equal(facts, f"{call}()", "Give the same on every rank.")
        return Collectives(channel, self.max_chunk_bytes)


def _device_of(group: dist.ProcessGroup | None) -> torch.device:
    kind = None if group is None else accelerator_type(group)
    return torch.device("cpu") if kind is None else torch.device(kind, torch.accelerator.current_device_index())


def _read_op(op: object, tensor: torch.Tensor) -> tuple[str, str | None]:
    name = str(getattr(op, "name", op)).lower()
    if name not in _COMBINE:
        return name, f"op={op!r} is unknown. Use one of {', '.join(_COMBINE)}."
    if name == "avg" and not (tensor.is_floating_point() or tensor.is_complex()):
        return name, f'op="avg" would round a tensor of {tensor.dtype}. Use "sum", and divide.'
    return name, None


def _write(tensor: torch.Tensor, result: torch.Tensor) -> None:
    if result.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(result.view(tensor.shape))
