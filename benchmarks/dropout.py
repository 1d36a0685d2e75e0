"""Time zerorng.nn.dropout beside torch's, forward and backward: `python -m benchmarks.dropout`."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable

import torch

import zerorng.nn
from zerorng import rng
from zerorng._ops import describe

Dropout = Callable[[torch.Tensor, float], torch.Tensor]
CONTENDERS: dict[str, Dropout] = {"torch": torch.nn.functional.dropout, "zerorng": zerorng.nn.dropout}


def time_ms(dropout: Dropout, x: torch.Tensor, p: float, backward: bool, calls: int = 10) -> float:
    upstream = torch.ones_like(x)
    synchronize = torch.get_device_module(x.device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        y = dropout(x, p)
        if backward:
            torch.autograd.grad(y, x, upstream)
    synchronize()
    return (time.perf_counter() - start) / calls * 1e3


def compare(x: torch.Tensor, p: float, backward: bool, rounds: int) -> str:
    """One table row. The contenders alternate, so that a busy moment costs both alike."""
    times: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for _ in range(1 + rounds):
        for name, dropout in CONTENDERS.items():
            times[name].append(time_ms(dropout, x, p, backward))
    quartiles = [statistics.quantiles(found[1:]) for found in times.values()]  # the first round warms up
    cells = [f"{median:.3f} ({low:.3f}-{high:.3f})" for low, median, high in quartiles]
    passes = "forward and backward" if backward else "forward"
    speed_up = quartiles[0][1] / quartiles[1][1]
    return f"| {str(x.dtype).removeprefix('torch.')} | {passes} | {' | '.join(cells)} | {speed_up:.1f}x |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--numel", type=int, default=1_000_000)
    parser.add_argument("--p", type=float, default=0.1)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error(f"--rounds {options.rounds} gives no spread. Use at least 2.")
    torch.set_num_threads(options.threads)
    rng.seed_all(0, stream="dropout")  # as in training, where keys are counted
    print(f"{options.numel:,} elements, p={options.p}, {options.threads} thread(s), torch {torch.__version__}")
    print(f"Kernels: {describe(options.device)}. Medians, with quartiles.\n")
    print("| dtype | pass | F.dropout, ms | zerorng, ms | speed-up |\n|---|---|---|---|---|")
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        x = torch.randn(options.numel, dtype=dtype, device=options.device, requires_grad=True)
        for backward in (False, True):
            print(compare(x, options.p, backward, options.rounds))


if __name__ == "__main__":
    main()
