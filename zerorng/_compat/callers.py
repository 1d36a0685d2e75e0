"""Every look at a call stack: to tell which of torch's tools is calling, and where a rank is."""

from __future__ import annotations

import inspect
import sys
import sysconfig
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch

_C10D = "torch.distributed.distributed_c10d"
_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "monitored_barrier", "reduce", "scatter")


def distributed_checkpoint_options() -> Any:
    """The options of the `torch.distributed.checkpoint.state_dict` helper that is calling us, or None if none is."""
    frames = _frames_in("torch.distributed.checkpoint.state_dict")
    return next((frame.f_locals["info"] for frame in frames if "info" in frame.f_locals), None)


def is_clipping() -> bool:
    """Whether torch's `clip_grad_norm_` is calling us."""
    return any(frame.f_code.co_name == "clip_grad_norm_" for frame in _frames_in("torch.nn.utils.clip_grad", 20))


def is_in_clipping_tool() -> bool:
    """Whether any of torch's tools for clipping is calling us."""
    return any(True for _ in _frames_in("torch.nn.utils.clip_grad", 20))


def is_splitting() -> bool:
    """Whether torch's `random_split` is calling us."""
    return any(frame.f_code.co_name == "random_split" for frame in _frames_in("torch.utils.data.dataset", 10))


def groups_in_a_collective() -> set[str]:
    """The names of the process groups on which some thread is inside one of `torch.distributed`'s collectives."""
    names = set()
    for frame in sys._current_frames().values():
        is_torchs = frame.f_globals.get("__name__") == _C10D
        if is_torchs and frame.f_code.co_name.startswith(_COLLECTIVES):
            group = frame.f_locals.get("group") or torch.distributed.group.WORLD
            names.add(getattr(group, "group_name", ""))
    return names


def place_of_a_wait(*, has_started_more: bool) -> tuple[int, int] | None:
    """Where the main thread is, if in `torch.distributed`, or at a `wait()` after it `has_started_more` collectives."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("torch._ops", "torch._library")):
        frame = frame.f_back
    if frame is None:
        return None
    is_at_a_wait = has_started_more and not {"wait", "wait_tensor"}.isdisjoint(frame.f_code.co_names)
    return (id(frame), frame.f_lasti) if is_at_a_wait or frame.f_globals.get("__name__") == _C10D else None


def program_line() -> str:
    """The innermost line of the main thread that is in no library, and what it has called. Any thread may ask."""
    frame, callee = sys._current_frames().get(threading.main_thread().ident or 0), ""
    libraries = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib")), f"{Path(__file__).parents[1]}/", "<fro")
    while frame is not None and frame.f_back is not None and frame.f_code.co_filename.startswith(libraries):
        name, frame = frame.f_code.co_name, frame.f_back
        callee = callee if name in ("wrapper", "inner", "decorate_context") else f", in {name}()"
    return "an unknown line" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}{callee}"


def interrupted_modules() -> list[str] | None:
    """If a signal handler is calling us, the modules of the calls that it has interrupted; else None."""
    frame = inspect.currentframe()
    while frame is not None and not _is_signal_handler(frame):
        frame = frame.f_back
    if frame is None:
        return None
    modules = []
    while (frame := frame.f_back) is not None:
        modules.append(frame.f_globals.get("__name__") or "")
    return modules


def _is_signal_handler(frame: FrameType) -> bool:
    """A handler's arguments include the frame that seems to have called it."""
    names, rest, _, values = inspect.getargvalues(frame)
    extra = values.get(rest or "")
    arguments = [*map(values.get, names), *(extra if isinstance(extra, tuple) else ())]
    return frame.f_back is not None and any(argument is frame.f_back for argument in arguments)


def _frames_in(module: str, depth: int = sys.maxsize) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None and (depth := depth - 1) >= 0:
        if frame.f_globals.get("__name__") == module:
            yield frame
        frame = frame.f_back
