"""Under qemu the NEON build gives the bits of this machine's build, which test_native.py ties to the reference."""

import collections
import runpy
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from zerorng._ops.rules import RULES

ROOT = Path(__file__).parents[2]
CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


@pytest.mark.skipif(not all(map(shutil.which, ["g++", CROSS_COMPILER, EMULATOR])), reason="needs qemu and a cross g++")
def test_neon_gives_the_same_bits(tmp_path):
    with mock.patch("setuptools.setup"):
        flags = runpy.run_path(str(ROOT / "setup.py"))["FLAGS"]
    source = [Path(__file__).with_name("digests.cpp"), "-I", ROOT / "kernels"]
    builds = [
        subprocess.Popen(["g++", *flags, "-O0", *source, "-o", tmp_path / "host"]),
        subprocess.Popen([CROSS_COMPILER, *flags, *source, "-static", "-o", tmp_path / "arm"]),
    ]
    assert [build.wait() for build in builds] == [0, 0]

    def digests(*command):
        by_isa = collections.defaultdict(dict)
        for line in subprocess.check_output(command, text=True).splitlines():
            isa, kernel, digest = line.split()
            by_isa[isa][kernel] = digest
        return by_isa

    expected, arm = digests(tmp_path / "host")["scalar"], digests(EMULATOR, tmp_path / "arm")
    assert len(set(expected.values())) == (3 + len(RULES)) * 4 * 2 + len(RULES) * 3 * 2  # The latter are compact.
    assert arm == {"scalar": expected, "neon": expected}
