"""What torchrun starts on each rank: `python -m gpu.rank GPUS FOLDER LIMIT_S TASK...`."""

from __future__ import annotations

import faulthandler
import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from gpu.jobs import MARK


class Job(NamedTuple):
    """What every task is given."""

    rank: int
    size: int
    has_gpu: bool
    is_sharing: bool  # There are fewer GPUs than ranks.
    folder: Path  # It lasts from one job to the next.

    def report(self, task: str, result: Any) -> None:
        os.write(1, f"\n{MARK}{json.dumps([task, self.rank, result])}\n".encode())


def _pose_as_a_host(rank: int, gpus: list[str]) -> None:
    """NCCL refuses two ranks on one GPU unless it takes them for two hosts. They then talk over loopback."""
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK=str(rank), NODE_RANK=str(rank))
    os.environ.update(GROUP_WORLD_SIZE=os.environ["WORLD_SIZE"], NCCL_HOSTID=f"zerorng-host-{rank}")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_MNNVL_ENABLE="0", NCCL_NVLS_ENABLE="0")
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[rank % len(gpus)] if gpus else ""


def main(gpu_list: str, folder: str, limit_s: str, *tasks: str) -> None:
    faulthandler.enable()
    faulthandler.dump_traceback_later(float(limit_s) * 0.8)  # The log then shows where a job that hangs was.
    gpus, rank, size = list(filter(None, gpu_list.split(","))), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    job = Job(rank, size, bool(gpus), len(gpus) < size, Path(folder))
    if job.is_sharing:
        _pose_as_a_host(rank, gpus)  # Before torch is imported.
    for task in tasks:
        module, function, *arguments = task.split(":")
        job.report(task, getattr(importlib.import_module(f"gpu.{module}"), function)(job, *arguments))


if __name__ == "__main__":
    main(*sys.argv[1:])
