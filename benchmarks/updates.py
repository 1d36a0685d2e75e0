"""zerorng's AdamW on the CPU beside other packages' compact and offloaded ones: `python -m benchmarks.updates`.

Each optimizer has FP32 weights of its own, and the two of a pair are timed in turns. zerorng's is the kernel that a
step runs on a rank's slices, with or without `offload`. Packages that are not installed are skipped.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import os
import sys
from pathlib import Path

import torch

from benchmarks.kernels import ADAMW, FP32, Call, Workload, median_seconds
from zerorng import _ops as ops

_CPU, _TENSORS = torch.device("cpu"), 4
_REST_S = 0.05  # OpenMP's threads spin for a while after a peer's turn, on the cores that the next turn needs.
PEERS = [  # Each with its module and class, and the bits of the state that it is compared with.
    ("bitsandbytes.optim", "AdamW8bit", 8),
    ("torchao.optim", "AdamW8bit", 8),
    ("deepspeed.ops.adam", "DeepSpeedCPUAdam", 32),
]


def _step_of(module: str, name: str, numel: int) -> Call:
    params = [torch.nn.Parameter(torch.rand(numel)) for _ in range(_TENSORS)]
    for param in params:
        param.grad = torch.rand(numel)
    return getattr(importlib.import_module(module), name)(params, betas=(0.9, 0.99), weight_decay=0.1).step


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--numel", type=int, default=2**22, help=f"of each of {_TENSORS} tensors")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args(arguments)
    # DeepSpeed compiles its kernel at first use, with the ninja that pip put beside Python.
    os.environ.update(DS_ACCELERATOR="cpu", PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    work, rows = Workload(_TENSORS, args.numel, _CPU), []
    for module, name, bits in (peer for peer in PEERS if importlib.util.find_spec(peer[0].split(".")[0])):
        ours = work.update(ops.ADAM, ADAMW, FP32) if bits == 32 else work.compact_update(bits, FP32)
        theirs = _step_of(module, name, args.numel)
        for threads in (1, 2):
            torch.set_num_threads(threads)
            own_s, peer_s = median_seconds([ours, theirs], _CPU, args.rounds, _REST_S)
            times = " | ".join(f"{seconds / work.total * 1e9:.2f}" for seconds in (peer_s, own_s))
            rows.append(f"| {module}.{name} | {threads} | {times} | {peer_s / own_s:.2f} |")
    print("| peer | threads | its ns a parameter | zerorng's | ratio |\n|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
