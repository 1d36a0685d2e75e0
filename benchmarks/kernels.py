"""Each kernel's bandwidth beside a plain copy's: `python -m benchmarks.kernels [--device cuda]`.

Bandwidth counts the bytes that a kernel must read and write. The copy is torch's, of as many bytes as the kernel moves,
so that both meet the same caches; the two are timed in turns. The last column is the time a piece when one call has
2,000 pieces of 100 elements. `ZERORNG_KERNELS` picks an instruction set.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from zerorng import _ops as ops
from zerorng._ops import compact

Call = Callable[[], object]
TINY_PIECES, TINY_NUMEL = 2000, 100
FP32, BF16 = torch.float32, torch.bfloat16
ADAMW = ops.ADAM.coefficients(torch.optim.AdamW([torch.zeros(1)], betas=(0.9, 0.99), weight_decay=0.1).defaults, 10)
SGD = ops.SGD.coefficients(torch.optim.SGD([torch.zeros(1)], lr=1e-3, momentum=0.9).defaults, 10)


class Workload:
    """Calls of each kernel on `count` parameters of `numel` elements."""

    def __init__(self, count: int, numel: int, device: torch.device) -> None:
        self.count, self.numel, self.total, self.device = count, numel, count * numel, device
        self.pieces = np.array([(index, 0, numel, 0, index * numel) for index in range(count)], dtype=np.int64)
        self.zeros = np.zeros(count, dtype=np.int64)

    def buffer(self, dtype: torch.dtype = FP32) -> torch.Tensor:
        return torch.rand(self.total, device=self.device).to(dtype)

    def table(self, dtype: torch.dtype = FP32) -> ops.TensorTable:
        table = ops.TensorTable(self.count, self.device)
        for index, tensor in enumerate(self.buffer(dtype).split(self.numel)):
            table.put(index, tensor)
        return table

    def move(self, kernel: Callable[..., None], dtype: torch.dtype) -> Call:
        return functools.partial(kernel, self.table(dtype), self.pieces, self.buffer(), self.zeros)

    def ordered_sum(self, with_squares: bool) -> Call:
        rows, fresh = np.array([-1, 0]), np.ones(self.count, dtype=np.bool_)
        own, squares = self.table(), ops.Squares(1, self.device) if with_squares else None
        return functools.partial(ops.Sums(self.table(), fresh, squares).add, self.pieces, self.buffer(), rows, own)

    def sum_squares(self) -> Call:
        return functools.partial(ops.sum_squares, self.table(), self.pieces, ops.Squares(1, self.device))

    def update(self, rule: ops.Rule, row: tuple[float, ...], dtype: torch.dtype) -> Call:
        state = tuple(self.table() for _ in range(rule.state_count))
        tables = ops.UpdateTables(self.table(dtype), self.table(), self.table(), state)
        update = ops.Update(rule, tables, np.array([row]), self.zeros, ops.Scale(3.0, 0.5))
        return functools.partial(update.apply, self.pieces)

    def compact_update(self, bits: int, weights: torch.dtype = BF16) -> Call:
        masters, *state = (ops.StateTable(self.count, self.device) for _ in range(3))
        size, dtype = (compact.coded_bytes(self.numel), torch.uint8) if bits == 8 else (self.numel, BF16)
        for index in range(self.count):
            masters.put(index, torch.zeros(self.numel, dtype=getattr(torch, f"int{bits}"), device=self.device))
            for table in state:
                table.put(index, torch.zeros(size, dtype=dtype, device=self.device))
        tables = ops.UpdateTables(self.table(weights), self.table(), masters, tuple(state))
        update = ops.Update(ops.ADAM, tables, np.array([ADAMW]), self.zeros, ops.Scale(3.0, 0.5))
        return functools.partial(update.apply, self.pieces)


# A kernel's name, the bytes that it moves for one element, and its call.
KERNELS: list[tuple[str, int, Callable[[Workload], Call]]] = [
    ("pack fp32", 8, lambda work: work.move(ops.pack, FP32)),
    ("pack bf16 to fp32", 6, lambda work: work.move(ops.pack, BF16)),
    ("unpack fp32", 8, lambda work: work.move(ops.unpack, FP32)),
    ("sum of 2 rows", 12, lambda work: work.ordered_sum(False)),
    ("sum of 2 rows, norm", 12, lambda work: work.ordered_sum(True)),
    ("norm", 4, lambda work: work.sum_squares()),
    ("AdamW fp32", 28, lambda work: work.update(ops.ADAM, ADAMW, FP32)),
    ("AdamW bf16", 32, lambda work: work.update(ops.ADAM, ADAMW, BF16)),
    ("AdamW bf16, 16 bits", 20, lambda work: work.compact_update(16)),
    ("AdamW bf16, 8 bits", 14, lambda work: work.compact_update(8)),
    ("SGD momentum fp32", 20, lambda work: work.update(ops.SGD, SGD, FP32)),
]


def median_seconds(calls: list[Call], device: torch.device, rounds: int, rest_s: float = 0) -> list[float]:
    """Each call's median time. On a GPU, several are queued at once, as in a step. A rest comes before each."""
    queued, wait = (10, torch.cuda.synchronize) if device.type == "cuda" else (1, lambda: None)
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, times in zip(calls, samples, strict=True):
            wait()
            time.sleep(rest_s)
            start = time.perf_counter()
            for _ in range(queued):
                call()
            wait()
            times.append((time.perf_counter() - start) / queued)
    return [statistics.median(times[1:]) for times in samples]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--numel", type=int, help="elements of the large slice (2**24 on a CPU, 2**28 on a GPU)")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    device, numel = args.device, args.numel or (2**28 if args.device.type == "cuda" else 2**24)
    torch.set_num_threads(args.threads)

    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{args.threads} thread(s)"
    print(f"{ops.describe(device)}; {hardware}; {numel:,} elements; medians of {args.rounds}\n")
    print(f"| {'kernel':<20} | {'GB/s':>7} | copy GB/s | ratio | ns a tiny piece |\n|---|---:|---:|---:|---:|")
    for name, element_bytes, build in KERNELS:
        gigabytes = numel * element_bytes / 1e9
        source, target = torch.ones(2, numel * element_bytes // 8, device=device)
        calls = [build(Workload(1, numel, device)), functools.partial(target.copy_, source)]
        kernel_s, copy_s = median_seconds(calls, device, args.rounds)
        del calls, source, target
        (tiny_s,) = median_seconds([build(Workload(TINY_PIECES, TINY_NUMEL, device))], device, args.rounds)
        print(
            f"| {name:<20} | {gigabytes / kernel_s:7.1f} | {gigabytes / copy_s:9.1f} | {copy_s / kernel_s:5.2f} "
            f"| {tiny_s / TINY_PIECES * 1e9:15.0f} |"
        )


if __name__ == "__main__":
    main()
