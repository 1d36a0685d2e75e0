"""zerorng beside its peers, on one host."""

from __future__ import annotations

import torch

from benchmarks import paired, plots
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
    results = _compare(settings, report, settings.workload(), rounds=40, steps=1)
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
    shape = {}
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        report.say("This processor multiplies bf16 matrices up to 50 times slower than FP32 ones, so the batch is cut.")
        shape = {"tokens": 4}
    workload, names = settings.workload(dtype="bfloat16", **shape), (*EVERYONE, "zerorng-16", "zerorng-8")
    results = _compare(settings, report, workload, rounds=20, steps=1, names=names)
    _smaller(results, "zerorng-8", "zero-redundancy", report)
    ahead(results, "zerorng-8", ("zerorng",), "FP32 state", report)
    report.say("zerorng and DeepSpeed keep FP32 masters and moments. The others update in bf16, which is less work.")
    ahead(results, "zerorng", PEERS, "every peer", report)


def accumulate(settings: Settings, report: Report) -> None:
    """With 4 micro-batches a rank."""
    names = (*EVERYONE, "zerorng-no-sync", "zerorng-per-exchange")
    results = _compare(settings, report, settings.workload(microbatches=4), rounds=8, steps=1, names=names)
    report.say("Peers use `no_sync`, except DeepSpeed, whose ZeRO-2 refuses it. Plain zerorng uses `microbatches`.")
    for ours in names[-3:-1]:
        ahead(results, ours, PEERS, "every peer", report)
    ahead(results, names[-1], ("ddp",), "DDP", report, most=0.95)


def tiny(settings: Settings, report: Report) -> None:
    """With 2,000 tiny tensors, where Python's cost per parameter rules."""
    workload = settings.workload(tiny_tensors=40 if settings.small else 2000, tokens=8)
    results = _compare(settings, report, workload, rounds=40, steps=1)
    ahead(results, "zerorng", PEERS, "every peer", report, most=0.85)
    _smaller(results, "zerorng", "ddp", report)


def heavy(settings: Settings, report: Report) -> None:
    """With 1,024 tokens a rank, where compute rules."""
    _compare(settings, report, settings.workload(tokens=1024), rounds=3, steps=1)


def single(settings: Settings, report: Report) -> None:
    """One rank, against torch's fused AdamW with clipping."""
    names = ("alone", "fused", "zerorng")
    results = _compare(settings, report, settings.workload(), rounds=40, steps=1, names=names, ranks=1)
    ahead(results, "zerorng", ("fused",), CONTENDERS["fused"].label, report)
    _smaller(results, "zerorng", "fused", report)


def ahead(
    results: Results, ours: str, rivals: tuple[str, ...], whom: str, report: Report, where: str = "", most: float = 1
) -> None:
    """The target that `ours` beats the fastest of those `rivals` that ran, in at `most` that part of its time."""
    present = [name for name in rivals if name in results]
    if ours in results and present:
        ratios = {name: paired.ratio(results[ours], results[name]) for name in present}
        best = max(present, key=lambda name: ratios[name].value)
        measured = f"{ratios[best]:.2f} of the step of {CONTENDERS[best].label}{_absent(results, rivals)}"
        margin = f" by {1 - most:.0%}" if most < 1 else ""
        wanted = f"{CONTENDERS[ours].label} is ahead of {whom}{margin}{where}"
        report.target(wanted, measured, ratios[best].value <= most)


def _smaller(results: Results, ours: str, rival: str, report: Report) -> None:
    if {ours, rival} <= results.keys():
        ratio = results[ours].peak_bytes / results[rival].peak_bytes
        wanted = f"the peak of {CONTENDERS[ours].label} is no higher than that of {CONTENDERS[rival].label}"
        report.target(wanted, f"{ratio:.2f} of it", ratio <= 1)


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
            f"{paired.overhead_ms(result, alone):,.0f}" if alone and result is not alone else "",
            f"{paired.ratio(result, ours):.2f}" if ours and result is not ours else "",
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
    peers = [results[name] for name in PEERS if name in results]
    if peers and "alone" in results:
        share = paired.overhead_share(ours, peers, results["alone"])
        for words, most in (("half", 0.5), ("a quarter", 0.25)):
            wanted = f"overhead at most {words} of the best peer's"
            report.target(wanted, f"{share:.2f}{_absent(results, PEERS)}", share.value <= most)
    for name in ("deepspeed", "fsdp2"):
        if name in results:
            ratio = paired.ratio(results[name], ours)
            measured = f"{ratio:.2f} times"
            if "alone" in results:
                measured += f"; forward and backward alone are {paired.ratio(results[name], results['alone']):.2f}"
            report.target(f"at least twice as fast as {CONTENDERS[name].label}", measured, ratio.value >= 2)
    report.target("at most 14 bytes a parameter", f"{ours.peak_per_parameter:.1f}", ours.peak_per_parameter <= 14)


def _absent(results: Results, rivals: tuple[str, ...]) -> str:
    absent = [name for name in rivals if name not in results]
    return f" (not run: {', '.join(absent)})" if absent else ""
