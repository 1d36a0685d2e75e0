"""The formats of compact state, and Adam on them beside Adam in FP32 where such formats are known to fail."""

import numpy as np
import pytest
import torch

import zerorng
from zerorng._ops import compact

HALVES, RESTS = (torch.bfloat16, torch.float16), (torch.int16, torch.int8)


def numbers(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def noise(numel, key=1):
    return compact.noise(torch.tensor([key]), 0, 0, numel)


@pytest.mark.parametrize("is_signed", [True, False])
def test_every_code_is_a_bfloat16_that_encodes_to_the_same_code(is_signed):
    spreads = torch.tensor([0.1, 3.0, 30.0]).repeat(100)[:, None]
    values = (
        numbers(0, 300, 128) * (numbers(1, 300, 128) * spreads + numbers(2, 300, 1) * 40).clamp(max=120).exp2()
    ).view(-1)[:-5]
    codes, bases = compact.encode(values, is_signed, noise(len(values))[0])
    again = compact.encode(compact.decode(codes, bases, is_signed).bfloat16().float(), is_signed)
    assert torch.equal(again[0], codes) and torch.equal(again[1], bases)
    assert len(codes.unique()) == (255 if is_signed else 256)


@pytest.mark.parametrize("value", [1.0, 1.001, -1.06, 1.999, 3e-30])
def test_rounding_is_right_on_average(value):
    values = torch.full((2**18,), value)
    for random in noise(len(values)):
        coded = compact.decode(*compact.encode(values, True, random), True)
        assert coded.double().mean() == pytest.approx(value, rel=4e-4, abs=0)
        assert compact.to_bfloat16(values, random).double().mean() == pytest.approx(value, rel=3e-5, abs=0)


@pytest.mark.parametrize("rest", RESTS)
@pytest.mark.parametrize("half", HALVES)
def test_a_weight_and_its_remainder_hold_a_master_and_no_tie_biases_it(half, rest):
    lacking = 16 if half == torch.bfloat16 else 13
    unit = 1 << max(lacking - 8 * rest.itemsize, 0)
    bits = torch.tensor(-0.75).view(torch.int32) + torch.arange(2 << lacking, dtype=torch.int32).repeat(8)
    rounded = compact.round_master(bits.view(torch.float32), half, rest, noise(len(bits)))
    assert torch.equal(compact.with_remainder(rounded.to(half), compact.remainder_of(rounded, half, rest)), rounded)
    errors = (rounded.view(torch.int32) - bits).double()
    assert errors.abs().max() < 2 * unit and errors.mean().abs() < 0.01 * unit
    assert unit > 1 or errors.count_nonzero() == 16


@pytest.mark.parametrize("rest", RESTS)
@pytest.mark.parametrize("half", HALVES)
def test_no_remainder_changes_any_weight_that_a_program_writes(half, rest):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(half)
    every, most = every[~every.isnan()], torch.iinfo(rest).max
    for remainder in (-most, -1, 0, 1, most):
        master = compact.with_remainder(every, torch.full_like(every, remainder, dtype=rest))
        assert torch.equal(master.to(half).view(torch.int16), every.view(torch.int16))


def test_noise_differs_by_key_parameter_and_element_but_not_by_cut():
    whole = torch.stack(compact.noise(torch.tensor([7]), 3, 0, 4096))
    assert torch.equal(whole[:, 1000:], torch.stack(compact.noise(torch.tensor([7]), 3, 1000, 3096)))
    others = [torch.stack(compact.noise(torch.tensor([key]), index, 0, 4096)) for key, index in ((8, 3), (7, 4))]
    correlations = np.corrcoef(torch.cat([whole, *others, whole.roll(1, 1)]).numpy())
    assert np.abs(correlations - np.eye(8)).max() < 0.06


def trained(gradient_at, steps, bits, dtype=torch.float32, lr=1e-3, start=0.0):
    """The weights' moves, the largest of any step, and the root of the second moment."""
    weight, largest = torch.nn.Parameter(torch.full((256, 32), start, dtype=dtype)), 0.0
    optimizer = zerorng.optim.Adam([weight], lr, eps=1e-30, state_bits=bits)
    for step in range(steps):
        before = weight.detach().clone()
        weight.backward(gradient_at(step).to(dtype))
        optimizer.step(), optimizer.zero_grad()
        largest = max(largest, (weight - before).abs().max().item())
    state = optimizer.state_dict()["state"][0]
    return state.get("master", weight.detach()) - start, largest, state["exp_avg_sq"].float().sqrt()


def falling(step):
    return (numbers(step, 256, 32) + 0.3) * (1 if step < 100 else 0.1)


def tiny(step):
    return (numbers(step, 256, 32) + 0.3) * 1e-15


def with_outliers(step):
    gradient = numbers(step, 256, 32) + 0.3
    gradient[::4, 5] *= 1e5 if step % 50 == 10 else 1e3
    return gradient


def rare_rows(step):
    """One row in each block is used at every step, and the other three at every hundredth."""
    rows = torch.arange(256)
    return (numbers(step, 256, 32) + 0.3) * ((rows % 4 == 0) | ((rows + step) % 100 == 0))[:, None]


@pytest.mark.parametrize(
    ("gradient_at", "steps"), [(falling, 700), (tiny, 300), (with_outliers, 300), (rare_rows, 500)]
)
def test_adam_moves_as_it_does_in_fp32(gradient_at, steps):
    moves, largest, roots = trained(gradient_at, steps, 32)
    for bits, bias, spread in ((16, 0.003, 0.03), (8, 0.04, 0.15)):
        its_moves, its_largest, its_roots = trained(gradient_at, steps, bits)
        assert (its_roots / roots).square().mean() == pytest.approx(1, abs=0.005)
        assert (its_roots / roots).median() == pytest.approx(1, abs=bias)
        assert (its_moves * moves).sum() / moves.square().sum() == pytest.approx(1, abs=bias)
        assert (its_moves - moves).norm() / moves.norm() < spread
        assert its_largest < 1.5 * largest


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize(("dtype", "lr"), [(torch.bfloat16, 1e-5), (torch.float16, 1e-6)])
def test_updates_far_below_a_weights_spacing_add_up_across_ties(dtype, lr, bits):
    moves, *_ = trained(lambda _: torch.ones(256, 32), 700, bits, dtype, lr, start=1.5)
    assert moves.mean() == pytest.approx(-700 * lr, rel=0.06)
    assert moves.std() < 0.15 * 700 * lr
