"""Prove that zerorng trains correctly on this machine. The most important checks come first."""

from __future__ import annotations

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from gpu import jobs
from gpu.machine import prepare

SKIPPED = "skipped: "  # How a task's result begins if it could not apply.

_Plan = list[tuple[int, dict[str, str]]]  # Each job's number of ranks, and what each of its tasks shows.


def _plan(gpus: int) -> _Plan:
    several = {
        "training:start_up": "init() joins the job and finds its device",
        "training:follow_torch:SGD": "SGD matches plain torch",
        "training:follow_torch:AdamW": "AdamW with max_grad_norm matches plain torch",
        "training:follow_torch:SGD:overlap_gather": "SGD with overlap_gather matches plain torch",
        "training:unequal_work": "unequal work, stock clipping and a lone state_dict() match plain torch",
        "training:overflow": "GradScaler skips a step on all ranks when one overflows",
        "training:linger": "rank 0 saves after the others have ended",
    }
    one = {
        "bits:unbroken": "a deterministic run with dropout repeats",
        "training:follow_torch:AdamW": "AdamW with max_grad_norm matches plain torch",
        "bits:as_on_the_cpu": "the update, the norm and dropout give the CPU's bits",
        "bits:offloaded": "offload changes no bit",
        "training:never_wait": "the host does not wait for the GPU in a clipped step",
        "training:refuse_capture": "capturing backward in a CUDA graph is refused",
    }
    four = {
        "parallel:seed_groups": "tensor groups share the streams that they should, and no others",
        "parallel:follow_torch": "a model split over tensor groups matches plain torch",
        "bits:resume": "a checkpoint of 3 ranks resumes to the bits of 1",
    }
    trainers = {
        "trainers:with_accelerate": "Accelerate matches plain torch",
        "trainers:with_transformers": "Transformers' Trainer matches plain torch",
        "trainers:with_lightning": "Lightning matches plain torch",
    }
    return [
        (max(2, min(gpus, 8)), several),
        (1, one),
        (
            3,
            {
                "bits:same_and_saved": "the same run gives the bits of 1 rank",
                "bits:offloaded": "so it does with offload",
            },
        ),
        (4, four),
        (2, {"training:lose_a_rank": "a rank dies in backward, and the other names it"}),
        (2, trainers),
        *([(max(2, min(gpus, 8)), {"training:doctor": "doctor's self-tests pass"})] if gpus else []),
    ]


def main() -> int:
    started, counts = time.monotonic(), Counter[str]()
    machine = prepare(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        for ranks, titles in _plan(len(machine.gpus)):
            sharing = ", sharing GPUs and talking over loopback" if 0 < len(machine.gpus) < ranks else ""
            print(f"\n{ranks} rank{'s' * (ranks > 1)}{sharing}", flush=True)
            for task, result, problem in jobs.run(machine, ranks, list(titles), Path(folder)):
                verdict = "FAILED" if problem else "skipped" if str(result).startswith(SKIPPED) else "passed"
                counts[verdict] += 1
                detail = problem or (result or "").removeprefix(SKIPPED)
                title = "the job exits cleanly" if task == jobs.EXIT else titles[task]
                print(
                    f"  {time.monotonic() - started:4.0f} s  {verdict:7}  {title}{': ' * bool(detail)}{detail}",
                    flush=True,
                )
    print(f"\n{counts['passed']} passed, {counts['FAILED']} failed, {counts['skipped']} skipped")
    return 1 if counts["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(main())
