"""Mounts that fail for a while or lack operations, and folders as people leave them."""

import errno
import os
import shutil
from unittest import mock

import pytest
import torch

import zerorng
from tests.checkpoint.support import data_files, flip, refusal
from tests.ranks import run_python
from zerorng._checkpoint import datafile, disk


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(disk, "PAUSES_S", (0, 0, 0))


def save_step(run, step):
    model = torch.nn.Linear(64, 64)
    zerorng.save(run / f"step-{step}", model=model, optimizer=torch.optim.SGD(model.parameters()), step=step)


def names(run):
    return sorted(path.name for path in run.iterdir())


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO])
def test_a_failed_look_at_a_manifest_is_tried_again_and_then_raised(tmp_path, code):
    for step in (1, 2):
        save_step(tmp_path, step)
    stat, failures = os.stat, [2]

    def flaky(path, **options):
        if str(path).endswith("step-2/manifest.json") and failures[0]:
            failures[0] -= 1
            raise OSError(code, os.strerror(code), str(path))
        return stat(path, **options)

    with mock.patch("os.stat", flaky):
        assert zerorng.latest_checkpoint(tmp_path) == tmp_path / "step-2"
        failures[0] = 1000
        assert os.strerror(code) in refusal(zerorng.latest_checkpoint, tmp_path)
        assert "Check the mount" in refusal(zerorng.prune_checkpoints, tmp_path, keep=1)
    assert names(tmp_path) == ["step-1", "step-2"]


def test_pruning_keeps_the_last_good_checkpoint(tmp_path):
    for step in (1, 2, 3):
        save_step(tmp_path, step)
    flip(data_files(tmp_path / "step-3")[0], 10_000)
    with pytest.warns(RuntimeWarning, match="kept in place of a damaged one"):
        assert zerorng.prune_checkpoints(tmp_path, keep=1) == [tmp_path / "step-1"]


@pytest.mark.parametrize("best", ["best", "best-0.31"])
def test_a_best_model_beside_the_steps_is_neither_resumed_nor_pruned_nor_counted(tmp_path, best):
    for step in (1, 2):
        save_step(tmp_path, step)
    zerorng.save(tmp_path / best, model=torch.nn.Linear(64, 64))
    assert zerorng.latest_checkpoint(tmp_path) == tmp_path / "step-2"
    assert zerorng.prune_checkpoints(tmp_path, keep=1) == [tmp_path / "step-1"]
    save_step(tmp_path, 3)
    zerorng.prune_checkpoints(tmp_path, keep=1)
    assert names(tmp_path) == [best, "step-3"]
    data_files(tmp_path / "step-3")[0].unlink()
    assert "Every checkpoint" in refusal(zerorng.latest_checkpoint, tmp_path)


def test_a_whole_checkpoint_named_best_stays_too(tmp_path):
    for step in (1, 2, 3):
        save_step(tmp_path, step)
    (tmp_path / "step-1").rename(tmp_path / "best")
    zerorng.prune_checkpoints(tmp_path, keep=1)
    assert names(tmp_path) == ["best", "step-3"]


@pytest.mark.parametrize("kind", ["no manifest.json", "a folder deeper", "which is not there"])
def test_a_run_does_not_start_afresh_beside_a_checkpoint_in_silence(tmp_path, kind):
    run = tmp_path / "run"
    save_step(run / "inner" if kind == "a folder deeper" else run, 1)
    if kind == "no manifest.json":
        (run / "step-1" / "manifest.json").unlink()
    elif kind == "which is not there":
        shutil.rmtree(run / "step-1")
        (run / "step-1").symlink_to(tmp_path / "unmounted")
    with pytest.warns(RuntimeWarning, match=kind):
        assert zerorng.latest_checkpoint(run) is None


@pytest.mark.filterwarnings("error")
def test_a_new_run_hears_nothing(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "log.txt").write_text("")
    assert zerorng.latest_checkpoint(tmp_path) is None


def test_the_home_folder_and_a_manifest_that_an_editor_has_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    zerorng.save("~/run/step-1", step=1)
    manifest = tmp_path / "run" / "step-1" / "manifest.json"
    manifest.write_bytes(manifest.read_bytes() + b"\r\n")
    assert zerorng.load(zerorng.latest_checkpoint("~/run")) == {"step": 1}


def test_a_run_in_a_folder_named_tilde_goes_on_there(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    save_step(tmp_path / "~" / "run", 1)
    assert zerorng.latest_checkpoint("~/run").resolve() == tmp_path / "~" / "run" / "step-1"


def test_a_byte_order_mark_does_not_make_a_checkpoint_the_newest(tmp_path):
    for step in (1, 2):
        save_step(tmp_path, step)
    manifest = tmp_path / "step-1" / "manifest.json"
    manifest.write_text(manifest.read_text(), "utf-8-sig")
    assert zerorng.load(tmp_path / "step-1") == {"step": 1}
    assert zerorng.prune_checkpoints(tmp_path, keep=1) == [tmp_path / "step-1"]


def test_a_newer_step_is_passed_over_only_for_lack_of_an_optimizer_and_never_in_silence(tmp_path):
    save_step(tmp_path, 1)
    zerorng.save(tmp_path / "step-2", optimizer={"state": {}, "param_groups": []}, step=2)
    zerorng.save(tmp_path / "step-3", step=3)
    with pytest.warns(RuntimeWarning, match="step-3 is newer, but has no optimizer"):
        assert zerorng.latest_checkpoint(tmp_path) == tmp_path / "step-2"


def test_a_folder_that_may_not_be_entered_is_named(tmp_path):
    for step in (1, 2):
        save_step(tmp_path, step)
    stat = os.stat

    def guarded(path, **options):
        if "step-2/" in str(path):
            raise PermissionError(errno.EACCES, "Permission denied")
        return stat(path, **options)

    with mock.patch("os.stat", guarded), pytest.warns(RuntimeWarning, match="step-2 is passed over"):
        assert zerorng.latest_checkpoint(tmp_path) == tmp_path / "step-1"


def test_a_save_after_a_lost_one_is_made_and_reports_the_loss(tmp_path):
    with mock.patch.object(datafile, "write", side_effect=OSError(errno.ENOSPC, "No space left")):
        zerorng.save_in_background(tmp_path / "1", step=1)
        assert zerorng.latest_checkpoint(tmp_path) is None
    with pytest.warns(RuntimeWarning, match="was lost.*No space left"):
        zerorng.save(tmp_path / "2", step=2)
    assert zerorng.load(tmp_path / "2") == {"step": 2}


def test_a_last_save_that_fails_fails_the_program(tmp_path):
    program = (
        "import sys, zerorng\n"
        "from zerorng._checkpoint import datafile\n"
        "datafile.write = lambda *_: open('/dev/full', 'wb', 0).write(b'x')\n"
        "zerorng.save_in_background(sys.argv[1], step=1)\n"
        "print('the end', file=(log := open(sys.argv[1] + '.log', 'w')))\n"
    )
    ended = run_python("-c", program, tmp_path / "last", check=False)
    assert (ended.returncode, (tmp_path / "last.log").read_text()) == (
        1,
        "the end\n",
    ) and "was not saved" in ended.stderr
