"""What a program does to `p.grad`, as a log.

A rank's slice holds every rank's contribution, so an edit is right only if all ranks make it, and only after the
same backward passes. Ranks therefore log their edits, and apply them when they next agree.
"""

from __future__ import annotations

from typing import Any, NamedTuple

CLEAR, ZERO, MULTIPLY, DIVIDE, AT_LEAST, AT_MOST = "clear", "zero", "multiply", "divide", "clamp_min", "clamp_max"


class Edit(NamedTuple):
    """One operation on the parameters whose bits are set in `mask`. The value is text, so that NaN equals NaN."""

    op: str
    value: str
    mask: int


def can_join(log: list[Edit], edit: Edit) -> bool:
    """Whether `edit` continues the last entry, as stock tools do when they go through parameters one by one."""
    return bool(log) and log[-1][:2] == edit[:2] and not log[-1].mask & edit.mask


def append(log: list[Edit], edit: Edit) -> None:
    if can_join(log, edit):
        log[-1] = edit._replace(mask=log[-1].mask | edit.mask)
    else:
        log.append(edit)


def after(prefix: list[Edit], log: list[Edit]) -> list[Edit] | None:
    """What is left of `log` once `prefix` is done; None if `log` does not start with it."""
    if not prefix:
        return log
    last = len(prefix) - 1
    if len(log) <= last or log[:last] != prefix[:last] or log[last][:2] != prefix[last][:2]:
        return None
    if prefix[last].mask & ~log[last].mask:
        return None
    rest = log[last].mask & ~prefix[last].mask
    return ([log[last]._replace(mask=rest)] if rest else []) + log[last + 1 :]


def touched(log: list[Edit], op: str | None = None) -> int:
    """The mask of the parameters that `log` edits, or edits with `op`."""
    mask = 0
    for edit in log:
        mask |= edit.mask if op in (None, edit.op) else 0
    return mask


def describe(log: list[Edit]) -> str:
    steps = [f"{edit.op}({edit.value}) on {edit.mask.bit_count()} parameters" for edit in log[:4]]
    return ", then ".join(steps) + (", ..." if len(log) > 4 else "") if log else "nothing"


def to_json(log: list[Edit]) -> list[Any]:
    return [[edit.op, edit.value, hex(edit.mask)] for edit in log]


def from_json(rows: list[Any]) -> list[Edit]:
    return [Edit(op, value, int(mask, 16)) for op, value, mask in rows]
