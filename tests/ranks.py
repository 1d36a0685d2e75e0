"""Run a function on real processes joined by gloo over loopback, within a time limit.

Every call gets fresh processes, forked from a server that has imported torch already, so a test starts in
a fraction of a second and inherits nothing from the one before it.
"""

import datetime
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.tensor", "numpy", "pytest", "zerorng"])


@dataclass
class Died:
    """The result of a rank that ended without returning."""

    exitcode: int


def _rank_main(function, args, kwargs, rank, size, folder, environment):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    try:
        dist.init_process_group(
            "gloo", f"file://{folder}/store", datetime.timedelta(seconds=60), world_size=size, rank=rank
        )
        dist.barrier()
        result = function(*args, **kwargs)
    except BaseException:
        Path(folder, f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    Path(folder, f"{rank}.result").write_bytes(pickle.dumps(result))


def run_ranks(size, function, *args, limit_s=120, may_die=(), env=None, **kwargs):
    """Call the module-level `function(*args, **kwargs)` on `size` ranks, and return its results by rank.

    A rank that raises or overruns `limit_s` fails the test. Ranks listed in `may_die` may end abruptly.
    """
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            _context.Process(target=_rank_main, args=(function, args, kwargs, rank, size, folder, env or {}))
            for rank in range(size)
        ]
        for process in processes:
            process.start()
        try:
            late = _await(processes, may_die, limit_s)
        finally:
            for process in processes:
                process.kill()
                process.join()
        errors = [f"--- rank {path.stem}\n{path.read_text()}" for path in sorted(Path(folder).glob("*.error"))]
        assert not errors, "\n".join(errors)
        codes = {rank: process.exitcode for rank, process in enumerate(processes) if rank not in may_die}
        assert not any(codes.values()), f"exit codes {codes}; still running when stopped: {late}"
        results = [Path(folder, f"{rank}.result") for rank in range(size)]
        return [
            pickle.loads(path.read_bytes()) if path.exists() else Died(process.exitcode)
            for path, process in zip(results, processes, strict=True)
        ]


def on_ranks(*sizes):
    """Make a test run on each of these numbers of ranks. Its parameters are passed on, and must be picklable."""

    def decorate(function):
        def test(size, **kwargs):
            run_ranks(size, _call_body, function.__module__, function.__name__, **kwargs)

        size = inspect.Parameter("size", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([size, *inspect.signature(function).parameters.values()])
        test.__name__, test.__doc__, test.body = function.__name__, function.__doc__, function
        return pytest.mark.parametrize("size", sizes)(test)

    return decorate


def _call_body(module, name, /, **kwargs):
    getattr(importlib.import_module(module), name).body(**kwargs)


def _await(processes, may_die, limit_s):
    """Wait for the ranks that must finish; after a failure, give the others a moment to report theirs."""
    deadline = time.monotonic() + limit_s
    needed = {rank: process for rank, process in enumerate(processes) if rank not in may_die}
    while (running := [rank for rank, process in needed.items() if process.is_alive()]) and time.monotonic() < deadline:
        multiprocessing.connection.wait([needed[rank].sentinel for rank in running], 0.5)
        if any(process.exitcode for process in needed.values()):
            deadline = min(deadline, time.monotonic() + 2)
    return running
