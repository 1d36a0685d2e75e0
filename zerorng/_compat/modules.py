"""What torch keeps on modules and in their state dicts."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Iterable
from typing import Any

import torch

METADATA = "_metadata"  # The attribute of a module's state dict that has its submodules' versions.


def plain_key(key: Any) -> Any:
    """A module's key as it would be without torch.compile."""
    return key.replace("_orig_mod.", "") if isinstance(key, str) else key


def is_extra_state(key: Any) -> bool:
    """Whether a state dict's key is that of a module's `get_extra_state()`."""
    return str(key).endswith("_extra_state")


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside torch.compile's wrapper; any other as it is."""
    return getattr(module, "_orig_mod", module)


def is_ignored_by_ddp(model: torch.nn.Module, name: str, tensor: torch.Tensor) -> bool:
    """Whether DistributedDataParallel has been told to leave this parameter or buffer of `model` alone."""
    names = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    return name in names or plain_key(name) in names or getattr(tensor, "_ddp_ignored", False)


def own_buffers(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """`named_buffers(recurse=False)`, at a fraction of its cost."""
    return [(name, buffer) for name, buffer in module._buffers.items() if buffer is not None]


def has_buffer_slots(module: torch.nn.Module) -> bool:
    """Whether the module itself has registered a buffer, if only as None."""
    return len(module._buffers.keys()) > 0


def own_parameters(module: torch.nn.Module) -> Iterable[Any]:
    """`parameters(recurse=False)`, which runs none of the module's code, and takes one that is half built."""
    return [param for _, param in vars(module).get("_parameters", {}).items()]


def children(module: torch.nn.Module) -> Iterable[Any]:
    """`children()`, in the manner of `own_parameters`."""
    return [child for _, child in vars(module).get("_modules", {}).items()]


def live_modules() -> list[torch.nn.Module]:
    """Every module in the process, from the garbage collector's lists. It takes about 0.1 s a million objects."""
    classes, unvisited = set(), [torch.nn.Module]
    while unvisited:
        classes.add(kind := unvisited.pop())
        unvisited += type.__subclasses__(kind)
    # All in one call of C code: a thread that ran while the list exists would fail to resize a tuple that is in it.
    # The list has itself and its iterators in it, so it is emptied, or it would keep everything until a collection.
    objects: list[Any] = []
    fill = map(objects.extend, itertools.starmap(gc.get_objects, [()]))
    found = itertools.compress(objects, map(classes.__contains__, map(type, objects)))
    return list(itertools.chain(filter(None, fill), found, filter(None, map(list.clear, [objects]))))
