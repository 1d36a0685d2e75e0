"""A method of a foreign class that takes a step by itself, as SAM's `second_step()` does."""

import contextlib
import threading
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from zerorng._grads.lifecycle import Status
from zerorng._messages import warn
from zerorng.optim import _step
from zerorng.optim._closures import whole_gradients
from zerorng.optim._foreign.probe import names_in
from zerorng.optim._runtime import Runtime
from zerorng.optim._updaters.foreign import ForeignUpdater

_PATIENCE_CALLS = 3


class MethodCall:
    """A call of a method on a rank that has the whole state. It needs no other rank unless it steps.

    If it calls `step()`, of the class or of an optimizer that the class wraps, that is a step of the sharded optimizer:
    it gets the whole clipped gradient, or none if that is not finite, and the usual step follows.
    """

    def __init__(self, runtime: Runtime, updater: ForeignUpdater, name: str) -> None:
        self._runtime, self._updater, self._name = runtime, updater, name
        self._where = f"{runtime.config.class_name}.{name}()"
        self._loans, self._thread = contextlib.ExitStack(), threading.current_thread()
        self._depth = 0  # of steps within the one that counts

    def run(self, *args: Any, **kwargs: Any) -> Any:
        before, after = register_optimizer_step_pre_hook, register_optimizer_step_post_hook
        with before(self._before_step), after(self._after_step), self._loans:
            self._lend_as_it_is()
            result = getattr(self._updater.optimizer, self._name)(*args, **kwargs)
        self._tell_of_unclipped_updates()
        return result

    def _lend_as_it_is(self) -> None:
        self._loans.enter_context(self._updater.lent_as_it_is(self._runtime.param_groups, self._runtime.state))

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        runtime = self._runtime
        if threading.current_thread() is not self._thread:
            return
        if self._depth:
            self._depth += 1
        elif self._is_a_step_of_ours(optimizer) and not any(map(callable, [*args[1:], *kwargs.values()])):
            self._loans.close()
            wholes, is_finite = whole_gradients(runtime, self._where)
            self._loans.enter_context(
                self._updater.lent_whole(runtime.param_groups, runtime.state, wholes if is_finite else {})
            )
            self._depth = 1

    def _after_step(self, *_: Any) -> None:
        if threading.current_thread() is not self._thread or not self._depth:
            return
        if self._depth == 1:
            self._loans.close()
            self._updater.note_step()
            try:
                _step.step(self._runtime)
            finally:
                self._updater.reset()
            self._lend_as_it_is()
        self._depth -= 1

    def _is_a_step_of_ours(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether it has all the parameters that the class has. A step of some would be clipped and counted again."""
        ours, its = (
            {id(param) for group in each.param_groups for param in group["params"]}
            for each in (self._updater.optimizer, optimizer)
        )
        return self._runtime.lifecycle.status is Status.ACTIVE and ours == its

    def _tell_of_unclipped_updates(self) -> None:
        runtime, calls = self._runtime, self._updater.early_calls
        if runtime.config.options.max_grad_norm is None or runtime.history.steps:
            return
        if names_in(type(self._updater.optimizer), self._name) & {"grad", "step"}:
            calls[self._name] += 1
            if calls[self._name] == _PATIENCE_CALLS:
                warn(
                    f"{self._where} uses the gradient, and has been called {_PATIENCE_CALLS} times with no "
                    "optimizer.step(), so max_grad_norm has clipped nothing. If it updates the weights, call "
                    "torch.nn.utils.clip_grad_norm_() before it."
                )
