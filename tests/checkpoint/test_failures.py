"""Whatever stops a save, the last good checkpoint loads, and every rank hears of it."""

import errno
import os
import resource
import shutil
import signal
import threading

import pytest
import torch
import torch.distributed as dist

import zerorng
from tests.checkpoint.support import build, refusal, same, snapshot, train
from tests.ranks import Died, run_python, run_ranks
from zerorng._checkpoint import datafile

FILE_OPERATIONS = ("mkdir", "open", "write", "fsync", "replace", "rename", "unlink", "rmdir")


def _spy(monkeypatch, before):
    def wrap(name, real):
        return lambda *args, **kwargs: (before(name, args), real(*args, **kwargs))[1]

    for name in FILE_OPERATIONS:
        monkeypatch.setattr(os, name, wrap(name, getattr(os, name)))


@pytest.mark.parametrize("name", ["old", "new"])
def test_a_kill_before_any_file_operation_leaves_a_good_checkpoint(tmp_path, monkeypatch, name):
    """What a kill would leave is what the folder holds at that moment."""
    run, moments, busy = tmp_path / "run", [], threading.Lock()

    def copy_run(*_):
        if busy.acquire(blocking=False):
            moments.append(shutil.copytree(run, tmp_path / str(len(moments))))
            busy.release()

    zerorng.save(run / "old", step=torch.tensor(1))
    with monkeypatch.context() as patch:
        _spy(patch, copy_run)
        zerorng.save(run / name, step=torch.tensor(2))
        zerorng.prune_checkpoints(run, keep=1)
    steps = []
    for moment in [*moments, run]:
        steps.append(int(zerorng.load(zerorng.latest_checkpoint(moment))["step"]))
        assert all(zerorng.load(path) for path in moment.glob("[on]*"))  # What has a name is whole.
        zerorng.save(moment / name, step=3)
        zerorng.prune_checkpoints(moment, keep=1)
        assert len(list(moment.rglob("*"))) == 3
    assert steps == sorted(steps)
    assert {*steps} == {1, 2}


@pytest.mark.parametrize("name", ["old", "new"])
def test_an_error_at_any_file_operation_leaves_a_good_checkpoint(tmp_path, monkeypatch, name):
    calls, failures = [], 0

    def fail_once(*_):
        calls.append(None)
        if len(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    for failing in range(1, 200):
        run = tmp_path / str(failing)
        zerorng.save(run / "old", step=1)
        calls.clear()
        with monkeypatch.context() as patch:
            _spy(patch, fail_once)
            try:
                zerorng.save(run / name, step=2)
                allowed = [2]
            except zerorng.CheckpointError as error:
                assert "No space left" in str(error)
                allowed, failures = [1, 2], failures + 1
        assert zerorng.load(zerorng.latest_checkpoint(run))["step"] in allowed
        if len(calls) < failing:
            break
    assert 10 < failures < failing < 199


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="names descriptors through /proc")
def test_everything_is_flushed_before_it_is_named(tmp_path, monkeypatch):
    events = []

    def note(name, args):
        if name == "fsync":
            events.append(os.path.splitext(os.readlink(f"/proc/self/fd/{args[0]}"))[1] or "parent")
            events[-1] = (
                "folder" if os.path.isdir(f"/proc/self/fd/{args[0]}") and events[-1] != "parent" else events[-1]
            )
        elif name in ("replace", "rename"):
            events.append(name)

    _spy(monkeypatch, note)
    zerorng.save(tmp_path / "checkpoint", step=1)
    # The first rename is a trial. The second is the manifest's.
    assert events == ["rename", ".safetensors", "folder", ".json", "rename", "folder", "rename", "parent"]


def _disagreements_and_a_full_disk(folder):
    rank, run, messages = dist.get_rank(), build(), {}
    train(run, 1)
    zerorng.save(folder / "last", **run)
    saved, files = snapshot(run), sorted(folder.rglob("*"))
    train(run, 1)

    messages["paths"] = refusal(zerorng.save, folder / str(rank), **run)
    messages["objects"] = refusal(zerorng.save, folder / "last", **run, **({"extra": 1} if rank else {}))
    messages["value"] = refusal(zerorng.save, folder / "last", **run, extra=print if rank else 1)

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000 if rank else limits[0], limits[1]))
    messages["over"] = refusal(zerorng.save, folder / "last", **run)
    messages["new"] = refusal(zerorng.save, folder / "next", **run)
    messages["waited"] = refusal(zerorng.save_in_background(folder / "next", **run).wait)
    zerorng.save_in_background(folder / "last", **run)
    messages["not waited"] = refusal(zerorng.save, folder / "next", **run)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    dist.barrier()
    assert sorted(folder.rglob("*")) == files

    train(run, 1)
    zerorng.save(folder / "next", **run)
    zerorng.load(folder / "last", **run)
    assert same(snapshot(run), saved)

    os.chdir(folder / ("last" if rank else "."))  # Now a relative path is as on hosts with disks of their own.
    messages["unshared save"] = refusal(zerorng.save, "other", **run)
    messages["unshared load"] = refusal(zerorng.load, "last", **run)
    messages["unshared search"] = refusal(zerorng.latest_checkpoint, ".")
    return messages


def test_all_ranks_hear_of_one_ranks_trouble_and_training_goes_on(tmp_path):
    messages, others = run_ranks(2, _disagreements_and_a_full_disk, tmp_path)
    assert messages == others
    assert "different paths" in messages["paths"]
    assert "different objects" in messages["objects"]
    assert "On rank 1: extra can't be stored" in messages["value"]
    for key in ("over", "new", "waited", "not waited"):
        assert "On rank 1" in messages[key]
        assert "File too large" in messages[key]
    assert all("share a file system" in message for key, message in messages.items() if key.startswith("unshared"))


def _interrupted(path, how):
    run = build(timeout=2 if how == "stalls" else 60)
    zerorng.save(path, step=1)

    def stop(*_):
        if how == "dies":
            os._exit(9)
        threading.Event().wait()

    if dist.get_rank() == 1:
        datafile.write = stop
    with pytest.raises(zerorng.PeerError) as caught:
        zerorng.save(path, **run, step=2)
    return str(caught.value)


@pytest.mark.parametrize("how", ["dies", "stalls"])
def test_a_rank_that_dies_or_stalls_in_a_save_is_named(tmp_path, how):
    message, other = run_ranks(2, _interrupted, tmp_path, how, may_die=[1])
    assert "rank 1" in message
    assert isinstance(other, Died)
    assert zerorng.load_without_rng(tmp_path) == {"step": 1}
    assert len(list(tmp_path.iterdir())) == 3


def test_an_optimizer_whose_step_failed_is_not_saved(tmp_path):
    run = build()
    runtime = run["optimizer"]._zerorng
    with pytest.raises(MemoryError), runtime.state.changes.making(runtime.parts().comms.data, "a step"):
        raise MemoryError
    assert "half updated" in refusal(zerorng.save, tmp_path, **run)
    assert not list(tmp_path.iterdir())
    run["optimizer"].close()


def _run_module(*arguments):
    return run_python("-m", *arguments, limit_s=280).stdout


def test_kills_at_random_moments_lose_nothing():
    assert "Lost checkpoints: 0. Wrong bits: 0. Hangs: 0." in _run_module("benchmarks.faults", "--kills", "3")


def test_torchrun_restarts_on_fewer_ranks_and_ends_on_the_unbroken_hash():
    *story, unbroken, broken = _run_module("examples.elastic", "--steps", "35", "--kill-after", "5").splitlines()
    assert "KILLED the second host" in story
    assert unbroken.split()[-1] == broken.split()[-1]
