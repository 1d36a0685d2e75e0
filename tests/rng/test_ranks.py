"""rng's collectives on real processes, with no optimizer."""

import io
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

from tests.ranks import run_ranks
from tests.rng.support import draw, draw_all, forked
from zerorng import _layout, rng


def place_on(*names):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
    _layout.install(_layout.from_mesh(mesh, torch.device("cpu")))


def complaint(call=rng.check):
    try:
        call()
    except (RuntimeError, ValueError) as error:
        return str(error)
    return None


def make_mistakes():
    place_on("dp", "tp")
    rank, found = dist.get_rank(), {}
    torch.manual_seed(0)
    found["unseeded"] = complaint()
    rng.seed_all(1)
    found["building"] = complaint()
    mistakes = {
        "none": lambda: [forked("expert") for _ in range(rank)] + [draw() for _ in range(rank // 2)],
        "iterator": lambda: rank == 2 and iter(DataLoader([0])),
        "fork": lambda: rank == 0 and forked("data"),
        "shared": lambda: rank < 2 and forked("shared"),
        "manual_seed": lambda: torch.manual_seed(0),
        "copied": lambda: rng.set_stream_state("tensor", {"key": "00", "count": 0}),
        "clock": lambda: rank == 3 and rng.advance(),
        "definition": lambda: rank == 1 and rng.add_stream("noise"),
    }
    for name, mistake in mistakes.items():
        rng.seed_all(1, stream="dropout")
        mistake()
        before = torch.get_rng_state()
        found[name] = complaint()
        assert torch.equal(torch.get_rng_state(), before)
        if name not in ("clock", "definition"):
            rng.advance()
            rng.check()
    return found


def test_check_names_the_stream_and_the_ranks():
    found, *others = run_ranks(4, make_mistakes)
    assert others == [found] * 3
    assert (found.pop("building"), found.pop("none")) == (None, None)
    expected = {
        "unseeded": "'dropout' is shared by ranks 0, 1, 2, 3",
        "iterator": "'dropout' has drifted within a tensor group: rank 2 against rank 3",
        "fork": "'data' has drifted within a tensor group: rank 0 against rank 1",
        "shared": "'shared' has been entered unequally often: ranks 0, 1 against ranks 2, 3",
        "manual_seed": "'dropout' is shared by ranks 0, 1, 2, 3",
        "copied": "'tensor' is shared by ranks 0, 1, 2, 3",
        "clock": "ranks 0, 1, 2: seed 1 at clock 0; rank 3: seed 1 at clock 1",
        "definition": "'noise' is not defined alike: ranks 0, 2, 3 against rank 1",
    }
    for name, message in found.items():
        assert expected[name] in message
        assert len(message.splitlines()) == 2


def future():
    return (*draw_all(), forked("tensor"), forked("noise"))


def save():
    place_on("dp", "tp")
    rng.seed_all(1)
    rng.add_stream("noise", "rank")
    rng.advance()
    for _ in range(dist.get_rank()):
        future()
    buffer = io.BytesIO()
    torch.save(rng.gather_states(), buffer)
    return buffer.getvalue(), future()


def load_noting_warnings(saved):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rng.load_states(torch.load(io.BytesIO(saved), weights_only=True))
    return future(), [str(warning.message) for warning in caught]


def load_three_ways(saved):
    place_on("dp", "tp")
    same = load_noting_warnings(saved)
    damaged = torch.load(io.BytesIO(saved), weights_only=True)
    del damaged[2]["numpy"]
    before = torch.get_rng_state()
    refusal = complaint(lambda: rng.load_states(damaged))
    assert torch.equal(torch.get_rng_state(), before)
    place_on("tp", "dp")
    rng.seed_all(2)
    return same, refusal, load_noting_warnings(saved)


def test_every_ranks_state_is_gathered_and_loaded():
    saved, expected = zip(*run_ranks(4, save), strict=True)
    same, refusals, moved = zip(*run_ranks(4, load_three_ways, saved[3]), strict=True)
    assert list(same) == [(values, []) for values in expected]
    assert all("On rank 2" in refusal and "'numpy'" in refusal for refusal in refusals)
    assert moved[0][0][:3] == moved[2][0][:3] != moved[1][0][:3]
    assert ["another mesh" in " ".join(notices) for _, notices in moved] == [True, False, False, False]

    smaller = run_ranks(3, load_noting_warnings, saved[0])
    assert len({value for values, _ in smaller for value in values}) == 15
    assert [len(notices) for _, notices in smaller] == [1, 0, 0]
    assert "world size 4, and this one is 3" in smaller[0][1][0]


def test_with_no_process_group():
    rng.check()
    states = rng.gather_states()
    expected = draw_all()
    rng.load_states(states)
    assert draw_all() == expected
    with pytest.warns(RuntimeWarning, match="every generator is left as it was"):
        rng.load_states(states * 2)
    assert draw_all() != expected
    for bad in (None, [], states[0]):
        with pytest.raises(ValueError, match="gather_states"):
            rng.load_states(bad)
