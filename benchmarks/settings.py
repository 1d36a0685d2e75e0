"""What the command line may change in a suite."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.contenders import CONTENDERS
from benchmarks.race import Launcher, Result, forked, race
from benchmarks.rank import Entry
from benchmarks.report import Report
from benchmarks.workload import Workload

_SMALL = {"layers": 1, "width": 32, "vocabulary": 64, "tokens": 8}


@dataclass(frozen=True)
class Settings:
    """None leaves the choice to the suite."""

    images: Path
    rounds: int | None = None
    steps: int | None = None
    contenders: list[str] | None = None
    small: bool = False
    shape: dict[str, int] = field(default_factory=dict)

    def workload(self, **suites_own: Any) -> Workload:
        return dataclasses.replace(Workload(**suites_own), **(_SMALL if self.small else {}) | self.shape)

    def chosen(self, names: tuple[str, ...], report: Report) -> list[str]:
        """Those of `names` that were asked for and are installed."""
        asked = [name for name in names if self.contenders is None or name in self.contenders]
        missing = [name for name in asked if not CONTENDERS[name].is_installed()]
        if missing:
            report.say(f"Skipped, because not installed: {', '.join(missing)}.")
        return [name for name in asked if name not in missing]

    def race(
        self, entries: list[Entry], report: Report, rounds: int, steps: int, launch: Launcher = forked
    ) -> list[Result]:
        """Race with the suite's own `rounds` and `steps`, unless the command line gave others."""
        rounds, steps = self.rounds or (1 if self.small else rounds), self.steps or steps
        results = race(entries, rounds, steps, launch)
        report.keep(results)
        return results
