"""Finding out where every rank is, when one has waited long."""

import math
import time
from collections import defaultdict

from zerorng._messages import name_ranks

ROLL_CALL_S = 0.5  # How long the ranks have to answer.
_ADVICE = (
    "If a rank is only slow, nothing is wrong. Otherwise make the same calls on every rank: backward(), step(), "
    "clipping and saving all need the other ranks, which can't come while they wait in a collective of the program's. "
    "For a gradient on one rank alone, such as a saliency map, use torch.autograd.grad()."
)


class RollCall:
    """The root's record of the latest roll call: what each rank waits for, if anything, and which line it is on."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self._ranks = ranks
        self._answers: dict[int, tuple[str | None, str]] = {}  # by group rank
        self._started_at = -math.inf
        self._reported: set[tuple[str, str]] = set()

    @property
    def is_complete(self) -> bool:
        return len(self._answers) == len(self._ranks)

    def start(self) -> bool:
        """Start afresh, unless a roll call is going on. Returns whether the ranks are to be asked."""
        if time.monotonic() < self._started_at + 4 * ROLL_CALL_S:
            return False
        self._answers, self._started_at = {}, time.monotonic()
        return True

    def note(self, group_rank: int, waiting_for: str | None, line: str) -> None:
        self._answers[group_rank] = waiting_for, line

    def stall(self, group_rank: int, complaint: str, what: str) -> str | None:
        """The warning for a wait that goes on; None if one has been given for the same wait on the same line."""
        _, line = self._answers.get(group_rank, (None, ""))
        if (what, line) in self._reported:
            return None
        self._reported.add((what, line))
        return f"{complaint} {self._lines()} {_ADVICE}"

    def timeout(self, complaint: str) -> str:
        """The error for a wait that has ended. The late ranks were not waiting themselves, or did not answer."""
        silent = [rank for peer, rank in enumerate(self._ranks) if peer not in self._answers]
        busy = [self._ranks[peer] for peer, (waiting_for, _) in self._answers.items() if waiting_for is None]
        return f"{describe_lateness(complaint, busy, silent)} {self._lines()}"

    def _lines(self) -> str:
        by_line = defaultdict(list)
        for peer, rank in enumerate(self._ranks):
            by_line[f"at {self._answers[peer][1]}" if peer in self._answers else "no answer"].append(rank)
        rarest = sorted(by_line.items(), key=lambda entry: len(entry[1]))[:8]
        return f"Where the ranks are: {'; '.join(f'{name_ranks(ranks)} {line}' for line, ranks in rarest)}."


def describe_lateness(complaint: str, busy: list[int], silent: list[int]) -> str:
    """The message of a timeout."""
    parts = [complaint]
    if busy:
        parts.append(
            f"Late: {name_ranks(busy)}, running but elsewhere. Make the same calls on every rank, with no "
            "collective in between that only some have reached, whether your own or that of an optimizer on another "
            "process group. If the rank is only slow, raise `timeout`."
        )
    if silent:
        parts.append(f"No answer from {name_ranks(silent)}: the process is stopped, or the link to it is cut.")
    if not busy and not silent:
        parts.append("Every rank is waiting, so the link that carries tensors is cut or too slow for `timeout`.")
    return " ".join(parts)
