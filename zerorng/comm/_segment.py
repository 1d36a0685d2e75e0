"""Memory that the ranks of one host share, and that no crash can leave behind.

The file never has a name. Its descriptor goes to the peers over an abstract Unix socket, which exists in one
network namespace of one kernel, so a rank that receives it has proved that it shares both.
"""

from __future__ import annotations

import contextlib
import hmac
import mmap
import os
import secrets
import socket
import sys

from zerorng.comm._channel import Channel

DIRECTORY = "/dev/shm"
_WHAT = "setting up shared memory"


def share(channel: Channel, size_bytes: int, timeout_s: float) -> mmap.mmap | str:
    """A zeroed mapping on every rank, or on every rank the reason why there is none."""
    with contextlib.ExitStack() as stack:
        descriptor, offer = -1, {}
        if channel.position == 0:
            try:
                descriptor = _create(size_bytes, stack)
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind("\0" + (name := f"zerorng-{secrets.token_hex(16)}"))
                listener.listen(channel.size)
                offer = {"name": name}
            except OSError as error:
                offer = {"problem": f"{DIRECTORY} can't hold {size_bytes} bytes ({error.strerror or error})"}
        offer = channel.reduce(offer, lambda offers: offers[0], _WHAT, timeout_s)
        if "problem" in offer:
            return str(offer["problem"])

        problem = None
        if channel.position != 0:
            try:
                caller = stack.enter_context(socket.socket(socket.AF_UNIX))
                caller.settimeout(timeout_s)
                caller.connect("\0" + offer["name"])
                caller.sendall(channel.token.encode())
            except OSError:
                problem = f"rank {channel.ranks[channel.position]} is on another host than rank {channel.ranks[0]}"
        if problem := channel.first(problem, _WHAT, timeout_s):
            return str(problem)

        with channel.all_or_fail(_WHAT):
            if channel.position == 0:
                _hand_out(descriptor, listener, channel, timeout_s)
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


def _hand_out(descriptor: int, listener: socket.socket, channel: Channel, timeout_s: float) -> None:
    listener.settimeout(timeout_s)
    served = 1
    while served < channel.size:
        with listener.accept()[0] as peer:
            peer.settimeout(timeout_s)
            if hmac.compare_digest(peer.recv(len(channel.token)), channel.token.encode()):
                socket.send_fds(peer, [b"!"], [descriptor])
                served += 1
