"""What goes in comes back; what can't is refused by name, before anything is written."""

import argparse
import collections
import datetime
import enum
import pathlib
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import zerorng
from tests.checkpoint.support import load_noting, refusal, same
from zerorng._checkpoint import reader, writer
from zerorng._checkpoint.tensors import STORED_AS

ORDINARY = {
    "none": None,
    "numbers": [True, -(2**200), 2**64 - 1, 0.1, -0.0, 1.0, float("inf"), float("nan"), 1 + 2j],
    "text": ["", 'a"\\', "\ud800é", b"\x00\xff"],
    "keys": {1: "a", "1": "b", (2, 3): None, None: 0, 1.5: 1, np.int64(7): torch.ones(2)},
    "like_a_tag": {"tensor": "x", "dict": []},
    "containers": [(), (1, [2, (3,)]), {1, "a"}, frozenset({2}), range(1, 9, 2), collections.deque([1], 4)],
    "mappings": [collections.OrderedDict(b=1, a=2), collections.Counter([3, 3]), collections.defaultdict(list, a=[1])],
    "args": argparse.Namespace(lr=3e-4, out=pathlib.Path("a/b"), betas=(0.9, 0.95), dtype=torch.bfloat16),
    "simple": types.SimpleNamespace(device=torch.device("cuda:1"), shape=torch.Size([2]), torch=torch.__version__),
    "times": [datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc), datetime.timedelta(-1, 5, 7)],
    "numpy": [
        np.arange(6).reshape(2, 3).T,
        np.float32(0.1),
        np.float64("inf"),
        np.bool_(True),
        np.zeros(0),
        np.ones(()),
    ],
    "views": [torch.arange(12).view(3, 4).T[1:], torch.ones(()).expand(1), torch.ones(3).expand(2, 3)],
    "odd": [torch.empty(0, 3), torch.tensor(2.5), torch.tensor([1 + 2j]).conj()],
    "path": "a keyword like any other",
}


def test_ordinary_values_come_back_as_they_went_in(tmp_path):
    zerorng.save(tmp_path, **ORDINARY)
    loaded = zerorng.load(tmp_path)
    assert list(loaded) == list(ORDINARY)
    for name, value in ORDINARY.items():
        assert same(loaded[name], value), name


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_keeps_its_bits(tmp_path):
    raw = torch.arange(48, dtype=torch.uint8)
    tensors = {name: (raw % 2 if name == "bool" else raw).view(getattr(torch, name)) for name in STORED_AS}
    zerorng.save(tmp_path, **tensors)
    assert same(zerorng.load(tmp_path), tensors)


_scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
_values = st.recursive(
    _scalars,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(_scalars, inner),
    max_leaves=9,
)


def test_any_nesting_of_plain_values_comes_back(tmp_path):
    @settings(max_examples=15, derandomize=True, database=None, deadline=None)
    @given(_values)
    def check(value):
        zerorng.save(tmp_path, value=value)
        assert same(zerorng.load(tmp_path)["value"], value)

    check()


def test_equal_tensors_are_stored_once_and_come_back_apart(tmp_path):
    zerorng.save(tmp_path, a=torch.zeros(100_000), b=[torch.zeros(100_000)])
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 450_000
    loaded = zerorng.load(tmp_path)
    loaded["a"] += 1
    assert not loaded["b"][0].any()


_loop = []
_loop.append(_loop)


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ({"f": [print]}, "bad['f'][0] can't be stored: it is a builtin"),
        (argparse.Namespace(kind=enum.IntEnum("Kind", "A").A), "bad['kind'] can't be stored: it is a Kind"),
        (collections.namedtuple("Point", "x")(1), "it is a Point"),
        ([torch.nn.ReLU()], "a keyword of its own"),
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.nn.LazyLinear(2), "bad['weight'] can't be stored: it has no values"),
        (np.array([print]), "bad can't be stored"),
        (_loop, "contains itself"),
    ],
)
def test_a_value_that_needs_code_is_refused_before_anything_is_written(tmp_path, value, named):
    assert named in refusal(zerorng.save, tmp_path / "run" / "checkpoint", fine=1, bad=value)
    assert not list(tmp_path.iterdir())


def _helpers():
    optimizer = torch.optim.SGD([torch.ones(2, requires_grad=True)], lr=1, momentum=0.9)
    schedules = torch.optim.lr_scheduler
    parts = [schedules.LambdaLR(optimizer, lambda step: 0.5), schedules.MultiStepLR(optimizer, [3, 3, 9])]
    return {
        "optimizer": optimizer,
        "sequential": schedules.SequentialLR(optimizer, parts, [2]),
        "cycle": schedules.OneCycleLR(optimizer, 0.1, total_steps=9),
        "plateau": schedules.ReduceLROnPlateau(optimizer),
        "scaler": torch.amp.GradScaler("cpu"),
    }


def test_schedulers_scalers_generators_and_tensors_are_restored_in_place(tmp_path):
    old, new, generator = _helpers(), _helpers(), torch.Generator().manual_seed(3)
    old["scaler"].scale(old["optimizer"].param_groups[0]["params"][0].sum()).backward()
    old["scaler"].step(old["optimizer"])
    old["scaler"].update(8.0)
    old["sequential"].step()
    old["cycle"].step()
    zerorng.save(tmp_path, **old, generator=generator, scale=torch.tensor([3.0]), step=4)
    fresh, scale = torch.Generator(), torch.nn.Parameter(torch.zeros(1))
    assert zerorng.load(tmp_path, **new, generator=fresh, scale=scale, step=0)["step"] == 4
    assert all(same(new[name].state_dict(), old[name].state_dict()) for name in old)
    assert same(fresh.get_state(), generator.get_state())
    assert scale.item() == 3


class Awkward(torch.nn.Module):
    def __init__(self, tied=True, note=None):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)
        if tied:
            self.head.weight = self.embed.weight
        self.conv = torch.nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last)
        self.normed = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
        self.register_buffer("positions", torch.randperm(5).expand(2, 5))
        self.note = note

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        if state == "unacceptable":
            raise ValueError("no")
        self.note = state


def test_awkward_modules_load_into_their_own_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_BATCH_BYTES", 100)
    old, new = Awkward(note={"history": torch.ones(3)}), Awkward()
    zerorng.save(tmp_path, model=torch.compile(old, backend="eager"))
    address = new.head.weight.data_ptr()
    zerorng.load(tmp_path, model=new)
    assert same(new.state_dict(), old.state_dict())
    assert new.embed.weight.data_ptr() == new.head.weight.data_ptr() == address


@pytest.mark.parametrize(("options", "named"), [({"tied": False}, "tied now"), ({"note": "unacceptable"}, "no")])
def test_a_module_that_does_not_fit_stays_as_it_was(tmp_path, options, named):
    zerorng.save(tmp_path, model=Awkward(**options))
    model = Awkward(note=1)
    before = model.embed.weight.clone()
    assert named in refusal(zerorng.load, tmp_path, model=model)
    assert torch.equal(model.embed.weight, before)
    assert model.note == 1


def test_lazy_modules_other_precisions_and_saved_state_dicts_load(tmp_path):
    old, lazy, half = torch.nn.Linear(3, 2), torch.nn.LazyLinear(2), torch.nn.Linear(3, 2).bfloat16()
    zerorng.save(tmp_path, lazy=old, half=old.state_dict())
    values, notices = load_noting(tmp_path, lazy=lazy, half=half)
    assert values == {}
    assert same(lazy.weight, old.weight)
    assert same(half.weight, old.weight.bfloat16())
    assert ["converted" in notice for notice in notices] == [True]


def test_shared_tensors_are_dealt_out_to_even_the_load():
    big = 5 * writer._SHARE_BYTES // 4 + 1
    shares = writer.deal([{"big": [big, 4], "own": [9, 4]}, {"big": [big, 4]}, {}], [2 * writer._SHARE_BYTES, 0, 0])
    assert list(shares) == ["big"]
    ranks, starts, stops = zip(*shares["big"], strict=True)
    assert (*starts, big) == (0, *stops)
    assert ranks == (1, 1, 1, 0, 1, 0)
