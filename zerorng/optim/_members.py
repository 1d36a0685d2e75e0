"""A foreign class's own attributes and methods, as those of the sharded optimizer."""

import functools
import inspect
from typing import Any

from zerorng._compat.compiler import keep_wrapper
from zerorng._grads.lifecycle import Status
from zerorng.optim._foreign.instance import settings_of
from zerorng.optim._own_steps import MethodCall
from zerorng.optim._runtime import Runtime
from zerorng.optim._updaters.foreign import ForeignUpdater


def get(runtime: Runtime | None, name: str, owner: object) -> Any:
    """An attribute that `owner` lacks. It raises AttributeError if the class does too."""
    if runtime is None or (updater := _updater(runtime, name)) is None or not hasattr(updater.optimizer, name):
        raise AttributeError(f"{type(owner).__name__!r} object has no attribute {name!r}")
    value = getattr(updater.optimizer, name)
    if not inspect.ismethod(value) or value.__self__ is not updater.optimizer:
        return value

    @keep_wrapper
    @functools.wraps(value)
    def method(*args: Any, **kwargs: Any) -> Any:
        runtime.lifecycle.require(Status.DETACHED)
        if updater.has_whole_state:
            result = MethodCall(runtime, updater, name).run(*args, **kwargs)
        else:
            result = updater.call(name, runtime.param_groups, runtime.state, *args, **kwargs)
        return owner if result is updater.optimizer else result

    return method


def set_if_its(runtime: Runtime | None, name: str, value: Any) -> bool:
    """Set an attribute on the class's optimizer, if that has it."""
    if (updater := _updater(runtime, name)) is None or name not in settings_of(updater.optimizer):
        return False
    setattr(updater.optimizer, name, value)
    return True


def _updater(runtime: Runtime | None, name: str) -> ForeignUpdater | None:
    if runtime is None or name.startswith("_") or runtime.lifecycle.status is Status.CLOSED:
        return None
    updater = runtime.parts(Status.BROKEN).updater
    return updater if isinstance(updater, ForeignUpdater) else None
