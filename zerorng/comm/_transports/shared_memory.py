"""Chunks through shared memory, between the CPU ranks of one host. kernels/shm_link.cpp has the protocol."""

import contextlib
import hmac
import mmap
import os
import secrets
import socket
import sys

from zerorng import _ops
from zerorng.comm._control.channel import Channel
from zerorng.comm._transports.base import TransportUnavailable
from zerorng.comm._transports.native import NativeTransport

NAME, DIRECTORY = "shared_memory", "/dev/shm"
_WHAT = "setting up shared memory"
_MOST_SEGMENT_BYTES = 2**19  # Larger segments are no faster, and take memory.
_LEAST_CHUNK_BYTES = 2**20
_SPIN_S = 200e-6


def connect(channel: Channel, chunk_bytes: int) -> NativeTransport:
    """Collective. Chunks shrink if memory is short."""
    size = min(chunk_bytes, channel.size * _MOST_SEGMENT_BYTES)
    try:
        memory = _share(channel, mapped_bytes(channel.size, size))
    except TransportUnavailable:
        if size <= _LEAST_CHUNK_BYTES:
            raise
        return connect(channel, _LEAST_CHUNK_BYTES)
    # Spinning on a core that a peer needs only makes it later.
    spin_s = _SPIN_S if channel.size <= len(os.sched_getaffinity(0)) else 0.0
    link = _ops.Link.shm(channel.group_rank, channel.size, memory, _slot_bytes(size), spin_s)
    return NativeTransport(NAME, link, channel, size)


def mapped_bytes(ranks: int, chunk_bytes: int) -> int:
    """The shared memory that `ranks` ranks take together."""
    return _ops.shm_bytes(ranks, _slot_bytes(min(chunk_bytes, ranks * _MOST_SEGMENT_BYTES)))


def _slot_bytes(chunk_bytes: int) -> int:
    return -(-chunk_bytes // _ops.LINE_BYTES) * _ops.LINE_BYTES


def _share(channel: Channel, size_bytes: int) -> mmap.mmap:
    """A zeroed mapping on every rank, which no crash can leave behind. Collective.

    The file never has a name. Its descriptor goes to the peers over an abstract Unix socket, which exists in one
    network namespace of one kernel, so a rank that receives it has proved that it shares both.
    """
    with contextlib.ExitStack() as stack:
        descriptor, offer = -1, {}
        if channel.group_rank == 0:
            try:
                descriptor = _create(size_bytes, stack)
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind("\0" + (name := f"zerorng-{secrets.token_hex(16)}"))
                listener.listen(channel.size)
                offer = {"name": name}
            except OSError as error:
                offer = {"problem": f"{DIRECTORY} can't hold {size_bytes} bytes ({error.strerror or error})"}
        offer = channel.reduce(offer, lambda offers: offers[0], _WHAT)
        if "problem" in offer:
            raise TransportUnavailable(offer["problem"])

        problem = None
        if channel.group_rank != 0:
            try:
                caller = stack.enter_context(socket.socket(socket.AF_UNIX))
                caller.settimeout(channel.timeout_s)
                caller.connect("\0" + offer["name"])
                caller.sendall(channel.endpoint.token.encode())
            except OSError:
                problem = f"rank {channel.ranks[channel.group_rank]} is on another host than rank {channel.ranks[0]}"
        if problem := channel.first(problem, _WHAT):
            raise TransportUnavailable(problem)

        with channel.abort_on_error(_WHAT):
            if channel.group_rank == 0:
                _hand_out(descriptor, listener, channel)
            else:
                (descriptor,) = socket.recv_fds(caller, 1, 1)[1]
                stack.callback(os.close, descriptor)
            return mmap.mmap(descriptor, size_bytes)


def _create(size_bytes: int, stack: contextlib.ExitStack) -> int:
    if sys.platform != "linux":
        raise OSError("this system is not Linux")
    descriptor = os.open(DIRECTORY, os.O_TMPFILE | os.O_RDWR, 0o600)
    stack.callback(os.close, descriptor)
    os.posix_fallocate(descriptor, 0, size_bytes)  # Fail now, not with SIGBUS at the first write.
    return descriptor


def _hand_out(descriptor: int, listener: socket.socket, channel: Channel) -> None:
    listener.settimeout(channel.timeout_s)
    served, token = 1, channel.endpoint.token.encode()
    while served < channel.size:
        with listener.accept()[0] as peer:
            peer.settimeout(channel.timeout_s)
            if hmac.compare_digest(peer.recv(len(token)), token):
                socket.send_fds(peer, [b"!"], [descriptor])
                served += 1
