"""Reading numbers from the command line, and laying out tables."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from decimal import Decimal

_FACTORS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def count(text: str) -> int:
    """An argparse type: a whole number above 0, such as 64, 124M or 1.5B."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:E\d\d?)?)([KMBT]?)", text.strip().upper().replace("_", ""))
    value = Decimal(match[1]) * _FACTORS[match[2]] if match else Decimal(0)
    if value < 1 or value != int(value):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count. Give a whole number above 0, as in 64, 124M or 7B")
    return int(value)


def size(size_bytes: float) -> str:
    """Bytes, in the largest binary unit that they fill."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size_bytes >= 2**power:
            return f"{size_bytes / 2**power:,.2f} {unit}"
    return f"{size_bytes:.0f} B"


def table(rows: Sequence[Sequence[str]], align: str = "<") -> str:
    """Columns of even width. `align` is for all but the first."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([f"{cell:{align if place else '<'}{widths[place]}}" for place, cell in enumerate(row)] for row in rows)
    return "\n".join("   ".join(cells).rstrip() for cells in lines)
