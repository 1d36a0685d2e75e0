"""Run other packages' optimizers against their own plain runs, and print the manual's table.

python -m tests.foreign.sweep [package[.name] ...]
"""

import collections
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch

from tests.foreign import against_plain
from tests.foreign.against_plain import BROKEN, FAILS, MATCHES, REFUSED, WRONG
from tests.foreign.catalogue import PACKAGES
from tests.ranks import run_ranks

_BATCH = 40


def _on_a_rank(half, names, folder):
    warnings.simplefilter("ignore")
    torch.compiler.set_stance("force_eager")  # Some classes compile their steps, which takes minutes on a CPU.
    outcomes = {}
    for name in names:
        package, _, own = name.partition(".")
        (folder / name).mkdir(exist_ok=True)
        try:
            outcomes[name] = half(PACKAGES[package]()[own], folder / name)
        except Exception:
            outcomes[name] = FAILS, "", traceback.format_exc(-4)
    return outcomes


def sweep(names, limit_s=1800):
    """Each optimizer's outcome, partition and detail, on two ranks and then on three."""
    with tempfile.TemporaryDirectory() as folder:
        outcomes = _worst(run_ranks(2, _on_a_rank, against_plain.first_half, names, Path(folder), limit_s=limit_s))
        going = [name for name in names if outcomes[name][0] == MATCHES]
        later = _worst(run_ranks(3, _on_a_rank, against_plain.second_half, going, Path(folder), limit_s=limit_s))
    return outcomes | later


def _worst(by_rank):
    return {name: max((each[name] for each in by_rank), key=lambda its: its[0] != MATCHES) for name in by_rank[0]}


def table(outcomes):
    cells = collections.defaultdict(list)
    for name, (outcome, partition, _) in outcomes.items():
        package, _, own = name.partition(".")
        cells[package, f'`"{partition}"`' if outcome == MATCHES else outcome].append(own)
    order = ['`"elements"`', '`"tensors"`', '`"none"`', REFUSED, FAILS, WRONG, BROKEN]
    keys = [(package, result) for package in PACKAGES for result in order if (package, result) in cells]
    rows = [f"| {package} | {result} | {', '.join(cells[package, result])} |" for package, result in keys]
    return "\n".join(["| package | result | optimizers |", "|---|---|---|", *rows])


def main(wanted):
    names = [
        name
        for each in wanted or PACKAGES
        for name in ([each] if "." in each else [f"{each}.{own}" for own in PACKAGES[each]()])
    ]
    outcomes = {}
    for first in range(0, len(names), _BATCH):
        outcomes |= (new := sweep(names[first : first + _BATCH]))
        for name, outcome in new.items():
            print(name, *outcome, file=sys.stderr, flush=True)
    counts = collections.Counter(outcome for outcome, _, _ in outcomes.values())
    print(table(outcomes), dict(counts), sep="\n\n")
    return bool(counts[WRONG] or counts[FAILS])


if __name__ == "__main__":
    from tests.foreign.sweep import main  # So that the ranks can find this module's functions.

    sys.exit(main(sys.argv[1:]))
