"""Compiling the simulated device, once for each state of its source and each build of torch and Python."""

import fcntl
import functools
import hashlib
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

SOURCES = Path(__file__).parent / "native"
CACHE = Path(__file__).parent / ".cache"
_LIMIT_S = 280


@functools.cache
def library():
    """The path of the compiled module. Several processes may ask at once: one compiles, and the others wait."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the simulated device needs Linux and g++")
    command = _command()
    sources = [path.read_bytes() for path in sorted(SOURCES.rglob("*")) if path.is_file()]
    key = hashlib.sha256(repr([command, sources, torch.version.git_version, sys.version]).encode()).hexdigest()[:16]
    path = CACHE / f"torch-{torch.__version__}-{key}.so"
    CACHE.mkdir(exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            unfinished = path.with_suffix(".unfinished")
            done = subprocess.run(
                [*command, "-o", unfinished], cwd=SOURCES, capture_output=True, text=True, timeout=_LIMIT_S
            )
            assert done.returncode == 0, f"The simulated device does not compile:\n{done.stderr}"
            unfinished.rename(path)
    return path


def _command():
    torch_folder = Path(torch.__file__).parent
    # conda keeps pybind11's headers in the environment's own folder.
    headers = [torch_folder / "include", sysconfig.get_path("include"), Path(sys.base_prefix, "include")]
    # The pybind11 of torch 2.8 shares types only with modules that claim the ABI of torch's own compiler.
    abi = getattr(torch._C, "_PYBIND11_BUILD_ABI", None)
    return [
        *["g++", "-std=c++20", "-O0", "-shared", "-fPIC", "-fvisibility=hidden", "-Wall", "module.cpp"],
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *([f'-DPYBIND11_BUILD_ABI="{abi}"'] if abi else []),
        *[f"-isystem{folder}" for folder in headers],
        *[f"-L{torch_folder / 'lib'}", "-lc10", "-ltorch_cpu"],
    ]
