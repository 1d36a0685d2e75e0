import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.shapes import llama_3_8b
from zerorng._ops import BLOCK_NUMEL
from zerorng._plan.chunks import plan_chunks, sum_dtype
from zerorng._plan.partition import assign
from zerorng._plan.relay import plan_rounds

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
numels = st.lists(st.sampled_from([0, 1, 127, 128, 129]) | st.integers(0, 3000), min_size=1, max_size=8)
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float64])


@seeded
@given(numels, st.integers(1, 9), st.booleans())
def test_shards_tile_each_parameter_cut_between_blocks_and_balance(numels, ranks, whole):
    partitions = assign([(numel, 0) for numel in numels], ranks, whole_tensors=whole)
    for numel, partition in zip(numels, partitions, strict=True):
        bounds = [partition.bounds(group_rank) for group_rank in range(ranks)]
        assert [start for start, _ in bounds] + [numel] == [0] + [stop for _, stop in bounds]
        assert all(start % BLOCK_NUMEL == 0 or start == numel for start, _ in bounds)
        assert not whole or partition.lengths().max() == numel
    loads = sum(partition.lengths() for partition in partitions)
    ragged = sum(numel % BLOCK_NUMEL > 0 for numel in numels)  # A short last block stays with the last rank.
    assert loads.max() - loads.min() <= (max(numels) if whole else (1 + ragged) * BLOCK_NUMEL)


@seeded
@given(numels, st.integers(1, 5), st.booleans(), st.integers(8, 3000), st.data())
def test_chunks_carry_every_element_once_to_its_owner_within_the_limit(numels, ranks, whole, per_rank, data):
    limit = per_rank * ranks
    partitions = assign([(numel, 0) for numel in numels], ranks, whole_tensors=whole)
    kinds = [data.draw(dtypes) for _ in numels]
    order = data.draw(st.permutations(range(len(numels))))
    seen, ended = [np.zeros(numel, dtype=int) for numel in numels], []
    for chunk in plan_chunks([(index, partitions[index], kinds[index]) for index in order], limit):
        assert 0 < chunk.widths.max() * ranks * sum_dtype(chunk.dtype).itemsize <= limit
        filled = np.zeros(ranks, dtype=int)
        for index, start, numel, segment, offset in chunk.pieces:
            low, high = partitions[index].bounds(segment)
            assert low <= start < start + numel <= high
            assert kinds[index] == chunk.dtype and index not in ended and offset == filled[segment]
            assert chunk.cuts_blocks or start % BLOCK_NUMEL == 0
            filled[segment] += numel
            seen[index][start : start + numel] += 1
        assert filled.tolist() == chunk.widths.tolist()
        ended += [entry.index for entry in chunk.entries if entry.is_last]
    assert all((counts == 1).all() for counts in seen)
    assert sorted(index for index in ended if numels[index]) == [index for index, numel in enumerate(numels) if numel]


def test_small_tensors_that_alternate_in_size_still_balance():
    partitions = assign([(128, 0), (8, 0)] * 100, 2, whole_tensors=False)
    assert sum(partition.lengths() for partition in partitions).tolist() == [6800, 6800]


def test_a_later_group_evens_out_the_earlier_ones():
    (first,) = assign([(100, 0)], 2, whole_tensors=True)
    later = assign([(60, 0), (40, 0), (7, 1)], 2, whole_tensors=True, earlier=[(first, 0)])
    assert [partition.lengths().tolist() for partition in (first, *later)] == [[100, 0], [0, 60], [0, 40], [7, 0]]


def test_a_limit_below_one_element_a_rank_says_what_is_needed():
    (partition,) = assign([(10, 0)], 3, whole_tensors=False)
    with pytest.raises(ValueError, match="max_chunk_bytes=8 is too small: 3 ranks need at least 12 bytes"):
        plan_chunks([(0, partition, torch.float32)], 8)


@seeded
@given(numels, st.integers(2, 5), st.integers(8, 3000), st.data())
def test_a_relays_rounds_pair_every_slice_with_its_owner_within_the_limit(numels, ranks, per_rank, data):
    owners, slices = (assign([(numel, 0) for numel in numels], ranks, whole_tensors=each) for each in (True, False))
    rows = [(index, slices[index], data.draw(dtypes), owners[index].first) for index in range(len(numels))]
    seen = [np.zeros(numel, dtype=int) for numel in numels]
    for turn in plan_rounds(rows, per_rank * ranks):
        for holder, owner in itertools.product(range(ranks), repeat=2):
            sliced, owned = turn.sliced(holder), turn.owned(owner)
            assert max(sliced.widths.sum(), owned.widths.sum()) * sum_dtype(turn.dtype).itemsize <= per_rank * ranks
            sent, received = sliced.pieces[sliced.pieces[:, 3] == owner], owned.pieces[owned.pieces[:, 3] == holder]
            assert np.delete(sent, 3, 1).tolist() == np.delete(received, 3, 1).tolist()
            assert sliced.widths[owner] == owned.widths[holder] == sent[:, 2].sum()
            for index, start, numel, *_ in sent:
                low, high = slices[index].bounds(holder)
                assert low <= start < start + numel <= high and rows[index][2:] == (turn.dtype, owner)
                seen[index][start : start + numel] += 1
    assert all((counts == 1).all() for counts in seen)


@pytest.mark.parametrize(("name", "part"), [("Adafactor", slice(None)), ("Muon", slice(1, -1))])
def test_the_busiest_of_eight_links_carries_little_more_than_its_share_of_whole_tensors(name, part):
    """A collective lasts as long as its busiest link takes. Parameters go the same way back."""
    shapes = [shape for shape in llama_3_8b()[part] if name == "Adafactor" or len(shape) == 2]
    sizes, ranks, limit = [(math.prod(shape), 0) for shape in reversed(shapes)], 8, 64 * 2**20
    owners, slices = (assign(sizes, ranks, whole_tensors=each) for each in (True, False))
    ideal = sum(numel for numel, _ in sizes) * (ranks - 1) / ranks

    def scattered(partitions):
        chunks = plan_chunks([(index, each, torch.bfloat16) for index, each in enumerate(partitions)], limit)
        return sum(chunk.widest * (ranks - 1) for chunk in chunks)

    relayed = 0
    for turn in plan_rounds([(i, slices[i], torch.bfloat16, owners[i].first) for i in range(len(sizes))], limit):
        ends = [(rank, end(rank).widths) for rank in range(ranks) for end in (turn.sliced, turn.owned)]
        relayed += max(widths.sum() - widths[rank] for rank, widths in ends)
    assert scattered(owners) / ideal > 7.5
    assert (scattered(slices) + relayed) / ideal < 1.14
