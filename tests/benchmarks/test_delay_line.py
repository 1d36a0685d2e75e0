"""The delay line, between real namespaces. Times have only lower bounds."""

import contextlib
import ctypes
import random
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from benchmarks import network

CLONE_NEWNET = 0x40000000
SO_RCVBUFFORCE = 33
FAR_END = (network.ADDRESSES[1], 5000)
LIMIT_S = 60


@pytest.fixture(autouse=True)
def skip_without_namespaces():
    if obstacle := network.obstacle(delayed=True):
        pytest.skip(obstacle)


def inside(namespace, function, *args):
    """Call on a thread that has moved to the namespace. A socket stays where it was made."""

    def call():
        with open(f"/run/netns/{namespace}") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), CLONE_NEWNET) == 0
        return function(*args)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()


@contextlib.contextmanager
def connected(hosts, kind=socket.SOCK_STREAM):
    near, far = (inside(name, socket.socket, socket.AF_INET, kind) for name in hosts.names)
    with near, far:
        near.settimeout(LIMIT_S)
        far.settimeout(LIMIT_S)
        far.bind(FAR_END)
        if kind == socket.SOCK_STREAM:
            far.listen()
        near.connect(FAR_END)
        with far.accept()[0] if kind == socket.SOCK_STREAM else far as end:
            end.settimeout(LIMIT_S)
            yield near, end


def receive(end, size):
    with end.makefile("rb") as stream:
        return stream.read(size)


def line_of(parent):
    (line,) = (child for child in parent.children() if any("delay_line.py" in word for word in child.cmdline()))
    return line


def test_streams_arrive_whole_in_both_directions_at_once():
    size = 20_000_003
    there, back = (random.Random(seed).randbytes(size) for seed in range(2))
    with network.two_hosts(2) as hosts, connected(hosts) as (near, far), ThreadPoolExecutor(3) as threads:
        threads.submit(near.sendall, there)
        threads.submit(far.sendall, back)
        returned = threads.submit(receive, near, size)
        are_whole = receive(far, size) == there, returned.result() == back
        with network.running(
            hosts.names[0],
            [sys.executable, "-c", "from benchmarks import network; print(*network.sent())"],
            stdout=subprocess.PIPE,
        ) as counter:
            sent_bytes, packets = map(int, counter.stdout.read().split())
    assert all(are_whole)
    assert sent_bytes >= size
    assert sent_bytes / packets > 1514  # They were not cut to the MTU.


def test_a_burst_is_kept_in_order_while_the_line_has_no_core():
    """UDP, because TCP would mend losses and disorder. The burst is five times a tap's default queue."""
    datagrams = [number.to_bytes(2, "big") * (1 + number % 700) for number in range(5000)]
    with network.two_hosts(2) as hosts, connected(hosts, socket.SOCK_DGRAM) as (near, far):
        try:
            far.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 2**26)
        except PermissionError:
            pytest.skip("a socket can't have room for the burst")
        near.send(b"ARP comes first")
        far.recv(2048)
        line = line_of(psutil.Process())
        line.suspend()
        for datagram in datagrams:
            near.send(datagram)
        line.resume()
        assert [far.recv(2048) for _ in datagrams] == datagrams


@pytest.mark.parametrize("delay_ms", [0.5, 2, 30])
def test_each_way_takes_the_delay_and_so_a_round_trip_twice_that(delay_ms):
    with network.two_hosts(delay_ms) as hosts, connected(hosts) as (near, far):
        for sender, receiver in [(near, far), (far, near)] * 5:
            start = time.monotonic()
            sender.send(b"x")
            assert receiver.recv(1) == b"x"
            assert time.monotonic() - start >= delay_ms / 1000


def test_nothing_crosses_a_cut_line():
    with network.two_hosts(2) as hosts, connected(hosts) as (near, far):
        hosts.cut()
        for sender, receiver in (near, far), (far, near):
            sender.send(b"x")
            receiver.settimeout(0.2)
            with pytest.raises(TimeoutError):
                receiver.recv(1)


def test_the_line_ends_when_its_parent_is_killed():
    program = """
import sys
from benchmarks import network
with network._delay_line(sys.argv[1:], 2):
    print(flush=True)
    sys.stdin.read()
"""
    with network._namespace() as first, network._namespace() as second:
        command = [sys.executable, "-c", program, first, second]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
            assert parent.stdout.readline()
            line = line_of(psutil.Process(parent.pid))
            assert network.INTERFACE in dict(inside(second, socket.if_nameindex)).values()
            parent.kill()

        def has_ended():
            try:
                return line.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        network.await_true(has_ended, "the delay line to end", LIMIT_S)
        assert network.INTERFACE not in dict(inside(second, socket.if_nameindex)).values()
