"""Looking through a loss's autograd graph before its backward pass."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_HOOKED = "zerorng: hooked"
_LINEAR_PACKAGES = ("zerorng.", "torch.distributed.", "bitsandbytes.", "flash_attn.")


class Survey(NamedTuple):
    """What a graph has."""

    leaves: list[torch.Tensor]  # Those that get a `.grad`, but for any that only a reentrant checkpoint uses.
    doubt: str | None  # Code in it that may see, add or clamp a gradient, and so not be linear in the pass's first one.


def survey(loss: torch.Tensor) -> Survey:
    nodes: list[Any] = [] if loss.grad_fn is None else [loss.grad_fn]
    seen, leaves, doubt = {None, loss.grad_fn}, [] if nodes else [loss], None
    for node in nodes:
        if not (edges := node.next_functions) and hasattr(node, "variable"):
            leaves.append(node.variable)
        elif _HOOKED in node.metadata:
            doubt = "a hook on an activation, or retain_grad()"
        elif (kind := getattr(node, "_forward_cls", None)) and not kind.__module__.startswith(_LINEAR_PACKAGES):
            doubt = f"the autograd function {kind.__name__}"
        for earlier, _ in edges:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    tables = [table for leaf in leaves for table in (leaf._backward_hooks, leaf._post_accumulate_grad_hooks) if table]
    if not all(_is_ours(hook) for table in tables for hook in table.values()):
        doubt = "a hook on a parameter"
    return Survey(leaves, doubt)


def _is_ours(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("zerorng.")


@functools.cache
def mark_hooked_nodes() -> None:
    """From now on, have `survey` find the hooks of tensors that are no leaves, which torch does not show."""

    def marking(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and (node := tensor.grad_fn) is not None:
                node.metadata[_HOOKED] = True  # type: ignore[index]
            return method(tensor, *args, **kwargs)

        return wrapper

    for name in ("register_hook", "retain_grad"):
        setattr(torch.Tensor, name, marking(getattr(torch.Tensor, name)))
