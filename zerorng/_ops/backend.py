"""Which implementation of the kernels runs on a device: native, Triton, or the plain-torch reference.

All give the same bits. `ZERORNG_KERNELS=torch|scalar|avx2|avx512|neon` overrides the choice.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import shutil
from collections.abc import Iterator
from types import ModuleType

import torch

from zerorng import _messages
from zerorng._ops.rules import RULES

_VARIABLE = "ZERORNG_KERNELS"
_INTERFACE_VERSION = 4  # Raise it, here and in kernels/module.cpp, when a native function or its arguments change.
_forced: str | None = None


@functools.cache
def extension() -> ModuleType | None:
    """The compiled extension, whatever the choice of kernels; None if it was not built. A stale one raises."""
    try:
        module = importlib.import_module("zerorng._native")
    except ImportError:
        return None
    rules = [(rule.id, rule.name, rule.row_length, rule.state_count) for rule in RULES]
    if not hasattr(module, "built_for") or module.built_for() != (_INTERFACE_VERSION, rules):
        raise ImportError(
            f"zerorng's C++ extension, {module.__file__}, does not match its Python code. Rebuild the extension: "
            "reinstall zerorng, or in a checkout run `python setup.py build_ext --inplace --force`."
        )
    return module


def choices() -> list[str]:
    """The CPU kernels that can run here, fastest last."""
    module = extension()
    return ["torch", *(module.supported_isas() if module else [])]


def _requested() -> str | None:
    name = _forced or os.environ.get(_VARIABLE)
    if name and name not in choices():
        raise ValueError(f"{_VARIABLE}={name} cannot run here: unset it, or choose from {', '.join(choices())}.")
    return name or None


@functools.cache
def native() -> ModuleType | None:
    """The extension if CPU tensors are to use it, else None. The first call warns if it is missing."""
    requested, module = _requested(), extension()
    if requested == "torch":
        return None
    if module is None:
        _messages.warn(
            "zerorng's C++ kernels are not built, so slower plain-torch ones run, with the same results. "
            "Install a C++17 compiler and reinstall zerorng."
        )
        return None
    module.use_isa(requested or choices()[-1])
    return module


@functools.cache
def triton_available() -> bool:
    """Whether CUDA tensors are to use Triton. This imports it, so ask only once a CUDA tensor has arrived."""
    if _requested() == "torch":
        return False
    if obstacle := _triton_obstacle():
        # Once on each host, because one may lack what the others have, and would slow them all.
        _messages.warn(
            f"{obstacle[0]}, so slower plain-torch kernels run on CUDA, with the same results. {obstacle[1]}",
            speaker=os.environ.get("LOCAL_RANK") == "0" or None,
        )
    return obstacle is None


def _triton_obstacle() -> tuple[str, str] | None:
    """Why Triton's first launch would raise, which would be in the middle of a backward pass, and the cure."""
    try:
        triton = importlib.import_module("triton")
    except ImportError:
        return "Triton is missing", "Run `pip install triton`."
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton finds no C compiler ({' or '.join(compilers)})", "Install gcc, or name a compiler in CC."
    if torch.cuda.is_available():
        try:
            triton.runtime.driver.active.get_current_target()  # This builds and loads its driver.
        except Exception as error:
            return f"Triton can't start ({error!r})", "It needs Python's headers, and a TRITON_CACHE_DIR to write to."
    return None


def triton_options() -> dict[str, bool]:
    """What keeps Triton from fusing a multiply with an add, or flushing subnormals. It refuses unknown options."""
    if torch.version.hip:
        return {"enable_fp_fusion": False, "allow_flush_denorm": False}
    known = importlib.import_module("triton.backends.nvidia.compiler").CUDAOptions
    return {name: False for name in ("enable_fp_fusion", "enable_reflect_ftz") if hasattr(known, name)}


def native_available() -> bool:
    """Whether CPU tensors use the extension. Never warns."""
    return extension() is not None and _requested() != "torch"


def describe(device: torch.device) -> str:
    """Which kernels run on `device`, and why."""
    kind, requested = torch.device(device).type, _requested()
    if requested == "torch":
        return f"plain torch (set by {_VARIABLE})"
    if kind == "cuda":
        return f"plain torch ({obstacle[0]})" if (obstacle := _triton_obstacle()) else "Triton"
    if kind != "cpu":
        return f"plain torch (there are no kernels for {kind})"
    if extension() is None:
        return "plain torch (the C++ extension is not built)"
    reason = f"set by {_VARIABLE}" if requested else "the best that this processor runs"
    return f"native {requested or choices()[-1]} ({reason})"


@contextlib.contextmanager
def using(name: str) -> Iterator[None]:
    """Act as if `ZERORNG_KERNELS=name`, for tests and benchmarks."""
    global _forced
    outer, _forced = _forced, name
    try:
        native.cache_clear()
        triton_available.cache_clear()
        native()
        yield
    finally:
        _forced = outer
        native.cache_clear()
        triton_available.cache_clear()
