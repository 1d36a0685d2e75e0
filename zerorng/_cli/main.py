"""Choosing a command, and turning bad input into one line."""

from __future__ import annotations

import argparse
import sys
from typing import NoReturn

import zerorng
from zerorng._cli import checkpoints, doctor, plan


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message.rstrip('.')}. See --help.\n")


def main(arguments: list[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    parser = _Parser(prog="python -m zerorng", description=zerorng.__doc__)
    parser.add_argument("--version", action="version", version=zerorng.__version__)
    subparsers = parser.add_subparsers(title="commands", dest="command", required=True)
    for module in (doctor, plan, checkpoints):
        module.add_commands(subparsers)
    args = parser.parse_args(arguments)
    try:
        return int(args.run(args))
    except (ValueError, OSError, zerorng.CheckpointError, zerorng.PeerError) as error:
        print(f"{parser.prog} {args.command}: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
