"""On a GPU, Triton and the reference kernels both give the CPU's bits, and never make the host wait."""

import numpy as np
import pytest
import torch
from hypothesis import given

from tests.ops import scenarios, verdicts
from tests.ops.scenarios import FLOATS, SCENARIOS, Case, assert_same_bits, cases, int64s, seeded, table_of, whole_pieces
from zerorng import _ops as ops
from zerorng._ops import backend
from zerorng._ops.rules import RULES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
CUDA = torch.device("cuda")
ADAMW = scenarios.row_for(torch.optim.AdamW, lr=0.1, betas=(0.9, 0.99), weight_decay=0.1)


def check(scenario, case):
    with backend.using("torch"):
        expected = scenario(case)
        assert_same_bits(scenario(case, CUDA), expected)
    assert_same_bits(scenario(case, CUDA), expected)


@pytest.mark.parametrize("scenario", SCENARIOS)
@seeded(100)
@given(case=cases)
def test_small_pieces(scenario, case):
    check(scenario, case)


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_pieces_of_many_tiles(scenario, dtype):
    for seed, values in enumerate(["normal", "wide", "special"] * 3):
        check(scenario, Case(seed, (70_001, 5, 16_384, 33_000, 0, 40_000), dtype, values))


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_every_16_bit_value_and_tie_converts_as_in_torch(dtype):
    scenarios.check_conversions(dtype, CUDA)


def test_verdicts_are_the_hosts():
    verdicts.check_norms(2000, CUDA)
    for rule in RULES:
        for dtype in FLOATS[:3]:
            verdicts.check_steps(rule, dtype, CUDA)


def step(grad):
    """Every kernel in turn, each reading what the one before wrote."""
    numel, device = len(grad), grad.device
    pieces, zero, squares = whole_pieces(numel), int64s([0]), ops.Squares(1, device)
    buffer, shard, param, mean, square, copy = torch.zeros(6, numel, device=device)
    params, grads, masters, *state = (table_of(each, device=device) for each in (param, shard, None, mean, square))
    tables = ops.UpdateTables(params, grads, masters, tuple(state))
    ops.pack(table_of(grad, device=device), pieces, buffer, zero)
    ops.Sums(grads, np.array([True]), squares).add(pieces, buffer, int64s([0, 0]))
    ops.Update(ops.ADAM, tables, np.array([ADAMW]), zero, ops.Scale(2.0, 0.5)).apply(pieces)
    ops.unpack(table_of(copy, device=device), pieces, param, zero)
    ops.sum_squares(table_of(copy, device=device), pieces, squares)
    return [copy, squares.words]


def test_kernels_queue_on_the_current_stream_without_waiting():
    values = [torch.randn(10_000 + 7 * k, generator=torch.Generator().manual_seed(k)) for k in range(8)]
    sources, stream = [value.to(CUDA) for value in values], torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(4):  # Compiling and first allocations may wait, so only the last round counts.
            stream.synchronize()
            torch.cuda._sleep(1_000_000_000)
            results = [step(source.clone()) for source in sources]
        assert not stream.query()
    stream.synchronize()
    for value, result in zip(values, results, strict=True):
        assert_same_bits(result, step(value))


def test_a_piece_of_more_than_2_to_the_31_elements():
    numel = 2**31 + 4099
    if torch.cuda.mem_get_info()[0] < 5 * numel:
        pytest.skip("the GPU has too little free memory")
    source, target = torch.zeros(2, numel, dtype=torch.bfloat16, device=CUDA)
    source[-1], source[2**31] = 3, 4
    squares = ops.Squares(1, CUDA)
    ops.pack(table_of(source, device=CUDA), whole_pieces(numel), target, int64s([0]))
    ops.sum_squares(table_of(target, device=CUDA), whole_pieces(numel), squares)
    assert ops.sqrt_total(squares.totals()[0]) == 5
