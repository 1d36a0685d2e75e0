"""Joining the other processes that a launcher has started, so that none trains alone unawares."""

import atexit
import os
import threading
import time
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from zerorng._compat.distributed import has_had_process_group, spawn_index
from zerorng._errors import PeerTimeoutError
from zerorng._messages import logger, warn_once
from zerorng.comm._control.addresses import steer_gloo
from zerorng.comm._control.endpoint import PATIENCE_S
from zerorng.comm._control.registry import has_connected
from zerorng.comm._control.rendezvous import unused_part
from zerorng.comm._shutdown import shutdown

# Each launcher's variables for the size, the rank and the rank within the host. One that may run inside another comes
# before it, as torchrun and mpirun do inside a Slurm job.
_VARIABLES = (
    ("WORLD_SIZE", "RANK", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK"),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
    ("SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID"),
)
_ON_PURPOSE = "If each process is meant to train by itself, set WORLD_SIZE=1."


class Launch(NamedTuple):
    """What a launcher has told this process of its job."""

    evidence: str  # How we know that there are several, in the user's words.
    rank: int | None
    size: int | None
    lacking: list[str]  # What the processes would need to meet.


def find_launch() -> Launch | None:
    """The launch, if this process is one of several."""
    index = spawn_index()
    rank = _first(1) if index is None else _number("RANK", index)
    name, size = next(((row[0], size) for row in _VARIABLES if (size := _number(row[0])) is not None), ("", None))
    if index is not None and name != "WORLD_SIZE":  # Any other counts the process that called spawn, not its workers.
        evidence, size = f"it is worker {index} of torch.multiprocessing.spawn", None
        if index == 0:
            return None  # It may be the only one. Worker 1 will speak.
    elif size is None or size <= 1:
        return None
    else:
        evidence = f"{name}={size}"
    lacking = [variable for variable in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(variable)]
    lacking += [variable for variable, value in (("RANK", rank), ("WORLD_SIZE", size)) if value is None]
    if name == "SLURM_NTASKS" and index is None and "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ:
        lacking.append("srun, as a batch script itself runs only once")
    return Launch(evidence, rank, size, lacking)


def local_rank() -> tuple[str, int] | None:
    """The variable that has this process's number within its host, and the number."""
    rows = _VARIABLES if spawn_index() is None else _VARIABLES[:1]  # The others count the process that called spawn.
    return next(((row[2], number) for row in rows if (number := _number(row[2])) is not None), None)


def join_launch(device: torch.device, timeout_s: float | None, *, is_asked: bool) -> None:
    """Start the default process group if there is none and a launcher has started several processes.

    If they can't meet, say so. A program that has ended its group is left alone, unless this `is_asked` for.
    """
    if dist.is_initialized() or (not is_asked and _has_had_job()) or (launch := find_launch()) is None:
        return
    if launch.rank is not None and launch.size is not None and not launch.lacking:
        _start_process_group(launch.rank, launch.size, launch.evidence, device, timeout_s)
        return
    problem = f"This process is one of several ({launch.evidence}), but can't join the others without"
    cure = f"Give it that, or call dist.init_process_group() first, or start the job with torchrun. {_ON_PURPOSE}"
    if is_asked and launch.evidence.startswith("WORLD_SIZE"):
        raise ValueError(f"{problem} {', '.join(launch.lacking)}. {cure}")
    warn_once(f"{problem} {', '.join(launch.lacking)}, so it trains alone and takes itself for rank 0. {cure}")


def warn_if_unjoined(what: str) -> None:
    """Say so if `what` is about to act as the only rank of a job that this process could join.

    It does not join by itself, because the program may start its own process group afterwards.
    """
    if not dist.is_initialized() and not _has_had_job() and (launch := find_launch()) and not launch.lacking:
        warn_once(
            f"{what} is used before this process has joined the job's others ({launch.evidence}), so every process "
            f"takes itself for the only rank. Call zerorng.init() first. {_ON_PURPOSE}"
        )


def _start_process_group(rank: int, size: int, evidence: str, device: torch.device, timeout_s: float | None) -> None:
    timeout = dist.constants.default_pg_timeout if timeout_s is None else timedelta(seconds=timeout_s)
    place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    waiting = f"for the job's other processes ({evidence}) at {place}"
    advice = f"Every process must call zerorng.init(), or build the optimizer. {_ON_PURPOSE}"
    notice = threading.Timer(PATIENCE_S, logger.warning, [f"Rank {rank} is still waiting {waiting}. {advice}"])
    notice.start()
    deadline = time.monotonic() + timeout.total_seconds()
    try:
        store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
        store = unused_part(store, rank, size, timeout)
    except dist.DistError as error:
        if time.monotonic() < deadline:
            raise
        raise PeerTimeoutError(f"Rank {rank} waited {timeout.total_seconds():g} s {waiting}. {advice}") from error
    finally:
        notice.cancel()
    own = dist.get_default_backend_for_device(device)
    backend = "gloo" if device.type == "cpu" else f"cpu:gloo,{device.type}:{own}"
    steer_gloo()
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout if timeout_s else None)
    if device.type == "cpu":
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    else:
        shutdown.arm(timeout.total_seconds())


def _has_had_job() -> bool:
    return has_connected() or has_had_process_group()


def _first(column: int) -> int | None:
    """The first launcher's value of the variable in this column."""
    return next((value for row in _VARIABLES if (value := _number(row[column])) is not None), None)


def _number(variable: str, default: int | None = None) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else default  # Scripts write -1 for "not distributed".
