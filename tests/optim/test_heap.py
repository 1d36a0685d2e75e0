"""When the heap is trimmed, and that trimming frees pages."""

import ctypes

import pytest
import torch

import zerorng
from tests.ranks import on_ranks
from zerorng.optim import _heap

MIB = 2**20


@pytest.mark.parametrize(
    ("mib_by_step", "trimmed_after"),
    [
        ([400, 410, 420, 425, 430, 432, 400, 432], [0]),
        ([400, 410, 420, 425, 441, 410, 420, 425, 430, 441], [0, 4, 9]),
        ([100 * step + 100 for step in range(10)], [0, 4, 8]),
        ([6400, 6400, 6400, 6400, 6449, 6451], [0, 5]),
    ],
    ids=["steady", "holes", "a program that grows", "a large process"],
)
def test_only_growth_past_the_settled_level_trims(mib_by_step, trimmed_after):
    trims, sizes = [], []
    watch = _heap.HeapWatch(lambda: trims.append(len(sizes) - 1), lambda: sizes[-1] * MIB)
    for size in mib_by_step:
        sizes.append(size)
        watch.step_finished()
    assert trims == trimmed_after


@pytest.mark.skipif(_heap.watch() is None, reason="needs glibc")
@on_ranks(1)
def test_a_step_hands_back_holes_in_the_heap():
    weight = torch.ones(3, requires_grad=True)
    optimizer = zerorng.optim.SGD([weight], lr=0.1)
    for _ in range(5):
        weight.sum().backward()
        optimizer.step()
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    blocks = [ctypes.memset(libc.malloc(100_000), 1, 100_000) for _ in range(1000)]
    for block in blocks[::2]:
        libc.free(ctypes.c_void_p(block))
    before = _heap._private_resident_bytes()
    optimizer.step()
    assert before - _heap._private_resident_bytes() > 40 * MIB
