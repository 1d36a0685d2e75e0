"""An exception at any point of zerorng, in a job of one process. `story.py` says what must hold afterwards."""

import collections
import os
import random
import signal
import threading
from functools import partial
from unittest import mock

import pytest
import torch

import zerorng
from tests.interruptions.inject import Injector
from tests.interruptions.story import SCRIPTS, SEQUELS, SETUPS, Run, check_sequel
from tests.twins import loss_of, mlp
from zerorng import rng
from zerorng._ops import backend

# How many points of each call are tried. "all" is every pass of every line. "lines" is the first pass and the last,
# the first time that a call of its kind gets to the line.
POINTS = os.environ.get("ZERORNG_INTERRUPTIONS", "1")
SIGNALS = int(os.environ.get("ZERORNG_SIGNALS", "60"))
CALLS = [(script, place) for script in SCRIPTS for place, call in enumerate(script) if call not in ("thaw", "assign")]
TORN = ("is half updated", "is now partly added")

pytestmark = pytest.mark.filterwarnings("ignore:grad and param do not obey the gradient layout contract")


@pytest.fixture(autouse=True)
def small_chunks():
    with mock.patch("zerorng.comm._transports.choice.default_chunk_bytes", return_value=1024):
        yield


def ready(setup, script, place, device="cpu"):
    rng.reset()
    run = Run(setup, True, device)
    run.play(script[:place])
    return run


def choose(points, draws, count, seen):
    if count == "all":
        return range(len(points))
    by_line = collections.defaultdict(list)
    for number, point in enumerate(points):
        by_line[point].append(number)
    lines = by_line.keys() - seen if count == "lines" else by_line
    seen.update(by_line)
    numbers = sorted({by_line[line][which] for line in lines for which in (0, -1)})
    return numbers if count == "lines" else draws.sample(numbers, min(int(count), len(numbers)))


def sweep(setup, how, count=POINTS, device="cpu", may_say=(), calls=CALLS, files=("",)):
    """Interrupt each call at `count` points. What follows may raise an error with the words of `may_say`."""
    draws, failures, aimed, tried, told = random.Random(f"{setup} {how}"), [], 0, 0, 0
    seen = collections.defaultdict(set)
    for script, place in calls:
        for _ in range(2):  # The first fills caches.
            listing = Injector(how)
            assert listing.run(partial(ready(setup, script, place, device).play, [script[place]])) is None
        for target in choose(listing.points, draws, count, seen[script[place]]):
            if not listing.points[target].startswith(files):
                continue
            run, injector, sequel = ready(setup, script, place, device), Injector(how, target), draws.choice(SEQUELS)
            error = injector.run(partial(run.play, [script[place]]))
            aimed, tried = aimed + 1, tried + (error is not None)
            try:
                check_sequel(run, setup, script, place, sequel)
            except Exception as failure:
                if any(words in str(failure) for words in may_say):
                    told += 1
                else:
                    failures.append(f"{script[: place + 1]} at {injector.points[target]}, then {sequel}: {failure!r}")
            run.optimizer.close()
    print(f"{setup}, {how}: {tried} interruptions, {told} told, {len(failures)} failures")
    assert 2 * tried >= aimed >= len(calls) and not failures, "\n".join(failures[:30])


@pytest.mark.parametrize("how", ["error", "signal"])
@pytest.mark.parametrize("setup", SETUPS)
def test_an_interruption_at_any_point_leaves_what_torch_would(setup, how):
    sweep(setup, how, may_say=() if backend.native_available() or how == "signal" else TORN)


@pytest.mark.skipif(not backend.native_available(), reason="only the native kernels write all or nothing")
@pytest.mark.parametrize("setup", ["AdamW in bf16", "RMSprop in bf16"])
def test_an_error_at_each_line_around_the_update_leaves_it_made_once_or_not_at_all(setup):
    files = ("_ops/kernels", "comm/_transports", "optim/_updaters", "optim/_gather")
    files += ("optim/_state.py", "optim/_state_changes.py")
    sweep(setup, "error", "lines", calls=[(["backward", "step", "step"], 2)], files=files)


@pytest.mark.parametrize("how", ["error", "signal"])
def test_kernels_in_plain_torch_are_not_stopped_by_a_signal_and_tell_of_an_error(how):
    with backend.using("torch"):
        sweep("SGD", how, may_say=TORN if how == "error" else ())


@pytest.mark.parametrize("how", ["error", "signal"])
def test_a_model_with_two_optimizers_and_a_loose_layer_trains_on_after_an_interrupted_loop(how):
    def train(model, optimizers, laps):
        model.zero_grad()
        for index in laps(2):
            (loss_of(model, index) / (2 if laps is range else 1)).backward()
        for optimizer in optimizers:
            optimizer.step()

    def interrupt(target):
        model, injector = mlp(), Injector(how, target)
        optimizers = [zerorng.optim.SGD(model[n].parameters(), lr=0.1, model=model) for n in (0, 2)]
        optimizers.append(torch.optim.SGD(model[4].parameters(), lr=0.1))
        train(model, optimizers, zerorng.microbatches)
        error = injector.run(partial(train, model, optimizers, zerorng.microbatches))
        plain = mlp()
        plain.load_state_dict(model.state_dict())
        train(plain, [torch.optim.SGD(plain.parameters(), lr=0.1)], range)
        train(model, optimizers, zerorng.microbatches)
        torch.testing.assert_close(
            model.state_dict(), plain.state_dict(), msg=lambda text: f"{error!r} at {injector.points[target]}: {text}"
        )
        return injector.points

    count = str(20 * int(POINTS)) if POINTS.isdigit() else POINTS
    for target in choose(interrupt(None), random.Random(0), count, set()):
        interrupt(target)


def interrupt_after(seconds, work):
    """Repeat `work` until a real SIGINT ends it. If Python drops it, as in a finalizer, another is sent."""
    dropped, timer = [], threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT))
    # torch's own no_grad can be left on.
    with mock.patch("sys.unraisablehook", dropped.append), pytest.raises(KeyboardInterrupt), torch.enable_grad():
        timer.start()
        while not dropped:
            work()
        assert [each.exc_type for each in dropped] == [KeyboardInterrupt]
        signal.raise_signal(signal.SIGINT)
    timer.join()


def test_real_signals_at_random_moments():
    """Wherever each lands, in zerorng, torch or this test's own code, the notebook's next cell must train."""
    draws, handler = random.Random(0), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for _ in range(SIGNALS):
            setup, script = draws.choice(list(SETUPS)), draws.choice(SCRIPTS)
            run = ready(setup, script, 0)
            interrupt_after(draws.uniform(0, 0.01), partial(run.play, ["zero_grad", *script]))
            plain = Run(setup, False)
            run.play(["zero_grad", "thaw"]), plain.play(["thaw"])
            plain.turn = run.turn
            for each in (run, plain):
                each.play(["backward", "backward", "halve"])
            torch.testing.assert_close(run.values(), plain.values(), check_stride=False)
            run.play(["step", "zero_grad", "loop", "step", "state_dict"])
            assert len({float(own.get("step", 0)) for index, own in run.saved["state"].items() if index < 4}) == 1
            run.optimizer.close()
    finally:
        signal.signal(signal.SIGINT, handler)


def test_running_out_of_memory_for_the_state_changes_nothing():
    run, plain = Run("SGD", True), Run("SGD", False)
    run.play(["backward"]), plain.play(["backward"])
    with mock.patch("zerorng._ops.persistent_zeros", side_effect=torch.OutOfMemoryError):
        for _ in range(2):
            with pytest.raises(torch.OutOfMemoryError):
                run.step()
    assert not run.optimizer.state
    run.step(), plain.step()
    torch.testing.assert_close(run.outcome(), plain.outcome())


def test_a_signal_that_comes_during_the_update_is_handled_after_it():
    class Slow(torch.optim.SGD):
        def step(self):
            if seen is not None:
                signal.raise_signal(signal.SIGUSR1)
            super().step()

    seen, weight = None, torch.nn.Parameter(torch.ones(3))
    optimizer = zerorng.ShardedOptimizer([weight], Slow, partition="elements", lr=1.0)
    seen, handler = [], signal.signal(signal.SIGUSR1, lambda *_: seen.append(weight.tolist()))
    weight.sum().backward()
    optimizer.step()
    signal.signal(signal.SIGUSR1, handler)
    assert seen == [[0.0] * 3]
