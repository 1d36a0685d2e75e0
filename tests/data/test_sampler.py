import collections
import itertools
import math
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from tests.rng.support import layout
from zerorng import rng
from zerorng.data import MicrobatchSampler
from zerorng.data._shuffle import shuffled

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)


@pytest.mark.parametrize("length", [1, 2, 3, 63, 64, 65, 1009, 4097, 70_001])
def test_the_shuffle_is_a_permutation_that_can_be_read_in_parts(length):
    whole = shuffled("key", length, 0, length)
    assert sorted(whole) == list(range(length))
    assert shuffled("key", length, length // 3, length) == whole[length // 3 :]


def test_every_order_is_about_equally_likely():
    orders = collections.Counter(tuple(shuffled(str(key), 60, 0, 4)) for key in range(2000))
    ranks = collections.Counter()
    for order, count in orders.items():
        ranks[tuple(sorted(range(4), key=order.__getitem__))] += count
    assert len(ranks) == math.factorial(4)
    assert stats.chisquare(list(ranks.values())).pvalue > 0.001
    assert stats.chisquare(list(collections.Counter(order[0] for order in orders.elements()).values())).pvalue > 0.001


def test_neighbours_and_epochs_are_uncorrelated():
    first, second = (shuffled(key, 50_000, 0, 50_000) for key in "ab")
    for x, y in [(first, range(50_000)), (first[1:], first[:-1]), (first, second)]:
        assert abs(stats.pearsonr(x, y).statistic) < 4 * 50_000**-0.5


def test_known_order():
    """Saved runs depend on these. Never update them."""
    assert MicrobatchSampler(10, 12, 1, seed=1234).indices(0, 0) == [8, 0, 6, 2, 1, 7, 5, 3, 4, 9, 7, 9]
    assert MicrobatchSampler(10**12, 2, 8, seed=1234).indices(10**11, 3) == [501845239603, 558413576067]


@quick
@given(st.integers(20, 90), st.integers(1, 4), st.integers(1, 5), st.integers(1, 6), st.integers(0, 9), st.booleans())
def test_replicas_get_their_microbatches_from_any_step(length, size, count, replicas, start, drop_last):
    options = {"seed": 1, "stop_step": 9, "drop_last": drop_last}
    alone = list(MicrobatchSampler(length, size, count, **options))
    assert [len(batch) for batch in alone] == [size] * 9 * count
    for dp in range(replicas):
        place = layout(dp=dp, tp=dp % 2, dp_size=replicas)
        sampler = MicrobatchSampler(length, size, count, start_step=start, layout=place, **options)
        expected = [alone[step * count + i] for step in range(start, 9) for i in range(dp, count, replicas)]
        assert list(sampler) == list(sampler) == expected
        assert len(sampler) == len(expected)


@pytest.mark.parametrize(("length", "drop_last", "epoch_size"), [(23, False, 23), (23, True, 18), (5003, False, 5003)])
def test_an_epoch_holds_each_sample_once_in_a_new_order(length, drop_last, epoch_size):
    sampler = MicrobatchSampler(length, 3, 2, seed=1, drop_last=drop_last)
    indices = list(itertools.islice(itertools.chain.from_iterable(sampler), 3 * epoch_size))
    epochs = [indices[start : start + epoch_size] for start in range(0, len(indices), epoch_size)]
    assert [len(set(epoch) & set(range(length))) for epoch in epochs] == [epoch_size] * 3
    assert len(set(map(tuple, epochs))) == 3
    assert [{index.epoch for index in epoch} for epoch in epochs] == [{0}, {1}, {2}]
    assert [sampler.epoch_of(step) for step in range(8)] == [index.epoch for index in indices[:48:6]]
    assert vars(pickle.loads(pickle.dumps(indices[-1]))) == {"seed": 1, "epoch": 2}


def test_without_shuffling():
    sampler = MicrobatchSampler("abcde", 2, 2, seed=0, shuffle=False, stop_step=2)
    assert list(sampler) == [[0, 1], [2, 3], [4, 0], [1, 2]]


def test_an_endless_sampler_ends_at_once_on_a_replica_with_no_microbatches():
    assert list(MicrobatchSampler(9, 1, 2, seed=0, layout=layout(dp=2, dp_size=3))) == []


def test_the_seed_is_the_one_in_force_when_iteration_starts():
    sampler = MicrobatchSampler(99, 8, 1, stop_step=1)
    with pytest.raises(RuntimeError, match="no seed yet"):
        iter(sampler)
    rng.seed_all(5)
    by_seed = [list(MicrobatchSampler(99, 8, 1, stop_step=1, seed=seed)) for seed in (5, 6)]
    assert list(sampler) == by_seed[0] != by_seed[1]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: MicrobatchSampler([], 1, 1), r"len\(dataset\)=0"),
        (lambda: MicrobatchSampler(iter([]), 1, 1), "has no length"),
        (lambda: MicrobatchSampler(9, 0, 1), "microbatch_size=0"),
        (lambda: MicrobatchSampler(9, 1, 2.0), "microbatches=2.0"),
        (lambda: MicrobatchSampler(9, 1, 1, start_step=-1), "start_step=-1"),
        (lambda: MicrobatchSampler(9, 1, 1, seed=-1), "seed=-1"),
        (lambda: MicrobatchSampler(9, 5, 2, drop_last=True), "don't fill one step of 10"),
        (lambda: MicrobatchSampler(9, 1, 2, seed=0).indices(0, 2), "past the end"),
        (lambda: len(MicrobatchSampler(9, 1, 1)), "stop_step"),
    ],
)
def test_bad_input(use, message):
    with pytest.raises((TypeError, ValueError), match=message):
        use()


def test_a_label_gives_a_sampler_its_own_order_and_sample_seeds():
    def first_batch(**options):
        return MicrobatchSampler(1000, 8, 1, **{"seed": 1} | options).indices(0, 0)

    batches = [first_batch(), first_batch(label="a"), first_batch(label="b"), first_batch(label="a", seed=2)]
    assert len(set(map(tuple, batches))) == len({batch[0].seed for batch in batches}) == 4
    assert first_batch(label="a") == batches[1]


@pytest.mark.parametrize(
    ("drop_last", "expected"),
    [(False, [[3, 4, 5, 6], [7, 8, 9, 0], [1, 2, 3, 4]]), (True, [[3, 4, 5, 6], [0, 1, 2, 3], [4, 5, 6, 7]])],
)
def test_start_sample_places_the_first_step(drop_last, expected):
    options = {"seed": 0, "shuffle": False, "drop_last": drop_last}
    sampler = MicrobatchSampler(10, 4, 1, start_step=5, stop_step=8, start_sample=13, **options)
    assert list(sampler) == expected
    assert (sampler.epoch_of(5), sampler.epoch_of(7)) == (1, 2)
    with pytest.raises(ValueError, match="step=4 is too small"):
        sampler.indices(4, 0)
