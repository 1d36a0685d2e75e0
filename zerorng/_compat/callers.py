"""The two inspections of the call stack. Each serves a released program that can't be told apart otherwise."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def distributed_checkpoint_options() -> Any:
    """The options of the `torch.distributed.checkpoint.state_dict` helper that is calling us, or None if none is."""
    frames = _frames_in("torch.distributed.checkpoint.state_dict")
    return next((frame.f_locals["info"] for frame in frames if "info" in frame.f_locals), None)


def is_clipping() -> bool:
    """Whether torch's `clip_grad_norm_` is calling us."""
    return any(frame.f_code.co_name == "clip_grad_norm_" for frame in _frames_in("torch.nn.utils.clip_grad", 20))


def _frames_in(module: str, depth: int = sys.maxsize) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None and (depth := depth - 1) >= 0:
        if frame.f_globals.get("__name__") == module:
            yield frame
        frame = frame.f_back
