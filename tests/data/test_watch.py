"""A sampler that doesn't fit its loop or its checkpoint says so, and one that fits says nothing."""

import itertools
import warnings

import pytest
import torch

import zerorng
from tests.data.test_threads import prefetched
from zerorng import data

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:This DataLoader will create")
NUMBERS = list(range(1000))


def start():
    zerorng.init(seed=3)
    weight = torch.nn.Parameter(torch.ones(1))
    return zerorng.optim.SGD([weight], lr=0.0)


def train(optimizer, batches, count, steps, loop=zerorng.microbatches):
    """The samples that `steps` steps read."""
    batches, samples = iter(batches), []
    for _ in range(steps):
        for _ in loop(count):
            samples += next(batches).tolist()
            optimizer.param_groups[0]["params"][0].sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return samples


@pytest.fixture(params=["zerorng.save", "state_dict"])
def restart(request, tmp_path):
    """A function that saves an optimizer's run, and returns the optimizer of a new run that has loaded it."""
    folders = (tmp_path / str(number) for number in itertools.count())

    def through_a_folder(optimizer):
        zerorng.save(folder := next(folders), optimizer=optimizer)
        zerorng.load(folder, optimizer=(optimizer := start()))
        return optimizer

    def through_a_state_dict(optimizer):
        saved = optimizer.state_dict()
        (optimizer := start()).load_state_dict(saved)
        return optimizer

    return through_a_folder if request.param == "zerorng.save" else through_a_state_dict


@pytest.mark.parametrize("way", ["direct", "worker", "thread"])
def test_a_count_that_is_not_the_loops_is_told_once(way):
    def run(count, **options):
        optimizer = start()
        batches = data.loader(NUMBERS, 2, count, num_workers=int(way == "worker"), stop_step=24 // count, **options)
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always", RuntimeWarning)
            train(optimizer, prefetched(batches) if way == "thread" else batches, 4, 6)
        return [str(warning.message) for warning in heard if warning.category is RuntimeWarning]

    (message,) = run(2)
    assert "microbatches=2 is read by a loop over zerorng.microbatches(4)" in message
    assert run(4) == run(2, check=False) == []


@pytest.mark.parametrize("loop", [zerorng.microbatches, range])
def test_a_resume_without_start_step_is_told(restart, loop):
    whole = train(start(), data.loader(NUMBERS, 2, 4), 4, 6, loop)
    first = train(optimizer := start(), data.loader(NUMBERS, 2, 4), 4, 3, loop)
    with pytest.warns(RuntimeWarning, match="has no start_step") as heard:
        assert train(optimizer := restart(optimizer), data.loader(NUMBERS, 2, 4), 4, 3, loop) == first
    assert len(heard) == 1
    assert train(optimizer := restart(optimizer), data.loader(NUMBERS, 2, 4, start_step=0), 4, 3, loop) == first
    assert first + train(restart(optimizer), data.loader(NUMBERS, 2, 4, start_step=3), 4, 3, loop) == whole


def test_an_iterator_that_was_started_before_the_load_is_told():
    train(optimizer := start(), data.loader(NUMBERS, 2, 4), 4, 3)
    saved, optimizer = optimizer.state_dict(), start()
    batches = iter(data.loader(NUMBERS, 2, 4, num_workers=1))
    optimizer.load_state_dict(saved)
    with pytest.warns(RuntimeWarning, match="has no start_step"):
        train(optimizer, batches, 4, 2)


def test_evaluation_and_new_data_after_a_resume_hear_nothing(restart):
    train(optimizer := start(), data.loader(NUMBERS, 2, 4), 4, 3)
    optimizer = restart(optimizer)
    assert len(list(data.loader(NUMBERS, 5, 1, stop_step=3))) == 3
    batches = iter(data.loader(NUMBERS, 5, 2))
    assert len([next(batches) for _ in zerorng.microbatches(2)]) == 2
    with torch.no_grad():
        batches = iter(data.loader(NUMBERS, 5, 1))
        assert len([next(batches) for _ in zerorng.microbatches(2)]) == 2
    assert len(train(optimizer, data.loader(NUMBERS[:500], 2, 4), 4, 2)) == 16


@pytest.mark.parametrize(
    ("size", "count", "harm"), [(2, 2, "repeats 40"), (1, 4, "repeats 40"), (2, 8, "skips 80")], ids=str
)
def test_a_resume_with_another_step_size_is_told_how_to_go_on(restart, size, count, harm):
    order = data.MicrobatchSampler(1000, 1000, 1, seed=3).indices(0, 0)
    seen = train(optimizer := start(), data.loader(NUMBERS, 2, 4), 4, 10)
    with pytest.warns(RuntimeWarning, match=f"{harm} samples. Pass start_sample=80 with start_step=10"):
        next(iter(data.loader(NUMBERS, size, count, start_step=10)))
    optimizer = restart(optimizer)
    seen += train(optimizer, data.loader(NUMBERS, size, count, start_step=10, start_sample=80), count, 2)
    optimizer = restart(optimizer)
    with pytest.warns(RuntimeWarning, match=f"Pass start_sample={len(seen)} with start_step=12"):
        next(iter(data.loader(NUMBERS, size, count, start_step=12, start_sample=80)))
    assert seen == order[: len(seen)]


def test_the_step_size_is_saved(restart):
    train(optimizer := start(), data.loader(NUMBERS, 2, 4), 4, 10)
    optimizer = restart(optimizer)
    assert len(train(optimizer, data.loader(NUMBERS, 4, 2, start_step=10), 2, 1)) == 8
    with pytest.warns(RuntimeWarning, match="repeats 40 samples"):
        train(optimizer, data.loader(NUMBERS, 2, 2, start_step=10), 2, 1)


def test_a_fresh_optimizer_asks_distributed_checkpoints_for_no_record_of_samplers():
    optimizer = start()
    train(optimizer, batches := data.loader(NUMBERS, 2, 4), 4, 1)
    assert "rng_data" in optimizer.state_dict()["param_groups"][0]
    optimizer = start()
    next(iter(batches))
    assert "rng_data" not in optimizer.state_dict()["param_groups"][0]
