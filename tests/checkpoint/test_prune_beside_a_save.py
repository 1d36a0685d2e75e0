"""Pruning while a background save is being committed."""

import errno
import itertools
import os
import threading
from unittest import mock

import torch

import zerorng
from zerorng._checkpoint import folder

LIMIT_S = 30


def start_a_held_save(run, step):
    """A background save that waits to rename its hidden folder, and the call that lets it end."""
    at_rename, go, rename = threading.Event(), threading.Event(), os.rename

    def held(source, target):
        if target == run / f"step-{step}":
            at_rename.set()
            go.wait(LIMIT_S)
        rename(source, target)

    with mock.patch("os.rename", held):
        pending = zerorng.save_in_background(run / f"step-{step}", step=step)
        assert at_rename.wait(LIMIT_S)
    return lambda: (go.set(), pending.wait())


def test_a_save_may_end_after_any_look_that_a_prune_takes(tmp_path):
    stat = os.stat
    for moment in itertools.count():
        run = tmp_path / str(moment)
        for step in (1, 2):
            zerorng.save(run / f"step-{step}", step=step)
        end, looks = start_a_held_save(run, 3), itertools.count()

        def looking(*args, end=end, looks=looks, moment=moment, **options):
            try:
                return stat(*args, **options)
            finally:
                if threading.current_thread() is threading.main_thread() and next(looks) == moment:
                    end()

        with mock.patch("os.stat", looking):
            assert run / "step-1" in zerorng.prune_checkpoints(run, keep=1)
        end()
        assert zerorng.load(zerorng.latest_checkpoint(run))["step"] == 3
        if next(looks) <= moment:
            break
    assert moment > 10


def test_a_save_that_moves_file_by_file_is_no_leftover(tmp_path):
    moved, go, rename = threading.Event(), threading.Event(), os.rename

    def by_file(source, target):
        if target == tmp_path / "step-1":
            raise OSError(errno.EMFILE, "Too many files in the folder")
        rename(source, target)
        if target.parent == tmp_path / "step-1" and folder._OUR_FILE.fullmatch(target.name):
            moved.set()
            go.wait(LIMIT_S)

    with mock.patch("os.rename", by_file):
        pending = zerorng.save_in_background(tmp_path / "step-1", values=torch.arange(5))
        assert moved.wait(LIMIT_S)
        zerorng.prune_checkpoints(tmp_path, keep=1)
        go.set()
        pending.wait()
    assert zerorng.load(tmp_path / "step-1")["values"].tolist() == [0, 1, 2, 3, 4]
