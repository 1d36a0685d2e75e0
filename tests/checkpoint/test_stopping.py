"""`StopOnSignal`, and saves that a signal handler or Ctrl-C leads to."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from signal import SIGINT, SIGTERM, SIGUSR1, SIGUSR2
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import zerorng
from tests.checkpoint.support import build, same, snapshot, train
from tests.ranks import on_ranks, run_ranks
from zerorng.comm._control.channel import Channel


def small(**options):
    weight = torch.nn.Parameter(torch.ones(300))
    return weight, zerorng.optim.SGD([weight], lr=0.1, **options)


def step(weight, optimizer, factor=1.0):
    (weight.sum() * factor).backward()
    optimizer.step()
    optimizer.zero_grad()


def signal_rank(rank, number=SIGTERM):
    if dist.get_rank() == rank:
        signal.raise_signal(number)


@pytest.mark.parametrize("across", ["sp", "tp", "pp"])
@on_ranks(4)
def test_all_ranks_hear_of_any_ranks_signal_at_the_next_step_with_no_round_trip_of_its_own(across):
    zerorng.init(1, device="cpu", mesh=dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", across)))
    run = small()

    def round_trips(stop=None):
        with mock.patch.object(Channel, "reduce", autospec=True, side_effect=Channel.reduce) as reduce:
            step(*run)
            return stop and stop.signal, reduce.call_count

    usual = [round_trips() for _ in range(3)][-1][1]
    for rank, number in enumerate([SIGTERM, SIGINT, SIGUSR1, SIGTERM]):
        with zerorng.StopOnSignal() as stop:
            step(*run)
            signal_rank(rank, number)
            assert not stop.requested
            heard, count = round_trips(stop)
            assert heard == number and count <= usual
            step(*run)
        assert stop.requested


@on_ranks(2)
def test_a_skipped_step_brings_the_news_and_one_that_a_scaler_leaves_out_puts_it_off():
    run, scaler = small(seed=1), torch.amp.GradScaler("cpu")
    with zerorng.StopOnSignal() as stop, mock.patch("warnings.warn"):
        signal_rank(1)
        step(*run, torch.nan)
        assert run[1].last_step.skipped and stop.requested
    with zerorng.StopOnSignal() as stop:
        signal_rank(1)
        for factor, expected in [(torch.inf, False), (1.0, True)]:
            scaler.scale(run[0].sum() * factor).backward()
            scaler.step(run[1])
            scaler.update()
            run[1].zero_grad()
            assert stop.requested == expected


@on_ranks(2)
def test_an_optimizer_on_one_rank_tells_nothing_and_without_another_the_ranks_ask_each_other():
    zerorng.init(1, device="cpu")
    own = small(process_group=[dist.new_group([rank]) for rank in range(2)][dist.get_rank()])
    with zerorng.StopOnSignal() as stop:
        assert not stop.requested
        signal_rank(1)
        step(*own)
        assert stop.requested
    common = small()
    with zerorng.StopOnSignal() as stop:
        signal_rank(1)
        step(*own)
        assert not stop.requested
        step(*common)
        assert stop.requested


@on_ranks(2)
def test_a_stop_waits_while_a_rank_that_has_joined_could_not_save():
    run = small(seed=1)
    with zerorng.StopOnSignal() as stop:
        with zerorng.join():
            for number in range(1 + 2 * dist.get_rank()):
                if number == 1:
                    signal.raise_signal(SIGTERM)
                step(*run)
                assert not stop.requested
        step(*run)
        assert stop.requested


def _one_process():
    run, before = small(seed=1), [signal.getsignal(number) for number in (SIGTERM, SIGINT, SIGUSR1)]
    with zerorng.StopOnSignal() as stop, zerorng.StopOnSignal(SIGUSR2) as other:
        signal.raise_signal(SIGUSR2)
        with ThreadPoolExecutor() as pool:
            pool.submit(step, *run).result()
            with pytest.raises(RuntimeError, match="Only the main thread"):
                pool.submit(zerorng.StopOnSignal).result()
        assert (stop.signal, other.signal) == (None, SIGUSR2)
    assert [signal.getsignal(number) for number in (SIGTERM, SIGINT, SIGUSR1)] == before

    for presses in (1, 2, 0):  # A notebook's cell, run three times, which closes nothing.
        stop = zerorng.StopOnSignal()
        if presses:
            signal.raise_signal(SIGINT)
        if presses == 2:
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(SIGINT)
        else:
            step(*run)
            assert stop.requested == bool(presses)

    child = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[SIGTERM])
    child.start()
    child.join()
    assert child.exitcode == -SIGTERM


def test_on_one_process_with_threads_a_second_ctrl_c_and_a_forked_child():
    run_ranks(1, _one_process)


@pytest.mark.parametrize(
    ("given", "message"),
    [("SIGTERM", "not a signal"), (999, "not a signal"), (signal.SIGKILL, "caught"), ([], "empty")],
)
def test_what_is_no_signal_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        zerorng.StopOnSignal(given)


_kept = []


def _signal_the_group(start_method):
    os.setpgid(0, 0)
    run, stop, seen = small(seed=1), zerorng.StopOnSignal(), []
    loader = DataLoader(range(20), num_workers=1, persistent_workers=True, multiprocessing_context=start_method)
    batches = iter(loader)
    os.killpg(0, SIGTERM)  # The worker is still starting.
    for batch in batches:
        os.killpg(0, [SIGTERM, SIGUSR1, SIGINT][len(seen)] if len(seen) < 3 else 0)
        step(*run)
        seen.append(int(batch))
    assert seen == list(range(20)) and stop.requested and loader.worker_init_fn is None
    _kept.append(loader)  # The program must end although its worker is alive.


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_loaders_workers_outlive_signals_to_the_whole_process_group(start_method):
    run_ranks(1, _signal_the_group, start_method)


def _save_in_a_handler(path, where):
    """The outcome on this rank: what it saved, or the error."""
    run = build()
    train(run, 1)
    signal.signal(SIGTERM, lambda *_: zerorng.save(path, **run))
    reduce = Channel.reduce

    def signalling(*args, **kwargs):
        with mock.patch.object(Channel, "reduce", reduce):
            signal.raise_signal(SIGTERM)

    try:
        if where == "between steps":
            signal.raise_signal(SIGTERM)
            before = snapshot(run)
            train(run, 1)
            zerorng.load(path, **run)
            return same(snapshot(run), before)
        if where == "on one rank":
            signal_rank(0)
            train(run, 1)
        with mock.patch.object(Channel, "reduce", signalling):
            run["optimizer"].step()
    except RuntimeError as error:
        return str(error)


@pytest.mark.parametrize("size", [1, 2])
def test_a_handlers_save_works_between_steps_and_is_told_the_cure_inside_one(tmp_path, size):
    assert run_ranks(size, _save_in_a_handler, tmp_path / "good", "between steps") == [True] * size
    for error in run_ranks(size, _save_in_a_handler, tmp_path / "bad", "in a step"):
        assert "by a signal handler" in error and "StopOnSignal" in error
    assert os.listdir(tmp_path) == ["good"]


def test_a_handlers_save_on_one_rank_alone_is_told_the_cure(tmp_path):
    assert "StopOnSignal" in run_ranks(2, _save_in_a_handler, tmp_path, "on one rank")[0]


def _save_after_ctrl_c(path):
    """Rank 0 is interrupted while it waits for rank 1, which is interrupted in its own code."""
    run = build()
    train(run, 1)
    signal.signal(SIGINT, signal.default_int_handler)
    try:
        if dist.get_rank() == 0:
            threading.Timer(0.2, os.kill, [os.getpid(), SIGINT]).start()
            train(run, 1)
        while not (path / "interrupted").exists():
            time.sleep(0.01)
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        (path / "interrupted").touch()
        try:
            zerorng.save(path / "saved", **run)
        except RuntimeError as error:
            return str(error)
    return zerorng.latest_checkpoint(path).name


def test_a_save_after_ctrl_c_works_or_is_told_the_cure(tmp_path):
    outcomes = run_ranks(2, _save_after_ctrl_c, tmp_path)
    assert outcomes == ["saved"] * 2 or all("StopOnSignal" in outcome for outcome in outcomes)
