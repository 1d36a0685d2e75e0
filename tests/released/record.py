"""Record what a release did: `python -m tests.released.record digests` or `surface`, which prints the JSON file.

digests.json and surface.json are from commit 04dcc52, with this folder copied into its tree. Record the surface again
at a release, to pin what that release adds. Never record to make a failing test pass.
"""

import argparse
import importlib
import json

from tests.ranks import run_ranks
from tests.released import surface, training


def digests():
    """By the number of ranks. Every rank and every transport must agree."""
    by_size = {}
    for size, transport in training.JOBS:
        for found in run_ranks(size, training.train_all, transport):
            assert by_size.setdefault(str(size), found) == found, (size, transport)
    return by_size


def surfaces():
    modules = {name: surface.of_module(importlib.import_module(name)) for name in surface.MODULES}
    return modules | {command: surface.of_command(command) for command in surface.COMMANDS}


def one_entry_a_line(sections):
    def lines(entries):
        return ",\n".join(f"    {json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())

    return (
        "{\n" + ",\n".join(f"  {json.dumps(name)}: {{\n{lines(part)}\n  }}" for name, part in sections.items()) + "\n}"
    )


if __name__ == "__main__":
    recorders = {"digests": digests, "surface": surfaces}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=recorders)
    print(one_entry_a_line(recorders[parser.parse_args().what]()))
