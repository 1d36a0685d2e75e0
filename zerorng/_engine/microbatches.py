"""The loop that deals a step's micro-batches out to the replicas."""

from __future__ import annotations

import itertools
import math
import numbers
import weakref
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from functools import cache, partial
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from zerorng import _layout
from zerorng._compat.compiler import outside_compiler
from zerorng._engine.loops import Loop
from zerorng._engine.registry import engine_for, live_engines
from zerorng._grads.comms import Topology
from zerorng._layout import Layout
from zerorng._plan.runs import runs_of
from zerorng._protocol.coordinator import Rider
from zerorng.comm._control.channel import Channel
from zerorng.comm._control.registry import open_channel
from zerorng.comm._groups import await_device
from zerorng.rng import _hooks as rng_hooks

_END = "the end of a microbatches() loop"
_WEIGHT = ""  # No keyword can have this name.


@outside_compiler
def microbatches(count: int, *, per_exchange: int = 1) -> Microbatches:
    """This step's `count` micro-batches, over all replicas. Iterating gives the indices of this replica's.

    The gradient is the mean over all of them, with the same bits on any number of replicas.

    Args:
        per_exchange: A replica takes runs of this many consecutive micro-batches, adds each run up in FP32, and sends
            it once. The bits then depend on it too. Above 1 it costs 4 bytes a parameter.
    """
    return Microbatches(count, per_exchange=per_exchange)


class Microbatches:
    """One step's loop over micro-batches, as `microbatches` returns it.

    Iterate over it once, to the end, on every rank.
    """

    def __init__(self, count: int, *, per_exchange: int = 1) -> None:
        if not _is_count(count):
            raise ValueError(f"microbatches({count!r}) needs a whole number of micro-batches, at least 1.")
        if not _is_count(per_exchange):
            raise ValueError(f"per_exchange={per_exchange!r} must be a whole number of micro-batches, at least 1.")
        self.count: int = int(count)
        self._per_exchange = min(int(per_exchange), self.count)
        self._records: dict[str, list[Any]] = {}
        self._sums: dict[str, float] | None = None
        self._means: dict[str, float] = {}
        self._weight: float | None = None
        self._has_started: bool = False
        self._is_running: bool = False
        rng_hooks.loop_started()

    @outside_compiler
    def __iter__(self) -> Iterator[int]:
        if self._has_started:
            raise RuntimeError("This loop has run already. Call zerorng.microbatches() anew for each step.")
        self._has_started = True
        # Every lap is taken outside the compiler too, which would trace the bookkeeping as tensor code.
        # Only the sentinel, which no index equals, holds the generator. So leaving the `for` ends the loop, even if a
        # notebook keeps a traceback through these frames.
        laps = self._run()
        return iter(partial(_next_lap, weakref.ref(laps)), (laps,))

    def record(self, **values: torch.Tensor | float) -> None:
        """Note numbers from this micro-batch, for `means` and `sums`."""
        for name, value in values.items():
            self._note(name, value, f"record({name}=...)")

    def add_weight(self, weight: torch.Tensor | float) -> None:
        """Count `weight`, such as this micro-batch's tokens. The total then divides gradients and records."""
        self._note(_WEIGHT, weight, "add_weight()")

    @property
    def means(self) -> Mapping[str, float]:
        """After the loop: each record's mean over all replicas, or its sum over the total weight."""
        self._finished_sums()
        return MappingProxyType(self._means)

    @property
    def sums(self) -> Mapping[str, float]:
        """After the loop: each record's sum over all replicas."""
        return MappingProxyType(self._finished_sums())

    @property
    def weight(self) -> float | None:
        """After the loop: the total weight, or None if no rank added any."""
        self._finished_sums()
        return self._weight

    def _finished_sums(self) -> dict[str, float]:
        if self._sums is None:
            raise RuntimeError("A loop's totals exist only once it has run to its end. Read them after the loop.")
        return self._sums

    @outside_compiler
    def _note(self, name: str, value: Any, call: str) -> None:
        if not self._is_running:
            raise RuntimeError(f"{call} was called outside its loop. Call it inside `for i in loop:`.")
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            value = value.detach().clone()  # It is read at the end, so that a GPU need not be waited for now.
            value = value.full_tensor() if hasattr(value, "full_tensor") else value
        elif not isinstance(value, numbers.Real):
            what = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)
            raise TypeError(f"{call} takes one number, not {what}. Reduce it first, with .sum() or .mean().")
        self._records.setdefault(name, []).append(value)

    def _run(self) -> Iterator[int]:
        channel, layout = _replicas()
        # The replicas compare their counts even if they have no optimizer.
        loop = Loop(list(dict.fromkeys([engine_for(channel)] * (channel.size > 1) + live_engines())))
        try:
            loop.enter()
            self._is_running = True
            for lap, run in enumerate(runs_of(self.count, self._per_exchange, layout.dp_rank, layout.dp_size)):
                loop.start_lap(lap)
                for index in run if self._per_exchange == 1 else loop.accumulate(run):
                    rng_hooks.microbatch_started(index, (self.count, self._per_exchange))
                    yield index
            engine = engine_for(channel)
            totals = Rider(cache(partial(self._own_totals, engine.channel)), _totals_and_threads)
            loop.await_end(_END, self.count, self._per_exchange, {engine: totals})
            merged, threads = totals.result or engine.channel.reduce(totals.make(), totals.merge, _END)
            loop.divide_by(self._add_up(merged, threads, engine.channel, layout))
            self._end(loop)
        except BaseException:  # Not `finally`, since the end itself may be interrupted.
            self._end(loop)
            raise

    def _end(self, loop: Loop) -> None:
        self._is_running = False
        loop.leave()
        rng_hooks.loop_finished()

    def _own_totals(self, channel: Channel) -> list[Any]:
        """This rank's records, added exactly so that their order can't matter, and its number of threads."""
        every = itertools.chain.from_iterable(self._records.values())
        for device in {value.device for value in every if isinstance(value, torch.Tensor)}:
            await_device(device, channel, _END)
        own = {name: _total([[float(value), 1, 1] for value in values]) for name, values in self._records.items()}
        return [own, torch.get_num_threads()]

    def _add_up(self, totals: dict[str, Any], threads: list[int], channel: Channel, layout: Layout) -> float:
        """Take all replicas' totals, and return the gradient's divisor."""
        if layout.device.type == "cpu":
            rng_hooks.loop_computed_with(threads)
        if layout.pp_size > 1:  # Only one stage sees the loss and counts the tokens.
            stages = open_channel(_layout.ranks_along(layout, "pp"), "stages", channel.timeout_s)
            totals = stages.reduce(totals, partial(_by_name, lambda found: found[-1]), _END)
        counts = {name: count for name, (_, _, count) in totals.items()}
        sums = {name: top / bottom for name, (top, bottom, _) in totals.items()}
        self._weight = sums.pop(_WEIGHT, None)
        if self._weight is not None and not 0 <= self._weight < math.inf:
            raise ValueError(f"The weights add up to {self._weight}. Give add_weight() a count, such as of tokens.")
        self._sums = sums
        if self._weight is None:
            self._means = {name: total / counts[name] for name, total in sums.items()}
            return float(self.count * layout.sp_size)
        self._means = {name: total / self._weight if self._weight else math.nan for name, total in sums.items()}
        return self._weight or 1.0  # With no tokens at all, the summed losses are zero, and so is their gradient.


def _is_count(value: Any) -> bool:
    return not isinstance(value, bool) and isinstance(value, int | np.integer) and bool(value >= 1)


def _replicas() -> tuple[Channel, Layout]:
    """The replicas' channel and layout: those of `init`, or without it those of the widest optimizer."""
    layouts = {engine: grads.comms.topology.layout for engine in live_engines() for grads in engine.grads}
    if _layout.installed() is None and layouts:
        if len({layout.tp_size for layout in layouts.values()}) > 1:
            raise RuntimeError(
                "Some optimizers hold tensor-parallel weights and others don't, so it is unclear which ranks are "
                "replicas. Call zerorng.init(tensor_parallel=...) before building them."
            )
        widest = max(layouts, key=lambda engine: engine.channel.size)
        return open_channel(widest.channel.ranks), layouts[widest]
    layout = _layout.current()
    return open_channel(Topology.of(layout).data), layout


@outside_compiler
def _next_lap(laps: Callable[[], Any]) -> Any:
    return next(laps())


def _total(terms: list[list[Any]]) -> list[Any]:
    """The exact sum of `[numerator, denominator, count]` terms."""
    count = sum(term[2] for term in terms)
    if special := [top for top, _, _ in terms if isinstance(top, float) and not math.isfinite(top)]:
        return [sum(special), 1, count]
    total = sum((Fraction(top) / bottom for top, bottom, _ in terms), Fraction())
    return [total.numerator, total.denominator, count]


def _totals_and_threads(by_rank: list[list[Any]]) -> list[Any]:
    """The records' totals, and the distinct thread counts, which ride along to save a round trip."""
    return [_by_name(_total, [totals for totals, _ in by_rank]), sorted({threads for _, threads in by_rank})]


def _by_name(combine: Any, by_rank: list[dict[str, Any]]) -> dict[str, Any]:
    names = sorted({name for totals in by_rank for name in totals})
    return {name: combine([totals[name] for totals in by_rank if name in totals]) for name in names}
