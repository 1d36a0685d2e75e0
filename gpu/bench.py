"""Race zerorng against torch's own ways to train, for time and peak memory, and sweep the chunk limit."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from typing import Any

from gpu import jobs
from gpu.machine import Machine, prepare

_GOAL = 0.8  # zerorng's clipped step on one GPU, as a part of the time of torch's fused AdamW with clipping
_OFFLOAD_GOAL = 1.15
_CHUNKS = {True: ("4MiB", "16MiB", "64MiB", "256MiB"), False: ("16KiB",)}  # on a GPU, and at toy size


def _race(machine: Machine, ranks: int, entries: list[str], limit_s: float) -> dict[str, dict[str, Any]]:
    """Print a row for each entry as it comes. The first is zerorng, which the others are compared with."""
    print(f"  {'':44}{'ms a step':>11}{'spread':>8}{'vs zerorng':>12}{'peak MiB':>10}{'loss':>9}", flush=True)
    results: dict[str, dict[str, Any]] = {}
    tasks = [f"race:measure:{entry}" for entry in entries]
    with tempfile.TemporaryDirectory() as folder:
        for task, result, problem in jobs.run(machine, ranks, tasks, Path(folder), limit_s):
            entry = task.removeprefix("race:measure:")
            if problem:
                print(f"  {entry} FAILED: {problem}", flush=True)
            elif task != jobs.EXIT:
                results[entry] = result
                ratio = f"{result['ms'] / results['zerorng']['ms']:.2f}" if "zerorng" in results else "-"
                peak = "-" if result["peak_bytes"] is None else f"{result['peak_bytes'] / 2**20:.0f}"
                figures = f"{result['ms']:11.2f}{result['spread']:8.0%}{ratio:>12}{peak:>10}{result['loss']:9.4f}"
                print(f"  {result['label']:44}{figures}", flush=True)
    if {"zerorng", "zerorng-offload"} <= results.keys():
        ratio = results["zerorng-offload"]["ms"] / results["zerorng"]["ms"]
        print(f"  With offload a step takes {ratio:.2f} of the resident one; the goal is {_OFFLOAD_GOAL}.", flush=True)
    if results:
        print(f"  Each trained {next(iter(results.values()))['workload']}.", flush=True)
    return results


def _against_the_goal(results: dict[str, dict[str, Any]]) -> str:
    """zerorng does part of its step inside backward, so each is charged all that it adds to forward and backward."""
    ours, fused = (results[name]["ms"] - results["alone"]["ms"] for name in ("zerorng", "fused"))
    if fused <= 0:
        return "The optimizers' time is lost in the noise."
    return f"Beyond forward and backward, zerorng takes {ours / fused:.2f} of fused AdamW's time; the goal is {_GOAL}."


def main() -> int:
    machine = prepare(__doc__)
    offload = ["zerorng-offload"] if machine.gpus else []
    alone = ["zerorng", "fused", "alone", "zerorng-8", *offload]
    several = [
        "zerorng",
        "zerorng-overlap",
        *offload,
        "ddp",
        "zero-redundancy",
        "fsdp2",
        *(f"zerorng:{size}" for size in _CHUNKS[bool(machine.gpus)]),
    ]
    print("\n1 rank", flush=True)
    first = _race(machine, 1, alone, limit_s=120)
    if len(first) == len(alone):
        print(f"  {_against_the_goal(first)}{' At toy size that means nothing.' * (not machine.gpus)}", flush=True)
    ranks = max(len(machine.gpus), 2)
    sharing = " sharing one GPU over loopback: the memory is real, but the times are no cluster's"
    print(f"\n{ranks} ranks{sharing * (len(machine.gpus) == 1)}", flush=True)
    second = _race(machine, ranks, several, limit_s=300)
    return 0 if len(first) + len(second) == len(alone) + len(several) else 1


if __name__ == "__main__":
    sys.exit(main())
