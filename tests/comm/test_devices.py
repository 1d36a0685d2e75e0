"""Which GPU `init` gives a rank. The GPUs are made up."""

import os
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.ranks import on_ranks
from tests.twins import rank
from zerorng import _startup
from zerorng.comm._control.registry import world_channel
from zerorng.comm._devices import warn_if_shared


def chosen(environment, count, current=0):
    accelerator = {"device_count": lambda: count, "current_device_index": lambda: current}
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        mock.patch.multiple(torch.accelerator, set_device_index=mock.DEFAULT, **accelerator) as made,
    ):
        device = _startup._choose_device("cuda", None)
    made["set_device_index"].assert_called_once_with(device)
    return device.index


@pytest.mark.parametrize(
    ("environment", "count", "current", "expected"),
    [
        ({}, 8, 2, 2),
        ({"SLURM_LOCALID": "5"}, 8, 0, 5),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "3", "SLURM_LOCALID": "0"}, 8, 0, 3),
        ({"LOCAL_RANK": "6", "SLURM_LOCALID": "0"}, 8, 0, 6),
        ({"SLURM_LOCALID": "5"}, 8, 3, 3),  # The script has chosen.
        ({"SLURM_LOCALID": "5"}, 2, 0, 0),  # --gpus-per-task=2
        ({"LOCAL_RANK": "1"}, 1, 0, 0),
    ],
)
def test_the_local_rank_picks_the_device(environment, count, current, expected):
    assert chosen(environment, count, current) == expected


def test_more_ranks_than_devices_are_refused():
    with pytest.raises(ValueError, match="needs cuda:2, but the host has 2"):
        chosen({"LOCAL_RANK": "2"}, 2)


@on_ranks(3)
def test_ranks_on_one_gpu_are_told_and_ranks_that_each_see_their_own_are_not():
    def told(uuid, visible, device="cuda:0"):
        with (
            mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=visible),
            mock.patch("torch.cuda.get_device_properties", lambda _: SimpleNamespace(uuid=uuid)),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            warn_if_shared(world_channel(), device and torch.device(device), "init")
        return [str(each.message).partition(", and")[0] for each in caught]

    assert told(min(rank(), 1), "0") == ["One GPU is the device of ranks 1, 2"] * (rank() == 0)
    assert told(rank(), "0") == []  # as under Slurm's cgroups
    assert told(0, f"MIG-{rank()}") == []
    assert told(0, "0", device=None) == []
