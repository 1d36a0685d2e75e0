"""A suite's outcome, as Markdown for the docs and as JSON with every measurement."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import json
import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.race import Result
from zerorng._ops import backend

_LOSS_TOLERANCE = {"float32": 1e-4, "bfloat16": 1e-2}
_STEPS_COMPARED = 8  # Rounding differences grow as training goes on.


class Report:
    """Prints as it goes, so that a failure late in a suite loses nothing."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_sound = True  # False if contenders did not train alike, which voids their comparison.
        self.measurements: list[Any] = []
        self.targets: list[dict[str, Any]] = []
        self._blocks: list[str] = []
        self.say(f"## {name}")

    def say(self, text: str) -> None:
        self._blocks.append(text)
        print(text, end="\n\n", flush=True)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        lines = [header, ["---"] * len(header), *rows]
        self.say("\n".join(f"| {' | '.join(map(str, line))} |" for line in lines))

    def keep(self, results: Iterable[Result]) -> None:
        for result in results:
            summary = {"median_ms": result.median_ms, "peak_bytes_per_parameter": result.peak_per_parameter}
            self.measurements.append(summary | dataclasses.asdict(result))

    def target(self, wanted: str, measured: str, is_met: bool) -> None:
        self.targets.append({"target": wanted, "measured": measured, "met": bool(is_met)})

    def check_losses(self, results: Iterable[Result]) -> None:
        """All that train must follow the same curve."""
        training = [result for result in results if result.entry.contender != "alone"]
        if len(training) < 2:
            return
        steps = min(_STEPS_COMPARED, *(len(result.losses) for result in training))
        losses = torch.tensor([result.losses[:steps] for result in training], dtype=torch.float64)
        worst = (losses / losses[0] - 1).abs().max().item()
        agree = worst <= _LOSS_TOLERANCE[training[0].entry.workload.dtype]
        self.is_sound &= agree
        verdict = "agree to" if agree else "**DISAGREE**, so this comparison is void. They differ by"
        self.say(f"The losses of the first {losses.shape[1]} steps {verdict} {max(worst, 1e-7):.0e} of their value.")

    def finish(self, folder: Path) -> None:
        if self.targets:
            rows = [[row["target"], row["measured"], "met" if row["met"] else "**missed**"] for row in self.targets]
            self.table(["target", "measured", ""], rows)
        folder.mkdir(parents=True, exist_ok=True)
        record = {"machine": machine(), "sound": self.is_sound, "targets": self.targets, "results": self.measurements}
        (folder / f"{self.name}.json").write_text(json.dumps(record, indent=1))
        (folder / f"{self.name}.md").write_text("\n\n".join(self._blocks) + "\n")


def spread(result: Result) -> str:
    """The median step in ms, with its quartiles."""
    digits = 0 if result.median_ms >= 100 else 1
    median, low, high = (f"{ms:,.{digits}f}" for ms in (result.median_ms, *result.quartiles_ms))
    return f"{median} ({low} to {high})"


def machine() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [
        f"{named[1] if named else platform.machine()}, {len(os.sched_getaffinity(0))} cores",
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        f"kernels: {backend.describe(torch.device('cpu'))}",
    ]
    if torch.cuda.is_available():
        parts.append(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}")
    for package in ("torch", "fairscale", "deepspeed"):
        parts += [f"{package} {found.version}" for found in importlib.metadata.distributions(name=package)][:1]
    return "; ".join(parts)
