"""Notices for programs that seem to count on draws that they won't get. Each is given once a run."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from zerorng import _layout
from zerorng._compat.callers import is_splitting
from zerorng._messages import warn
from zerorng.rng import _generators
from zerorng.rng._shuffles import Shuffles, before_default_randperm
from zerorng.rng._tracker import tracker

_SPLIT = (
    "random_split() drew from torch's default generator, which differs between replicas once an optimizer is built. So "
    'each replica has another split, and trains on the others\' validation samples. Call zerorng.init(draws="same"), '
    'or pass generator=zerorng.rng.generator("split"). If the splits should differ, say draws="different".'
)
_SHUFFLE = (
    "{}, which differs between replicas once an optimizer is built. If that was a shuffle or a split that all ranks "
    'must share, call zerorng.init(draws="same"). If each replica should have its own, say draws="different".'
)
_STOCK = (
    "A plain torch optimizer is training, but no zerorng optimizer has been built, so all replicas draw the same "
    "numbers and have the same dropout masks. Make it one with zerorng.shard(optimizer), or call "
    'zerorng.rng.advance() after each step, or zerorng.init(draws="different").'
)
_BEFORE_LOOP = (
    "Each step draws from {generator} before its zerorng.microbatches() loop. Those numbers are each replica's own, so "
    "if the loop uses them, the result depends on the number of replicas. Draw inside the loop, or {cure}. If that is "
    'meant, call zerorng.init(draws="different").'
)
_SEEDED = (
    "A micro-batch drew from Python's or NumPy's global generator, which the program seeded after the optimizer was "
    "built. They are left as seeded, so the result may depend on the number of replicas. Give each micro-batch its own "
    'numbers with zerorng.init(draws="same") or "different", and shuffle with a generator of your own.'
)
_THREADS = (
    "{}. Matrix products on the CPU round differently with other thread counts, so zerorng.microbatches() can't keep "
    "the same bits. Give every rank and every launch one OMP_NUM_THREADS, or call zerorng.init(deterministic=True)."
)
_LOADERS_A_STEP = 4  # whose iterators' seeds are not taken for dropout


class Habits:
    """A watch on how the program uses the default generators. It never draws, and never talks to other ranks."""

    def __init__(self) -> None:
        self._stock_hook: RemovableHandle | None = None
        self.restart(is_replicated=False)

    def restart(self, *, is_replicated: bool) -> None:
        """Begin a run, on several replicas or on one."""
        self._told: set[str] = set()
        self._at_stock_step: _generators.TorchState | None = None
        self._outside_loop: tuple[_generators.TorchState, _generators.HostState] | None = None
        self._drew_before_last_loop = False
        self._after_microbatch: tuple[_generators.TorchState, _generators.HostState, int | None] | None = None
        self._shuffles = Shuffles()
        self._stop_watching_stock_optimizers()
        if is_replicated and tracker.seeded_run().building:
            self._stock_hook = register_optimizer_step_post_hook(self._stock_optimizer_stepped)
        if is_replicated:
            self._watch_permutations()

    def _tell(self, kind: str, message: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            warn(message)

    def _watch_permutations(self) -> None:
        if tracker.seeded_run().draws is None:
            before_default_randperm(self._permuting)

    @staticmethod
    def _has_undeclared_draws() -> bool:
        return tracker.run is not None and tracker.run.draws is None and _layout.current().dp_size > 1

    def _permuting(self, length: int) -> None:
        if not self._has_undeclared_draws() or torch.utils.data.get_worker_info() is not None:
            return
        run, state = tracker.seeded_run(), tracker.tokens.named()
        if state is None or state.masks is None:  # The program's own seed is in force.
            return
        is_asked_for = len(run.open_streams) > 1 or state.interval.microbatch is not None or state.interval.salt
        if state.stream == "dropout" and not is_asked_for:
            self._tell("split", _SPLIT) if is_splitting() else self._shuffles.permuted(length)

    def step_finished(self) -> None:
        if (cause := self._shuffles.step_finished()) is not None and self._has_undeclared_draws():
            self._tell("split", _SHUFFLE.format(cause))
        self.left_step_or_loop()
        if self._after_microbatch is not None:
            self.left_trainers_microbatch()

    def _stock_optimizer_stepped(self, *_: Any) -> None:
        if torch.compiler.is_compiling() or "stock" in self._told or (run := tracker.run) is None or not run.building:
            return
        before, self._at_stock_step = self._at_stock_step, _generators.get_torch_state()
        if before is None or (state := tracker.tokens.named()) is None or state.masks is None:
            return
        on_cpu, on_device = _generators.moved_since(before, loaders=_LOADERS_A_STEP)
        if on_device or (run.draws is None and (on_cpu or state.masks.made)):
            self._tell("stock", _STOCK)

    def _stop_watching_stock_optimizers(self) -> None:
        if self._stock_hook is not None:
            self._stock_hook.remove()
            self._stock_hook = None

    def optimizer_built(self) -> None:
        self._stop_watching_stock_optimizers()
        self._outside_loop = self._at_stock_step = self._after_microbatch = None
        if self._has_undeclared_draws():
            self._watch_permutations()
            self._shuffles.optimizer_built()

    def generators_replaced(self) -> None:
        self._shuffles.forget_host()
        self._outside_loop = self._at_stock_step = self._after_microbatch = None

    def compare_threads(self, counts: list[int], before: int | None) -> None:
        if len(counts) > 1:
            self._tell("threads", _THREADS.format(f"The replicas have different thread counts, {counts}"))
        elif before not in (None, counts[0]):
            self._tell("threads", _THREADS.format(f"This run's thread count was {before}, and is now {counts[0]}"))

    def left_step_or_loop(self) -> None:
        """Note where the generators stand, in a program that has loops."""
        run = tracker.seeded_run()
        is_watched = run.has_looped and run.draws != "different" and "loop" not in self._told
        self._outside_loop = (_generators.get_torch_state(), _generators.get_host_state()) if is_watched else None

    def left_trainers_microbatch(self) -> None:
        if _layout.current().dp_size > 1:
            passes = tracker.last_state().passes
            self._after_microbatch = _generators.get_torch_state(), _generators.get_host_state(), passes

    def has_drawn_since_trainers_microbatch(self) -> bool:
        before, self._after_microbatch = self._after_microbatch, None
        if before is None:
            return False
        has_moved = any(_generators.moved_since(before[0], loaders=_LOADERS_A_STEP))
        return has_moved or (_generators.get_host_state(), tracker.last_state().passes) != before[1:]

    def entering_loop(self) -> None:
        """Tell of draws before two loops in a row. A single time may be an evaluation, or the building of a model."""
        if self._outside_loop is None or _layout.current().dp_size == 1:
            return
        message = self._draws_since(*self._outside_loop)
        if message is not None and self._drew_before_last_loop:
            self._tell("loop", message)
        self._drew_before_last_loop = message is not None

    def leaving_loop(self) -> None:
        run = tracker.seeded_run()
        is_watched = run.is_host_seeded and run.before_loop is not None and "seeded" not in self._told
        if is_watched and _layout.current().dp_size > 1 and _generators.get_host_state() != run.host_mark:
            self._tell("seeded", _SEEDED)

    @staticmethod
    def _draws_since(torch_state: _generators.TorchState, host_state: _generators.HostState) -> str | None:
        if tracker.manual_seed() is not None or tracker.last_state().stream != "dropout":
            return None
        on_cpu, on_device = _generators.moved_since(torch_state, loaders=1)
        if on_device:
            cure = '`with zerorng.rng.fork("shared"):`'
            return _BEFORE_LOOP.format(generator="the accelerator's generator", cure=cure)
        if tracker.seeded_run().draws is None and (on_cpu or _generators.get_host_state() != host_state):
            generator = "torch's default generator" if on_cpu else "Python's or NumPy's global generator"
            return _BEFORE_LOOP.format(generator=generator, cure='call zerorng.init(draws="same")')
        return None


habits = Habits()
