"""Which address and port a rank listens on. Interfaces and routes are made up, or else loopback or in namespaces."""

import contextlib
import ctypes
import json
import logging
import os
import socket
import subprocess
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import zerorng
from benchmarks import network
from tests.ranks import run_unjoined
from zerorng.comm._control import addresses, rendezvous, wire

CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWUTS = 0x40000000, 0x20000, 0x4000000
LO, DOCKER, ETH, ETH10, IB = "127.0.0.1", "192.0.2.1", "192.0.2.2", "192.0.2.3", "192.0.2.4"
INTERFACES = {"lo": [LO], "docker0": [DOCKER], "eth1": [ETH], "eth10": [ETH10], "ib0": [IB]}
SRUN = {"MASTER_ADDR": "first", "SLURM_NNODES": "2"}


@contextlib.contextmanager
def host(environment, routed, interfaces=INTERFACES, down=()):
    """A host from which every name is reached from the address `routed`."""
    entries = {
        name: [SimpleNamespace(family=socket.AF_INET6 if ":" in text else socket.AF_INET, address=text) for text in own]
        for name, own in interfaces.items()
    }
    with (
        mock.patch("psutil.net_if_addrs", lambda: entries),
        mock.patch(
            "psutil.net_if_stats", lambda: {name: SimpleNamespace(isup=name not in down) for name in interfaces}
        ),
        mock.patch.object(addresses, "_address_towards", lambda _: routed),
        mock.patch.dict(os.environ, environment, clear=True),
    ):
        yield


@pytest.mark.parametrize("routed", [LO, DOCKER])
@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("ib0", IB),
        ("eth", ETH),
        ("=eth10", ETH10),
        ("=eth,ib0", IB),
        ("^docker0,lo", ETH),
        ("^docker,eth1", IB),
        ("^=docker0,eth1", ETH10),
    ],
)
def test_nccl_socket_ifname_means_what_it_does_to_nccl(pattern, expected, routed):
    with host(SRUN | {"NCCL_SOCKET_IFNAME": pattern}, routed):
        assert addresses.reachable_address() == expected


@pytest.mark.parametrize(
    ("environment", "routed", "expected"),
    [
        ({}, LO, LO),
        ({"MASTER_ADDR": "localhost", "NCCL_SOCKET_IFNAME": "ib"}, LO, LO),
        ({"MASTER_ADDR": "first", "LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "2"}, ETH, LO),
        ({"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "4"}, LO, IB),
        ({"MASTER_ADDR": "first"}, LO, IB),
        ({"SLURM_NNODES": "2"}, LO, IB),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "1", "OMPI_COMM_WORLD_SIZE": "2"}, LO, IB),
        (SRUN, ETH, ETH),
        (SRUN | {"NCCL_SOCKET_IFNAME": "eth"}, ETH10, ETH10),
        (SRUN | {"NCCL_SOCKET_IFNAME": "lo"}, ETH, ETH),
        (SRUN | {"NCCL_SOCKET_IFNAME": "ib", "GLOO_SOCKET_IFNAME": "eth10"}, ETH, ETH10),
    ],
)
def test_loopback_is_advertised_only_on_one_host(environment, routed, expected):
    with host(environment, routed):
        assert addresses.reachable_address() == expected


def test_an_interface_that_seems_down_is_taken_only_by_name():
    for environment, expected in [(SRUN, ETH), (SRUN | {"GLOO_SOCKET_IFNAME": "ib0"}, IB)]:
        with host(environment, LO, down=["ib0"]):
            assert addresses.reachable_address() == expected


def test_an_ipv6_host_advertises_no_link_local_address():
    interfaces = {"lo": ["::1"], "eth0": ["fe80::1%eth0", "2001:db8::1"]}
    for environment, expected in [(SRUN, "2001:db8::1"), ({"LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "2"}, "::1")]:
        with host(environment, "::1", interfaces):
            assert addresses.reachable_address() == expected


@pytest.mark.parametrize("ports", ["29600", "9-8", "0-5", "1-65536", "a-b"])
def test_a_bad_range_of_ports_is_refused(monkeypatch, ports):
    monkeypatch.setenv("ZERORNG_PORTS", ports)
    with pytest.raises(ValueError, match=f"ZERORNG_PORTS='{ports}' is not a range"):
        wire.listen(LO)


def test_a_full_range_of_ports_is_named(monkeypatch):
    with wire.listen(LO) as taken:
        monkeypatch.setenv("ZERORNG_PORTS", "{0}-{0}".format(taken.getsockname()[1]))
        with pytest.raises(OSError, match="All of ZERORNG_PORTS"):
            wire.listen(LO)


def test_both_ends_of_a_connection_keep_it_alive():
    with wire.listen(LO) as listener:
        caller = wire.Connection.dial(listener.getsockname(), "token", None, 10)
        for connection in (caller, wire.Connection.answer(listener, "token")[0]):
            with connection.socket as end:
                assert end.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
                assert end.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 30


def test_a_rank_that_cannot_reach_the_first_says_where_it_tried(monkeypatch, caplog):
    monkeypatch.setattr(rendezvous, "PATIENCE_S", 0)
    with socket.socket() as deaf, caplog.at_level(logging.WARNING, "zerorng"):
        deaf.bind((LO, 0))
        (store := dist.HashStore()).set("key", json.dumps([deaf.getsockname(), "token"]))
        tried = f"can't reach it at {LO}, port {deaf.getsockname()[1]}"
        with pytest.raises(zerorng.PeerTimeoutError, match=tried):
            rendezvous.connect(store, "key", (0, 1), 1, 0.3, check=lambda: None)
    assert caplog.text.count(tried) == 1


def train_under_srun(number, hosts, hosts_file):
    """On hosts whose own names resolve to 127.0.1.1, as Debian's do, with no interface named."""
    libc = ctypes.CDLL(None)
    with open(f"/run/netns/{hosts.names[number]}") as namespace:
        assert libc.setns(namespace.fileno(), CLONE_NEWNET) == 0
    assert libc.unshare(CLONE_NEWNS | CLONE_NEWUTS) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "--bind", hosts_file[number], "/etc/hosts"], check=True)
    socket.sethostname(f"node{number}")
    del os.environ["GLOO_SOCKET_IFNAME"]
    os.environ.update(SLURM_NTASKS="2", SLURM_PROCID=str(number), MASTER_ADDR="node0", MASTER_PORT="29500")
    os.environ.update(ZERORNG_PORTS="29600-29603")
    zerorng.init(1, device="cpu", timeout=60)
    weight = torch.zeros(300, requires_grad=True)
    optimizer = zerorng.optim.SGD([weight], lr=1.0, momentum=0.5)
    (weight.sum() * (number + 1)).backward()
    optimizer.step()
    assert weight.tolist() == [-1.5] * 300 and optimizer.transport == "sockets"
    assert optimizer.state_dict()["state"][0]["momentum_buffer"].tolist() == [1.5] * 300
    ends = [each for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
    dist.barrier()
    return [end.laddr.ip for end in ends if 29600 <= end.laddr.port <= 29603]


@pytest.mark.parametrize("is_ipv6", [False, True])
def test_two_hosts_connect_although_their_names_resolve_to_loopback(tmp_path, is_ipv6):
    if obstacle := network.obstacle():
        pytest.skip(obstacle)
    if is_ipv6 and not os.path.exists("/proc/net/if_inet6"):
        pytest.skip("this kernel has no IPv6")
    own = ["fd00:213::1", "fd00:213::2"] if is_ipv6 else network.ADDRESSES
    files = [tmp_path / "hosts0", tmp_path / "hosts1"]
    for number, path in enumerate(files):
        path.write_text(f"127.0.0.1 localhost\n127.0.1.1 node{number}\n{own[1 - number]} node{1 - number}\n")
    with network.two_hosts() as hosts:
        for name, address in zip(hosts.names, own, strict=True) if is_ipv6 else ():
            device = f"dev {network.INTERFACE}"
            network._ip(name, f"address flush {device}", f"address add {address}/64 {device} nodad")
        assert run_unjoined(2, train_under_srun, hosts, files) == [[own[0]], [own[1]]]
