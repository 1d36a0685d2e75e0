"""How zerorng grows with the model and with the ranks."""

from __future__ import annotations

import dataclasses
import os

from benchmarks import paired
from benchmarks.rank import Entry
from benchmarks.report import Report, spread
from benchmarks.settings import Settings

TRANSPORTS = ("shared_memory", "sockets", "process_group")
_LINEAR = 1.05  # The cost a parameter may rise by this factor, for noise.


def scale(settings: Settings, report: Report) -> None:
    """Up to ten times the parameters; 2, 4 and 8 ranks, over each transport."""
    _parameters(settings, report)
    _ranks(settings, report)


def _parameters(settings: Settings, report: Report) -> None:
    base = settings.workload()
    # Layers and vocabulary grow together, so that the mix of work stays the same.
    workloads = [
        dataclasses.replace(base, layers=base.layers * factor, vocabulary=base.vocabulary * factor)
        for factor in ((1, 10) if settings.small else (1, 3, 10))
    ]
    entries = [Entry(name, workload) for name in ("zerorng", "alone") for workload in workloads]
    raced = settings.race(entries, report, rounds=3, steps=1)
    results, all_costs = raced[: len(workloads)], [1e6 * result.median_ms / result.parameters for result in raced]
    costs, bare_costs = all_costs[: len(workloads)], all_costs[len(workloads) :]
    report.say(f"{base.describe()}, then with more layers and words; two ranks.")
    report.table(
        ["parameters", "ms a step", "ns a parameter", "forward and backward alone", "peak bytes a parameter"],
        [
            [
                f"{each.parameters / 1e6:.1f}M",
                spread(each),
                f"{cost:.1f}",
                f"{bare:.1f}",
                f"{each.peak_per_parameter:.1f}",
            ]
            for each, cost, bare in zip(results, costs, bare_costs, strict=True)
        ],
    )
    for what, values in (("time", costs), ("memory", [result.peak_per_parameter for result in results])):
        ratio = max(values[1:]) / values[0]
        measured = f"at most {ratio:.2f} times the smallest model's, a parameter"
        report.target(f"{what} grows linearly, to within 5%", measured, ratio <= _LINEAR)


def _ranks(settings: Settings, report: Report) -> None:
    rows, excess = [], 0.0
    for ranks in (3,) if settings.small else (2, 4, 8):
        entries = [
            Entry("zerorng", settings.workload(), ranks, options={"transport": name}, counts_state=True)
            for name in TRANSPORTS
        ]
        shared, sockets, gloo = settings.race(entries, report, rounds=5, steps=1)
        state = max(turn.state_bytes or 0 for turn in shared.turns[-1]) / shared.parameters
        excess = max(excess, state * ranks / 8)  # AdamW has two FP32 moments.
        rows.append([ranks, f"{state:.3f}", f"{shared.peak_per_parameter:.1f}", *map(spread, (shared, sockets, gloo))])
        if ranks > (cores := len(os.sched_getaffinity(0))):
            ratio = paired.ratio(shared, gloo)
            wanted = f"shared memory is no slower than gloo, with {ranks} ranks on {cores} cores"
            report.target(wanted, f"{ratio:.2f} of gloo's step", ratio.value <= 1)
    header = [
        "ranks",
        "state bytes a parameter",
        "peak bytes a parameter",
        "shared memory, ms",
        "sockets, ms",
        "gloo, ms",
    ]
    report.table(header, rows)
    report.target("state falls as 1/W, to within 1%", f"at most {excess:.4f} times 8/W bytes", excess <= 1.01)
