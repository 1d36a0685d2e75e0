"""Fails when torch changes what zerorng/_compat/dispatch.py relies on."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from zerorng._compat.dispatch import dispatches_plainly, is_traced, is_transformed


def observed(run):
    found = []

    def function(x):
        found.append((is_traced(), is_transformed(), dispatches_plainly(x)))
        return x.sum()

    run(function, torch.ones(2))
    return found[0]


def within(mode):
    def run(function, x):
        with mode:
            function(x.detach())

    return run


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lambda function, x: function(x), (False, False, True)),
        (lambda function, x: function(torch.nn.Parameter(x)), (False, False, True)),
        (lambda function, x: torch.vmap(function)(x), (False, True, False)),
        (lambda function, x: torch.func.grad(function)(x), (False, True, False)),
        (lambda function, x: make_fx(function)(x), (True, False, False)),
        pytest.param(
            lambda function, x: torch.jit.trace(function, x),
            (True, False, False),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace"),
        ),
        (within(FakeTensorMode(allow_non_fake_inputs=True)), (True, False, False)),
        (within(FlopCounterMode(display=False)), (False, False, False)),
    ],
)
def test_tracers_transforms_and_modes_are_told_apart(run, expected):
    assert observed(run) == expected


def test_lazy_and_empty_tensors_need_the_dispatcher():
    negated = torch.ones(1, dtype=torch.complex64).conj().imag
    for x in (negated, torch.ones(1, device="meta"), torch._efficientzerotensor(1)):
        assert not dispatches_plainly(torch.ones(1), x)
