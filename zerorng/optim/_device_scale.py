"""Deciding a step's norm, clip factor and skip on an accelerator, so that the host can run ahead of it."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable
from functools import cached_property, reduce
from operator import or_
from typing import Any

import torch

from zerorng import _ops
from zerorng._compat.interrupts import undisturbed
from zerorng._grads.comms import Comms
from zerorng._grads.sharded_grads import ShardedGrads
from zerorng._ops import fast_paths
from zerorng._ops.squares import INF_WORD
from zerorng._ops.verdict import CLIP, NORM, SKIPPED, SKIPS, VERDICT_WORDS
from zerorng.comm._device_values import Download, add_up
from zerorng.optim._scale import HostScale, StepScale, Verdict, verdict_on
from zerorng.optim._tensor_parallel import NORM as _WHAT

# A step's words on the device: the verdict, the sum of squares, and a count of inf and NaN blocks for each parameter.
_SQUARES, _FLAWS = VERDICT_WORDS, VERDICT_WORDS + _ops.WORDS


class Scales:
    """The maker of one optimizer's `StepScale`s, and the keeper of those whose verdicts the host has yet to hear.

    Making it is collective. The host decides on the CPU, and in a tensor group, whose ranks must compare their
    replicated gradients before any update. With `waits`, every verdict is heard within its own step.
    """

    def __init__(self, comms: Comms, max_norm: float | None, *, waits: bool) -> None:
        self._device, self._max_norm, self._waits = comms.device, max_norm, waits  # The state keeps this past `close`.
        self._on_device = fast_paths.DEVICE_NORM in comms.fast_paths and comms.tensor is None
        if comms.model is not None:
            self._on_device = comms.model.reduce(self._on_device, all, _WHAT)
        self._names: list[list[str]] = []  # of each pipeline stage's parameters
        self._unheard: deque[DeviceScale] = deque()  # Steps that an updater has counted, though they may be skipped.
        self._known_skips = 0  # The part of the device's count that comes from before those.
        self._lock = threading.RLock()  # The state server's thread asks too.

    def make(self, grads: ShardedGrads, hyperparameters: Any, signals: int, merged: Any = None) -> StepScale:
        """The scale of the step that all ranks have agreed on. Collective."""
        if not self._on_device:
            return HostScale(grads, hyperparameters, self._max_norm, signals, merged)
        divisor, max_norm = grads.shards.common_divisor(), self._max_norm or math.inf
        signals = self._meet_stages(grads, signals)
        words = self._tally(grads)
        with self._lock:
            while self._unheard and self._unheard[0].is_ready():
                self._hear_next()
            if self._unheard:
                previous = self._unheard[-1].verdict
                previous.record_stream(torch.accelerator.current_stream(self._device))  # That step's may be another.
            else:
                previous, self._known_skips = self._no_verdict, 0
            verdict = words[:_SQUARES].view(torch.float64)
            _ops.decide(words[_SQUARES:_FLAWS], divisor, max_norm, self._known_skips, previous, verdict)
            download = Download(words, [grads.comms.data, grads.comms.model], _WHAT)
            read = _Reader(download, divisor, self._max_norm, self._names)
            scale = DeviceScale(self, _ops.ScaleOnDevice(verdict, len(self._unheard)), read, signals, self._waits)
        if self._waits:
            scale.resolve()
        return scale

    def follow(self, scale: DeviceScale) -> None:
        """Keep a step that has been counted, until it is heard."""
        with self._lock:
            if scale not in self._unheard:
                self._unheard.append(scale)

    def hear(self, last: DeviceScale | None = None) -> None:
        """Wait for the verdicts of the counted steps, in order: all of them, or those up to `last`."""
        with self._lock:
            while self._unheard and (last is None or last in self._unheard):
                self._hear_next()

    @cached_property
    def _no_verdict(self) -> torch.Tensor:
        return torch.zeros(VERDICT_WORDS, dtype=torch.float64, device=self._device)

    def _hear_next(self) -> None:
        scale = self._unheard[0]
        verdict, self._known_skips = scale.read()
        if verdict.culprit is None or (take_back := scale.take_back) is None:
            self._unheard.popleft()
        else:
            undisturbed(lambda: (take_back(), self._unheard.popleft()))

    def _meet_stages(self, grads: ShardedGrads, signals: int) -> int:
        """Bring the parameters' names up to date, and return all stages' signals. Only hosts take part."""
        model, size = grads.comms.model, len(grads.params)
        sizes, masks = zip(*model.reduce([size, signals], list, _WHAT), strict=True) if model else ([size], [signals])
        if list(sizes) != list(map(len, self._names)):
            own = [param.name for param in grads.params]
            self._names = [own] if model is None else model.reduce(own, list, _WHAT)
        return int(reduce(or_, masks))

    def _tally(self, grads: ShardedGrads) -> torch.Tensor:
        """A step's words, added up over the whole model, with the verdict still to be written."""
        comms, squares, sizes = grads.comms, grads.shards.squares_by_parameter().words, list(map(len, self._names))
        make = torch.empty if comms.model is None else torch.zeros
        words = make(_FLAWS + sum(sizes), dtype=torch.int64, device=comms.device)
        first = _FLAWS + sum(sizes[: comms.model.group_rank if comms.model else 0])
        torch.sum(squares, 0, out=words[_SQUARES:_FLAWS])
        torch.sum(squares[:, INF_WORD:], 1, out=words[first : first + len(squares)])
        add_up(words[_SQUARES:], comms.data, comms.chunk_bytes, _WHAT)
        if comms.model is not None:
            _ops.make_room(words[_SQUARES:_FLAWS])
            add_up(words[_SQUARES:], comms.model, comms.chunk_bytes, _WHAT)
        return words


class _Reader:
    """A step's words on their way to the host, which works out the verdict again and so checks the device's."""

    def __init__(self, download: Download, divisor: float, max_norm: float | None, names: list[list[str]]) -> None:
        self.download, self._divisor, self._max_norm, self._names = download, divisor, max_norm, names
        self.found: tuple[Verdict, int] | None = None

    def __call__(self) -> tuple[Verdict, int]:
        """The verdict, and the device's count of skips. The first call may wait."""
        if self.found is None:
            words = self.download.result().numpy()
            (total,) = _ops.totals_of(words[None, _SQUARES:_FLAWS])

            def culprit() -> str | None:
                names = [name for stage in self._names for name in stage]
                return next((name for name, flaws in zip(names, words[_FLAWS:], strict=True) if flaws), None)

            verdict, used = verdict_on(total, self._divisor, self._max_norm, culprit), words[:_SQUARES].view("f8")
            if (verdict.clip, verdict.culprit is not None) != (used[CLIP], used[SKIPPED]):
                raise RuntimeError(
                    f"The device found a gradient norm of {used[NORM]} and clipped by {used[CLIP]}, but the host finds "
                    f"{verdict.norm} and {verdict.clip}. Restart from the last checkpoint with "
                    f"{fast_paths.VARIABLE}={fast_paths.DEVICE_NORM}, and report this."
                )
            self.found = verdict, int(used[SKIPS])
        return self.found


class DeviceScale:
    """A step's scale that the kernels read on the device. The host hears the verdict later, or when it asks."""

    def __init__(self, scales: Scales, args: _ops.ScaleOnDevice, read: _Reader, signals: int, waits: bool) -> None:
        self._scales, self._unknown, self._waits = scales, args.unknown, waits
        self.verdict, self.read, self.signals = args.verdict, read, signals
        self.take_back: Callable[[], None] | None = None  # Set once an updater has counted the step.

    def kernel_args(self) -> _ops.Scale | _ops.ScaleOnDevice:
        if self.read.found is not None and (verdict := self.read.found[0]).culprit is None:
            return _ops.Scale(verdict.divisor, verdict.clip)
        return _ops.ScaleOnDevice(self.verdict, self._unknown)

    def is_known_to_skip(self) -> bool:
        return self._waits and self.resolve().culprit is not None

    def is_ready(self) -> bool:
        return self.read.found is not None or self.read.download.has_arrived()

    def if_skipped(self, take_back: Callable[[], None]) -> None:
        if self.read.found is None:
            self.take_back = take_back
            self._scales.follow(self)

    def resolve_earlier(self) -> None:
        self._scales.hear()
        self._unknown = 0

    def resolve(self) -> Verdict:
        is_being_prepared = self.take_back is None and self.read.found is None
        self._scales.hear(None if is_being_prepared else self)
        return self.read()[0]
