"""The loops over micro-batches that are running, as the engines see them."""

import threading
from collections.abc import Iterator

import torch

from zerorng._compat.interrupts import to_the_end
from zerorng._compat.tensors import local_tensor
from zerorng._engine.affinity import DOUBT
from zerorng._engine.engine import Engine
from zerorng._engine.trainer_passes import meet_gradient
from zerorng._protocol.coordinator import Rider
from zerorng._protocol.requests import Barrier

_running: dict[threading.Thread, "Loop"] = {}


class Loop:
    """One thread's running loop. It moves its engines' progress on, and gives their gradients its divisor."""

    def __init__(self, engines: list[Engine]) -> None:
        self._thread, self._lap, self._is_holding = threading.current_thread(), 0, False
        own = [engine for engine in engines if engine.channel.size > 1 or engine.affinity.thread is self._thread]
        if self._thread in _running or any(engine.coordinator.progress.in_loop for engine in own):
            raise RuntimeError("A microbatches() loop is running already. Finish it before you start another.")
        self.engines, self.has_own_engines = own, bool(own)
        self._others = [engine for engine in engines if engine not in own]

    def enter(self) -> None:
        """Start the loop. `leave` must follow, even if this raises."""
        for engine in self.engines:
            engine.scan(adopts=_is_nonzero)
        for engine in self.engines:
            engine.coordinator.enter_loop()
        _running[self._thread] = self

    def take_in(self, engine: Engine) -> None:
        """Add an engine that was another thread's when the loop started."""
        engine.scan(adopts=_is_nonzero)
        to_the_end(self._add, engine)

    def _add(self, engine: Engine) -> None:
        if engine not in self.engines:
            engine.coordinator.enter_loop()
            engine.coordinator.start_lap(self._lap)
            engine.hold(self._is_holding)
            self.engines.append(engine)

    def start_lap(self, lap: int) -> None:
        self._lap = lap
        for engine in self.engines:
            engine.finish_failed_pass()
            engine.start_lap(lap)

    def accumulate(self, run: range) -> Iterator[int]:
        """Yield a lap's micro-batches, whose gradients are added up here and sent once.

        They go during the last one's backward pass. But if an earlier one made several passes, no pass is known to be
        the last, so they go at the end. That choice depends on the run alone, and not on the number of replicas.
        """
        most_passes = 0
        for index in run:
            self._hold(index != run[-1] or most_passes > 1)
            before = {engine: engine.passes for engine in self.engines}
            yield index
            most_passes = max([most_passes, *(engine.passes - passes for engine, passes in before.items())])
        self._hold(False)
        for engine in self.engines:
            engine.send_held()

    def _hold(self, is_holding: bool) -> None:
        self._is_holding = is_holding
        for engine in self.engines:
            engine.hold(is_holding)

    def await_end(self, call: str, count: int, per_exchange: int, riders: dict[Engine, Rider]) -> None:
        """Serve the replicas that have laps left."""
        for engine in self._others:  # No hook tells of gradients that the program assigns.
            if not engine.coordinator.progress.in_loop and engine.has_assigned_gradients:
                engine.affinity.note_guess(self._thread, is_its=not self.has_own_engines)
                if not self.has_own_engines:
                    to_the_end(self._add, engine)
        for engine in self.engines:
            engine.coordinator.start_lap(count)  # Later than any rank's last.
            begun = engine.coordinator.progress.loop_id  # It differs if one rank has broken off a loop and retried.
            facts = {
                "the number of micro-batches": count,
                "per_exchange": per_exchange,
                "the number of loops begun": begun,
            }
            engine.barrier(Barrier(call, facts), rider=riders.get(engine))

    def divide_by(self, divisor: float) -> None:
        for engine in self.engines:
            for grads in engine.grads:
                grads.shards.close_loop(engine.coordinator.progress.loop_id, divisor)
                grads.loose.close_loop(engine.coordinator.progress.loop_id, divisor)

    def leave(self) -> None:
        """End the loop, whether or not it has run to its end."""
        _running.pop(self._thread, None)
        self._hold(False)
        for engine in self.engines:
            engine.coordinator.leave_loop()


def before_gradient(engine: Engine) -> None:
    """Put an engine into the loop that is giving it a gradient: a trainer's, or with one replica any."""
    if (running := dict(_running)) and engine.channel.size == 1:
        idle = [thread for thread, loop in running.items() if not loop.has_own_engines]
        thread = engine.affinity.choose_loop(running, idle)
        loop = None if thread is None else running[thread]
        if loop is not None and engine not in loop.engines:
            if engine.coordinator.progress.in_loop:
                engine.coordinator.report(DOUBT)
            else:
                loop.take_in(engine)
    meet_gradient(engine)


def is_in_loop() -> bool:
    """Whether this thread is running a `microbatches()` loop."""
    return threading.current_thread() in _running


def _is_nonzero(gradient: torch.Tensor) -> bool:
    """Whether an assigned gradient comes from before the loop. Zeros can count as the loop's own."""
    return bool(local_tensor(gradient).any())
