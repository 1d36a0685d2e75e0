"""Every instruction set and thread count gives the reference kernels' bits."""

import pytest
import torch
from hypothesis import given

from tests.ops import scenarios
from tests.ops.scenarios import FLOATS, SCENARIOS, Case, assert_same_bits, cases, seeded
from zerorng._ops import backend

ISAS = backend.choices()[1:]
pytestmark = pytest.mark.skipif(not ISAS, reason="the extension is not built")


def check_every_isa(scenario, case):
    with backend.using("torch"):
        expected = scenario(case)
    for isa in ISAS:
        with backend.using(isa):
            assert_same_bits(scenario(case), expected)


@pytest.mark.parametrize("scenario", SCENARIOS)
@seeded(80)
@given(case=cases)
def test_native_equals_reference(scenario, case):
    check_every_isa(scenario, case)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_threads_change_nothing(scenario, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    case = Case(seed=3, sizes=(5, 400_003, 130, 300_001, 0, 200_007), dtype=FLOATS[1])
    with backend.using("torch"):
        expected = scenario(case)
    with backend.using(ISAS[-1]):
        assert_same_bits(scenario(case), expected)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_every_16_bit_value_and_tie_converts_as_in_torch(isa, dtype):
    with backend.using(isa):
        scenarios.check_conversions(dtype)
