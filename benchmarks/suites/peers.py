"""zerorng beside its peers, on one host."""

from __future__ import annotations

import torch

from benchmarks import plots
from benchmarks.contenders import CONTENDERS, PEERS
from benchmarks.race import Result
from benchmarks.rank import Entry
from benchmarks.report import Report, spread
from benchmarks.settings import Settings
from benchmarks.workload import Workload

EVERYONE = ("alone", *PEERS, "zerorng")
Results = dict[str, Result]


def step(settings: Settings, report: Report) -> None:
    """The main table: a GPT of 33.6M parameters on two ranks."""
    results = _compare(settings, report, settings.workload(), rounds=8, steps=3)
    _main_targets(results, report)
    if results:
        plots.bars(list(results.values()), settings.images / "step.png")


def gpu(settings: Settings, report: Report) -> None:
    """The main table on CUDA with NCCL, a rank a GPU."""
    if not torch.cuda.is_available():
        report.say("Skipped, because there is no GPU.")
        return
    ranks = torch.cuda.device_count()
    results = _compare(settings, report, settings.workload(), rounds=10, steps=10, ranks=ranks, device="cuda")
    report.say("Memory is the peak of torch's allocator, which leaves out NCCL's own buffers.")
    _main_targets(results, report)
    if results:
        plots.bars(list(results.values()), settings.images / "gpu.png")


def bf16(settings: Settings, report: Report) -> None:
    """With bf16 parameters."""
    results = _compare(settings, report, settings.workload(dtype="bfloat16"), rounds=4, steps=2)
    report.say("zerorng and DeepSpeed keep FP32 masters and moments. The others update in bf16, which is less work.")
    ahead(results, "zerorng", PEERS, "every peer", report)


def accumulate(settings: Settings, report: Report) -> None:
    """With 4 micro-batches a rank."""
    names = (*EVERYONE, "zerorng-no-sync")
    results = _compare(settings, report, settings.workload(microbatches=4), rounds=5, steps=1, names=names)
    report.say("Peers use `no_sync`, except DeepSpeed, whose ZeRO-2 refuses it. Plain zerorng uses `microbatches`.")
    for ours in names[-2:]:
        ahead(results, ours, PEERS, "every peer", report)


def tiny(settings: Settings, report: Report) -> None:
    """With 2,000 tiny tensors, where Python's cost per parameter rules."""
    workload = settings.workload(tiny_tensors=40 if settings.small else 2000, tokens=8)
    ahead(_compare(settings, report, workload, rounds=5, steps=2), "zerorng", PEERS, "every peer", report)


def heavy(settings: Settings, report: Report) -> None:
    """With 1,024 tokens a rank, where compute rules."""
    _compare(settings, report, settings.workload(tokens=1024), rounds=4, steps=1)


def single(settings: Settings, report: Report) -> None:
    """One rank, against torch's fused AdamW with clipping."""
    names = ("alone", "fused", "zerorng")
    results = _compare(settings, report, settings.workload(), rounds=8, steps=2, names=names, ranks=1)
    ahead(results, "zerorng", ("fused",), CONTENDERS["fused"].label, report)


def ahead(results: Results, ours: str, rivals: tuple[str, ...], whom: str, report: Report, where: str = "") -> None:
    """The target that `ours` beats the fastest of those `rivals` that ran."""
    present = [name for name in rivals if name in results]
    if ours in results and present:
        best = min(present, key=lambda name: results[name].median_ms)
        ratio = results[ours].median_ms / results[best].median_ms
        measured = f"{ratio:.2f} of the step of {CONTENDERS[best].label}{_absent(results, rivals)}"
        report.target(f"{CONTENDERS[ours].label} is ahead of {whom}{where}", measured, ratio <= 1)


def table(results: Results, report: Report, **more_columns: dict[str, str]) -> None:
    """Time, overhead and memory, and whether the losses agree."""
    if not results:
        return
    first, alone, ours = next(iter(results.values())), results.get("alone"), results.get("zerorng")
    report.say(
        f"{first.entry.workload.describe()}: {first.parameters:,} parameters, {first.entry.ranks} rank(s), "
        f"{len(first.step_ms)} timed steps each in {len(first.turns) - 1} alternating round(s)."
    )
    header = ["", "ms a step", "overhead, ms", "step / zerorng's", "peak MiB", "peak bytes a parameter", *more_columns]
    rows = [
        [
            CONTENDERS[name].label,
            spread(result),
            f"{result.median_ms - alone.median_ms:,.0f}" if alone and result is not alone else "",
            f"{result.median_ms / ours.median_ms:.2f}" if ours else "",
            f"{result.peak_bytes / 2**20:,.0f}",
            f"{result.peak_per_parameter:.1f}",
            *(column[name] for column in more_columns.values()),
        ]
        for name, result in results.items()
    ]
    filled = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    header, *rows = map(list, zip(*filled, strict=True))
    report.table(header, rows)
    report.check_losses(results.values())


def _compare(
    settings: Settings,
    report: Report,
    workload: Workload,
    rounds: int,
    steps: int,
    names: tuple[str, ...] = EVERYONE,
    ranks: int = 2,
    device: str = "cpu",
) -> Results:
    chosen = settings.chosen(names, report)
    entries = [Entry(name, workload, ranks, device) for name in chosen]
    results = dict(zip(chosen, settings.race(entries, report, rounds, steps), strict=True))
    table(results, report)
    return results


def _main_targets(results: Results, report: Report) -> None:
    if (ours := results.get("zerorng")) is None:
        return
    peers = [results[name].median_ms for name in PEERS if name in results]
    if peers and "alone" in results:
        overhead, best = (ms - results["alone"].median_ms for ms in (ours.median_ms, min(peers)))
        measured = f"{overhead:,.0f} ms against {best:,.0f} ms" + (f", or {overhead / best:.2f}" if best > 0 else "")
        for words, share in (("half", 0.5), ("a quarter", 0.25)):
            wanted = f"overhead at most {words} of the best peer's"
            report.target(wanted, measured + _absent(results, PEERS), overhead <= share * best)
    for name in ("deepspeed", "fsdp2"):
        if name in results:
            ratio = results[name].median_ms / ours.median_ms
            report.target(f"at least twice as fast as {CONTENDERS[name].label}", f"{ratio:.2f} times", ratio >= 2)
    report.target("at most 14 bytes a parameter", f"{ours.peak_per_parameter:.1f}", ours.peak_per_parameter <= 14)


def _absent(results: Results, rivals: tuple[str, ...]) -> str:
    absent = [name for name in rivals if name not in results]
    return f" (not run: {', '.join(absent)})" if absent else ""
