"""Several processes never train alone unawares, whichever launcher started them."""

import contextlib
import os
import secrets
import socket
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zerorng
from tests.ranks import on_ranks, run_python, run_unjoined, torchrun
from tests.twins import rank
from zerorng.comm import _launch

LAUNCHERS = {
    "torchrun": ("WORLD_SIZE", "RANK"),
    "srun": ("SLURM_NTASKS", "SLURM_PROCID"),
    "Open MPI": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    "MPICH": ("PMI_SIZE", "PMI_RANK"),
}


def meeting_place():
    """A free port below those that the kernel hands out, one of which another test might be given meanwhile."""
    while True:
        port = 20_000 + secrets.randbelow(10_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}


def train(number, with_init, **options):
    """The weight after one step on a gradient of `number + 1`, and what this process was told."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if with_init:
            zerorng.init(1, device="cpu", **options)
        weight = torch.zeros(3, requires_grad=True)
        optimizer = zerorng.optim.SGD([weight], lr=1.0, seed=1, **options)
        (weight.sum() * (number + 1)).backward()
        optimizer.step()
    return weight[0].item(), [str(warning.message) for warning in caught]


def launched(number, variables, environment, *args, **options):
    os.environ.update(dict(zip(variables, ["2", str(number)], strict=True)) | environment)
    return train(number, *args, **options)


@pytest.mark.parametrize("with_init", [False, True])
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_processes_that_can_meet_train_together(launcher, with_init):
    assert run_unjoined(2, launched, LAUNCHERS[launcher], meeting_place(), with_init) == [(-1.5, [])] * 2


@pytest.mark.parametrize("with_init", [False, True])
def test_processes_that_cannot_meet_are_told_once(with_init):
    for number, (weight, told) in enumerate(run_unjoined(2, launched, LAUNCHERS["srun"], {}, with_init)):
        (message,) = told
        assert weight == -1 - number and "SLURM_NTASKS=2" in message and "without MASTER_ADDR, MASTER_PORT" in message


def test_world_size_1_says_that_each_is_meant_to_train_alone():
    environment = meeting_place() | {"WORLD_SIZE": "1"}
    assert run_unjoined(2, launched, LAUNCHERS["srun"], environment, True) == [(-1.0, []), (-2.0, [])]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"SLURM_NTASKS": "1"}, None),
        ({"WORLD_SIZE": "-1", "RANK": "-1"}, None),
        ({"SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"}, None),
        ({"SLURM_NTASKS": "2", "SLURM_PROCID": "1", "WORLD_SIZE": "16", "RANK": "9"}, (9, 16, [])),
        ({"SLURM_NTASKS": "2", "SLURM_PROCID": "1", "WORLD_SIZE": "2"}, (1, 2, [])),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "PMI_SIZE": "3", "PMI_RANK": "2"}, (2, 3, [])),
        ({"SLURM_NTASKS": "2"}, (None, 2, ["RANK"])),
        ({"SLURM_NTASKS": "2", "SLURM_PROCID": "0", "SLURM_JOB_ID": "7"}, (0, 2, [mock.ANY])),
        ({"SLURM_NTASKS": "2", "SLURM_PROCID": "0", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}, (0, 2, [])),
    ],
)
def test_the_innermost_launcher_counts(environment, expected):
    with mock.patch.dict(os.environ, environment | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}, clear=True):
        found = _launch.find_launch()
    assert (found and found[1:]) == expected


def test_init_refuses_half_of_torchruns_variables(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match=r"WORLD_SIZE=2.* without MASTER_ADDR, MASTER_PORT, RANK"):
        zerorng.init(1, device="cpu")


def use_before_joining(_, folder):
    os.environ.update(meeting_place(), WORLD_SIZE="2", RANK="0")
    uses = {
        r"zerorng\.save\(\)": lambda: zerorng.save(folder / "step", number=1),
        r"zerorng\.data": lambda: next(iter(zerorng.data.MicrobatchSampler(8, 2, 2, seed=0))),
        "BoundedCommunicator": lambda: zerorng.comm.BoundedCommunicator(None, 64),
    }
    for name, use in uses.items():
        with pytest.warns(match=f"{name} is used before this process has joined"):
            use()
    return dist.is_initialized()


def test_what_cannot_join_by_itself_says_that_it_is_alone(tmp_path):
    assert run_unjoined(1, use_before_joining, tmp_path) == [False]


def in_a_worker(index, results):
    results.put((index, train(index, True)))


def spawn_two(_, environment):
    os.environ.update(environment)
    results = torch.multiprocessing.get_context("fork").SimpleQueue()
    torch.multiprocessing.start_processes(in_a_worker, (results,), 2, start_method="fork")
    return [result for _, result in sorted(results.get() for _ in range(2))]


def test_spawned_workers_join_if_they_know_the_size_and_are_told_if_not():
    assert run_unjoined(1, spawn_two, meeting_place() | {"WORLD_SIZE": "2"}) == [[(-1.5, [])] * 2]
    ((first, (weight, (message,))),) = run_unjoined(1, spawn_two, {})
    assert first == (-1.0, []) and weight == -2.0 and "worker 1 of torch.multiprocessing.spawn" in message


@on_ranks(2)
def test_a_rank_that_has_ended_its_group_may_go_on_alone():
    number = rank()
    dist.destroy_process_group()
    assert launched(number, LAUNCHERS["torchrun"], meeting_place(), False, timeout=5) == (-1 - number, [])


def wait_in_vain(number, environment):
    with pytest.raises(zerorng.PeerTimeoutError) as caught:
        launched(number, LAUNCHERS["torchrun"], environment, True, timeout=1)
    return str(caught.value)


def test_init_ends_its_wait_for_a_process_that_never_comes():
    (message,) = run_unjoined(1, wait_in_vain, meeting_place())
    assert "waited 1 s for the job's other processes (WORLD_SIZE=2)" in message


@on_ranks(2)
def test_the_timeout_of_init_is_the_default_of_every_wait():
    zerorng.init(1, timeout=3)
    weight = torch.zeros(1, requires_grad=True)
    _optimizer = zerorng.optim.SGD([weight])
    if rank() == 0:
        with pytest.raises(zerorng.PeerTimeoutError, match="waited 3 s"):
            weight.sum().backward()
    dist.barrier()


def test_torchrun_without_init(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import os, torch, zerorng\n"
        "weight = torch.zeros(1, requires_grad=True)\n"
        "optimizer = zerorng.optim.SGD([weight], lr=1.0, seed=1)\n"
        "(weight * (int(os.environ['RANK']) + 1)).sum().backward()\n"
        "optimizer.step()\n"
        "os.write(1, f'weight={weight.item()};'.encode())\n"
    )
    assert run_python(*torchrun(2), script, env={"PYTHONPATH": os.getcwd()}).stdout.count("weight=-1.5;") == 2
