"""Stand-ins for object stores' mounts and for NFS, with the rules that their manuals give, on one host a rank."""

import builtins
import contextlib
import errno
import os
import pathlib
import stat
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

import zerorng
from tests.checkpoint.support import build, data_files, refusal, same, snapshot, train
from tests.checkpoint.test_cli import command
from tests.ranks import run_ranks
from zerorng._checkpoint import disk, manifest

REAL = {name: getattr(os, name) for name in ("open", "stat", "fsync", "rename", "unlink", "rmdir", "listdir", "write")}


def fail(code):
    raise OSError(code, os.strerror(code))


class Mount:
    """A host's view of the files under `root`. A method takes the place of the function of its name in `os`."""

    def __init__(self, root):
        self.root = str(root)

    @contextlib.contextmanager
    def mounted(self):
        def routed(name):
            def call(target, *args, **kwargs):
                is_ours = isinstance(target, int) or str(target).startswith(self.root)
                return (getattr(self, name) if is_ours else REAL[name])(target, *args, **kwargs)

            return call

        def opening(file, *args, real=builtins.open, **kwargs):
            return real(file, *args, **{"opener": lambda path, flags: os.open(path, flags, 0o666)} | kwargs)

        with contextlib.ExitStack() as stack:
            for name in REAL.keys() & set(dir(self)):
                stack.enter_context(mock.patch.object(os, name, routed(name)))
                if sys.version_info < (3, 11) and name in ("stat", "rename", "unlink", "rmdir", "listdir"):
                    # Its pathlib has taken these from os at import.
                    stack.enter_context(mock.patch.object(pathlib._normal_accessor, name, routed(name)))
            stack.enter_context(mock.patch.object(os, "replace", os.rename))
            stack.enter_context(mock.patch.object(builtins, "open", opening))
            stack.enter_context(mock.patch.object(disk, "PAUSES_S", (0,)))
            yield self


class WriteOnce(Mount):
    """Mountpoint for S3: only new files, no write after a flush, no rename, and no empty folders."""

    def __init__(self, root):
        super().__init__(root)
        self.flushed = set()

    def open(self, path, flags, *args):
        if flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_EXCL and os.path.exists(path):
            fail(errno.EPERM)
        self.flushed.discard(descriptor := REAL["open"](path, flags, *args))
        return descriptor

    def write(self, descriptor, data):
        return fail(errno.EPERM) if descriptor in self.flushed else REAL["write"](descriptor, data)

    def fsync(self, descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            fail(errno.ENOSYS)
        self.flushed.add(descriptor)

    def rename(self, *_):
        fail(errno.ENOSYS)

    def unlink(self, path):
        REAL["unlink"](path)
        with contextlib.suppress(OSError):
            REAL["rmdir"](Path(path).parent)

    def rmdir(self, _):
        fail(errno.EPERM)


class NoDeleting(WriteOnce):
    """The same, without --allow-delete."""

    def unlink(self, path):
        REAL["stat"](path)
        fail(errno.EPERM)


class SmallRenames(Mount):
    """gcsfuse with --rename-dir-limit, under a sandbox that hides that it is FUSE."""

    def rename(self, path, target):
        if os.path.isdir(path) and len(os.listdir(path)) > 2:
            fail(errno.EMFILE)
        REAL["rename"](path, target)


class Nfs(Mount):
    """It remembers a missing name until its folder is opened, loses replies to renames, and keeps deleted files."""

    def __init__(self, root):
        super().__init__(root)
        self.missing = set()

    def _look_up(self, name, path, *args, **kwargs):
        steps = [step for step in [Path(path), *Path(path).parents] if str(step).startswith(self.root)]
        if self.missing.intersection(steps):
            fail(errno.ENOENT)
        try:
            result = REAL[name](path, *args, **kwargs)
        except FileNotFoundError:
            if dist.get_rank():  # The first rank makes the names, and a host knows of its own changes.
                self.missing.add([step for step in steps if not os.access(step, os.F_OK)][-1])
            raise
        if name != "stat":
            self.missing = {each for each in self.missing if each.parent != Path(path)}
        return result

    def stat(self, path, **options):
        return self._look_up("stat", path, **options)

    def open(self, *args):
        return self._look_up("open", *args)

    def listdir(self, path):
        return self._look_up("listdir", path)

    def rename(self, path, target):
        REAL["rename"](path, target)
        fail(errno.ENOENT)

    def unlink(self, path):
        """Someone is always reading the data files."""
        if Path(path).suffix == ".safetensors":
            return REAL["rename"](path, Path(path).with_name(f".nfs{REAL['stat'](path).st_ino:024x}"))
        return REAL["unlink"](path)


class Caching(WriteOnce):
    """A mount that goes on missing a manifest for one look after another host has written it."""

    def __init__(self, root):
        super().__init__(root)
        self.seen = set()

    def open(self, path, flags, *args):
        if dist.get_rank() and Path(path).name == manifest.NAME and os.path.exists(path) and path not in self.seen:
            self.seen.add(path)
            fail(errno.ENOENT)
        return super().open(path, flags, *args)


def _a_runs_life(kind, root):
    run, folder = build(), root / "runs" / "a"
    with kind(root).mounted():
        assert zerorng.latest_checkpoint(folder) is None
        for step in range(1, 4):
            train(run, 1)
            for path in (folder / f"step-{step}", folder / "last"):
                if step == 1:
                    assert "no checkpoint at" in refusal(zerorng.load, path)
                (zerorng.save if step % 2 else zerorng.save_in_background)(path, **run, step=step)
                assert zerorng.latest_checkpoint(folder) == path
            zerorng.prune_checkpoints(folder, keep=1)
        saved = snapshot(run)
        for path in (folder / "step-3", folder / "last"):
            train(run, 1)
            assert zerorng.load(path, **run) == {"step": 3} and same(snapshot(run), saved)
        if dist.get_rank() == 0 and kind is WriteOnce:
            assert command("export", folder / "last", root / "out") == 0


@pytest.mark.parametrize("kind", [WriteOnce, Caching, SmallRenames, Nfs])
def test_saving_overwriting_finding_pruning_and_loading_work_and_leave_nothing_behind(tmp_path, kind):
    run_ranks(2, _a_runs_life, kind, tmp_path, env={"PYTHONWARNINGS": "error::RuntimeWarning"})
    left = [path for path in (tmp_path / "runs").rglob("*") if path.is_file() and not path.name.startswith(".nfs")]
    assert sorted(path.parent.name for path in left) == ["last"] * 3 + ["step-3"] * 3


def test_where_nothing_may_be_deleted_new_paths_work_and_an_old_one_stays_whole(tmp_path):
    with NoDeleting(tmp_path).mounted():
        for step in (1, 2):
            zerorng.save(tmp_path / str(step), step=step)
        assert "right to delete" in refusal(zerorng.save, tmp_path / "2", step=3)
        assert zerorng.load(zerorng.latest_checkpoint(tmp_path)) == {"step": 2}


def test_on_fuse_no_folder_is_renamed_since_blobfuse_does_that_file_by_file(tmp_path):
    device = tmp_path.stat().st_dev
    table = f"36 35 {os.major(device)}:{os.minor(device)} / /mnt rw - fuse.blobfuse2 blobfuse2 rw\n".encode()
    with mock.patch.object(Path, "read_bytes", return_value=table), mock.patch("os.rename", wraps=os.rename) as rename:
        for step in (1, 2):
            zerorng.save(tmp_path / str(step), step=step)
        zerorng.prune_checkpoints(tmp_path, keep=1)
    assert [call.args[0].name for call in rename.call_args_list] == [manifest.NEXT] * 2
    assert os.listdir(tmp_path) == ["2"]


@pytest.mark.parametrize("torn", [manifest.NEXT, manifest.NAME])
@pytest.mark.parametrize("name", ["1", "2"])
def test_a_kill_in_the_middle_of_a_manifest_leaves_the_old_checkpoint_or_the_new(tmp_path, torn, name):
    """The mount uploads what a killed process had written."""

    def write_half(path, data, write=disk.write_new):
        write(path, data[: len(data) // 2] if path.name == torn else data)
        if path.name == torn:
            raise OSError("killed")

    with WriteOnce(tmp_path).mounted():
        zerorng.save(tmp_path / "1", step=1)
        with mock.patch.object(disk, "write_new", write_half), mock.patch("zerorng._checkpoint.folder.Draft.abandon"):
            refusal(zerorng.save, tmp_path / name, step=2)
        assert zerorng.load(zerorng.latest_checkpoint(tmp_path)) == {"step": 1 if torn == manifest.NEXT else 2}
        zerorng.save(tmp_path / "1", step=3)
        zerorng.prune_checkpoints(tmp_path, keep=1)
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "1", tmp_path / "1" / manifest.NAME, *data_files(tmp_path / "1")]


def test_a_load_opens_a_file_again_when_its_handle_goes_stale(tmp_path):
    run, reads, stale = build(), [], set()
    train(run, 1)
    zerorng.save(tmp_path, **run)
    saved = snapshot(run)
    train(run, 1)

    def read(descriptor, *args, real=os.preadv):
        reads.append(descriptor)
        stale.update([descriptor] if len(reads) % 7 == 0 else [])
        return fail(errno.ESTALE) if descriptor in stale else real(descriptor, *args)

    def close(descriptor, real=os.close):
        stale.discard(descriptor)
        real(descriptor)

    with Mount(tmp_path).mounted(), mock.patch("os.preadv", read), mock.patch("os.close", close):
        zerorng.load(tmp_path, **run)
    assert len(reads) > 14 and same(snapshot(run), saved)
