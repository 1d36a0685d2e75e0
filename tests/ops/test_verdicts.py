"""The reference kernels that decide a step on the device, and the cache of planned launches."""

import math
import random
from unittest import mock

import numpy as np
import pytest
import torch

from tests.ops import verdicts
from tests.ops.scenarios import FLOATS, UNSCALED, int64s, row_for, table_of, whole_pieces
from zerorng import _ops as ops
from zerorng._ops import backend, fast_paths, launch_args
from zerorng._ops.rules import RULES


def test_the_root_of_limbs_is_the_hosts():
    verdicts.check_norms(3000)


def test_the_hosts_root_rounds_a_near_tie_the_right_way():
    midpoint = (2**53 + 1) << 900
    low, high = (math.ldexp(2**52 + k, 901 - 537) for k in (0, 1))
    assert [ops.sqrt_total(midpoint**2 + k) for k in (-1, 0, 1)] == [low, low, high]


def test_making_room_keeps_the_sum():
    draw = random.Random(1)
    for total in verdicts.awkward_totals(50, draw):
        words = torch.from_numpy(verdicts.as_words(total, draw))
        ops.make_room(words)
        assert ops.totals_of(words[None].numpy()) == [total] and 0 <= words[:-3].min() <= words[:-3].max() < 2**33


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_steps_that_the_device_decides_give_the_hosts_bits(rule, dtype):
    verdicts.check_steps(rule, dtype)


def test_an_update_is_planned_again_only_when_a_tensor_or_a_piece_has_changed():
    first, second, cache = torch.zeros(4), torch.zeros(4), ops.LaunchCache()
    tables = ops.UpdateTables(table_of(first), table_of(-torch.ones(4)), table_of(None), (table_of(None),))

    def plans_after(lr, numel=4):
        rows = np.array([row_for(torch.optim.SGD, lr=lr)])
        ops.Update(ops.SGD, tables, rows, int64s([0]), UNSCALED, cache).apply(whole_pieces(numel))
        return plan.call_count

    with backend.using("torch"), mock.patch.object(launch_args, "update", side_effect=launch_args.update) as plan:
        assert [plans_after(1), plans_after(2), plans_after(4, numel=2)] == [1, 1, 2]
        tables.params.put(0, second)
        assert plans_after(8, numel=2) == 3
    assert (first.tolist(), second.tolist()) == ([7, 7, 3, 3], [8, 8, 0, 0])


def test_fast_paths_are_turned_off_by_name(monkeypatch):
    everything = set(fast_paths.NAMES)
    for value, expected in [
        ("", everything),
        ("all", set()),
        ("relay, run_ahead", everything - {"relay", "run_ahead"}),
    ]:
        monkeypatch.setenv(fast_paths.VARIABLE, value)
        assert fast_paths.enabled() == expected
    monkeypatch.setenv(fast_paths.VARIABLE, "1")
    with pytest.raises(ValueError, match="Give `all`, or some of device_norm,"):
        fast_paths.enabled()
