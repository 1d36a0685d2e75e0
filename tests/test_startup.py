import logging
import random
import time
import warnings
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed import device_mesh

import zerorng
from tests.ranks import on_ranks, run_python
from tests.twins import assert_same_everywhere, gathered, rank
from zerorng._compat.distributed import default_store
from zerorng._layout import ranks_along
from zerorng.comm._control.rendezvous import unused_part


def test_alone():
    layout = zerorng.init(3, device="cpu")
    assert (layout.rank, layout.world_size, layout.is_main, layout.dp_size, layout.tp_size) == (0, 1, True, 1, 1)
    draws = (random.random(), np.random.rand(), torch.rand(1).item())
    zerorng.init(3, device="cpu")
    assert (random.random(), np.random.rand(), torch.rand(1).item()) == draws


@on_ranks(4)
def test_layouts():
    layout = zerorng.init(0, tensor_parallel=2)
    assert (layout.dp_rank, layout.tp_rank, layout.mesh.mesh_dim_names) == (rank() // 2, rank() % 2, ("dp", "tp"))
    layout = zerorng.init(0, mesh=dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("sp", "dp")))
    assert (layout.sp_rank, layout.dp_rank, layout.tp_size) == (rank() // 2, rank() % 2, 1)
    assert ranks_along(layout, "dp", "sp") == (0, 2, 1, 3)


@on_ranks(4)
def test_no_rank_leaves_init_while_another_is_connecting(tmp_path):
    make_mesh = device_mesh.init_device_mesh

    def make_slowly(*args, **kwargs):
        mesh = make_mesh(*args, **kwargs)
        if rank() == 3:
            time.sleep(0.3)
            (tmp_path / "connected").touch()
        return mesh

    with mock.patch.object(device_mesh, "init_device_mesh", make_slowly):
        zerorng.init(0, tensor_parallel=2)
    assert (tmp_path / "connected").exists()


@on_ranks(2)
def test_a_drawn_seed_is_agreed_on_and_logged_once():
    records = []
    logging.getLogger("zerorng").setLevel(logging.INFO)
    logging.getLogger("zerorng").addFilter(records.append)
    zerorng.init()
    seed = zerorng.rng.identity().seed
    assert_same_everywhere((seed, torch.rand(3).tolist()))
    assert gathered([f"seed={seed}" in record.getMessage() for record in records]) == [[True], []]


@on_ranks(3)
def test_bad_arguments_raise_on_every_rank():
    cases = [
        ({"seed": 1, "tensor_parallel": 2}, "tensor_parallel=2 does not divide the world size of 3"),
        ({"seed": -1 if rank() == 2 else 1}, "-1"),
        ({"seed": rank()}, "seed is 0 on rank 0 but 1 on rank 1"),
        ({"tensor_parallel": 0}, "tensor_parallel=0"),
        ({"mesh": dist.init_device_mesh("cpu", (3,), mesh_dim_names=("data",))}, "Name each one from"),
    ]
    for arguments, message in cases:
        with pytest.raises(ValueError, match=message):
            zerorng.init(**arguments)
    assert zerorng.init(1).dp_size == 3


@on_ranks(1, 2)
def test_a_second_init_warns_replicas_of_one_step_with_equal_masks():
    zerorng.init(1)
    model = torch.nn.Linear(64, 64)
    optimizer = zerorng.optim.SGD(model.parameters(), lr=0.1)

    def step():
        mask = torch.nn.functional.dropout(torch.ones(64), 0.5)
        model(mask).sum().backward()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            optimizer.step()
        optimizer.zero_grad()
        warned = any("This step drew from the `init` stream" in str(warning.message) for warning in caught)
        return warned, len({tuple(other) for other in gathered(mask.tolist())})

    size = dist.get_world_size()
    assert step() == (False, size)
    zerorng.init(1)
    assert step() == (size > 1 and rank() == 0, 1)
    assert step() == (False, size)


def test_importing_has_no_side_effects():
    program = """
import logging, os, random, sys, threading, warnings
import numpy, torch

def facts():
    generators = (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    return generators, dict(os.environ), threading.active_count(), logging.root.handlers[:], torch.get_num_threads()

before = facts()
warnings.simplefilter("error")
import zerorng
assert facts() == before and not torch.distributed.is_initialized()
heavy = {"torch._dynamo", "torch.distributed.tensor", "triton", "transformers", "accelerate", "lightning"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
"""
    result = run_python("-c", program)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@on_ranks(3)
def test_a_restarted_job_sees_nothing_of_the_attempt_before():
    for attempt in range(2):
        time.sleep(0.05 * rank())  # Rank 0 first answers the names that the last attempt left.
        store = unused_part(default_store(), rank(), 3, timedelta(seconds=60))
        assert not store.check([f"address/{rank()}"])
        store.set(f"address/{rank()}", str(attempt))
        assert [store.get(f"address/{other}") for other in range(3)] == [str(attempt).encode()] * 3
        dist.barrier()
