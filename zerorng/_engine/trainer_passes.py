"""The backward passes of a trainer that accumulates gradients, which no `microbatches()` loop encloses.

Plain passes are added in the order of their micro-batches already. But a trainer divides each loss by its number of
passes a step, which depends on the number of replicas, and that rounds unless it is a power of two. So such a pass is
*scaled*: it starts from a factor that cancels the rounding, and the gradient's divisor grows by the same factor.
That is right only if backward is linear. A pass that may not be starts from 1, as under DDP, and its gradients get the
factor as they arrive. So each rank can decide alone, and only the rounding differs.

Scaled gradients go by the id of one loop, which runs only during their passes. Between passes the program may read,
edit and clear them as it likes. If they ever meet gradients of another divisor, the step raises, as after any loop.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from zerorng._compat.autograd import after_backward, backward_id
from zerorng._compat.compiler import outside_compiler
from zerorng._compat.graphs import Survey, survey
from zerorng._engine.engine import Engine
from zerorng._engine.registry import live_engines
from zerorng._grads.sharded_grads import ShardedGrads
from zerorng._protocol import edits

_scalings: weakref.WeakKeyDictionary[Engine, _Scaling] = weakref.WeakKeyDictionary()


class Start(NamedTuple):
    """How a trainer's backward pass begins."""

    seed: float
    factor: float  # What its gradients will carry.
    doubt: str | None  # What has kept the seed from being that.


class TrainerPasses:
    """A trainer's view of the gradients of its optimizers, each of which is named by one of its parameters.

    Their engines may have others, which the garbage collector drops at another time on each rank. Those decide nothing.
    """

    def __init__(self, params: Iterable[torch.Tensor]) -> None:
        params = list(params)
        found = {
            engine: [grads for grads in engine.grads if any(grads.holds(p) or grads.has_ceded(p) for p in params)]
            for engine in live_engines()
        }
        self._engines = {engine: own for engine, own in found.items() if own}
        self._grads = [grads for own in self._engines.values() for grads in own]

    @property
    def may_have_joined(self) -> bool:
        return any(engine.may_have_joined for engine in self._engines)

    @property
    def is_in_no_sync(self) -> bool:
        return not all(grads.is_syncing for grads in self._grads)

    @property
    def has_float16(self) -> bool:
        return any(param.dtype is torch.float16 for grads in self._grads for param in grads.params)

    @property
    def count(self) -> int:
        """The most backward passes that any of them has met."""
        return max((engine.passes for engine in self._engines), default=0)

    def loose_name(self) -> str | None:
        """The name of a trainable parameter of their models that no optimizer shards, if there is one."""
        return _loose_name(self._grads)

    def stamp(self) -> Any:
        """A value that changes when the gradient is sent, edited or assigned."""
        return [(grads.shards.version, len(grads.log), grads.slots.has_assigned()) for grads in self._grads]

    def stop_scaling(self) -> None:
        for engine in self._engines:
            _scalings.pop(engine, None)

    def expect(self, factor: float) -> None:
        """On a rank that has made no pass in a micro-batch: learn the divisor of the others' gradients."""
        if not self.loose_name() and not self.may_have_joined:
            for engine, own in self._engines.items():
                if _adopt_factor(engine, own, factor) and (scaling := _scaling_of(engine)) is not None:
                    scaling.give_divisor(engine)

    @contextlib.contextmanager
    def backward(
        self, loss: torch.Tensor, factor: float, *, is_held: bool, is_new_lap: bool, is_linear: bool
    ) -> Iterator[Start]:
        """Enclose the backward pass of `loss`, which must start from the seed that this yields.

        Its gradients carry `factor`, or 1 if the gradient that is there already has another. Those that are `is_held`
        wait on this rank for those of the next pass. With `is_linear`, the program vouches for its hooks and functions.
        """
        engines, everyone = self._engines, [grads for engine in self._engines for grads in engine.grads]
        leaves, doubt = survey(loss) if factor != 1 else Survey([], None)
        strays = [leaf for leaf in leaves if not _is_held(leaf, everyone)]
        is_any_loose = self.loose_name() or any(grads.loose.holds(leaf) for grads in everyone for leaf in strays)
        if is_any_loose or self.may_have_joined:  # Loose gradients and ranks that have joined would miss the divisor.
            self.stop_scaling()
            factor = 1.0
        if {_adopt_factor(engine, own, factor) for engine, own in engines.items()} != {True}:
            factor = 1.0
        doubt = None if is_linear or factor == 1 else doubt
        with contextlib.ExitStack() as undo:
            for engine in engines if factor != 1 else ():
                undo.callback(_scalings[engine].leave, engine)
                _scalings[engine].enter(engine, is_new_lap=is_new_lap)
            for leaf in strays if factor != 1 and not doubt else ():  # Nothing else would divide their gradients.
                undo.callback(leaf.register_hook(partial(_divided, factor)).remove)
            for engine in engines if doubt else ():
                undo.callback(engine.scale_arrivals, 1.0)
                engine.scale_arrivals(factor)
            loose = {id(each): each for grads in everyone for each in grads.loose.tensors.values()} if doubt else {}
            for leaf in (each for each in loose.values() if each.requires_grad and not _is_held(each, everyone)):
                undo.callback(leaf.register_hook(partial(_divided, 1 / factor)).remove)
            for engine in engines if is_held else ():
                undo.callback(engine.hold, False)
                engine.hold(True)
            yield Start(1.0 if doubt else factor, factor, doubt)


def meet_gradient(engine: Engine) -> None:
    """Scale the gradients of a pass that the trainer did not start, if its own are scaled."""
    if _scalings and (scaling := _scaling_of(engine)) is not None:
        scaling.meet_gradient(engine)


class _Scaling:
    """The factor that all of one engine's new gradients carry, for as long as it has the same loop and optimizers."""

    def __init__(self, engine: Engine, factor: float) -> None:
        engine.coordinator.enter_loop()
        engine.coordinator.leave_loop()
        self.factor, self.loop_id = factor, engine.coordinator.progress.loop_id
        self._optimizer_ids = {grads.optimizer_id for grads in engine.grads}
        self._lap = 0
        self._is_in_trainers_pass = False
        self._other_passes: set[int] = set()  # Running, or left by an exception. Their gradients are not scaled yet.

    def enter(self, engine: Engine, *, is_new_lap: bool) -> None:
        """Start a pass of the trainer's. Held gradients stay where they are, unless the program has changed any."""
        self._finish_other_pass(engine)
        self._optimizer_ids = {grads.optimizer_id for grads in engine.grads}
        self._lap += is_new_lap
        self._is_in_trainers_pass = True
        if has_changes := any(grads.slots.scan() for grads in engine.grads):
            engine.scan(lambda _: False)
        self._start_lap(engine)
        if has_changes and any(grads.slots.has_assigned() for grads in engine.grads):
            engine.scan()
            self._scale_pending(engine)

    def leave(self, engine: Engine) -> None:
        self._is_in_trainers_pass = False
        engine.coordinator.leave_loop()
        for grads in engine.grads:  # A reentrant checkpoint may have hidden a loose parameter.
            grads.loose.close_loop(self.loop_id, self.factor * grads.comms.data.size)

    def give_divisor(self, engine: Engine) -> None:
        for grads in engine.grads:
            grads.shards.close_loop(self.loop_id, self.factor * grads.comms.data.size)

    def meet_gradient(self, engine: Engine) -> None:
        """Hold another pass's gradients, to scale them at its end. Autograd has started it from 1 already."""
        if self._is_in_trainers_pass or backward_id() in self._other_passes:
            return
        if not self._other_passes:
            is_new = any(grads.optimizer_id not in self._optimizer_ids for grads in engine.grads)
            if is_new or engine.may_have_joined or _loose_name(engine.grads):
                del _scalings[engine]
                return
            engine.scan(lambda _: False)
            self._start_lap(engine)
        self._other_passes.add(backward_id())
        engine.hold(True)
        after_backward(partial(self._finish_other_pass, engine))

    @outside_compiler
    def _finish_other_pass(self, engine: Engine) -> None:
        if self._other_passes:
            self._other_passes.clear()
            self._scale_pending(engine)
            engine.hold(False)
            engine.coordinator.leave_loop()
            if all(grads.is_syncing for grads in engine.grads):
                engine.scan(lambda _: False)  # It sends them, as the pass would have.

    def _start_lap(self, engine: Engine) -> None:
        engine.start_lap(self._lap)
        self.give_divisor(engine)
        for grads in engine.grads:
            shards = grads.shards
            if self._lap > 1 and not grads.log:  # A mean that the program has assigned would count as a plain pass's.
                shards.received(shards.present, engine.coordinator.progress)

    def _scale_pending(self, engine: Engine) -> None:
        for grads in engine.grads:
            grads.pending.scale(grads.params, self.factor)


def _scaling_of(engine: Engine) -> _Scaling | None:
    scaling = _scalings.get(engine)
    return scaling if scaling is not None and scaling.loop_id == engine.coordinator.progress.loop_id else None


def _adopt_factor(engine: Engine, own: list[ShardedGrads], factor: float) -> bool:
    """Have the engine's new gradients carry this factor, if they can, and say whether they do."""
    scaling = _scaling_of(engine)
    if factor == (1 if scaling is None else scaling.factor):
        return True
    engine.scan(lambda _: False)
    if any(map(_has_gradient, own)):
        return False
    _scalings.pop(engine, None)
    if factor != 1:
        _scalings[engine] = _Scaling(engine, factor)
    return True


def _has_gradient(grads: ShardedGrads) -> bool:
    """After a scan: whether an earlier pass has left a gradient that the program has not cleared or zeroed."""
    zeros, shown = edits.left_as_zeros(grads.log), filter(grads.slots.is_installed, range(len(grads.params)))
    return bool(grads.pending) or not all(zeros >> index & 1 or grads.shards.is_zero(index) for index in shown)


def _loose_name(own: list[ShardedGrads]) -> str | None:
    trainable = [pair for grads in own for pair in grads.loose.tensors.items() if pair[1].requires_grad]
    everyone = [grads for engine in live_engines() for grads in engine.grads] if trainable else []
    return next((name for name, tensor in trainable if not _is_held(tensor, everyone)), None)


def _is_held(tensor: torch.Tensor, holders: list[ShardedGrads]) -> bool:
    return any(grads.holds(tensor) for grads in holders)


def _divided(factor: float, gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else gradient / factor
