"""Running tasks on the ranks of a torchrun job, within a time limit."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gpu.machine import PACKAGES, ROOT, Machine

MARK = "zerorng-task-done:"  # A rank prints it, and then the task's name and result as JSON.
EXIT = "exit"
LOGS = ROOT / "build" / "gpu-logs"
_LIMIT_S = 150.0  # for one job, so that a hang leaves time for the others
_LEAST_S = 15.0
_UNCLEAN = "destroy_process_group() was not called"


class Outcome(NamedTuple):
    """How a task ended: with rank 0's result, or with a problem."""

    task: str
    result: Any = None
    problem: str | None = None


def run(machine: Machine, ranks: int, tasks: list[str], folder: Path, limit_s: float = _LIMIT_S) -> Iterator[Outcome]:
    """Each task's outcome as soon as all ranks have one, and then that of `EXIT`.

    A task is `module:function`, and any arguments after further colons. One that fails ends its job, and a new job
    takes the rest.
    """
    waiting = list(tasks)
    while waiting and machine.seconds_left >= _LEAST_S:
        LOGS.mkdir(parents=True, exist_ok=True)
        log, results = LOGS / f"{waiting[0].replace(':', '-')}-{ranks}.log", defaultdict(dict)
        allowed_s = min(limit_s, machine.seconds_left)
        with _started(machine, ranks, waiting, folder, allowed_s) as (job, is_late), log.open("w") as file:
            for line in job.stdout or ():
                print(line, end="", file=file, flush=True)
                if MARK in line:
                    task, rank, result = json.loads(line.partition(MARK)[2])
                    results[task][rank] = result
                while waiting and len(results[waiting[0]]) == ranks:
                    yield Outcome(waiting[0], results[waiting.pop(0)][0])
            status = job.wait()
        output = log.read_text()
        how = f"it was stopped after {allowed_s:.0f} s" if is_late.is_set() else f"its exit status was {status}"
        problem = f"The job failed: {how}. All its output is in {log}.\n{_cause(output)}"
        if waiting:
            yield Outcome(waiting.pop(0), problem=problem)
        else:
            remark = f'torch warned that "{_UNCLEAN}"' if _UNCLEAN in output else None  # as it does after a failure
            yield Outcome(EXIT, remark, problem if status else None)
    yield from (Outcome(task, problem="There was no time left to run it.") for task in waiting)


@contextlib.contextmanager
def _started(
    machine: Machine, ranks: int, tasks: list[str], folder: Path, limit_s: float
) -> Iterator[tuple[subprocess.Popen[str], threading.Event]]:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *torchrun, "-m", "gpu.rank", ",".join(machine.gpus), str(folder), str(limit_s), *tasks]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH"), str(PACKAGES)]))
    settings = {"PYTHONPATH": path, "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | settings, **pipes) as job:
        is_late = threading.Event()
        timer = threading.Timer(limit_s, lambda: (is_late.set(), _kill(job)))
        timer.start()
        try:
            yield job, is_late
        finally:
            timer.cancel()
            _kill(job)


def _kill(job: subprocess.Popen[str]) -> None:
    """torchrun gives each rank a session of its own, so a signal to its process group would miss them."""
    import psutil  # `machine.prepare` may have had to install it.

    if job.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*psutil.Process(job.pid).children(recursive=True), job]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def _cause(output: str) -> str:
    """The last lines that the ranks wrote, without torchrun's own report of their failure."""
    lines = output.splitlines()
    end = next((number for number, line in enumerate(lines) if "elastic/multiprocessing/api.py" in line), len(lines))
    return "\n".join(f"      {line}" for line in lines[:end][-20:] if MARK not in line)
