"""What each kernel computes, against torch.optim and exact arithmetic, on the reference and the best native code."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.scenarios import CPU, FLOATS, assert_same_bits, int64s, seeded, table_of, whole_pieces
from zerorng import _ops as ops
from zerorng._ops.rules import RULES

pytestmark = pytest.mark.usefixtures("each_backend")
ZERO = int64s([0])


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype)


def test_pack_and_unpack_follow_segments_offsets_and_origins():
    table = table_of(None, None)
    table.put(0, torch.tensor([[1.0, 2.0], [3.0, 4.0]]), origin=10)
    pieces, segments = int64s([(0, 11, 2, 0, 1), (1, 0, 1, 1, 0), (0, 13, 1, 2, 0)]), int64s([2, 0, -1])
    buffer = torch.full((6,), 9.0)
    ops.pack(table, pieces, buffer, segments)
    assert_same_bits([buffer], [torch.tensor([-0.0, 9, 9, 2, 3, 9])])
    ops.unpack(table, pieces, buffer * 10, segments)
    assert table.tensors[0].tolist() == [[1, 20], [30, 4]]


@pytest.mark.parametrize("fresh", [False, True])
def test_ordered_sum_adds_in_the_order_given(fresh):
    rows, own, shard = randn(2, 300), randn(300, seed=1, dtype=torch.bfloat16), randn(300, seed=2)
    expected = ((rows[1] if fresh else shard + rows[1]) + own.float()) + rows[0]
    if fresh:
        shard.fill_(math.nan)
    fused, separate = ops.Squares(1, CPU), ops.Squares(1, CPU)
    starts = int64s([300, -1, 0])
    ops.Sums(table_of(shard), np.array([fresh]), fused).add(whole_pieces(300), rows, starts, table_of(own))
    assert_same_bits([shard], [expected])
    ops.sum_squares(table_of(expected), whole_pieces(300), separate)
    assert fused.totals() == separate.totals() != [0]


def total_of(values, cuts=()):
    squares, edges = ops.Squares(1, CPU), [0, *cuts, len(values)]
    pieces = int64s([(0, edges[k], edges[k + 1] - edges[k], 0, 0) for k in range(len(edges) - 1)])
    ops.sum_squares(table_of(values), pieces, squares)
    return squares.totals()[0]


def block_sum(block):
    sums = [value * value for value in block] + [0.0] * (ops.BLOCK_NUMEL - len(block))
    while half := len(sums) // 2:
        sums = [a + b for a, b in zip(sums[:half], sums[half:], strict=True)]
    return sums[0]


@seeded(40)
@given(st.lists(st.integers(-545, 505), min_size=1, max_size=6), st.integers(0, 127), st.integers(0, 5))
def test_block_sums_are_added_exactly_wherever_the_cut(exponents, short, cut):
    blocks = [randn(128, seed=k, dtype=torch.float64) * 2.0**exponent for k, exponent in enumerate(exponents)]
    values = torch.cat(blocks)[short:]
    exact = sum(Fraction(block_sum(block.tolist())) for block in values.split(128)) * 2**1074
    assert total_of(values) == total_of(values, [cut % len(blocks) * 128]) == exact


@pytest.mark.parametrize("scale", [1e-44, 1e-3, 1.0, 3e38])
def test_the_norm_neither_overflows_nor_underflows(scale):
    values = randn(1000).clamp(-1, 1) * scale
    assert ops.sqrt_total(total_of(values)) == pytest.approx(math.hypot(*values.tolist()), rel=1e-15, abs=0)


def test_totals_by_row_with_infinities_and_nans():
    tensors = [torch.tensor([3.0, 4.0]), torch.tensor([-math.inf]), torch.zeros(200), torch.ones(1)]
    tensors[2][0], tensors[2][199] = math.inf, math.nan
    squares = ops.Squares(4, CPU)
    ops.sum_squares(table_of(*tensors), whole_pieces(2, 1, 200, 1), squares, int64s([2, 1, 0, -1]))
    nan, inf, finite, empty = squares.totals()
    assert math.isnan(nan) and (inf, finite, empty) == (math.inf, 25 << 1074, 0)
    assert [ops.sqrt_total(total) for total in (inf, finite, empty, 1 << 3000)] == [math.inf, 5, 0, 2.0**963]
    assert ops.add_totals(finite, finite) == 50 << 1074
    assert ops.add_totals(finite, inf) == ops.add_totals(inf, finite) == math.inf
    assert all(math.isnan(ops.add_totals(a, b)) for a, b in [(nan, inf), (inf, nan), (finite, nan)])
    squares.clear()
    assert squares.totals() == [0, 0, 0, 0]


class Fused:
    """The fused update of one parameter, configured by a torch optimizer's defaults."""

    def __init__(self, param, optimizer_class, **options):
        self.options, self.steps = optimizer_class([torch.zeros(1)], **options).defaults, 0
        self.rule = ops.rule_for(optimizer_class)
        self.master = param.to(torch.promote_types(param.dtype, torch.float32))
        start = 0 if self.rule.counts_steps else math.nan  # SGD must ignore what its buffer starts with.
        self.state = {key: torch.full_like(self.master, start) for key in self.rule.state_keys(self.options)}
        unused = [None] * (self.rule.state_count - len(self.state))
        master = None if self.master is param else self.master
        state = tuple(map(table_of, [*self.state.values(), *unused]))
        self.tables = ops.UpdateTables(table_of(param), table_of(None), table_of(master), state)

    def step(self, grad, divisor=1.0, clip=1.0):
        self.steps += 1
        row = self.rule.coefficients(self.options, self.steps)
        assert self.rule.covers(self.options) and self.rule.state_used(row) == len(self.state)
        self.tables.grads.put(0, given_grad := grad.clone())
        update = ops.Update(self.rule, self.tables, np.array([row]), ZERO, ops.Scale(divisor, clip))
        update.apply(whole_pieces(len(grad)))
        assert_same_bits([given_grad], [grad])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("optimizer_class", "options"),
    [
        (torch.optim.AdamW, {"weight_decay": 0.1}),
        (torch.optim.AdamW, {"betas": (0.0, 0.0), "eps": 0.1, "maximize": True}),
        (torch.optim.Adam, {"betas": (0.4, 0.95), "weight_decay": 0.1, "maximize": True}),
        (torch.optim.SGD, {}),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1, "maximize": True}),
        (torch.optim.SGD, {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    ],
)
def test_update_is_torch_optims(optimizer_class, options, dtype):
    param = randn(301, dtype=dtype)
    fused = Fused(param, optimizer_class, lr=0.05, **options)
    reference = fused.master.clone()
    optimizer, eps = optimizer_class([reference], lr=0.05, **options), torch.finfo(reference.dtype).eps
    for step in range(1, 7):
        grad = randn(301, seed=step, dtype=reference.dtype)
        reference.grad = grad / 3 * 0.7
        optimizer.step()
        fused.step(grad, 3.0, 0.7)
        torch.testing.assert_close(fused.master, reference, rtol=4 * eps, atol=4 * eps)
        assert_same_bits([param], [fused.master.to(dtype)])
    expected = {key: value for key, value in optimizer.state[reference].items() if value is not None}
    assert (expected.pop("step", None) is not None) == fused.rule.counts_steps
    torch.testing.assert_close(fused.state, expected, rtol=4 * eps, atol=4 * eps)


def test_a_rule_serves_exactly_its_classes():
    assert [rule.id for rule in RULES] == list(range(len(RULES)))
    assert all(ops.rule_for(served) is rule for rule in RULES for served in rule.optimizers)
    assert ops.rule_for(type("Subclass", (torch.optim.SGD,), {})) is ops.rule_for(torch.optim.LBFGS) is None


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("optimizer_class", [served for rule in RULES for served in rule.optimizers])
def test_a_learning_rate_of_zero_changes_no_bit(optimizer_class, dtype):
    param = torch.tensor([-0.0, 0.0, 1 + 2**-20, math.inf, -3.0] * 9, dtype=dtype)
    before = param.clone()
    Fused(param, optimizer_class, lr=0, weight_decay=0.1).step(randn(45).to(torch.promote_types(dtype, torch.float32)))
    assert_same_bits([param], [before])


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_a_write_to_a_16_bit_parameter_replaces_only_those_masters(dtype):
    param = torch.ones(37, dtype=dtype)
    fused = Fused(param, torch.optim.SGD, lr=1)
    fused.step(torch.full((37,), 2.0**-20))
    param[::3] = 5
    fused.step(torch.full((37,), 2.0**-20))
    assert fused.master.tolist() == [1 - 2**-19 if k % 3 else 5 - 2**-20 for k in range(37)]
