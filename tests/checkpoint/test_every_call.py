"""A random history of saves, damage, restarts and prunes, with an error or a kill at each file-system call in turn.

ZERORNG_HISTORIES sets how many histories are played, with every kind of fault at every call. Without it, there is one
history on each mount, and each call gets one fault.
"""

import builtins
import contextlib
import errno
import os
import random
import shutil
import stat
import warnings
from unittest import mock

import pytest
import torch

import zerorng
from tests.checkpoint.support import data_files, flip
from zerorng._checkpoint import disk
from zerorng._checkpoint.reader import Checkpoint

BY_PATH = ["stat", "lstat", "open", "listdir", "scandir", "mkdir", "rename", "replace", "unlink", "rmdir", "readlink"]
BY_DESCRIPTOR = ["fstat", "fsync", "write", "preadv"]
FAULTS = ["once", "outage", "kill"]
MODEL = torch.nn.Linear(4, 4)
STATE = {"model": MODEL, "optimizer": torch.optim.SGD(MODEL.parameters())}


class Killed(BaseException):
    """Raised by every call from the kill on, so that no clean-up can happen."""


class Mount:
    """The files under `root`, where call number `at` fails: "once", as an "outage" from there on, or by a "kill"."""

    def __init__(self, root, kind, at=None, how=None):
        self.root, self.kind, self.at, self.how, self.calls = str(root), kind, at, how, 0

    @contextlib.contextmanager
    def mounted(self):
        with contextlib.ExitStack() as stack:
            for owner, name in [*((os, name) for name in BY_PATH + BY_DESCRIPTOR), (builtins, "open")]:
                stack.enter_context(mock.patch.object(owner, name, self._wrap(name, getattr(owner, name))))
            yield

    def _wrap(self, name, real, is_folder=lambda target, look=os.stat: stat.S_ISDIR(look(target).st_mode)):
        def call(target, *args, **kwargs):
            if name not in BY_DESCRIPTOR and not str(target).startswith(self.root):
                return real(target, *args, **kwargs)
            self.calls += 1
            if self.at is not None and (self.calls == self.at or (self.calls > self.at and self.how != "once")):
                raise Killed if self.how == "kill" else OSError(errno.ESTALE, "Stale file handle")
            if self.kind != "disk" and name in ("fsync", "rename") and is_folder(target):
                raise OSError(errno.EINVAL if name == "fsync" else errno.ENOTSUP, "Not on an object store")
            if self.kind == "no renames" and name in ("rename", "replace"):
                raise OSError(errno.ENOSYS, "Not on an object store")
            return None if name == "fsync" else real(target, *args, **kwargs)

        return call


def good(run):
    """Each checkpoint that is whole, by name, with its step; None for one that can't be resumed from."""
    found = {}
    for path in run.iterdir():
        with contextlib.suppress(zerorng.CheckpointError), Checkpoint(path) as checkpoint:
            checkpoint.verify()
            if not path.name.startswith("."):
                step = checkpoint.manifest.objects.get("step")
                found[path.name] = step and step.variants[0].state
    return found


def newest(run):
    return max(filter(None, good(run).values()), default=None)


def draw_history(chance):
    """Operations in a random order, each as its name and a function of the run's folder and the step."""
    keep = chance.randint(1, 2)
    numbered = "save", lambda run, step: zerorng.save(run / f"step-{step}", **STATE, step=step)
    over_one_path = "save", lambda run, step: zerorng.save(run / "last", **STATE, step=step)
    history = [
        *(numbered, over_one_path, over_one_path),
        ("save the best", lambda run, _: zerorng.save(run / "best", model=MODEL)),
        ("restart", lambda run, _: zerorng.latest_checkpoint(run)),
    ]
    history.append(prune := ("prune", lambda run, _: zerorng.prune_checkpoints(run, keep)))
    chance.shuffle(history)
    return [numbered, *history] + ([prune] if history.index(prune) < history.index(numbered) else [])


def damage(chance, run):
    if names := sorted(good(run)):
        file = data_files(run / chance.choice(names[-2:]))[0]
        chance.choice([file.unlink, lambda: flip(file, file.stat().st_size - 200), lambda: os.truncate(file, 9)])()


def check(name, operation, run, mount, step):
    """Whatever befalls an operation, the run can resume from where it could before."""
    before, reached = good(run), newest(run)
    with mount.mounted(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            result, has_ended = operation(run, step), True
        except (zerorng.CheckpointError, Killed):
            result, has_ended = None, False
    after, case = good(run), (name, mount.at, mount.how, before)
    assert newest(run) in (({step} if has_ended else {step, reached}) if name == "save" else {reached}), case
    assert "best" in after or "best" not in before, case
    assert name == "prune" or before.keys() <= after.keys(), case
    if name == "restart" and has_ended and reached is not None:
        assert after[result.name] == reached, case
    if mount.at is None or (name == "restart" and mount.how == "once"):
        assert has_ended or (name == "restart" and reached is None), case


@pytest.mark.parametrize("kind", ["disk", "no folder renames", "no renames"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("ZERORNG_HISTORIES", "1"))))
def test_no_error_or_kill_loses_the_run(tmp_path, monkeypatch, seed, kind):
    monkeypatch.setattr(disk, "PAUSES_S", (0,))
    chance, run, trial = random.Random(f"{seed} {kind}"), tmp_path / "run", tmp_path / "trial"
    run.mkdir()
    for step, (name, operation) in enumerate(draw_history(chance), 1):
        if chance.random() < 0.3:
            damage(chance, run)

        def attempt(*fault, name=name, operation=operation, step=step):
            shutil.rmtree(trial, ignore_errors=True)
            shutil.copytree(run, trial)
            check(name, operation, trial, mount := Mount(trial, kind, *fault), step)
            return mount.calls

        kinds = 3 if "ZERORNG_HISTORIES" in os.environ else 1
        faults = [(at, how) for at in range(1, attempt() + 1) for how in chance.sample(FAULTS, kinds)]
        for fault in faults:
            attempt(*fault)
        attempt(*(chance.choice(faults) if chance.random() < 0.3 else ()))  # The history goes on from this one.
        shutil.rmtree(run)
        trial.rename(run)
