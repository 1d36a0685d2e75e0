"""What the rest of a process, or of its host, may do to a job."""

import contextlib
import multiprocessing
import os
import resource
import socket
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.ranks import on_ranks, run_python, start_python
from tests.twins import Twins, rank


def check_state(twins):
    torch.testing.assert_close(twins.optimizer.state_dict()["state"], twins.plain.state_dict()["state"])


@on_ranks(2)
def test_idle_connections_to_the_state_port_hold_up_nobody():
    twins = Twins()
    twins.train(1)
    address = twins.optimizer._zerorng.parts().server._listener.getsockname()
    with mock.patch("zerorng.comm._control.wire._GREETING_S", 3600), contextlib.ExitStack() as stack:
        for start in (b"", b"", b"\0\0"):
            stack.enter_context(socket.create_connection(address)).sendall(start)
        dist.barrier()
        check_state(twins)
        dist.barrier()


@on_ranks(2)
def test_a_process_with_no_descriptor_left_trains_and_serves_its_state():
    twins = Twins()
    twins.train(1)
    check_state(twins)
    dist.barrier()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    with contextlib.ExitStack() as stack:
        for asker in (0, 1):
            with pytest.raises(OSError):
                while True:
                    stack.callback(os.close, os.dup(0))
            twins.train(3)
            if rank() == asker:
                check_state(twins)
            twins.train(1)


@on_ranks(2)
def test_a_forked_child_is_told_that_it_has_no_peers():
    twins = Twins(options={"timeout": 3600})
    twins.train(1)

    def in_child():
        for call in (twins.optimizer.state_dict, twins.optimizer.step):
            with pytest.raises(RuntimeError, match=rf"forked child of rank {rank()}.*before the fork"):
                call()

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    assert child.exitcode == 0
    twins.train(1)
    check_state(twins)


EXITING = """
import sys, time, torch, torch.distributed as dist, zerorng

rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{sys.argv[2]}/store", world_size=2, rank=rank)
weight = torch.nn.Parameter(torch.ones(300))
optimizer = zerorng.optim.SGD([weight], seed=0, timeout=3600)
if rank == 1:
    sys.exit(3)

time.sleep(3600)
"""


def test_a_rank_that_exits_with_a_failure_does_not_stay_for_its_peers(tmp_path):
    with start_python("-c", EXITING, 0, tmp_path):
        assert run_python("-c", EXITING, 1, tmp_path, check=False).returncode == 3


WATCHED = """
import atexit, runpy, sys

exits = runpy.run_path("zerorng/_compat/exits.py")  # Without the seconds that importing torch takes.
exits["watch_exit_calls"]()
atexit.register(lambda: print(repr(exits["exit_error"]())))
"""


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ("sys.exit('why')", SystemExit("why")),
        ("exit(code=2)", SystemExit(2)),
        ("def main():\n try: sys.exit(1)\n finally: pass\nwith open(sys.executable): main()", SystemExit(1)),
        ("raise KeyError(1)", KeyError(1)),
        ("sys.exit(0)", None),
        ("sys.exit()", None),
        ("raise SystemExit(0)", None),
        ("try: sys.exit(1)\nexcept SystemExit: pass", None),
        ("import threading; threading.Thread(target=sys.exit, args=(1,)).start()", None),
    ],
)
def test_how_the_program_has_ended(ending, error):
    assert run_python("-c", WATCHED + ending, check=False).stdout.strip() == repr(error)
