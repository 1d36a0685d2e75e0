"""`python -m zerorng inspect` and `export`."""

from __future__ import annotations

import argparse
import datetime
import math
import reprlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from zerorng._checkpoint import values
from zerorng._checkpoint.errors import CheckpointError
from zerorng._checkpoint.export import export, seed_and_clock
from zerorng._checkpoint.manifest import VALUE, Entry, Variant
from zerorng._checkpoint.reader import Checkpoint
from zerorng._checkpoint.tensors import dtype_name


def add_commands(subparsers: Any) -> None:
    about = "List what a checkpoint holds, and verify every byte. Exits with 1 if it is damaged."
    parser = subparsers.add_parser("inspect", help=about, description=about)
    parser.add_argument("path", type=Path, help="the folder that zerorng.save() made")
    parser.add_argument("--tensors", action="store_true", help="list every tensor too")
    parser.set_defaults(run=lambda args: _run(_inspect, args))

    about = "Write each object of a checkpoint to a file that plain torch.load reads."
    parser = subparsers.add_parser("export", help=about, description=about)
    parser.add_argument("path", type=Path, help="the folder that zerorng.save() made")
    parser.add_argument("out", type=Path, nargs="?", help="the folder to write to (default: PATH-export)")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="export these objects alone")
    parser.set_defaults(run=lambda args: _run(_export, args))


def _run(command: Callable[[Checkpoint, argparse.Namespace], None], args: argparse.Namespace) -> int:
    try:
        with Checkpoint(args.path) as checkpoint:
            command(checkpoint, args)
    except (CheckpointError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def _inspect(checkpoint: Checkpoint, args: argparse.Namespace) -> None:
    saved = checkpoint.manifest
    when = datetime.datetime.fromtimestamp(saved.order // 10**9, datetime.timezone.utc)
    print(f"{args.path}: format {saved.version}, saved {when:%Y-%m-%d %H:%M:%S} UTC on {saved.places}")
    found = seed_and_clock(checkpoint)
    print("No seed." if found is None else f"Seed {found[0]}, clock {found[1]}.")
    width = max(map(len, saved.objects), default=0)
    for name, entry in saved.objects.items():
        variants = list(dict.fromkeys(checkpoint.variant(entry, rank) for rank in range(len(saved.files))))
        print(f"  {name:{width}}  {_summary(checkpoint, entry, variants)}")
        if args.tensors:
            leaves = {keys: leaf for variant in variants[::-1] for keys, leaf in variant.leaves.items()}
            for keys, leaf in leaves.items():
                dtype = dtype_name(checkpoint.tensors[leaf.id].dtype)
                print(f"    {values.name_of(name, keys)}  {dtype} {list(leaf.shape)}")
    sys.stdout.flush()
    checkpoint.verify()
    print(f"Verified {_count(len(saved.files), 'file')}, {_size(sum(file.size for file in saved.files))}.")


def _summary(checkpoint: Checkpoint, entry: Entry, variants: list[Variant]) -> str:
    first = variants[0]
    if entry.kind == VALUE and not first.leaves:
        text = reprlib.repr(values.decode(first.state, lambda *_: None))
    else:
        text = entry.class_name or entry.kind
    stored = [checkpoint.tensors[key] for key in {leaf.id for variant in variants for leaf in variant.leaves.values()}]
    if stored:
        size = sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in stored)
        text += f", {_count(len({keys for variant in variants for keys in variant.leaves}), 'tensor')}, {_size(size)}"
    return text if len(variants) == 1 else f"{text} (ranks held {len(variants)} different parts or versions)"


def _export(checkpoint: Checkpoint, args: argparse.Namespace) -> None:
    out = args.out or Path(f"{args.path.resolve()}-export")
    export(checkpoint, out, args.only or list(checkpoint.manifest.objects), print)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _size(size: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 1 << power:
            return f"{size / (1 << power):.1f} {unit}"
    return f"{size} B"
