"""Builds kernels/ into the optional extension zerorng._native. Everything else is in pyproject.toml."""

import os
import shutil
import sys
from glob import glob
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# No fused multiply-add and no fast math: every instruction set must round exactly as the reference kernels do.
FLAGS = ["-std=c++17", "-O3", "-g0", "-fno-fast-math", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
EXTRA_FLAGS = os.environ.get("ZERORNG_CXXFLAGS", "").split()  # For .ci/sanitize. Unlike CXXFLAGS, they come last.
# One build serves Python 3.11 and all later ones. The stable ABI of 3.10 has no buffers, so that gets its own.
IS_STABLE_ABI = sys.version_info >= (3, 11)


class AtomicBuild(build_ext):
    """Renames the library into place, because overwriting it would crash any job that has it loaded."""

    def copy_file(self, infile: Any, outfile: Any, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
        partial = f"{outfile}.{os.getpid()}.so"
        shutil.copy(infile, partial)
        os.replace(partial, outfile)
        return outfile, True


native = Extension(
    "zerorng._native",
    sources=sorted(glob("kernels/*.cpp")),
    depends=sorted(glob("kernels/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if IS_STABLE_ABI else [],
    extra_compile_args=[*FLAGS, "-fvisibility=hidden", "-pthread", *EXTRA_FLAGS],
    extra_link_args=["-pthread", *EXTRA_FLAGS],
    language="c++",
    py_limited_api=IS_STABLE_ABI,
    optional=True,  # Without a compiler the install succeeds, and the plain-torch reference kernels run.
)

options = {"bdist_wheel": {"py_limited_api": "cp311"}} if IS_STABLE_ABI else {}
setup(ext_modules=[native], cmdclass={"build_ext": AtomicBuild}, options=options)
