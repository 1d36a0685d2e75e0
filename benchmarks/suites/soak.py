"""Looking for leaks."""

from __future__ import annotations

from functools import partial

from benchmarks.race import WARM_UP_STEPS, forked
from benchmarks.rank import Entry
from benchmarks.report import Report
from benchmarks.settings import Settings
from benchmarks.suites.scale import TRANSPORTS

_FLAT_BYTES = 2**20


def soak(settings: Settings, report: Report) -> None:
    """Memory over 5,000 steps of a small model with dropout, on each transport."""
    workload = settings.workload(layers=1, width=64, vocabulary=256, tokens=8, dropout=0.1)
    entries = [Entry("zerorng", workload, options={"transport": name}) for name in TRANSPORTS]
    # torch's flight recorder would keep the last 2,000 of the benchmark's own barriers, which take 2 MiB.
    launch = partial(forked, TORCH_FR_BUFFER_SIZE="0")
    results = settings.race(entries, report, 10, 5 if settings.small else 500, launch)
    steps = len(results[0].turns[1][0].seconds)
    resident = [[max(turn.resident_bytes for turn in turns) for turns in result.turns[1:]] for result in results]
    report.say(f"{workload.describe()}. Resident growth of the fuller of two ranks:")
    report.table(
        ["after step", *(f"{name}, MiB" for name in TRANSPORTS)],
        [
            [f"{WARM_UP_STEPS + number * steps:,}", *(f"{size / 2**20:.2f}" for size in sizes)]
            for number, sizes in enumerate(zip(*resident, strict=True), 1)
        ],
    )
    for name, sizes in zip(TRANSPORTS, resident, strict=True):
        growth = sizes[-1] - sizes[0]
        measured = f"{growth / 1024:+,.0f} KiB over the last {steps * (len(sizes) - 1):,} steps"
        report.target(f"memory is flat, to within 1 MiB, with {name}", measured, growth <= _FLAT_BYTES)
