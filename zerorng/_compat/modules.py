"""What torch keeps on modules and in their state dicts."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

METADATA = "_metadata"  # The attribute of a module's state dict that has its submodules' versions.


def plain_key(key: Any) -> Any:
    """A module's key as it would be without torch.compile."""
    return key.replace("_orig_mod.", "") if isinstance(key, str) else key


def is_extra_state(key: Any) -> bool:
    """Whether a state dict's key is that of a module's `get_extra_state()`."""
    return str(key).endswith("_extra_state")


def ignored_by_ddp(model: torch.nn.Module) -> Collection[str]:
    """The names of the parameters and buffers that DistributedDataParallel has been told to leave alone."""
    return getattr(model, "_ddp_params_and_buffers_to_ignore", ())
