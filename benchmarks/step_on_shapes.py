"""Python's own time for one rank's clipped AdamW step of Llama-3-8B on an accelerator, and what it launches.

It needs no accelerator and little memory. Tensors are on the meta device, and zerorng's own code plans every launch.
The calls into Triton and torch.distributed are counted and not made, so their time is left out, as is the agreement.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.shapes import llama_3_8b
from zerorng import _ops
from zerorng._grads.comms import Traffic
from zerorng._grads.lifecycle import Lifecycle
from zerorng._grads.params import REPLICATED, ShardedParam
from zerorng._grads.shards import GradShards
from zerorng._ops import fast_paths, tables, triton_launch
from zerorng._ops.verdict import CLIP
from zerorng._plan.masks import where
from zerorng._plan.order import ReduceOrder
from zerorng._plan.partition import assign
from zerorng._protocol.requests import Progress
from zerorng.comm._limits import default_chunk_bytes
from zerorng.comm._transports.base import Alone
from zerorng.comm._transports.process_group import ProcessGroupTransport
from zerorng.optim._classes import state_format_of
from zerorng.optim._device_scale import Scales
from zerorng.optim._gather import ParamGather
from zerorng.optim._report import StepHistory
from zerorng.optim._state import ShardedState
from zerorng.optim._updaters.base import Operands
from zerorng.optim._updaters.fused import FusedUpdater
from zerorng.optim._updaters.torch_updater import TorchUpdater

META = torch.device("meta")


@contextlib.contextmanager
def stand_ins(counts: Counter[str]) -> Iterator[None]:
    """Let zerorng take meta tensors for a GPU's, and count what it would hand to the GPU."""
    work = SimpleNamespace(wait=lambda: None)

    def counter(name: str, result: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **_: counts.update([name]) or result(*args)

    def raw_view(tensor: torch.Tensor, *_: Any) -> tuple[int, int, int]:
        return id(tensor.untyped_storage()) << 8, tables.DTYPES.index(tensor.dtype), tensor.numel()

    def download(words: torch.Tensor, *_: Any) -> Any:
        arrived = torch.zeros(words.shape, dtype=torch.float64, device="cpu")
        arrived[CLIP] = 1
        return SimpleNamespace(has_arrived=lambda: True, result=lambda: arrived.view(torch.int64))

    replacements = {
        "zerorng._ops.kernels._launcher": lambda _: triton_launch,
        "zerorng._ops.kernels.raw_view": raw_view,
        "zerorng._ops.tables.raw_view": raw_view,
        "zerorng._ops.triton_launch._run": lambda name, *_, **__: counts.update([f"kernel {name}"]),
        "zerorng.comm._device_values.private_group": lambda *_: None,
        "zerorng.comm._transports.process_group.private_group": lambda *_: None,
        "zerorng.comm._transports.process_group.all_gather_single": counter("collective", lambda *_: work),
        "zerorng.optim._device_scale.Download": counter("copy to the host", download),
        "zerorng.optim._state_changes.SideStream": lambda _: None,
        "torch.distributed.all_reduce": counter("collective", lambda *_: work),
        "torch.distributed.all_to_all_single": counter("collective", lambda *_: work),
        "torch.accelerator.current_stream": lambda _: None,
        "torch.Tensor.pin_memory": lambda tensor: tensor,
        "torch.Tensor.record_stream": lambda *_: None,
    }
    with contextlib.ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(mock.patch(target, replacement))
        yield


class TorchLaunches(TorchDispatchMode):
    """A counter of torch's own operators that would run on the device."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if getattr(result, "is_meta", False) and not func.is_view and name != "empty":
            self._counts[f"torch {name}"] += 1
        return result


class Rank:
    """The first rank's part of an optimizer, with a gradient for every parameter."""

    def __init__(self, shapes: list[tuple[int, ...]], ranks: int) -> None:
        tensors = [torch.empty(shape, dtype=torch.bfloat16, device=META) for shape in shapes]
        partitions = assign([(tensor.numel(), 0) for tensor in tensors], ranks, whole_tensors=False)
        params = tuple(
            ShardedParam(
                *(index, tensor, str(index), 0, REPLICATED, (True, False), tensor.shape, tensor.dtype, META),
                *(partition, *partition.bounds(0), partition.bounds(0)[1] > 0),
            )
            for index, (tensor, partition) in enumerate(zip(tensors, partitions, strict=True))
        )
        channel: Any = SimpleNamespace(size=ranks, group_rank=0, endpoint=SimpleNamespace(check=lambda: None))
        channel.abort_on_error, limit = contextlib.nullcontext, default_chunk_bytes(META)
        on_group = ProcessGroupTransport(channel, META, limit, backend_scatter=True, backend_gather=True)
        comms: Any = SimpleNamespace(data=channel, tensor=None, model=None, device=META, chunk_bytes=limit)
        comms.transport, comms.traffic = on_group if ranks > 1 else Alone(META, limit), Traffic(0)
        comms.fast_paths, comms.offloads = frozenset([fast_paths.DEVICE_NORM]), False

        shards, self._order = GradShards(META, ranks), ReduceOrder(limit)
        shards.extend(params)
        self._order.extend([(param.partition, param.dtype, True) for param in params])
        shards.begin_sums(self._order.covers, with_squares=True)
        shards.received(self._order.covers, Progress())
        self._grads: Any = SimpleNamespace(comms=comms, shards=shards, params=params)

        format, self._groups = state_format_of(torch.optim.AdamW, None), [{"params": tensors}]
        fallback = TorchUpdater(torch.optim.AdamW, {}, format)
        fallback.add(self._groups, params)
        self._updater, self._scales = FusedUpdater(_ops.ADAM, fallback, META), Scales(comms, 1.0, waits=False)
        self._state, self._history = ShardedState(format, META, Lifecycle(), self._scales.hear), StepHistory()
        self._state.extend(params, {})
        self._gather = ParamGather(comms)
        self._gather.extend(params)

    def step(self) -> None:
        """The phases of `optim/_step.py` from the norm on."""
        grads, gather = self._grads, self._gather
        scale, present = self._scales.make(grads, None, 0), where(grads.shards.present)
        gather.open(present)
        own = [param for param in map(grads.params.__getitem__, present) if param.holds_state]
        sums = gather.gradients(grads.shards)
        update = self._updater.prepare(Operands(own, self._groups, gather.table, sums, self._state, scale))
        self._updater.commit()
        gather.run(self._order.chunks_for(grads.shards.present), update)
        self._history.record(scale, grads.comms.traffic.take())
        self._history.announce_skip("skip", speaker=True)


def measure(shapes: list[tuple[int, ...]], ranks: int, steps: int) -> tuple[Counter[str], list[float]]:
    """What a steady step launches, and the seconds that each of `steps` took."""
    counts, seconds = Counter[str](), []
    with stand_ins(counts):
        rank = Rank(shapes, ranks)
        for _ in range(2 + steps):
            start = time.perf_counter()
            rank.step()
            seconds.append(time.perf_counter() - start)
        counts.clear()
        with TorchLaunches(counts):
            rank.step()
    return counts, seconds[2:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    print("| ranks | collectives | launches | ms a step | ms with launch_cache off |\n|---:|---:|---:|---:|---:|")
    for ranks in args.ranks:
        counts, cached = measure(llama_3_8b(), ranks, args.steps)
        with fast_paths.only(fast_paths.DEVICE_NORM):
            _, planned = measure(llama_3_8b(), ranks, max(args.steps // 4, 1))
        collectives, times = counts.pop("collective", 0), [1e3 * statistics.median(each) for each in (cached, planned)]
        print(f"| {ranks} | {collectives} | {counts.total()} | {times[0]:.1f} | {times[1]:.1f} |")


if __name__ == "__main__":
    main()
