"""Finding the newest checkpoint, deleting old ones, and saving in the background."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

import zerorng
from tests.checkpoint.support import build, data_files, flip, load_noting, refusal, same, snapshot, train
from tests.ranks import run_ranks
from zerorng._checkpoint import datafile


def test_the_newest_goes_by_the_order_of_saving_whatever_the_names_and_clocks(tmp_path, monkeypatch):
    assert zerorng.latest_checkpoint(tmp_path / "absent") is None
    assert zerorng.prune_checkpoints(tmp_path / "absent", keep=1) == []
    for number, name in enumerate(["step-9", "step-10", "a", "step-9"]):
        monkeypatch.setattr(time, "time_ns", lambda number=number: 1000 - number)
        zerorng.save(tmp_path / name, step=number)
        assert zerorng.latest_checkpoint(tmp_path) == tmp_path / name
    assert zerorng.latest_checkpoint(tmp_path / "a") == tmp_path / "a"


def test_damaged_checkpoints_are_passed_over_but_a_run_never_starts_afresh_by_accident(tmp_path):
    for name in "ab":
        zerorng.save(tmp_path / name, weights=torch.arange(100_000))
    flip(data_files(tmp_path / "b")[0], 400_000)
    with pytest.warns(RuntimeWarning, match="wrong checksum"):
        assert zerorng.latest_checkpoint(tmp_path) == tmp_path / "a"
    (tmp_path / "a" / "manifest.json").write_text("")
    assert "Every checkpoint" in refusal(zerorng.latest_checkpoint, tmp_path)


def test_a_newest_checkpoint_whose_manifest_is_destroyed_is_not_passed_over_in_silence(tmp_path):
    for name in "ab":
        zerorng.save(tmp_path / name)
    (tmp_path / "b" / "manifest.json").write_text("")
    with pytest.warns(RuntimeWarning, match="b/manifest.json is damaged"):
        assert zerorng.latest_checkpoint(tmp_path) == tmp_path / "a"


def test_pruning_deletes_only_what_zerorng_wrote(tmp_path):
    run = tmp_path / "run"
    zerorng.save(tmp_path / "elsewhere")
    for name in "abcdef":
        zerorng.save(run / name)
    (run / "best").symlink_to("c")
    (run / "link").symlink_to(tmp_path / "elsewhere")
    (run / "foreign").mkdir()
    theirs = [run / "log.txt", run / "a" / "notes.txt", run / "a" / "model.safetensors", run / "foreign/manifest.json"]
    for file in theirs:
        file.write_text("{}")
    data_files(run / "f")[0].unlink()

    assert "keep=0" in refusal(zerorng.prune_checkpoints, run, keep=0)
    assert "not zerorng's" in refusal(zerorng.save, run / "foreign")
    assert zerorng.prune_checkpoints(run, keep=2) == [run / "b", run / "a"]
    assert all(file.read_text() == "{}" for file in theirs)
    assert len(list((run / "a").iterdir())) == 2
    assert not (run / "b").exists()
    assert all(zerorng.load(run / name) == {} for name in ("best", "link", "d", "e"))


def _hold_writes():
    """No file is written until the event is set."""
    gate, write = threading.Event(), datafile.write
    datafile.write = lambda *args: (gate.wait(60), write(*args))[1]
    return gate


def _in_background(folder):
    run, gate, history = build(torch.bfloat16), _hold_writes(), [1]
    train(run, 1)
    first, pending = snapshot(run), zerorng.save_in_background(folder / "1", **run, history=history)
    train(run, 2)
    history.append(2)
    assert zerorng.prune_checkpoints(folder, keep=1) == []
    assert not pending.done()
    assert not pending.path.exists()

    threading.Timer(0.1, gate.set).start()
    zerorng.save_in_background(folder / "2", **run).wait()
    assert pending.done()
    second = snapshot(run)
    assert zerorng.load(folder / "1", **run) == {"history": [1]}
    assert same(snapshot(run), first)

    train(run, 2)
    gate.clear()
    zerorng.save_in_background(folder / "at-exit", **run)
    dist.destroy_process_group()
    threading.Timer(0.3, gate.set).start()
    return second


def _closed(path):
    run = build()
    pending = zerorng.save_in_background(path, **run)
    run["optimizer"].close()
    assert pending.done()
    for thread in threading.enumerate():
        if thread.name.startswith("zerorng"):
            thread.join(10)
    return [thread.name for thread in threading.enumerate()]


def test_closing_the_optimizer_finishes_a_background_save_and_leaves_no_thread(tmp_path):
    assert run_ranks(2, _closed, tmp_path) == [["MainThread"]] * 2
    assert zerorng.latest_checkpoint(tmp_path) == tmp_path


def test_a_background_save_holds_the_state_of_its_call_and_outlives_the_program(tmp_path):
    expected = run_ranks(2, _in_background, tmp_path)[0]
    assert zerorng.latest_checkpoint(tmp_path).name == "at-exit"
    for name in ("2", "at-exit"):
        run = build(torch.bfloat16)
        load_noting(tmp_path / name, **run)
        assert same(snapshot(run), expected)
