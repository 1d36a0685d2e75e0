"""Peers that die, stall or leave. The process group's timeout is a minute, and `limit_s` is well below it."""

import multiprocessing
import os
import signal
import tempfile
import threading
import time

import pytest
import torch
import torch.distributed as dist

import zerorng
from tests.ranks import on_ranks, run_ranks
from tests.twins import Twins, loss_of, rank
from zerorng.comm._control.registry import world_channel
from zerorng.comm._transports import shared_memory

each_transport = pytest.mark.parametrize("transport", ["shared_memory", "sockets", "process_group"])


def train_until_a_peer_fails(transport, victim, moment, how, timeout=3600):
    twins = Twins(name="AdamW", options={"transport": transport, "timeout": 30, "max_chunk_bytes": 600}, lr=0.001)
    twins.train(1)
    parts = twins.optimizer._zerorng.parts()
    parts.comms.data.timeout_s = timeout  # Starting up may take longer than that.

    def fail(*_):
        time.sleep(60) if how == "sleep" else os.kill(os.getpid(), how)

    if rank() == victim:
        if moment == "between steps":
            fail()
        elif moment == "in backward":
            twins.model[0].weight.register_hook(fail)
        else:
            parts.updater.prepare = fail
    with pytest.raises(zerorng.PeerError) as caught:
        loss_of(twins.model, rank()).backward()
        twins.optimizer.step()
    with pytest.raises(RuntimeError):
        twins.optimizer.step()
    if moment == "in the update":
        with pytest.raises(RuntimeError, match="half updated"):
            twins.optimizer.state_dict()
    return type(caught.value), str(caught.value)


def with_memory_in(folder, *arguments):
    shared_memory.DIRECTORY = folder
    return train_until_a_peer_fails(*arguments)


@each_transport
@pytest.mark.parametrize(
    ("victim", "moment"), [(0, "in backward"), (2, "in backward"), (1, "between steps"), (1, "in the update")]
)
def test_survivors_name_a_dead_peer_whatever_the_timeout(transport, victim, moment):
    with tempfile.TemporaryDirectory(dir=shared_memory.DIRECTORY) as folder:  # Other programs have files there too.
        results = run_ranks(
            3, with_memory_in, folder, transport, victim, moment, signal.SIGKILL, may_die=[victim], limit_s=25
        )
        assert not os.listdir(folder)
    del results[victim]
    assert all(f"rank {victim} died" in message for _, message in results), results


@pytest.mark.parametrize(
    ("transport", "victim", "moment", "how", "expected"),
    [
        ("shared_memory", 1, "between steps", "sleep", ["for backward()", "Late: rank 1"]),
        ("shared_memory", 0, "in backward", signal.SIGSTOP, ["a chunk of gradients", "No answer from rank 0"]),
        ("shared_memory", 2, "in the update", "sleep", ["a chunk of parameters", "Late: rank 2"]),
        ("sockets", 1, "in backward", signal.SIGSTOP, ["a chunk of gradients", "No answer from rank 1"]),
        ("sockets", 1, "in the update", "sleep", ["a chunk of parameters", "Late: rank 1"]),
        ("process_group", 2, "in backward", signal.SIGSTOP, ["a chunk of gradients", "No answer from rank 2"]),
        ("process_group", 0, "in the update", "sleep", ["a chunk of parameters", "Late: rank 0"]),
    ],
)
def test_a_stalled_peer_is_named_at_the_timeout(transport, victim, moment, how, expected):
    results = run_ranks(3, train_until_a_peer_fails, transport, victim, moment, how, 1.5, may_die=[victim], limit_s=25)
    del results[victim]
    for kind, message in results:
        assert kind is zerorng.PeerTimeoutError and all(part in message for part in ["waited 1.5 s", *expected]), (
            message
        )


def interrupt_a_wait(transport):
    twins = Twins(options={"transport": transport, "timeout": 3600})
    if rank() == 1:
        twins.model[0].weight.register_hook(lambda _: time.sleep(60))
    else:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(1.0, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        loss_of(twins.model, 0).backward()
    return True


@each_transport
def test_ctrl_c_ends_a_wait_and_the_process_can_exit(transport):
    assert run_ranks(2, interrupt_a_wait, transport, may_die=[1], limit_s=25)[0] is True


def die_with_a_forked_child():
    _alive = Twins(options={"timeout": 3600})
    if rank() == 1:
        multiprocessing.get_context("fork").Process(target=time.sleep, args=(8,)).start()
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(zerorng.PeerError, match="rank 1 died"):
        world_channel(4).reduce(None, list, "a test")


def test_a_data_loader_worker_does_not_hide_its_parents_death():
    assert run_ranks(2, die_with_a_forked_child, may_die=[1], limit_s=25)[0] is None


def save_without_the_dead(path, victim):
    """Each optimizer has two ranks, so the save is the first call to connect all four."""
    pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank() // 2]
    optimizer = zerorng.optim.SGD([torch.nn.Parameter(torch.ones(300))], process_group=pair, timeout=3600)
    dist.barrier()
    if rank() == victim:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    if rank() == victim ^ 1:
        with pytest.raises(zerorng.PeerError, match=f"rank {victim} died"):
            zerorng.save(path, optimizer=optimizer)


@pytest.mark.parametrize("victim", [0, 1, 3])
def test_connecting_ends_when_another_channel_hears_of_a_death(tmp_path, victim):
    run_ranks(4, save_without_the_dead, tmp_path / "checkpoint", victim, may_die=[victim], limit_s=25)


@pytest.mark.parametrize("leaver", [0, 1])
@on_ranks(3)
def test_a_rank_whose_program_ends_early_is_named(leaver):
    twins = Twins(options={"timeout": 3600})
    twins.train(1)
    if rank() != leaver:
        with pytest.raises(zerorng.PeerError, match=rf"ended on rank {leaver} .*zerorng\.join"):
            loss_of(twins.model, 0).backward()


@on_ranks(2)
def test_a_rank_that_ends_does_not_keep_peers_in_their_own_collective():
    Twins(options={"timeout": 3600}).train(1)
    if rank() == 0:
        with pytest.raises(RuntimeError, match=r"Connection (closed|reset) by peer|Broken pipe"):
            dist.all_reduce(torch.ones(1))


@on_ranks(2)
def test_an_update_that_fails_on_one_rank_stops_all():
    twins = Twins(name="AdamW", lr=0.001)
    twins.train(1)
    twins.backward()
    if rank() == 1:
        twins.optimizer.state[twins.model[0].weight]["exp_avg"] = torch.zeros(7, 131)
    with pytest.raises((ValueError, zerorng.PeerError), match="must have the parameter's shape"):
        twins.optimizer.step()
    for use in (twins.optimizer.step, twins.optimizer.state_dict):
        with pytest.raises(RuntimeError, match="half updated"):
            use()
    twins.optimizer.close()


@on_ranks(2)
def test_a_rank_that_never_builds_the_optimizer_is_named():
    if rank() == 0:
        with pytest.raises(zerorng.PeerTimeoutError, match=r"waited 0\.5 s for rank 1 to connect"):
            Twins(options={"timeout": 0.5})
    dist.barrier()
