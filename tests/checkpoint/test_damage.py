"""A checkpoint that is damaged, or is not this program's, is refused by name while nothing has changed."""

import json
import os
import shutil

import pytest
import torch
import torch.distributed as dist

import zerorng
from tests.checkpoint.support import (
    build,
    data_files,
    fields_of,
    flip,
    refusal,
    rewrite_manifest,
    same,
    snapshot,
    train,
)
from tests.ranks import run_ranks
from zerorng.rng._hooks import local_state


def _swap(a, b):
    first, second = a.read_bytes(), b.read_bytes()
    a.write_bytes(second)
    b.write_bytes(first)


def _to_pipe(file):
    file.unlink()
    os.mkfifo(file)


# Each takes rank 1's file, rank 0's, and rank 1's of the step before.
DAMAGE = {
    "missing": lambda file, *_: file.unlink(),
    "truncated": lambda file, *_: os.truncate(file, file.stat().st_size - 1),
    "emptied": lambda file, *_: file.write_bytes(b""),
    "longer": lambda file, *_: file.write_bytes(file.read_bytes() + b"0"),
    "header": lambda file, *_: flip(file, 30),
    "tensor": lambda file, *_: flip(file, file.stat().st_size // 2),
    "checksums": lambda file, *_: flip(file, -1),
    "another rank's": lambda file, other, _: _swap(file, other),
    "another step's": lambda file, _, older: shutil.copy(older, file),
    "a pipe": lambda file, *_: _to_pipe(file),
}


def _damaged(folder):
    run, messages = build(), {}
    train(run, 1)
    zerorng.save(folder / "older", **run)
    older = snapshot(run)
    for kind, damage in DAMAGE.items():
        train(run, 1)
        zerorng.save(folder / "newer", **run)
        files = data_files(folder / "newer")
        dist.barrier()
        if dist.get_rank() == 0:
            damage(files[1], files[0], data_files(folder / "older")[1])
        train(run, 1)
        before = snapshot(run), local_state()
        messages[kind] = refusal(zerorng.load, folder / "newer", **run)
        assert any(file.name in messages[kind] for file in files)
        assert same((snapshot(run), local_state()), before)
        assert zerorng.latest_checkpoint(folder) == folder / "older"
    zerorng.load(folder / "older", **run)
    assert same(snapshot(run), older)
    return messages


def test_all_ranks_refuse_a_damaged_file_and_the_older_checkpoint_loads(tmp_path):
    first, second = run_ranks(2, _damaged, tmp_path, env={"PYTHONWARNINGS": "ignore"})
    assert first == second
    assert "missing" in first["missing"]
    assert "truncated" in first["truncated"]


@pytest.fixture
def run(tmp_path):
    """Trained beyond its checkpoint in `tmp_path`. The test must leave it as it is."""
    run = build()
    train(run, 1)
    zerorng.save(tmp_path, **run, step=1)
    train(run, 2)
    before = snapshot(run), local_state()
    yield run
    assert same((snapshot(run), local_state()), before)


def test_no_byte_of_a_file_is_unchecked(tmp_path, run):
    for file in tmp_path.iterdir():
        for offset in range(0, size := file.stat().st_size, size // 40):
            flip(file, offset)
            assert file.name in refusal(zerorng.load, tmp_path, **run)
            flip(file, offset)


def test_a_newer_format_is_named_and_never_passed_over(tmp_path, run):
    file = tmp_path / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 3}))
    assert "format version 3" in refusal(zerorng.load, tmp_path, **run)
    assert "Upgrade zerorng" in refusal(zerorng.latest_checkpoint, tmp_path)


def test_wrong_paths_and_names_are_refused(tmp_path, run):
    with pytest.raises(FileNotFoundError, match="no checkpoint at"):
        zerorng.load(tmp_path / "absent", **run)
    assert "is a file" in refusal(zerorng.load, tmp_path / "manifest.json")
    assert "is a file" in refusal(zerorng.save, tmp_path / "manifest.json")
    assert all("not a path" in refusal(zerorng.save, path) for path in ("", None, "s3://bucket/run"))
    assert "has no ema" in refusal(zerorng.load, tmp_path, **run, ema=run["model"])
    assert "can't be loaded into" in refusal(zerorng.load, tmp_path, model=run["optimizer"])
    assert "can't be loaded into" in refusal(zerorng.load, tmp_path, optimizer=run["optimizer"].state_dict())


def test_another_programs_objects_are_refused(tmp_path, run):
    def refused(**changed):
        return refusal(zerorng.load, tmp_path, **(run | changed))

    with torch.random.fork_rng():
        nn, params = torch.nn, list(run["model"].parameters())
        wider = nn.Sequential(nn.Linear(131, 101), nn.Tanh(), nn.Tanh(), nn.Linear(101, 8))
        assert "model['3.weight'] was saved with shape (7, 101), not (8, 101)" in refused(model=wider)
        assert "also has ['3.weight', '3.bias']" in refused(model=run["model"][:1])
        assert "lacks ['4.weight'" in refused(model=nn.Sequential(*run["model"], nn.Linear(1, 1)))
    assert "saved from AdamW, and is now Adam" in refused(optimizer=torch.optim.Adam(params))
    assert "saved with 4 parameters" in refused(optimizer=torch.optim.AdamW(params[:3]))
    assert "was 0.weight" in refused(optimizer=torch.optim.AdamW(params[::-1]))
    assert "is now LinearLR" in refused(scheduler=torch.optim.lr_scheduler.LinearLR(torch.optim.SGD(params)))


def test_parameters_of_one_shape_in_another_order_are_refused(tmp_path):
    model = torch.nn.ParameterDict({"a": torch.ones(2), "b": torch.ones(2)})
    zerorng.save(tmp_path, model=model, optimizer=zerorng.optim.Adam([model["a"], model["b"]]))
    swapped = zerorng.optim.Adam([model["b"], model["a"]])
    assert "same order" in refusal(zerorng.load, tmp_path, model=model, optimizer=swapped)


class Choosy:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state
        if state == "bad":
            raise KeyError("no")


def _one_rank_refuses(path):
    run = build()
    zerorng.save(path, **run, choosy=Choosy("bad" if dist.get_rank() else "good"))
    train(run, 2)
    run["choosy"] = Choosy("live")
    before = snapshot(run), local_state()
    message = refusal(zerorng.load, path, **run)
    assert same((snapshot(run), local_state()), before)
    return message


def test_an_object_that_refuses_on_one_rank_is_put_back_on_all(tmp_path):
    assert all("On rank 1: choosy refused" in message for message in run_ranks(2, _one_rank_refuses, tmp_path))


def test_damaged_random_state_raises_unless_it_is_left_out(tmp_path, run):
    fields = fields_of(tmp_path)
    state = fields["random"]["variants"][0]["state"]
    state["dict"] = [pair for pair in state["dict"] if pair[0] != "numpy"]
    rewrite_manifest(tmp_path, fields)
    assert "'numpy'" in refusal(zerorng.load, tmp_path, **run)
    assert zerorng.load_without_rng(tmp_path) == {"step": 1}
