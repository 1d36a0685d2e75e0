"""The pictures in the docs."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.contenders import CONTENDERS
from benchmarks.race import Result

_OURS, _PEER, _FLOOR = "#1f6fb2", "#9aa3ab", "#d9dde1"


def bars(results: list[Result], path: Path) -> None:
    """Time and memory of each contender."""
    figure = Figure(figsize=(9, 1 + 0.36 * len(results)), layout="constrained")
    time, memory = figure.subplots(1, 2, sharey=True)
    names = [result.entry.contender for result in results]
    labels = [CONTENDERS[name].label.replace("`", "") for name in names]
    colours = [_OURS if name.startswith("zerorng") else _FLOOR if name == "alone" else _PEER for name in names]
    drawn = time.barh(labels, [result.median_ms for result in results], color=colours, xerr=_errors(results))
    time.bar_label(drawn, fmt="{:,.0f}", padding=3)
    drawn = memory.barh(labels, [result.peak_per_parameter for result in results], color=colours)
    memory.bar_label(drawn, fmt="{:.1f}", padding=3)
    time.set_xlabel("ms a step (median and quartiles)")
    memory.set_xlabel("peak bytes a parameter, on one rank")
    time.invert_yaxis()
    _save(figure, path)


def sweep(by_transport: dict[str, list[Result]], default_bytes: int, path: Path) -> None:
    """Time and memory against `max_chunk_bytes`."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    time, memory = figure.subplots(1, 2, sharex=True)
    for transport, results in by_transport.items():
        sizes = [result.entry.options["max_chunk_bytes"] / 2**20 for result in results]
        time.errorbar(sizes, [result.median_ms for result in results], _errors(results), marker="o", label=transport)
        memory.plot(sizes, [result.peak_per_parameter for result in results], marker="o")
    for axes, label in ((time, "ms a step"), (memory, "peak bytes a parameter")):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.axvline(default_bytes / 2**20, color=_PEER, linestyle=":", label="default")
        axes.set(xlabel="max_chunk_bytes, in MiB", ylabel=label)
    time.legend(frameon=False)
    _save(figure, path)


def _errors(results: list[Result]) -> list[list[float]]:
    return [[abs(result.quartiles_ms[side] - result.median_ms) for result in results] for side in (0, 1)]


def _save(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.14)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
