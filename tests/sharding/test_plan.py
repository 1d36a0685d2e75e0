import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from zerorng._ops import BLOCK_NUMEL
from zerorng._sharding.plan import Dealer, plan_chunks, sum_dtype

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
numels = st.lists(st.sampled_from([0, 1, 127, 128, 129]) | st.integers(0, 3000), min_size=1, max_size=8)
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float64])


@seeded
@given(numels, st.integers(1, 9), st.booleans())
def test_slices_tile_each_parameter_cut_between_blocks_and_balance(numels, ranks, whole):
    splits = Dealer(ranks, whole_tensors=whole).deal(numels, [0] * len(numels))
    for numel, split in zip(numels, splits, strict=True):
        bounds = [split.bounds(position) for position in range(ranks)]
        assert [start for start, _ in bounds] + [numel] == [0] + [stop for _, stop in bounds]
        assert all(start % BLOCK_NUMEL == 0 or start == numel for start, _ in bounds)
        assert not whole or split.lengths().max() == numel
    loads = sum(split.lengths() for split in splits)
    assert loads.max() - loads.min() <= (max(numels) if whole else 3 * BLOCK_NUMEL)


@seeded
@given(numels, st.integers(1, 5), st.booleans(), st.integers(8, 3000), st.data())
def test_chunks_carry_every_element_once_to_its_owner_within_the_limit(numels, ranks, whole, per_rank, data):
    limit = per_rank * ranks
    splits = Dealer(ranks, whole_tensors=whole).deal(numels, [0] * len(numels))
    kinds = [data.draw(dtypes) for _ in numels]
    order = data.draw(st.permutations(range(len(numels))))
    seen, ended = [np.zeros(numel, dtype=int) for numel in numels], []
    for chunk in plan_chunks([(index, splits[index], kinds[index]) for index in order], limit):
        assert chunk.widths.max() * ranks * sum_dtype(chunk.dtype).itemsize <= limit
        filled = np.zeros(ranks, dtype=int)
        for index, start, numel, lane, offset in chunk.pieces:
            low, high = splits[index].bounds(lane)
            assert low <= start < start + numel <= high
            assert kinds[index] == chunk.dtype and index not in ended and offset == filled[lane]
            assert chunk.splits_blocks or start % BLOCK_NUMEL == 0
            filled[lane] += numel
            seen[index][start : start + numel] += 1
        assert filled.tolist() == chunk.widths.tolist()
        ended += [span.index for span in chunk.spans if span.is_last]
    assert all((counts == 1).all() for counts in seen)
    assert sorted(ended) == sorted(order)


def test_small_tensors_that_alternate_in_size_still_balance():
    splits = Dealer(2, whole_tensors=False).deal([128, 8] * 100, [0] * 200)
    assert sum(split.lengths() for split in splits).tolist() == [6800, 6800]


def test_a_limit_below_one_element_a_rank_says_what_is_needed():
    (split,) = Dealer(3, whole_tensors=False).deal([10], [0])
    with pytest.raises(ValueError, match="max_chunk_bytes=8 is too small: 3 ranks need at least 12 bytes"):
        plan_chunks([(0, split, torch.float32)], 8)
