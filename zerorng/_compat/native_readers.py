"""Releasing guarded weights before code that reads them without going through Python.

That is a module's own kernels, TorchScript, compiled code and CUDA graphs. The compiler would also compile again for a
guarded tensor, since its class differs.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from zerorng._compat import guards
from zerorng._compat.compiler import never_compile
from zerorng._compat.forward_passes import watch
from zerorng._compat.modules import own_parameters

_MOST_COMPILATIONS = 2
stream_listeners: weakref.WeakSet[Any] = weakref.WeakSet()  # Each has a `stream_waits(stream)`.
_recompiled: weakref.WeakKeyDictionary[torch.nn.Module, int] = weakref.WeakKeyDictionary()


class _Running(threading.local):
    """The outermost compiled module that this thread is in, all of whose own weights have been released."""

    module: torch.nn.Module | None = None

    def leave(self) -> None:
        self.module = None


_running = _Running()


@functools.cache
def install() -> None:
    """Wrap torch's ways into compiled code, graphs and other streams. They do nothing while nothing is guarded."""
    from torch._dynamo import eval_frame

    watch.install()
    enter_compiler = eval_frame._maybe_set_eval_frame

    def _maybe_set_eval_frame(callback: Any) -> Any:
        if callback is not None and guards.guarded and _running.module is None:
            guards.release_all()
        return enter_compiler(callback)

    for function in (_maybe_set_eval_frame, _Running.leave):
        never_compile(function)
    eval_frame._maybe_set_eval_frame = _maybe_set_eval_frame
    for name in ("capture_begin", "replay"):
        setattr(torch.cuda.CUDAGraph, name, _after_releasing_all(getattr(torch.cuda.CUDAGraph, name)))
    torch.export.export = _after_releasing_all(torch.export.export)
    event_wait = torch.cuda.Event.wait  # `wait_stream` and `wait_event` end here.

    @functools.wraps(event_wait)
    def wait(event: torch.cuda.Event, stream: Any = None) -> None:
        for listener in list(stream_listeners) if guards.guarded else ():
            waiting = stream or torch.accelerator.current_stream()
            names = ("stream_id", "device_index", "device_type")
            listener.stream_waits(torch.Stream(**{name: getattr(waiting, name) for name in names}))
        event_wait(event, stream)

    torch.cuda.Event.wait = wait  # type: ignore[method-assign,assignment]


def look_out() -> None:
    """Watch modules' calls until nothing is guarded any more."""
    from torch._dynamo.callback import callback_handler

    watch.start(_enter)
    if _before_compiling not in callback_handler.start_callbacks:  # `torch.compiler.reset()` removes it.
        callback_handler.register_start_callback(_before_compiling)


def _enter(module: torch.nn.Module | None) -> Callable[[], None] | None:
    if not guards.guarded:
        watch.stop(_enter)
    elif module is None or _running.module is not None:
        pass
    elif torch._C._are_functorch_transforms_active():  # The module may have wrappers in place of its parameters.
        guards.release_all()
    elif isinstance(module, torch._dynamo.OptimizedModule) or module._compiled_call_impl is not None:
        guards.release(module.parameters())
        if _recompiled.get(module, 0) < _MOST_COMPILATIONS:
            _running.module = module
            return _running.leave
    elif isinstance(module, torch.jit.ScriptModule) or not torch.is_grad_enabled():
        # Without gradients, torch's transformer layers take another kernel unless their parts' weights are plain.
        guards.release(module.parameters())
    else:
        guards.release(own_parameters(module))
    return None


def _before_compiling(*_: Any) -> None:
    """A module that keeps getting here uses a weight that is not its own, so from now on it waits for all."""
    if guards.guarded and (module := _running.module) is not None:
        _recompiled[module] = _recompiled.get(module, 0) + 1
    guards.release_all()


def _after_releasing_all(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        guards.release_all()
        return method(*args, **kwargs)

    return wrapper
