"""A checkpoint of format 2 opens for ever. If this fails, mend the reader, never the folder."""

import torch

import zerorng
from tests.checkpoint import format_2
from tests.checkpoint.support import load_noting
from tests.ranks import run_ranks
from tests.twins import rank


def _open():
    run = format_2.build()
    values, _ = load_noting(format_2.FOLDER, **run)
    model, saved = run["model"], run["optimizer"].state_dict()
    assert values == format_2.VALUES | {"rank": rank()}
    assert model.own.tolist() == torch.eye(3)[rank()].tolist()
    moved = (1 + 1.5) / 1024  # two steps of SGD with momentum 0.5, on a gradient of 1
    assert model["full"].tolist() == [index - moved for index in range(400)]
    assert model["low"].unique().tolist() == [2.0]
    full, low = saved["state"].values()
    assert full["momentum_buffer"].tolist() == [1.5] * 400
    assert torch.equal(low["master"], torch.full((2, 3), 2 - moved))
    group = saved["param_groups"][0]
    assert (group["lr"], group["rng_seed"], group["rng_clock"], run["scheduler"].last_epoch) == (2**-11, 1234, 2, 2)
    return format_2.draws()


def test_it_opens_on_its_own_three_ranks_and_their_generators_continue():
    assert run_ranks(3, _open) == [
        [285627133, 1376678134, 107818718],
        [1358840120, 518857167, 1562109053],
        [3563864369, 1592082244, 1086117644],
    ]


def test_it_opens_on_one():
    assert zerorng.latest_checkpoint(format_2.FOLDER) == format_2.FOLDER
    _open()
