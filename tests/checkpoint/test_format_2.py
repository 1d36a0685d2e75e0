"""A checkpoint of format 2 opens for ever. If this fails, mend the reader, never the folder."""

import sys

import pytest
import torch

import zerorng
from tests.checkpoint import format_2, format_2_compact, format_2_fields
from tests.checkpoint.support import load_noting
from tests.ranks import on_ranks, run_ranks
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


@on_ranks(1, 3)
def test_the_optional_fields_open():
    run = format_2_fields.build()
    load_noting(format_2_fields.FOLDER, **run)
    (boxed, wrapped), wrapper, gradient = run["model"].values(), run["wrapper"], torch.arange(6.0).view(2, 3)
    moment, generator = (run["boxed"].state[boxed][key] for key in ("moment", "generator"))
    assert moment.phase is format_2_fields.Phase.LATE and moment.values.stride() == (1, 2)
    assert generator.initial_seed() == 5
    assert torch.equal(wrapper.state[wrapped]["slow"], torch.arange(300.0))
    assert torch.equal(wrapper.optimizer.state[wrapped]["mean"], -torch.arange(300.0))
    format_2_fields.train(run)
    assert run["boxed"].state["calls"] == 3 and torch.equal(boxed, -(1 + 2 + 3) * gradient)
    assert wrapped.unique().tolist() == [-(1 + 1.5 + 1.75)]


@on_ranks(1, 4)
def test_compact_state_opens_and_goes_on_as_it_would_have():
    format_2_compact.train(unbroken := format_2_compact.build(), range(9))
    load_noting(format_2_compact.FOLDER, **(resumed := format_2_compact.build()))
    format_2_compact.train(resumed, range(3, 9))
    states = [run["optimizer"].state_dict()["state"] for run in (resumed, unbroken)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["object", "enum", "tensor"])
@pytest.mark.parametrize(
    "name", ["pathlib:Path", "os:getcwd", "this:Unimported", "torch:Tensor", f"{format_2_fields.__name__}:Path"]
)
def test_a_packed_value_can_name_only_the_optimizers_own_classes(kind, name):
    optimizer = format_2_fields.build()["boxed"]
    saved = optimizer.state_dict()
    saved["state"] = {0: {"moment": {"zerorng_packed": kind, "class": name}}}
    with pytest.raises(ValueError, match="no class of this optimizer's"):
        optimizer.load_state_dict(saved)
    assert "this" not in sys.modules
