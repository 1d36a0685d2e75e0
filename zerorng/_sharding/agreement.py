"""Deciding what the ranks do next, from what each of them wants. Pure: every rank reaches the same answer.

A rank announces a wish whenever it needs the others. The wish of the rank that is furthest behind is granted, and
the ranks that are ahead take part with nothing to add. So a step happens only once every backward pass before it has.
"""

from __future__ import annotations

import itertools
import operator
from dataclasses import dataclass, field
from typing import Any

from zerorng._errors import RankMismatchError
from zerorng._messages import name_ranks
from zerorng._sharding import edits
from zerorng._sharding.edits import Edit
from zerorng.comm._channel import different_calls
from zerorng.comm._differences import require_equal

# Others serve a round or a read. A joined rank serves those and steps. Every other call must be made by all ranks.
ROUND, READ, STEP, JOINED = "backward()", "a read of the gradient", "optimizer.step()", "the end of zerorng.join()"

Position = tuple[int, int]  # The phase, which is odd inside a loop over micro-batches, and the lap of that loop.


@dataclass
class Wish:
    """One rank's announcement, or the turn that all then take."""

    call: str
    args: Any = None
    position: Position = (0, 0)
    logs: dict[str, list[Edit]] = field(default_factory=dict)  # One for each live optimizer, by its key.
    fault: str | None = None

    def to_json(self) -> list[Any]:
        logs = {key: edits.to_json(log) for key, log in self.logs.items()}
        return [self.call, self.args, self.position, logs, self.fault]

    @classmethod
    def from_json(cls, row: list[Any]) -> Wish:
        call, args, position, logs, fault = row
        return cls(call, args, tuple(position), {key: edits.from_json(log) for key, log in logs.items()}, fault)


class GradientConflict(RankMismatchError):
    """The gradient has no single right value any more, so every rank discards it."""


def decide(groups: list[list[Any]]) -> Wish:
    """The next turn, given `group_equal` of all wishes. Its logs name the optimizers that every rank still has."""
    wishes = [(Wish.from_json(row), ranks, count) for row, ranks, count in groups]
    live = [key for key in wishes[0][0].logs if all(key in wish.logs for wish, _, _ in wishes)]
    for wish, _, _ in wishes:
        wish.logs = {key: wish.logs[key] for key in live}
        if wish.fault is not None:
            raise GradientConflict(wish.fault)

    # When all have joined, the ranks that have only just done so know the last edits.
    active = [entry for entry in wishes if entry[0].call != JOINED] or [entry for entry in wishes if entry[0].args]
    served = [entry for entry in active if entry[0].call in (ROUND, READ)]
    if served:
        leader = min(served, key=lambda entry: _progress(entry[0]))
    else:
        leader = max(active, key=lambda entry: _progress(entry[0]))
        _require_same_call(active, wishes)
    _require_edits(leader, active)

    turn = leader[0]
    if turn.call == ROUND:
        wanted = {key for wish, _, _ in served if takes_part(wish, turn) for key in wish.args}
        turn = Wish(ROUND, [key for key in live if key in wanted], turn.position, turn.logs)
    return turn


def takes_part(wish: Wish, turn: Wish) -> bool:
    """Whether `turn` is what `wish` asked for, and not another rank's business to be served first."""
    if wish.call != turn.call or any(edits.after(log, wish.logs[key]) != [] for key, log in turn.logs.items()):
        return False
    if wish.call == ROUND:
        return wish.position == turn.position
    return wish.call != READ or wish.args == turn.args


def _progress(wish: Wish) -> tuple[int, Position, int]:
    """Edits and positions only grow as a program runs.

    At the same point a read waits for others' backward passes, and one that leads to an edit for their other reads.
    """
    edited = sum(edit.mask.bit_count() for log in wish.logs.values() for edit in log)
    return edited, wish.position, 1 + wish.args[-1] if wish.call == READ else 0


def _require_same_call(active: list[Any], everyone: list[Any]) -> None:
    call = active[0][0].call
    present = active if call in (STEP, JOINED) else everyone
    if any(wish.call != call for wish, _, _ in present):
        raise different_calls([[wish.call, ranks, count] for wish, ranks, count in present])
    require_equal([[wish.args, ranks, count] for wish, ranks, count in active], call, "Make it the same on every rank.")


def _require_edits(leader: Any, active: list[Any]) -> None:
    first, first_ranks, first_count = leader
    for wish, ranks, count in active:
        for key, log in first.logs.items():
            if edits.after(log, wish.logs[key]) is None:
                same = len(list(itertools.takewhile(bool, map(operator.eq, log, wish.logs[key]))))
                ours, theirs = edits.describe(log[same:]), edits.describe(wish.logs[key][same:])
                raise GradientConflict(
                    f"Ranks treated the gradient differently: {name_ranks(first_ranks, first_count)} did "
                    f"{ours}, but {name_ranks(ranks, count)} did {theirs}. "
                    "The gradient is shared, so every rank must clear, clip, scale and assign it alike. If a rank "
                    "may have no gradient of its own, clip with max_grad_norm=. The gradient has been discarded."
                )
