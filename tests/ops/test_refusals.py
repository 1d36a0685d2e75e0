"""A wrong call raises, in the same words on every backend, before anything is written."""

import copy
import pickle
import weakref

import numpy as np
import pytest
import torch

from tests.ops.scenarios import CPU, UNSCALED, int64s, row_for, table_of, whole_pieces
from zerorng import _ops as ops

pytestmark = pytest.mark.usefixtures("each_backend")
ZERO, HUGE = int64s([0]), 2**63 - 1
ADAM = row_for(torch.optim.AdamW, lr=1)


def ordered_sum(shards, pieces, buffer, row_starts, fresh, own=None):
    ops.Sums(shards, fresh, None).add(pieces, buffer, row_starts, own)


@pytest.mark.parametrize("kernel", [ops.pack, ops.unpack, ordered_sum])
@pytest.mark.parametrize(
    ("piece", "message"),
    [
        ((1, 4, 1, 0, 0), "has no entry 1: it has 1"),
        ((-1, 4, 1, 0, 0), "has no entry -1"),
        ((0, 3, 1, 0, 0), "which holds 8 at 4"),
        ((0, 11, 2, 0, 0), "which holds 8 at 4"),
        ((0, HUGE, 2, 0, 0), "which holds 8 at 4"),
        ((0, -HUGE - 1, 2, 0, 0), "which holds 8 at 4"),
        ((0, 4, -1, 0, 0), "outside the buffer"),
        ((0, 4, HUGE, 0, 1), "outside the buffer"),
        ((0, 4, 2, 0, 7), "outside the buffer, which holds 10"),
        ((0, 4, 2, 0, -1), "outside the buffer"),
        ((0, 4, 2, 0, HUGE), "outside the buffer"),
    ],
)
def test_a_piece_out_of_bounds(kernel, piece, message):
    table, buffer = table_of(None), torch.ones(10)
    table.put(0, torch.zeros(8), origin=4)
    fresh = [np.array([True])] if kernel is ordered_sum else []
    with pytest.raises(ValueError, match=message):
        kernel(table, int64s([(0, 4, 2, 0, 0), piece]), buffer, int64s([2]), *fresh)
    assert buffer.all() and not table.tensors[0].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"params": None}, r"params\[1\] holds nothing"),
        ({"grads": None}, r"grads\[1\] holds nothing where float32 is needed"),
        ({"grads": torch.ones(4).half()}, r"grads\[1\] holds float16 where float32"),
        ({"params": torch.ones(4).bfloat16()}, r"masters\[1\] holds nothing"),
        ({"params": torch.ones(4).double()}, "holds float32 where float64"),
        ({"mean": torch.ones(3)}, r"outside state\[0\]\[1\]"),
        ({"square": None}, r"state\[1\]\[1\] holds nothing"),
        ({"row_of": int64s([0])}, "row_of has no entry 1"),
        ({"row_of": int64s([0, 1])}, "coefficients has no entry 1"),
        ({"row_of": np.zeros(2, dtype=np.int32)}, "row_of must be a C-contiguous int64"),
        ({"rule": ops.SGD, "state": ["mean"]}, "coefficients must be"),
        ({"state": ["mean"]}, "adam takes 2 state tables, not 1"),
    ],
)
def test_a_wrong_update(change, message):
    names = ("params", "grads", *change.get("state", ["mean", "square"]))
    params, grads, *state = (table_of(torch.ones(4), change.get(name, torch.ones(4))) for name in names)
    tables = ops.UpdateTables(params, grads, table_of(None, None), tuple(state))
    row_of = change.get("row_of", int64s([0, 0]))
    with pytest.raises(ValueError, match=message):
        ops.Update(change.get("rule", ops.ADAM), tables, np.array([ADAM]), row_of, UNSCALED).apply(whole_pieces(4, 4))
    assert tables.params.tensors[0].tolist() == [1, 1, 1, 1]


def test_other_wrong_calls():
    table, pieces, buffer, fresh = table_of(torch.ones(4)), whole_pieces(4), torch.ones(4), np.array([False])
    squares, elsewhere = ops.Squares(1, CPU), ops.TensorTable(1, torch.device("meta"))
    for message, kernel, *arguments in [
        ("holds float32 where float16", ops.pack, table, pieces, buffer.half(), ZERO),
        ("holds float16 where float32", ops.unpack, table_of(buffer.half()), pieces, buffer, ZERO),
        ("segment_starts has no entry 0", ops.pack, table, pieces, buffer, int64s([])),
        ("pieces must be", ops.pack, table, pieces[:, :4], buffer, ZERO),
        ("pieces must be", ops.pack, table, whole_pieces(4, 4, 4)[::2], buffer, ZERO),
        ("must be a numpy array, not a list", ops.pack, table, pieces, buffer, [0]),
        ("holds float32 where float64", ordered_sum, table, pieces, buffer.double(), ZERO, fresh),
        (r"shards\[0\] holds nothing", ordered_sum, table_of(None), pieces, buffer, ZERO, fresh),
        ("fresh has no entry 0", ordered_sum, table, pieces, buffer, ZERO, fresh[:0]),
        (r"outside own\[0\]", ordered_sum, table, pieces, buffer, int64s([-1]), fresh, table_of(buffer[:3])),
        ("both cpu and meta", ordered_sum, table, pieces, buffer, ZERO, fresh, elsewhere),
        ("start on a block, not at 1", ops.sum_squares, table, int64s([(0, 1, 2, 0, 0)]), squares),
        ("squares has no entry 1", ops.sum_squares, table, pieces, squares, int64s([1])),
        ("not torch.int64", table.put, 0, torch.ones(4, dtype=torch.int64)),
        ("contiguous", table.put, 0, torch.ones(2, 2).t()),
        ("dense", table.put, 0, buffer.to_sparse()),
        ("is on meta", table.put, 0, buffer.to("meta")),
        ("cannot grow to 0", table.grow, 0),
    ]:
        with pytest.raises(ValueError, match=message):
            kernel(*arguments)
    assert table.tensors[0].tolist() == buffer.tolist() == [1, 1, 1, 1] and squares.totals() == [0]


def packed(table, index=0):
    buffer = torch.empty(4)
    ops.pack(table, int64s([(index, 0, 4, 0, 0)]), buffer, ZERO)
    return buffer.tolist()


def test_a_slot_keeps_its_memory_until_it_is_dropped():
    param = torch.nn.Parameter(torch.ones(4))
    table, storage = table_of(param), weakref.ref(param.untyped_storage())
    param.data = torch.zeros(4)
    table.grow(3)
    table.put(2, param)
    assert storage() is not None and packed(table) == [1] * 4 and packed(table, 2) == [0] * 4
    table.drop(0)
    assert storage() is None and packed(table) == [0] * 4


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda table: pickle.loads(pickle.dumps(table))])
def test_a_copied_table_reads_its_own_tensors(duplicate):
    table = table_of(torch.ones(4))
    other = duplicate(table)
    other.tensors[0].fill_(2)
    assert packed(table) == [1] * 4 and packed(other) == [2] * 4
