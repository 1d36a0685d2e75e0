"""A checkpoint of format 1 opens for ever. If this fails, mend the reader, never the folder."""

import torch

import zerorng
from tests.checkpoint import format_1
from tests.checkpoint.support import load_noting
from tests.ranks import run_ranks


def _open():
    run = format_1.build()
    values, _ = load_noting(format_1.FOLDER, **run)
    model, saved = run["model"], run["optimizer"].state_dict()
    assert values == format_1.VALUES
    moved = (1 + 1.5) / 1024  # two steps of SGD with momentum 0.5, on a gradient of 1
    assert model["full"].tolist() == [index - moved for index in range(5)]
    assert model["low"].unique().tolist() == [2.0]
    full, low = saved["state"].values()
    assert full["momentum_buffer"].tolist() == [1.5] * 5
    assert torch.equal(low["master"], torch.full((2, 3), 2 - moved))
    group = saved["param_groups"][0]
    assert (group["lr"], group["rng_seed"], group["rng_clock"], run["scheduler"].last_epoch) == (2**-11, 1234, 2, 2)
    return format_1.draws()


def test_it_opens_on_its_own_two_ranks_and_their_generators_continue():
    assert run_ranks(2, _open) == [[285627133, 1376678134, 107818718], [1358840120, 518857167, 1562109053]]


def test_it_opens_on_one():
    assert zerorng.latest_checkpoint(format_1.FOLDER) == format_1.FOLDER
    _open()
