"""A signal to any one rank, at any moment, costs no bit. `make sweep-signals` tries 50 moments."""

import functools
import os
import random
import signal
import threading
import time

import pytest
import torch.distributed as dist

import zerorng
from tests.checkpoint.support import build, same, snapshot, train
from tests.ranks import run_ranks

MOMENTS = int(os.environ.get("ZERORNG_SIGNALS", "3"))
TRANSPORTS = ("shared_memory", "sockets", "process_group")
STEPS_AFTER = 3


def _preempted(run_folder, transport, victim, number, first_step, fraction):
    """The signal comes after `fraction` of the time that the step before `first_step` took. Every third step saves."""
    run, step, took_s = build(transport=transport), 0, 0.0
    with zerorng.StopOnSignal() as stop:
        while not stop.requested:
            if (step := step + 1) == first_step and dist.get_rank() == victim:
                threading.Timer(fraction * took_s, os.kill, [os.getpid(), number]).start()
            start = time.monotonic()
            train(run, 1)
            if stop.requested or step % 3 == 0:
                (zerorng.save_in_background if step % 2 else zerorng.save)(run_folder / f"{step}", **run, step=step)
                zerorng.prune_checkpoints(run_folder, keep=1)
            took_s = time.monotonic() - start
    return step, stop.signal


def _resumed(run_folder):
    run = build(seed=6)
    step = zerorng.load(zerorng.latest_checkpoint(run_folder), **run)["step"]
    train(run, STEPS_AFTER)
    return step, snapshot(run)


def _unbroken(steps):
    run = build()
    train(run, steps)
    return snapshot(run)


@functools.cache
def unbroken(steps):
    return run_ranks(1, _unbroken, steps)[0]


@pytest.mark.parametrize("moment", range(MOMENTS))
def test_the_run_goes_on_at_another_size_to_the_unbroken_runs_bits(tmp_path, moment):
    chance = random.Random(moment)
    size, next_size = chance.sample([1, 2, 3], 2)
    number = chance.choice([signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
    when = chance.randrange(size), number, chance.randint(1, 7), chance.uniform(0, 2)
    ((step, caught),) = set(run_ranks(size, _preempted, tmp_path, TRANSPORTS[moment % 3], *when))
    assert caught == number
    for resumed_at, ended_on in run_ranks(next_size, _resumed, tmp_path):
        assert resumed_at == step
        assert same(ended_on, unbroken(step + STEPS_AFTER))
