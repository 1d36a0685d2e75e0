"""A prefetch thread gets the batches that the training thread would, and disturbs nothing."""

import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

import zerorng
from tests.ranks import run_ranks
from tests.rng.support import train_as
from zerorng import data, rng


def prefetched(batches):
    ready = queue.Queue(2)
    thread = threading.Thread(target=lambda: [ready.put(batch) for batch in batches], daemon=True)
    thread.start()
    while True:
        yield ready.get(timeout=60)


class Slow:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        noise = torch.randn(8)
        time.sleep(0.001)  # The training thread runs in mid-sample.
        return noise * random.random() + np.random.rand() + index / 40


def mix(samples):
    return torch.stack(samples) * torch.rand(())


def train(wrap, collate_fn):
    zerorng.init(seed=5)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.5))
    optimizer = zerorng.optim.SGD(model.parameters(), lr=0.01)
    batches = wrap(data.loader(Slow(), 2, 2, stop_step=30, collate_fn=collate_fn))
    for _ in range(30):
        (model(next(batches)).square().mean() * random.random() * np.random.rand()).backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.close()
    return rng.identity().clock, model[0].weight.tolist()


def train_both_ways():
    return [[train(wrap, collate_fn) for wrap in (iter, prefetched)] for collate_fn in (None, mix)]


def test_a_prefetch_thread_changes_neither_the_clock_nor_a_bit():
    first, second = run_ranks(2, train_both_ways)
    assert first == second
    for direct, threaded in first:
        assert threaded == direct and threaded[0] == 30


class Where:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return [psutil.Process().pid][index]


def test_errors_reach_the_thread_and_its_process_ends_with_it():
    train_as()
    dataset = data.SeededDataset(Where())
    dataset.set_epoch(0)
    with ThreadPoolExecutor(1) as thread:
        child = thread.submit(dataset.__getitem__, 0).result(60)
        assert isinstance(thread.submit(dataset.__getitem__, 2).exception(60), IndexError)
        assert thread.submit(dataset.__getitem__, 0).result(60) == child != dataset[0]
    assert not psutil.pid_exists(child)


def test_a_run_that_lives_in_one_thread_reads_in_place():
    def run():
        train_as()
        return next(iter(data.loader(Where(), 1, 1, shuffle=False))).item()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(run).result(60) == psutil.Process().pid


@pytest.mark.parametrize(
    ("sample", "collate_fn"),
    [(lambda: None, list), (torch.ones(1, device="meta"), list), (torch.ones(1), lambda batch: [batch[0].to("meta")])],
    ids=["unpicklable", "on a device", "collated onto a device"],
)
def test_what_a_process_cannot_return_is_read_in_the_thread_and_told_once(sample, collate_fn):
    train_as()
    before, loader = rng.identity(), data.loader([sample], 1, 1, stop_step=3, collate_fn=collate_fn)
    with pytest.warns(RuntimeWarning, match="can't seed what this thread") as heard, ThreadPoolExecutor(1) as thread:
        batches = thread.submit(list, loader).result(60)
    assert [type(item) for (item,) in batches] == [type(sample)] * 3 and rng.identity() == before
    assert [warning.category for warning in heard].count(RuntimeWarning) == 1


def test_the_thread_takes_over_from_a_process_that_died():
    train_as()
    dataset = data.SeededDataset(Where())
    dataset.set_epoch(0)
    with ThreadPoolExecutor(1) as thread:
        psutil.Process(thread.submit(dataset.__getitem__, 0).result(60)).kill()
        with pytest.warns(RuntimeWarning, match="can't seed what this thread"):
            assert thread.submit(dataset.__getitem__, 0).result(60) == psutil.Process().pid


def test_a_view_travels_without_the_tensor_behind_it():
    train_as()
    table = torch.arange(8000.0).view(1000, 8)
    loader = data.loader(torch.utils.data.TensorDataset(table), 2, 1, shuffle=False, collate_fn=list)
    with ThreadPoolExecutor(1) as thread:
        _, (row,) = thread.submit(next, iter(loader)).result(60)
    assert torch.equal(row, table[1]) and row.untyped_storage().nbytes() == 32


def test_a_lasting_thread_sees_what_changed_before_each_new_iterator():
    train_as()
    loader = data.loader(samples := [0], 1, 1)
    with ThreadPoolExecutor(1) as thread:
        for samples[0] in (1, 2):
            assert thread.submit(next, iter(loader)).result(60).item() == samples[0]
