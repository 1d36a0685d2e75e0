"""Process-wide switches for determinism and precision, each of which can be undone."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zerorng._compat.precision import fp32_precisions, reduction_setting, set_fp32_precisions
from zerorng._messages import warn
from zerorng.rng._keys import check_count


class _Variable(NamedTuple):
    """What a switch needs of an environment variable: the value to set, and a test for others that will do."""

    value: str
    accepts: Callable[[str], bool]


def _fixed_nccl_order(algorithms: str) -> bool:
    # The list in NVIDIA's guide to deterministic training with Megatron.
    return {name.strip() for name in algorithms.lower().split(",")} <= {
        "ring",
        "collnetdirect",
        "collnetchain",
        "^nvls",
    }


_DETERMINISTIC_VARIABLES = {
    "CUBLAS_WORKSPACE_CONFIG": _Variable(":4096:8", lambda value: value in (":4096:8", ":16:8")),
    "NCCL_ALGO": _Variable("Ring", _fixed_nccl_order),
    "HCCL_DETERMINISTIC": _Variable("true", lambda value: value.lower() in ("true", "strict")),
    "FLASH_ATTENTION_DETERMINISTIC": _Variable("1", lambda value: value == "1"),  # read by Transformers
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": _Variable("0", lambda value: value == "0"),  # Transformer Engine's attention
    "PYTHONHASHSEED": _Variable("0", lambda value: value.isdecimal() and int(value) < 2**32),
}
_NPU_VARIABLES = {"CLOSE_MATMUL_K_SHIFT": _Variable("1", lambda value: value == "1")}  # one order for a product's sum
# HF32 is Ascend's counterpart of TF32.
_NPU_PRECISION_FLAGS = ("allow_tf32", "allow_hf32", "allow_bf16_reduced_precision_reduction")
_PRECISION_VARIABLES = {"NVIDIA_TF32_OVERRIDE": _Variable("0", lambda value: value == "0")}

# What undoes each switch, while it is on.
_undo_deterministic = contextlib.ExitStack()
_undo_high_precision = contextlib.ExitStack()


def set_deterministic(enabled: bool = True, *, warn_only: bool = False, threads: int | None = None) -> None:
    """Ask torch and the libraries under it for the same bits on every run. `False` puts back what was there.

    An operation with no deterministic form raises, or with `warn_only` warns. Each rank gets `threads` threads: by
    default `OMP_NUM_THREADS`, or else one, as torchrun gives. Call this before the first use of a GPU.
    """
    _check_flags(enabled=enabled, warn_only=warn_only)
    if not enabled and (warn_only or threads is not None):
        raise ValueError("warn_only and threads have no effect with enabled=False. Leave them out.")
    threads = _default_threads() if threads is None else check_count("threads", threads, 1)
    before, undo = dict(os.environ), _undo_deterministic
    undo.close()
    if not enabled:
        return
    was_on, only_warned = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    undo.callback(torch.use_deterministic_algorithms, was_on, warn_only=only_warned)
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    _set(undo, torch.backends.cudnn, deterministic=True, benchmark=False)
    _set(undo, torch.backends.mkldnn, deterministic=True)
    undo.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(threads)
    variables = _DETERMINISTIC_VARIABLES | (_NPU_VARIABLES if _npu() else {})
    notices = _export(undo, variables)
    changed = [name for name in variables if os.environ[name] != before.get(name)]
    if late := [name for name in changed if _already_read(name)]:
        notices.append(_too_late(late, "set_deterministic"))
    if "PYTHONHASHSEED" in changed:
        notices.append(
            "PYTHONHASHSEED=0 reaches only child processes: in this one, sets of strings still change order from run "
            "to run. If your code depends on that order, export PYTHONHASHSEED=0 before launching."
        )
    for notice in notices:
        warn(notice)


def set_high_precision(enabled: bool = True) -> None:
    """Keep float32 products and 16-bit sums in full float32: no TF32 or bfloat16. `False` puts back what was there."""
    _check_flags(enabled=enabled)
    before, undo = dict(os.environ), _undo_high_precision
    undo.close()
    if not enabled:
        return
    _turn_off_tf32(undo)
    matmul = torch.backends.cuda.matmul
    for name in ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction"):
        undo.callback(setattr, matmul, name, reduction_setting(name, getattr(matmul, name)))
        setattr(matmul, name, reduction_setting(name, False))
    _set(undo, matmul, allow_fp16_accumulation=False)
    cuda = torch.backends.cuda
    undo.callback(cuda.allow_fp16_bf16_reduction_math_sdp, cuda.fp16_bf16_reduction_math_sdp_allowed())
    cuda.allow_fp16_bf16_reduction_math_sdp(False)
    for flags in (getattr(_npu(), name, None) for name in ("matmul", "conv")):
        _set(undo, flags, **{name: False for name in _NPU_PRECISION_FLAGS if hasattr(flags, name)})
    notices = _export(undo, _PRECISION_VARIABLES)
    if late := [name for name in _PRECISION_VARIABLES if os.environ[name] != before.get(name) and _already_read(name)]:
        notices.append(_too_late(late, "set_high_precision"))
    for notice in notices:
        warn(notice)


def _turn_off_tf32(undo: contextlib.ExitStack) -> None:
    """torch has an old and a new set of flags, and reading an old one raises unless the new ones agree with it."""
    precisions = fp32_precisions()
    undo.callback(set_fp32_precisions, precisions)
    with contextlib.suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    try:
        cudnn_allowed = torch.backends.cudnn.allow_tf32
    except RuntimeError:  # the user set only new flags, so the old one has its default
        cudnn_allowed = True
    undo.callback(setattr, torch.backends.cudnn, "allow_tf32", cudnn_allowed)
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    set_fp32_precisions(dict.fromkeys(precisions, "ieee"))


def _npu() -> Any:
    """`torch.npu`, which Ascend's extension adds, if it has a device."""
    npu = getattr(torch, "npu", None)
    return npu if npu is not None and npu.is_available() else None


def _check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name}={value!r} is not a bool. Pass True or False.")


def _default_threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return max(int(asked), 1) if asked.isdecimal() else 1


def _set(undo: contextlib.ExitStack, owner: Any, **values: Any) -> None:
    for name, value in values.items():
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


def _export(undo: contextlib.ExitStack, variables: dict[str, _Variable]) -> list[str]:
    """Set each variable that lacks a value that will do. Returns a notice for each value replaced."""
    notices = []
    for name, variable in variables.items():
        old = os.environ.get(name)
        if old is None:
            undo.callback(os.environ.pop, name, None)
        elif variable.accepts(old):
            continue
        else:
            undo.callback(os.environ.__setitem__, name, old)
            notices.append(f"{name}={old!r} works against this switch, so it is {variable.value!r} while that is on.")
        os.environ[name] = variable.value
    return notices


def _already_read(name: str) -> bool:
    """Whether the library that reads this variable at its start may have started."""
    if name in ("NCCL_ALGO", "HCCL_DETERMINISTIC"):
        library = name.split("_")[0].lower()
        running = torch.cuda.is_initialized() or library == "hccl"
        return running and dist.is_available() and dist.is_initialized() and library in dist.get_backend_config()
    return name in ("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE") and torch.cuda.is_initialized()


def _too_late(names: list[str], switch: str) -> str:
    settings = " ".join(f"{name}={os.environ[name]}" for name in names)
    return (
        f"CUDA or its process group has started already, so {settings} may come too late. "
        f"Call rng.{switch}() earlier, or export that before launching."
    )
