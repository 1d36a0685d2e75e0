"""Resuming gives the bits of a run that never stopped, at any number of replicas."""

import pytest
import torch

import zerorng
from tests.checkpoint.support import build, load_noting, same, snapshot, train
from tests.ranks import run_ranks


def _unbroken(path, dtype):
    run = build(dtype)
    train(run, 3)
    zerorng.save(path / "step-3", **run, step=3)
    middle = snapshot(run)
    train(run, 3)
    return middle, snapshot(run)


def _resumed(path, dtype, options):
    run = build(dtype, seed=99, **options)
    values, notices = load_noting(zerorng.latest_checkpoint(path), **run)
    middle = snapshot(run)
    train(run, 3)
    return values, notices, middle, snapshot(run)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resume_at_any_size_ends_on_the_same_bits(tmp_path, dtype):
    middle, end = run_ranks(2, _unbroken, tmp_path, dtype)[0]
    assert ("master" in middle["optimizer"]["state"][0]) == (dtype == torch.bfloat16)
    for size, options in [(1, {}), (2, {}), (3, {"max_chunk_bytes": 30_000, "transport": "process_group"})]:
        for rank, result in enumerate(run_ranks(size, _resumed, tmp_path, dtype, options)):
            values, notices, loaded, resumed = result
            assert values == {"step": 3}
            assert same(loaded, middle)
            assert same(resumed, end)
            assert ["derived afresh" in notice for notice in notices] == [True] * (size != 2 and rank == 0)
