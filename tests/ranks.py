"""The tests' one way to start ranks. Whatever starts here has a time limit, and is ended with its test.

- `run_ranks` and `on_ranks` call a function on fresh processes, which inherit nothing from the test before.
- `run_unjoined` leaves it to the function to make them a job.
- `Pool` keeps its processes from one call to the next, for tests that make hundreds of calls.
- `run_python` and `start_python` run a command line as a user would, and `torchrun` gives one for several ranks.

The ranks of `run_ranks` and `Pool` are joined by gloo over loopback. They are forked from a server that has imported
torch already, so they start in a fraction of a second.
"""

import contextlib
import datetime
import gc
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

ROOT = Path(__file__).parent.parent
LIMIT_S = 120
_UNJOINED = "ZERORNG_TEST_UNJOINED"
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.tensor", "numpy", "pytest", "zerorng"])


@dataclass
class Died:
    """The result of a rank that ended without returning."""

    exitcode: int


def run_ranks(size, function, *args, limit_s=LIMIT_S, may_die=(), env=None, **kwargs):
    """Call the module-level `function(*args, **kwargs)` on `size` ranks, and return its results by rank.

    A rank that raises or overruns `limit_s` fails the test. Ranks listed in `may_die` may end abruptly.
    """
    with _started([(function, args, kwargs)] * size, env or {}) as (processes, folder):
        late = _await(processes, may_die, limit_s)
        _kill(processes)
        _require_no_errors(folder)
        codes = {rank: process.exitcode for rank, process in enumerate(processes) if rank not in may_die}
        assert not any(codes.values()), f"exit codes {codes}; still running when stopped: {late}"
        results = [folder / f"{rank}.result" for rank in range(size)]
        return [
            pickle.loads(path.read_bytes()) if path.exists() else Died(process.exitcode)
            for path, process in zip(results, processes, strict=True)
        ]


def run_unjoined(size, function, *args, **kwargs):
    """As `run_ranks`, in processes that have no process group. Each gets its number as the first argument."""
    return run_ranks(size, _call_with_number, function, *args, env={_UNJOINED: "1"}, **kwargs)


def _call_with_number(function, *args, **kwargs):
    return function(int(os.environ[_UNJOINED]), *args, **kwargs)


def on_ranks(*sizes, run=run_ranks):
    """Make a test run on each of these numbers of ranks. Its parameters are passed on, and must be picklable."""

    def decorate(function):
        def test(size, **kwargs):
            run(size, _call_body, function.__module__, function.__name__, **kwargs)

        size = inspect.Parameter("size", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([size, *inspect.signature(function).parameters.values()])
        test.__name__, test.__doc__, test.body = function.__name__, function.__doc__, function
        return pytest.mark.parametrize("size", sizes)(test)

    return decorate


class Pool:
    """Ranks that stay alive from one call to the next. They start at the first call, and anew after any failure."""

    def __init__(self, size):
        self.size = size
        self._connections, self._cleanup = [], contextlib.ExitStack()

    def run(self, function, *args, limit_s=LIMIT_S, **kwargs):
        """As `run_ranks`. A rank that raises, dies or overruns `limit_s` fails the test."""
        try:
            if not self._connections:
                self._start()
            for connection in self._connections:
                connection.send_bytes(pickle.dumps((function, args, kwargs)))
            return self._collect(deadline=time.monotonic() + limit_s)
        except BaseException:
            self.close()
            raise

    def close(self):
        self._connections = []
        self._cleanup.close()

    def _start(self):
        ours, theirs = zip(*(_context.Pipe() for _ in range(self.size)), strict=True)
        self._connections = [self._cleanup.enter_context(connection) for connection in ours]
        calls = [(_serve, (connection,), {}) for connection in theirs]
        _, self._folder = self._cleanup.enter_context(_started(calls, {}, daemon=True))
        for connection in theirs:
            connection.close()

    def _collect(self, deadline):
        results = {}
        while waiting := {connection: rank for rank, connection in enumerate(self._connections) if rank not in results}:
            ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
            assert ready, f"ranks {list(waiting.values())} of {self.size} hang"
            for connection in ready:
                try:
                    results[waiting[connection]] = pickle.loads(connection.recv_bytes())
                except (EOFError, ConnectionError):
                    _require_no_errors(self._folder)
                    raise AssertionError(f"rank {waiting[connection]} died") from None
        return [results[rank] for rank in range(self.size)]


def torchrun(size):
    """The arguments to Python that run a script on `size` ranks of this host. The script's own follow them."""
    return ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={size}"]


@contextlib.contextmanager
def start_python(*arguments, limit_s=LIMIT_S, env=None, cwd=ROOT, stderr=subprocess.STDOUT):
    """A running `python *arguments`, whose output can be read. A value of None in `env` unsets that variable.

    It is killed with all its descendants when the block ends, or after `limit_s`, which fails the test.
    """
    environment = {name: value for name, value in (os.environ | _LOOPBACK | (env or {})).items() if value is not None}
    command, is_late = [sys.executable, *map(str, arguments)], threading.Event()
    with subprocess.Popen(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=stderr, text=True) as job:
        watchdog = threading.Timer(limit_s, lambda: (is_late.set(), _kill_with_descendants(job)))
        watchdog.start()
        try:
            yield job
        finally:
            watchdog.cancel()
            _kill_with_descendants(job)
    assert not is_late.is_set(), f"{' '.join(command)} was still running after {limit_s} s"


def run_python(*arguments, limit_s=LIMIT_S, env=None, cwd=ROOT, check=True):
    """Run `python *arguments` to its end, and return the `CompletedProcess`. With `check`, it must succeed."""
    with start_python(*arguments, limit_s=limit_s, env=env, cwd=cwd, stderr=subprocess.PIPE) as job:
        output, errors = job.communicate()
    assert not (check and job.returncode), f"exit status {job.returncode}\n{output}{errors}"
    return subprocess.CompletedProcess(job.args, job.returncode, output, errors)


@contextlib.contextmanager
def _started(calls, environment, daemon=False):
    """A process for each `(function, args, kwargs)`, and the folder where they meet and leave their outcomes."""
    with tempfile.TemporaryDirectory() as folder:
        processes = []
        try:
            for rank, call in enumerate(calls):
                arguments = (*call, rank, len(calls), folder, environment)
                process = _context.Process(target=_rank_main, args=arguments, daemon=daemon)
                process.start()
                processes.append(process)
            yield processes, Path(folder)
        finally:
            _kill(processes)


def _rank_main(function, args, kwargs, rank, size, folder, environment):
    os.environ.update(environment | _LOOPBACK)
    torch.set_num_threads(1)
    gc.freeze()  # Each search for a model would otherwise walk through all that torch made at import.
    try:
        if _UNJOINED in environment:
            os.environ[_UNJOINED] = str(rank)
        else:
            timeout = datetime.timedelta(seconds=60)
            dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=size, rank=rank)
            dist.barrier()
            # gloo fails a rank that is still connecting when a quicker one has ended, so each new group waits for all.
            os.environ["TORCH_DIST_INIT_BARRIER"] = "1"
        result = function(*args, **kwargs)
    except BaseException:
        Path(folder, f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    Path(folder, f"{rank}.result").write_bytes(pickle.dumps(result))


def _call_body(module, name, /, **kwargs):
    getattr(importlib.import_module(module), name).body(**kwargs)


def _serve(connection):
    """A pool's rank. Plain pickle copies tensors, where a connection's own would put them in shared memory."""
    while True:
        function, args, kwargs = pickle.loads(connection.recv_bytes())
        connection.send_bytes(pickle.dumps(function(*args, **kwargs)))


def _await(processes, may_die, limit_s):
    """Wait for the ranks that must finish; after a failure, give the others a moment to report theirs."""
    deadline = time.monotonic() + limit_s
    needed = {rank: process for rank, process in enumerate(processes) if rank not in may_die}
    while (running := [rank for rank, process in needed.items() if process.is_alive()]) and time.monotonic() < deadline:
        multiprocessing.connection.wait([needed[rank].sentinel for rank in running], 0.5)
        if any(process.exitcode for process in needed.values()):
            deadline = min(deadline, time.monotonic() + 2)
    return running


def _require_no_errors(folder):
    errors = [f"--- rank {path.stem}\n{path.read_text()}" for path in sorted(folder.glob("*.error"))]
    assert not errors, "\n".join(errors)


def _kill(processes):
    for process in processes:
        process.kill()
    for process in processes:
        process.join()


def _kill_with_descendants(job):
    """torchrun gives each rank a session of its own, so a signal to the process group would miss them."""
    if job.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*psutil.Process(job.pid).children(recursive=True), job]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
