"""What a program does to `p.grad`, as a log.

A rank's shard holds every rank's contribution, so an edit is right only if all ranks make it, and only after the
same backward passes. Ranks therefore log their edits, and apply them when they next agree.
"""

import itertools
import operator
import re
from typing import NamedTuple

CLEAR, ZERO, MULTIPLY, DIVIDE, AT_LEAST, AT_MOST = "clear", "zero", "multiply", "divide", "clamp_min", "clamp_max"
MAP = "map"  # Any other edit. Its value is a formula, with checksums for tensors.


class Edit(NamedTuple):
    """One operation on the parameters whose bits are set in `mask`. The value is text, so that NaN equals NaN."""

    op: str
    value: str
    mask: int


def can_merge(log: list[Edit], edit: Edit) -> bool:
    """Whether `edit` continues the last entry, as stock tools do when they go through parameters one by one."""
    return bool(log) and log[-1][:2] == edit[:2] and not log[-1].mask & edit.mask


def append(log: list[Edit], edit: Edit) -> None:
    if can_merge(log, edit):
        log[-1] = edit._replace(mask=log[-1].mask | edit.mask)
    else:
        log.append(edit)


def common_length(one: list[Edit], other: list[Edit]) -> int:
    """How many entries two logs start with alike."""
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


def after(prefix: list[Edit], log: list[Edit]) -> list[Edit] | None:
    """What is left of `log` once `prefix` is done; None unless each parameter's edits start with those in it."""
    same = common_length(prefix, log)
    rest = log[same:]
    for edit in prefix[same:]:
        unmatched = edit.mask
        for place, entry in enumerate(rest):
            if shared := entry.mask & unmatched:
                if entry[:2] != edit[:2]:
                    return None
                rest[place], unmatched = entry._replace(mask=entry.mask ^ shared), unmatched ^ shared
        if unmatched:
            return None
    return [entry for entry in rest if entry.mask]


def touched(log: list[Edit], op: str | None = None) -> int:
    """The mask of the parameters that `log` edits, or edits with `op`."""
    mask = 0
    for edit in log:
        mask |= edit.mask if op in (None, edit.op) else 0
    return mask


def left_as_zeros(log: list[Edit]) -> int:
    """The mask of the parameters whose last edit in `log` zeroes them."""
    mask = 0
    for edit in log:
        mask = mask | edit.mask if edit.op == ZERO else mask & ~edit.mask
    return mask


def describe(log: list[Edit]) -> str:
    steps = [f"{_name(edit)} on {edit.mask.bit_count()} parameters" for edit in log[:4]]
    return ", then ".join(steps) + (", ..." if len(log) > 4 else "") if log else "nothing"


def _name(edit: Edit) -> str:
    if edit.op != MAP:
        return f"{edit.op}({edit.value})"
    arguments = re.sub(r'"(call|gradient|scalar|dtype)",?|aten\.|\.[A-Za-z_]+|null|["\[\]{}]', "", edit.value)
    name, *rest = filter(None, arguments.replace("operand,", "a tensor with checksum ").split(","))
    return f"{name}({', '.join(rest)})"
