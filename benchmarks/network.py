"""Two hosts on one machine: network namespaces that reach each other and nothing else. It takes root."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

INTERFACE = "wire"
HEADER_BYTES = 66  # of Ethernet, IP and TCP with timestamps
ADDRESSES = ("10.213.0.1", "10.213.0.2")
# A tap drops what its queue can't hold while the delay line waits for a core. This is far more than a TCP window.
_QUEUE_PACKETS = 2**15 - 1  # the most that recent kernels accept


@dataclass(frozen=True)
class Hosts:
    """The namespaces' names. Host i has `ADDRESSES[i]` on `INTERFACE`."""

    names: tuple[str, str]

    def limit(self, bytes_per_s: float) -> None:
        """Let each host send no faster than this. The queue is long enough that nothing is dropped."""
        shape = f"qdisc replace dev {INTERFACE} root tbf rate {bytes_per_s:.0f}bps burst 256k limit 64m"
        for name in self.names:
            subprocess.run(["tc", "-netns", name, *shape.split()], check=True)

    def cut(self) -> None:
        """Drop every packet from now on, with no word to either side, as a pulled cable between switches does."""
        for name, peer in zip(self.names, reversed(ADDRESSES), strict=True):
            _ip(name, f"neighbour replace {peer} lladdr 02:00:00:00:00:00 dev {INTERFACE} nud permanent")


def obstacle(*, delayed: bool = False) -> str | None:
    """Why `two_hosts` can't work here, or None."""
    if not shutil.which("ip") or not shutil.which("tc"):
        return "iproute2's ip and tc can't be found"
    if os.geteuid() != 0:
        return "only root can make network namespaces"
    try:
        with _namespace() as name:
            add_tap = ["ip", "-netns", name, "tuntap", "add", "mode", "tap"]
            if delayed and subprocess.run(add_tap, capture_output=True).returncode:
                return "this system does not allow tap devices"
            return None
    except subprocess.CalledProcessError:
        return "this system does not allow network namespaces"


@contextlib.contextmanager
def two_hosts(delay_ms: float = 0) -> Iterator[Hosts]:
    """Hosts joined by a veth pair, or by a line that delays each direction. All is removed at the end."""
    with contextlib.ExitStack() as stack:
        first, second = (stack.enter_context(_namespace()) for _ in range(2))
        if delay_ms:
            stack.enter_context(_delay_line((first, second), delay_ms))
        else:
            _ip(first, f"link add {INTERFACE} type veth peer name {INTERFACE} netns {second}")
        for name, address in zip((first, second), ADDRESSES, strict=True):
            _ip(name, f"address add {address}/30 dev {INTERFACE}", f"link set {INTERFACE} up", "link set lo up")
        yield Hosts((first, second))


@contextlib.contextmanager
def running(namespace: str, command: list[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """A program inside a namespace. It gets SIGTERM at the end, which torchrun passes on to its workers."""
    with subprocess.Popen(["ip", "netns", "exec", namespace, *command], **options) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


def sent() -> tuple[int, int]:
    """The bytes and packets that this process's host has sent to the other; zeros outside `two_hosts`."""
    counters = psutil.net_io_counters(pernic=True).get(INTERFACE)
    return (counters.bytes_sent, counters.packets_sent) if counters else (0, 0)


def await_true(condition: Callable[[], bool], what: str, limit_s: float = 10) -> None:
    deadline = time.monotonic() + limit_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {limit_s:g} s for {what}.")
        time.sleep(0.02)


@contextlib.contextmanager
def _namespace() -> Iterator[str]:
    name = f"zerorng-{secrets.token_hex(4)}"
    subprocess.run(["ip", "netns", "add", name], check=True, capture_output=True)
    try:
        yield name
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


@contextlib.contextmanager
def _delay_line(hosts: tuple[str, str], delay_ms: float) -> Iterator[None]:
    """Give each host one end of a delay line as its `INTERFACE`."""
    taps = ("end0", "end1")
    command = [sys.executable, "-I", str(Path(__file__).with_name("delay_line.py")), str(delay_ms), *taps]
    with running(hosts[0], command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as line:
        if not (line.stdout and line.stdout.readline()):
            raise RuntimeError(f"The delay line did not start: it ended with code {line.wait()}.")
        for tap, host in zip(taps, hosts, strict=True):
            _ip(hosts[0], f"link set {tap} netns {host}")
            _ip(host, f"link set {tap} name {INTERFACE} txqueuelen {_QUEUE_PACKETS}")
        yield


def _ip(namespace: str, *commands: str) -> None:
    subprocess.run(["ip", "-netns", namespace, "-batch", "-"], input="\n".join(commands), text=True, check=True)
