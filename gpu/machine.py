"""Getting a checkout ready to run beside an installed torch, and saying what the machine has."""

from __future__ import annotations

import argparse
import importlib.util
import os
import platform
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ROOT / "build" / f"gpu-packages-{sys.implementation.cache_tag}"  # Nothing is installed anywhere else.
_NEEDED = ("numpy", "psutil", "xxhash")


@dataclass(frozen=True)
class Machine:
    """The devices that jobs may use, and when all must have ended."""

    gpus: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them; none for a run on the CPU
    deadline: float

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()


def prepare(description: str | None) -> Machine:
    """Read the command line, get what zerorng needs, and print the machine."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu runs the same jobs at toy size")
    parser.add_argument("--minutes", type=float, default=8, help="the limit for the whole run")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes - 15  # The rest is for ending a job that overruns.
    if importlib.util.find_spec("torch") is None:
        sys.exit(f"{sys.executable} has no torch. Name a Python that has, as in: make gpu-check PYTHON=/path/to/python")
    _install_missing()
    import torch

    count = torch.cuda.device_count() if options.device == "cuda" and torch.cuda.is_available() else 0
    if options.device == "cuda" and not count:
        sys.exit(f"torch {torch.__version__} finds no GPU. To try the same jobs on the CPU, add DEVICE=cpu.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = tuple((visible.split(",") if visible else [str(index) for index in range(count)])[:count])
    devices = f"{count} x {torch.cuda.get_device_name(0)}" if count else "the CPU, at toy size"
    print(f"torch {torch.__version__}, Python {platform.python_version()}, on {devices}", flush=True)
    _build_extension()
    return Machine(gpus, deadline)


def _install_missing() -> None:
    sys.path.append(str(PACKAGES))
    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        print(f"Installing {', '.join(missing)} into {PACKAGES}", flush=True)
        if not _succeeds(["-m", "pip", "install", "--quiet", "--retries=0", f"--target={PACKAGES}", *missing], 60):
            sys.exit(
                f"zerorng needs {', '.join(missing)}. Without a network, name a folder of wheels in PIP_FIND_LINKS."
            )
        importlib.invalidate_caches()


def _build_extension() -> None:
    """A GPU's kernels are Triton's, so the C++ ones are not worth a long wait."""
    sources = max(path.stat().st_mtime for path in (ROOT / "kernels").iterdir())
    if not any(path.stat().st_mtime >= sources for path in (ROOT / "zerorng").glob("_native*.so")):
        print("Building the C++ kernels", flush=True)
        _succeeds(["setup.py", "--quiet", "build_ext", "--inplace"], 90)
        if not any((ROOT / "zerorng").glob("_native*.so")):
            print("They did not build, so tensors on the CPU will use torch's.", flush=True)


def _succeeds(arguments: list[str], limit_s: float) -> bool:
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    try:
        return subprocess.run([sys.executable, *arguments], cwd=ROOT, timeout=limit_s, **quiet).returncode == 0
    except subprocess.TimeoutExpired:
        return False
