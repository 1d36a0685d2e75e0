"""The sweep behind the default `max_chunk_bytes`."""

from __future__ import annotations

import torch

from benchmarks import paired, plots
from benchmarks.rank import Entry
from benchmarks.report import Report, spread
from benchmarks.settings import Settings
from benchmarks.suites.scale import TRANSPORTS
from zerorng.comm._limits import default_chunk_bytes


def chunks(settings: Settings, report: Report) -> None:
    """A sweep of max_chunk_bytes, on each transport."""
    workload, default = settings.workload(), default_chunk_bytes(torch.device("cpu"))
    sizes = sorted({default, *(2**power for power in ((14,) if settings.small else (18, 20, 21, 22, 23, 24, 26)))})
    results = {}
    for name in TRANSPORTS:
        entries = [Entry("zerorng", workload, options={"transport": name, "max_chunk_bytes": size}) for size in sizes]
        results[name] = swept = settings.race(entries, report, rounds=12, steps=1)
        fastest = min(swept, key=lambda result: result.median_ms)
        ratio = paired.ratio(swept[sizes.index(default)], fastest)
        measured = f"{ratio:.2f} of the step at {_mib(fastest.entry.options['max_chunk_bytes'])}"
        report.target(f"the default is within 5% of the fastest, with {name}", measured, ratio.value <= 1.05)
    report.say(f"{workload.describe()}; two ranks. Shared memory never uses chunks above 512 KiB a rank.")
    report.table(
        ["`max_chunk_bytes`", *(f"{name}, {unit}" for name in TRANSPORTS for unit in ("ms", "peak bytes a parameter"))],
        [
            [
                _mib(size) + (" (default)" if size == default else ""),
                *(cell for result in row for cell in (spread(result), f"{result.peak_per_parameter:.1f}")),
            ]
            for size, *row in zip(sizes, *results.values(), strict=True)
        ],
    )
    report.check_losses(result for swept in results.values() for result in swept)
    plots.sweep(results, default, settings.images / "chunks.png")


def _mib(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:g} MiB"
