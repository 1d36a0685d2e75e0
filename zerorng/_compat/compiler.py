"""Keeping `torch.compile` out of zerorng's bookkeeping."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from zerorng._compat.self_check import check_compiler

_Function = TypeVar("_Function", bound=Callable[..., Any])


def outside_compiler(function: _Function) -> _Function:
    """`torch.compiler.disable`, without importing the compiler until the first call."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def keep_wrapper(wrapper: _Function) -> _Function:
    """Goes above `functools.wraps`, which copies a note by which torch 2.8's compiler would go round the wrapper."""
    vars(wrapper).pop("_torchdynamo_orig_callable", None)
    return wrapper


def never_compile(function: Callable[..., Any]) -> None:
    """Keep the compiler out of a hook and all that it calls. Unlike `outside_compiler`, it costs nothing a call."""
    check_compiler()
    from torch._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def never_compile_frame(function: Callable[..., Any]) -> None:
    """As `never_compile`, but the functions that it calls are compiled as usual."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
