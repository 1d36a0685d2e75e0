"""Ranks on two hosts, which are network namespaces joined by veth."""

import ctypes
import datetime
import os
import time

import pytest
import torch
import torch.distributed as dist

import zerorng
from benchmarks import network
from tests.ranks import run_ranks

CLONE_NEWNET = 0x40000000
TIMEOUT_S = 3.0
each_transport = pytest.mark.parametrize("transport", ["sockets", "process_group"])


@pytest.fixture
def hosts():
    if obstacle := network.obstacle():
        pytest.skip(obstacle)
    with network.two_hosts() as pair:
        yield pair


def move_to(hosts):
    """Start the job anew, with odd ranks on the second host. Memory and files are still shared, as by containers."""
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    with open(f"/run/netns/{hosts.names[rank % 2]}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
    os.environ["GLOO_SOCKET_IFNAME"] = network.INTERFACE
    dist.init_process_group("gloo", f"tcp://{network.ADDRESSES[0]}:29500", datetime.timedelta(seconds=60), size, rank)


def build(dtype=torch.float32, **options):
    zerorng.init(seed=5)
    layers = [torch.nn.Linear(257, 1031), torch.nn.Dropout(0.1), torch.nn.Linear(1031, 1009)]
    model = torch.nn.Sequential(*layers).to(dtype)
    return model, zerorng.optim.AdamW(model.parameters(), max_grad_norm=0.1, max_chunk_bytes="1MiB", **options)


def step(model, optimizer, microbatches):
    for _ in zerorng.microbatches(microbatches):
        model(torch.randn(2, 257).to(model[0].weight)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def train(hosts, transport="auto"):
    if hosts:
        move_to(hosts)
    model, optimizer = build(transport=transport)
    for _ in range(3):
        step(model, optimizer, 4)
    return optimizer.transport, torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def test_hosts_use_sockets_and_reach_one_hosts_bits(hosts):
    (together, expected), _ = run_ranks(2, train, None)
    assert together == "shared_memory"
    # With three, two of the ranks do share a host.
    for size, wanted, used in [(2, "auto", "sockets"), (3, "auto", "sockets"), (3, "process_group", "process_group")]:
        for transport, weights in run_ranks(size, train, hosts, wanted):
            assert transport == used
            assert torch.equal(weights, expected)


def ask_for_shared_memory(hosts):
    move_to(hosts)
    with pytest.raises(ValueError) as refusal:
        build(transport="shared_memory")
    return str(refusal.value)


def test_shared_memory_is_refused_between_hosts(hosts):
    for message in run_ranks(2, ask_for_shared_memory, hosts):
        assert "rank 1 is on another host than rank 0" in message


def count_bytes(hosts, dtype, transport):
    move_to(hosts)
    model, optimizer = build(dtype, transport=transport)
    step(model, optimizer, 2)
    dist.barrier()
    before, _ = network.sent()
    for _ in range(4):
        step(model, optimizer, 2)
    dist.barrier()
    return (network.sent()[0] - before) / 4, sum(param.numel() for param in model.parameters())


@each_transport
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_wire_carries_within_5_percent_of_the_ring_minimum(hosts, dtype, transport):
    for sent, numel in run_ranks(2, count_bytes, hosts, dtype, transport):
        minimum = numel * dtype.itemsize
        assert 0.999 <= sent / minimum <= 1.05  # A rank's share is even only to within a block.


def lose_the_link(hosts, transport, during_backward):
    move_to(hosts)
    model, optimizer = build(timeout=TIMEOUT_S, transport=transport)
    step(model, optimizer, 2)

    def cut(*_):
        dist.barrier()
        cut_at.append(time.monotonic())
        if dist.get_rank() == 0:
            hosts.cut()

    cut_at = []
    if during_backward:  # The last layer's chunks are on their way by then.
        model[0].weight.register_hook(cut)
    else:
        cut()
    with pytest.raises(zerorng.PeerTimeoutError) as error:
        step(model, optimizer, 2)
        step(model, optimizer, 2)
    return time.monotonic() - cut_at[0], str(error.value)


@pytest.mark.parametrize(
    ("transport", "during_backward"), [("sockets", False), ("sockets", True), ("process_group", True)]
)
def test_a_cut_link_raises_at_the_timeout(hosts, transport, during_backward):
    for waited_s, message in run_ranks(2, lose_the_link, hosts, transport, during_backward, limit_s=45):
        assert f"waited {TIMEOUT_S:g} s" in message
        assert TIMEOUT_S <= waited_s < 30  # The process group's own timeout is 60 s.
