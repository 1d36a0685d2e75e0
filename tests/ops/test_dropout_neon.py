"""The NEON dropout, cross-compiled and run under an emulator. On an Arm machine, test_dropout.py covers it."""

import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from tests.ops.test_dropout import DTYPES, KEY, assert_same, by_the_definition, every_value
from zerorng._ops import tables
from zerorng._ops.dropout import Mask

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason=f"{COMPILER} or {EMULATOR} is missing"
)

# Reads a request and a matrix, and writes the result.
DRIVER = """
#include <cstdio>
#include "philox.h"
using namespace zerorng;
int main() {
    struct { Dtype dtype; int64_t rows, run, first, row_stride; philox::Mask mask; } r;
    if (active_isa() != Isa::neon || std::fread(&r, sizeof r, 1, stdin) != 1) return 1;
    std::vector<char> in(r.rows * r.run * itemsize(r.dtype)), out(in.size());
    if (std::fread(in.data(), in.size(), 1, stdin) != 1) return 1;
    const philox::Job job{{out.data(), r.dtype}, {in.data(), r.dtype}, r.run, r.first, r.row_stride, r.mask};
    philox::drop(job, 0, r.rows * r.run);
    return std::fwrite(out.data(), out.size(), 1, stdout) != 1;
}
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path, kernels = tmp_path_factory.mktemp("neon") / "dropout", Path(__file__).parents[2] / "kernels"
    flags = ["-std=c++17", "-O3", "-ffp-contract=off", "-fno-strict-aliasing", "-static", f"-I{kernels}"]
    subprocess.run([COMPILER, *flags, "-x", "c++", "-", "-o", path], input=DRIVER, text=True, check=True)
    return path


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "run", "start"), [(1, 2**16, 0), (31, 203, 2**34 - 77), (9, 1, 2)])
def test_neon_follows_the_definition(program, dtype, rows, run, start):
    x, mask, width = every_value(dtype).roll(20_000)[: rows * run].view(rows, run), Mask.of(KEY, 1 / 3), start + run + 1
    request = struct.pack("<5q5If", tables.DTYPES.index(dtype), rows, run, start, width, *KEY, *mask[1:])
    reply = subprocess.check_output([EMULATOR, program], input=request + x.view(torch.uint8).numpy().tobytes())
    found = torch.frombuffer(bytearray(reply), dtype=dtype).view(rows, run)
    assert_same(found, by_the_definition(x, KEY, 1 / 3, [0, start], [rows, width]))
