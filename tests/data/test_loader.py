import itertools
import random

import numpy as np
import pytest
from torch.utils.data import DataLoader, IterableDataset, Subset

from tests.rng.support import draw, draw_all, forked, layout, train_as
from zerorng import data, rng

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Noisy:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index, *draw_all(), forked("data"), forked("data"), forked("data", "crop")


def mix(samples):
    return samples, draw_all()


def batches(dp=0, dp_size=1, tp=0, **options):
    train_as(rank=2 * dp + tp, dp=dp, tp=tp)
    place = layout(dp=dp, tp=tp, dp_size=dp_size)
    return list(data.loader(Noisy(), 3, 2, stop_step=4, layout=place, collate_fn=mix, **options))


def test_no_sample_repeats_a_draw_and_tensor_peers_match():
    replicas = [batches(dp, 2, num_workers=2) for dp in range(2)]
    samples = [sample for replica in replicas for batch, _ in replica for sample in batch]
    assert sorted(sample[0] for sample in samples) == sorted(2 * list(range(12)))
    draws = [value for sample in samples for value in sample[1:]]
    draws += [value for replica in replicas for _, mixed in replica for value in mixed]
    assert len(set(draws)) == len(draws) == 24 * 6 + 8 * 3
    assert batches(1, 2, tp=1, num_workers=2) == replicas[1]
    assert [batch for pair in zip(*replicas, strict=True) for batch in pair] == batches()


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 3, "persistent_workers": True}, {"num_workers": 1, "multiprocessing_context": "forkserver"}],
)
def test_batches_do_not_depend_on_workers_or_on_where_the_run_resumed(options):
    assert batches(start_step=1, **options) == batches()[2:]


@pytest.mark.parametrize("workers", [0, 1])
def test_loading_leaves_the_callers_randomness_alone(workers):
    def after(act):
        train_as()
        forked("data")
        act()
        return draw_all(), forked("data"), rng.identity()

    assert after(lambda: next(iter(data.loader(Noisy(), 2, 1, num_workers=workers)))) == after(lambda: None)


def test_the_callers_generators_come_back_after_an_exception():
    train_as()
    expected = draw_all()
    train_as()
    dataset = data.SeededDataset([1])
    dataset.set_epoch(0)
    with pytest.raises(IndexError):
        dataset[1]
    assert draw_all() == expected


def test_set_epoch_serves_other_samplers_and_reaches_persistent_workers():
    train_as(2**64 - 1)
    dataset = data.SeededDataset(Noisy())
    expected = list(data.loader(dataset, 12, 1, stop_step=2, shuffle=False, collate_fn=list))
    loader = DataLoader(dataset, 5, shuffle=True, num_workers=2, persistent_workers=True, collate_fn=list)
    for epoch in range(2):
        dataset.set_epoch(epoch)
        assert sorted(itertools.chain.from_iterable(loader)) == expected[epoch]
    assert dataset[-1] == expected[1][11]


def test_a_lost_epoch_is_refused():
    train_as()
    hidden = Subset(data.SeededDataset(Noisy()), [0, 1])
    with pytest.raises(ValueError, match="no Subset in between"):
        next(iter(DataLoader(hidden, batch_sampler=data.MicrobatchSampler(hidden, 1, 1))))


def test_a_data_set_with_its_own_seed_needs_no_tracker():
    first, second = (next(iter(data.loader(Noisy(), 2, 1, seed=3, collate_fn=list))) for _ in range(2))
    assert first == second


class Endless(IterableDataset):
    def __iter__(self):
        yield from [draw(), random.random(), float(np.random.rand()), forked("data")]


def test_stock_workers_started_in_the_data_stream():
    def two_epochs(**place):
        train_as(**place)
        loader, values = DataLoader(Endless(), batch_size=None, num_workers=2, collate_fn=repr), []
        for _ in range(2):
            with rng.fork("data"):
                iterator = iter(loader)
            values += iterator
        return values

    first = two_epochs()
    assert two_epochs(rank=1, tp=1, sp=1, pp=1) == first
    assert len(set(first + two_epochs(dp=1))) == 32


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (Noisy(), {"batch_size": 2}, "batch_size"),
        (Noisy(), {"in_order": False}, "in_order"),
        (Endless(), {}, "indices"),
    ],
)
def test_bad_input(dataset, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        data.loader(dataset, 1, 1, **options)
