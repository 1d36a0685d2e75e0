"""Every CPU kernel follows the mask's definition, and the masks are statistically sound."""

import itertools

import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from zerorng._ops import backend, philox
from zerorng._ops.dropout import dropout

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
KEY = [0xA4093822, 0x299F31D0, 0x13198A2E, 0xF3707344]
kernels = pytest.mark.parametrize("kernel", backend.choices())


def by_the_definition(x, key, p, starts, full_shape):
    """One Philox block for each element, with none of the kernels' cutting into runs."""
    positions = torch.zeros((), dtype=torch.int64)
    for length, start, full_length in zip(x.shape, starts, full_shape, strict=True):
        positions = positions[..., None] * full_length + start + torch.arange(length)
    words = philox.blocks(key, positions // 4).gather(-1, positions[..., None] % 4)[..., 0]
    scale = 1 / (1 - p) if p < 1 else 0.0
    return (x.float() * torch.where(words >= round(p * 2**32), scale, 0.0)).to(x.dtype)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found.signbit() | found.isnan(), expected.signbit() | expected.isnan())


@st.composite
def boxes(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=3)) + draw(st.lists(st.integers(1, 300), max_size=1))
    starts = [draw(st.sampled_from([0, 0, 1, 4, 7])) for _ in shape]
    return (
        shape,
        starts,
        [n + start + draw(st.sampled_from([0, 0, 1, 4])) for n, start in zip(shape, starts, strict=True)],
    )


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    box=boxes(),
    dtype=st.sampled_from(DTYPES),
    p=st.floats(0.05, 0.95) | st.sampled_from([1e-12, 1.0]),
    key=st.lists(st.integers(0, 2**32 - 1), min_size=4, max_size=4),
)
def test_any_box_follows_the_definition(box, dtype, p, key):
    shape, starts, full_shape = box
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    expected = by_the_definition(x, key, p, starts, full_shape)
    for kernel in backend.choices():
        with backend.using(kernel):
            assert_same(dropout(x, key, p, starts, full_shape), expected)


@kernels
@pytest.mark.parametrize("start", [2**31 - 77, 2**32 - 77, 2**34 - 77, 2**34 - 4, 2**61 + 1])
def test_positions_past_32_bits_carry(kernel, start):
    arguments = torch.ones(2, 500), KEY, 0.5, [0, start], [2, start + 501]
    with backend.using(kernel):
        assert_same(dropout(*arguments), by_the_definition(*arguments))


@kernels
def test_the_threshold_is_exact_on_the_published_zero_block(kernel):
    with backend.using(kernel):
        for position, word in enumerate([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]):
            assert dropout(torch.ones(4), [0] * 4, word / 2**32, [0], [4])[position] > 0
            assert dropout(torch.ones(4), [0] * 4, (word + 1) / 2**32, [0], [4])[position] == 0


def every_value(dtype):
    """All 65,536 values of a 16-bit dtype, or as many random bit patterns of float32."""
    if dtype == torch.float32:
        generator = torch.Generator().manual_seed(0)
        return torch.randint(-(2**31), 2**31, (2**16,), dtype=torch.int32, generator=generator).view(dtype)
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


@kernels
@pytest.mark.parametrize("dtype", DTYPES)
def test_subnormals_overflow_ties_and_nans_round_as_in_torch(kernel, dtype):
    arguments = every_value(dtype), KEY, 1 / 3, [0], [2**16]  # a scale of 1.5 makes many ties
    with backend.using(kernel):
        assert_same(dropout(*arguments), by_the_definition(*arguments))


@kernels
@pytest.mark.parametrize("shape", [(3, 270_001), (900, 901)])
def test_threads_and_pieces_change_nothing(kernel, shape, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    arguments = torch.ones(shape), KEY, 0.5, [0, 3], [shape[0], shape[1] + 6]
    with backend.using(kernel):
        assert torch.equal(dropout(*arguments), by_the_definition(*arguments))


def kept(key, p, numel=1 << 20):
    return dropout(torch.ones(numel), key, p, [0], [numel]) != 0


@pytest.mark.parametrize("p", [1e-4, 0.1, 0.5, 0.999])
def test_the_rate_is_p(p):
    mask = kept(KEY, p)
    assert scipy.stats.binomtest(int((~mask).sum()), len(mask), p).pvalue > 1e-3


def test_patterns_of_eight_neighbours_are_uniform():
    patterns = (kept(KEY, 0.5).view(-1, 8) * 2 ** torch.arange(8)).sum(1)
    assert scipy.stats.chisquare(patterns.bincount(minlength=256)).pvalue > 1e-3


def test_keys_one_bit_apart_give_independent_masks():
    keys = [[0] * 4] + [[bit * (i == word) for i in range(4)] for word in range(4) for bit in (1, 2**31)]
    pairs = list(itertools.combinations([kept(key, 0.5, 1 << 18) for key in keys], 2))
    for first, second in pairs:
        assert scipy.stats.binomtest(int((first == second).sum()), len(first)).pvalue > 1e-3 / len(pairs)
