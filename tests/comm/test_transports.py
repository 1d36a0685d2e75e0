import errno
import os
import socket
from unittest import mock

import pytest

import zerorng
from tests.ranks import on_ranks, run_ranks
from tests.twins import Twins, mlp
from zerorng.comm._control import wire
from zerorng.comm._transports import choice, process_group, shared_memory


class LateWork:
    """A collective that reads its input, and writes its output, only when it is waited for."""

    def __init__(self, start):
        self.start = start

    def is_completed(self):
        return False

    def wait(self, timeout=None):
        return self.start().wait()


class Treacherous(process_group.ProcessGroupTransport):
    """Fills buffers with NaN the moment they are released, and before they are handed out."""

    def _lease(self, numel, dtype):
        memory, buffer = super()._lease(numel, dtype)
        return memory.fill_(255), buffer

    def _release(self, memory):
        super()._release(memory.fill_(255))


@pytest.mark.parametrize("as_nccl", [False, True])
@on_ranks(2, 3)
def test_buffers_live_until_a_late_collective_has_used_them(as_nccl):
    """With `as_nccl`, these are the calls that go to NCCL, padding included."""
    calls = set()

    def late(owner, name):
        real = getattr(owner, name)
        setattr(owner, name, lambda *args: (calls.add(name), LateWork(lambda: real(*args)))[1])

    late(Treacherous, "_all_to_all")
    late(process_group, "reduce_scatter_single")
    late(process_group, "all_gather_single")
    choice.ProcessGroupTransport = lambda *args, **_: Treacherous(
        *args, backend_scatter=as_nccl, backend_gather=as_nccl
    )
    twins = Twins(options={"transport": "process_group", "max_grad_norm": 0.1, "max_chunk_bytes": 1536})
    twins.train(3)
    assert calls == ({"_all_to_all", "reduce_scatter_single", "all_gather_single"} if as_nccl else {"_all_to_all"})


@pytest.mark.parametrize(
    ("room_bytes", "expected"), [(None, "sockets"), (2**20, "sockets"), (64 * 10**6, "shared_memory")]
)
@on_ranks(2)
def test_shared_memory_that_is_absent_or_small(room_bytes, expected):
    allocate = os.posix_fallocate

    def within_room(descriptor, offset, size):
        if size > room_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        allocate(descriptor, offset, size)

    if room_bytes is None:
        shared_memory.DIRECTORY = "/no/such/folder"
    with mock.patch("os.posix_fallocate", within_room):
        twins = Twins(options={"max_chunk_bytes": "64MiB"})
        assert twins.optimizer.transport == expected
        twins.train(2)
        if expected == "sockets":
            with pytest.raises(ValueError, match=r'can\'t hold \d+ bytes.*Use transport="auto"'):
                zerorng.optim.SGD(mlp().parameters(), transport="shared_memory")


def transport_in_use():
    twins = Twins()
    twins.train(1)
    return twins.optimizer.transport


def test_without_native_kernels_the_process_group_carries_the_chunks():
    assert run_ranks(2, transport_in_use, env={"ZERORNG_KERNELS": "torch"}) == ["process_group"] * 2


@on_ranks(2)
def test_a_caller_without_the_jobs_token_gets_nothing():
    twins = Twins(name="AdamW", lr=0.001)
    twins.train(1)
    address = twins.optimizer._zerorng.parts().server._listener.getsockname()
    assert address[0] == "127.0.0.1"
    for greeting in (wire.encode(["guess", ["1", 2, 1000, 1.0]]), b"GET / HTTP/1.0\r\n\r\n"[:8], wire.encode(7)):
        with socket.create_connection(tuple(address), 10) as caller:
            caller.sendall(greeting)
            assert caller.recv(1) == b""
    assert len(twins.optimizer.state_dict()["state"]) == 6
