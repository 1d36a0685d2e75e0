"""Running code around every module's forward pass, without knowing the model.

torch's global module hooks can't serve: `torch.compile` warns of them and traces them, and they miss a Ctrl-C. So
`Module.__call__` is replaced. The compiler inlines that call, so a graph that holds a module is wrapped as a whole.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from zerorng._compat.compiler import keep_wrapper, never_compile, never_compile_frame

# Gets the module, or None for a compiled graph. What it returns, if anything, is called when the pass has ended.
Enter = Callable[[torch.nn.Module | None], Callable[[], None] | None]


class _Watch:
    """The two replacements. Once made they stay, because other libraries may have wrapped them in turn."""

    def __init__(self) -> None:
        self.enter: Enter | None = None
        self._listeners: list[Enter] = []
        self._is_installed = False

    def install(self) -> None:
        """Make the replacements. What has been compiled before is compiled again."""
        if not self._is_installed:
            self._is_installed = True
            never_compile(_enter_all)
            never_compile(_leave_all)
            _replace_module_call()
            _wrap_compiled_graphs()

    def start(self, enter: Enter) -> None:
        """Call `enter` before every module's forward pass from now on, nested ones too."""
        never_compile(enter)
        self.install()
        self._listen([*dict.fromkeys([*self._listeners, enter])])

    def stop(self, enter: Enter) -> None:
        self._listen([each for each in self._listeners if each is not enter])

    def _listen(self, listeners: list[Enter]) -> None:
        self._listeners = listeners
        self.enter = functools.partial(_enter_all, listeners) if listeners[1:] else next(iter(listeners), None)


watch = _Watch()


def _enter_all(listeners: list[Enter], module: torch.nn.Module | None) -> Callable[[], None] | None:
    leaves: list[Callable[[], None]] = []
    try:
        leaves.extend(filter(None, (enter(module) for enter in listeners)))
    except BaseException:
        _leave_all(leaves)
        raise
    return functools.partial(_leave_all, leaves) if leaves else None


def _leave_all(leaves: list[Callable[[], None]]) -> None:
    for leave in reversed(leaves):
        leave()


def _replace_module_call() -> None:
    module_call = torch.nn.Module.__call__

    def __call__(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or watch.enter is None or (leave := watch.enter(self)) is None:
            return module_call(self, *args, **kwargs)
        try:
            return module_call(self, *args, **kwargs)
        finally:
            leave()

    never_compile_frame(__call__)  # All modules share its code, and would use up its recompilations.
    torch.nn.Module.__call__ = __call__  # type: ignore[method-assign]


def _wrap_compiled_graphs() -> None:
    from torch._dynamo.output_graph import OutputGraph

    compile_graph = OutputGraph.call_user_compiler

    def call_user_compiler(self: Any, graph: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        has_module = any(node.meta.get("nn_module_stack") for node in graph.graph.nodes)
        compiled = compile_graph(self, graph, *args, **kwargs)
        return _as_forward_pass(compiled) if has_module and watch.enter is not None else compiled

    OutputGraph.call_user_compiler = call_user_compiler  # type: ignore[method-assign,assignment]


def _as_forward_pass(compiled: Callable[..., Any]) -> Callable[..., Any]:
    @keep_wrapper
    @functools.wraps(compiled, updated=() if isinstance(compiled, torch.nn.Module) else ("__dict__",))
    def run(*args: Any, **kwargs: Any) -> Any:
        leave = None if watch.enter is None else watch.enter(None)
        try:
            return compiled(*args, **kwargs)
        finally:
            if leave is not None:
                leave()

    return run


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide tensor operations from the modes and `torch.func` transforms that surround a forward pass."""
    with torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def has_lazy_parameters(module: torch.nn.Module) -> bool:
    """Whether this forward pass will initialise weights."""
    return any(hasattr(part, "_initialize_hook") for part in module.modules())
