"""Autograd's engine: which backward pass is running, what it reaches, and when it ends."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

# A number for the backward pass that is running on this thread, or -1.
backward_id: Callable[[], int] = torch._C._current_graph_task_id


def in_backward() -> bool:
    """Whether this thread is running a backward pass, where activation checkpointing recomputes."""
    return backward_id() != -1


def next_node_number() -> int:
    """The number that this thread's next autograd node will get. Numbers only grow."""
    return torch._C._autograd._get_sequence_nr()


def running_node_number() -> int | None:
    """The number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def accumulating_into() -> torch.Tensor | None:
    """The leaf to whose `.grad` autograd is adding a gradient right now, or whose hooks it runs after that."""
    node: Any = torch._C._current_autograd_node()
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def after_node(callback: Callable[[], None]) -> None:
    """Call `callback` when the running node and its hooks are done; at once if there is no node."""
    if (node := torch._C._current_autograd_node()) is None:
        callback()
        return

    def once(*_: Any) -> None:
        handle.remove()
        callback()

    handle = node.register_hook(once)


def will_accumulate() -> bool:
    """In a leaf's tensor hook: whether the gradient goes on to `.grad`. Under `autograd.grad` it does not."""
    try:
        torch._C._will_engine_execute_node(torch._C._current_autograd_node())
    except RuntimeError:
        return False
    return True


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the outermost running backward pass ends, unless it raises.

    Reentrant checkpointing runs a backward pass inside a node of another. The inner pass's callbacks run
    while that node is still current, so we queue again from the node's post-hook.
    """

    def at_end() -> None:
        if torch._C._current_autograd_node() is None:
            callback()
        else:
            after_node(lambda: after_backward(callback))

    torch.autograd.Variable._execution_engine.queue_callback(at_end)


def will_get_gradient(param: torch.Tensor) -> bool:
    """Whether the running backward pass reaches `param`. It can't see into reentrant checkpoints."""
    if not param.requires_grad:
        return False
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(param).node
    return bool(torch._C._will_engine_execute_node(node))


def profiled(name: str) -> contextlib.AbstractContextManager[Any]:
    """`record_function`, at a fraction of its cost when no profiler is running."""
    return torch.profiler.record_function(name) if torch._C._autograd._profiler_enabled() else contextlib.nullcontext()
