"""`doctor` compares each fast path with the plain way, and the switch turns it off."""

import os
from unittest import mock

import pytest

import zerorng
from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated
from tests.simulated.pair import Pair
from tests.simulated.watch import counting
from tests.twins import rank
from zerorng._cli import doctor
from zerorng._cli.fast_paths import compare
from zerorng._ops import fast_paths
from zerorng.optim._device_scale import DeviceScale


@on_simulated(2)
def test_doctor_passes_every_fast_path_and_names_the_switch_of_a_broken_one():
    layout = zerorng.init(0, device=DEVICE)
    assert compare(layout, "process_group") == dict.fromkeys(set(fast_paths.NAMES) - {fast_paths.TRANSIENT}, True)
    with mock.patch.object(DeviceScale, "if_skipped"), fast_paths.only(fast_paths.DEVICE_NORM):
        ((_, passed, cure),) = doctor._fast_path_verdicts([compare(layout, "process_group")])
    assert not passed and cure == "set ZERORNG_FAST_PATHS_OFF=device_norm"


@on_simulated(1)
def test_doctor_passes_those_of_one_replica():
    assert compare(zerorng.init(0, device=DEVICE), "none") == {
        "device_norm": True,
        "launch_cache": True,
        "transient": True,
    }


@on_simulated(2)
def test_the_switch_gives_the_step_back_to_the_host_and_must_be_set_on_every_rank():
    os.environ[fast_paths.VARIABLE] = "device_norm" if rank() else ""
    with pytest.raises(zerorng.RankMismatchError, match=fast_paths.VARIABLE):
        Pair()
    os.environ[fast_paths.VARIABLE] = "all"
    pair = Pair(max_grad_norm=0.1)
    pair.train(1), pair.backward()
    with counting() as counts:
        pair.step()
    assert counts.host_waits.total() == 1 and "all_reduce" not in counts.collectives
    pair.check()
