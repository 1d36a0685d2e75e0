"""Collectives: checking the ranks' streams against each other, and saving and loading all their states."""

from __future__ import annotations

import base64
import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from zerorng._layout import world
from zerorng._messages import name_ranks, warn
from zerorng.comm._control.registry import world_channel
from zerorng.rng import _generators, _saved
from zerorng.rng._streams import entries_key
from zerorng.rng._tracker import tracker

_Report = dict[str, Any]


_before_collectives: set[Callable[[str], None]] = set()


def call_before_collectives(hook: Callable[[str], None]) -> None:
    """Call `hook` with the name of each collective here, before it starts. Training serves lagging ranks that way."""
    _before_collectives.add(hook)


def _all_gather(value: Any, what: str) -> list[Any]:
    for hook in _before_collectives:
        hook(what)
    return list(world_channel().reduce(value, list, what))


def check() -> None:
    """Raise on every rank if a tensor group has drifted in this step, or ranks share a stream that they shouldn't.

    Every rank must call it. It draws nothing.
    """
    problems = list(_problems(_all_gather(_report(), "rng.check()")))
    if problems:
        more = [f"And {len(problems) - 8} more."] if len(problems) > 8 else []
        raise RuntimeError("\n".join(["rng.check() failed.", *problems[:8], *more]))


def _report() -> _Report:
    coords, _ = tracker.own_coords()
    report: _Report = {"rank": world()[0], "replica": coords.dp, "sp": coords.sp, "pp": coords.pp, "tp": coords.tp}
    digest = _generators.torch_digest()
    if (run := tracker.run) is None:  # torch's generators serve as the dropout stream
        stream = {"varies_over": ["replica"], "position": digest, "draws": [digest], "definition": None}
        return report | {"run": None, "streams": {"dropout": stream}}
    state, positions = tracker.state(bind=False), tracker.positions()
    is_own = run.draws != "same"  # the CPU generator, that is
    streams = {
        name: {
            "varies_over": list(stream.varies_over),
            "definition": repr(stream),
            "position": f"{run.history.get(name)} {positions.get(name)}",
            "count": state.count(name),
            "draws": [
                entries_key(state, name, stream),
                *([digest] if name == state.stream and is_own else []),
            ],
        }
        for name, stream in tracker.streams.items()
    }
    return report | {"run": [run.seed, run.clock], "streams": streams}


def _problems(reports: list[_Report]) -> Iterator[str]:
    def run(report: _Report) -> str:
        return "no seed" if report["run"] is None else "seed {} at clock {}".format(*report["run"])

    if len(runs := _split(reports, run)) > 1:
        held = "; ".join(f"{_names(group)}: {value}" for value, group in list(runs.items())[:8])
        yield f"Every stream differs ({held}). Give all ranks one seed, and make the same steps and loops on each."
        return
    for name in dict.fromkeys(name for report in reports for name in report["streams"]):
        yield from _stream_problems(name, reports)


def _stream_problems(name: str, reports: list[_Report]) -> Iterator[str]:
    def differing(group: list[_Report], field: str) -> str | None:
        parts = _split(group, lambda report: report["streams"].get(name, {}).get(field))
        return " against ".join(map(_names, list(parts.values())[:8])) if len(parts) > 1 else None

    if sides := differing(reports, "definition"):
        yield f"The stream {name!r} is not defined alike: {sides}. Call rng.add_stream the same way on every rank."
        return
    varies_over = reports[0]["streams"][name]["varies_over"]
    for group in _split(reports, lambda report: (report["replica"], report["sp"], report["pp"])).values():
        if sides := differing(group, "position"):
            yield (
                f"The stream {name!r} has drifted within a tensor group: {sides}. Make the same draws and forks on "
                'each, or put those that differ in rng.fork("tensor"). Making a DataLoader iterator is a draw.'
            )
    if not varies_over and (sides := differing(reports, "count")):
        yield f"The stream {name!r} has been entered unequally often: {sides}. Fork it on all ranks, or give labels."
    holders = defaultdict(list)
    for report in reports:
        for draws in report["streams"][name]["draws"]:
            holders[draws].append(report)
    sharing = (group for group in holders.values() if len(_split(group, lambda r: [r[c] for c in varies_over])) > 1)
    for ranks in dict.fromkeys(map(_names, sharing)):
        yield (
            f"The stream {name!r} is shared by {ranks}, but should vary over {', '.join(varies_over)}. Seed with "
            "zerorng.init(seed=...), and don't call torch.manual_seed or load one rank's state on the others after it."
        )


def _split(reports: Iterable[_Report], value: Callable[[_Report], Any]) -> dict[str, list[_Report]]:
    groups = defaultdict(list)
    for report in reports:
        groups[str(value(report))].append(report)
    return groups


def _names(reports: list[_Report]) -> str:
    return name_ranks([report["rank"] for report in reports])


def gather_states() -> list[dict[str, Any]]:
    """Every rank's whole random state, by rank, on every rank. `torch.load(weights_only=True)` reads it back."""
    buffer = io.BytesIO()
    torch.save(_saved.local_state(), buffer)
    texts = _all_gather(base64.b64encode(buffer.getvalue()).decode(), "rng.gather_states()")
    return [torch.load(io.BytesIO(base64.b64decode(text)), weights_only=True) for text in texts]


def load_states(states: Sequence[Mapping[str, Any]]) -> None:
    """Restore `gather_states`'s result. Every rank must call it, and if one's state is damaged, none loads.

    On another layout the streams follow from the saved seed and clock, and a warning says so.
    """
    rank, size = world()
    error, fits = None, False
    try:
        if not isinstance(states, list | tuple) or not states:
            raise ValueError(f"{states!r:.60} is not a list of ranks' states. Pass what rng.gather_states() returned.")
        own = states[rank if len(states) == size else 0]
        _saved.check_local_state(own)
        _saved.check_local_state(states[0])
        coords = tracker.own_coords()[0]._asdict()
        fits = len(states) == size and (own["tracker"] is None or own["tracker"]["coordinates"] == coords)
    except ValueError as caught:
        error = str(caught)
    verdicts = _all_gather([error, fits], "rng.load_states()")
    if failed := [peer for peer, (error, _) in enumerate(verdicts) if error]:
        raise ValueError(f"On {name_ranks(failed)}: {verdicts[failed[0]][0]}")
    if all(fits for _, fits in verdicts):
        problems = _all_gather(_saved.restore(states[rank]), "rng.load_states()")
        for problem in dict.fromkeys(filter(None, problems)):
            warn(f"On {name_ranks([peer for peer in range(size) if problems[peer] == problem])}: {problem}")
        return
    are_common = _saved.has_common_generators(states[0])
    _saved.load_resharded_state(states[0])
    change = f"world size {len(states)}, and this one is {size}" if len(states) != size else "another mesh"
    if are_common:
        warn(f"The random states were saved at {change}, so only the draws that all replicas share go on bit for bit.")
        return
    outcome = (
        "They were saved with no seed, so every generator is left as it was."
        if states[0]["tracker"] is None
        else "The seed, the clock and added streams were. torch's, Python's and NumPy's generators are derived "
        "afresh from those, so only draws inside microbatches() go on bit for bit."
    )
    warn(f"The random states were saved at {change}, so the generators' own states were not restored. {outcome}")
