"""The way of a control collective's data: from every rank up to the root, and one answer down. That is a *round*.

A root that heard every rank itself would spend a system call and a parse on each, on the path of every step. So a large
job is cut into *branches* of neighbouring ranks. A branch's first rank, its *leader*, sends the root one message a
round, in which equal values appear once, and hands the answer on. News of failures never takes this way.
"""

import json
import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

ROOT = 0  # The group rank that every other is connected to.
_MOST_WITHOUT_BRANCHES = 32

Send = Callable[[Sequence[int], list[Any]], None]  # It takes group ranks, which may include this one.


def branches(size: int) -> list[range]:
    """The branches of a channel's group ranks, which leave out the root. Their width is a multiple of a host's 8."""
    if size <= _MOST_WITHOUT_BRANCHES:
        return []
    width = 8 * math.ceil(math.sqrt(size) / 8)
    return [range(max(start, 1), min(start + width, size)) for start in range(0, size, width)]


class Rounds:
    """One rank's part in the rounds: its inbox, and how many it has `done`. Its endpoint's lock guards it.

    The root has an inbox for each other rank, with or without branches. The others have one, for the root's answers.
    """

    def __init__(self, group_rank: int, size: int, cut: list[range], send: Send) -> None:
        self._group_rank, self._send, self._is_root = group_rank, send, group_rank == ROOT
        self.senders = range(1, size) if self._is_root else range(1)
        self.done = 0  # Rounds that the root has answered, or that another rank has sent a value to.
        self._inboxes: list[deque[Any]] = [deque() for _ in range(self.senders.stop)]
        self._unwanted = [0] * self.senders.stop  # How many of a sender's next values to drop.
        self._leaders = [branch[0] for branch in cut]
        self._branch = next((branch for branch in cut if group_rank in branch), None)
        self._relay = _Relay(self._branch, send) if self._branch and self._branch[0] == group_rank else None
        self._empty = len(self.senders)  # inboxes
        self._parsed: dict[str, Any] = {}  # Branches mostly send the same text, and then share one value.

    @property
    def is_complete(self) -> bool:
        """Whether every sender's value is here."""
        return not self._empty

    def submit(self, value: Any) -> None:
        """Send this rank's value for the next round. The root's is its answer."""
        self.done += 1
        if self._is_root:
            self._send(self._leaders or self.senders, ["down" if self._leaders else "data", value])
        elif self._branch is None:
            self._send([ROOT], ["data", value])
        else:
            self._send(self._branch[:1], ["up", self.done, value])

    def withdraw(self) -> None:
        """Ask for the last value back. The answer is then None, unless the root has used the value already."""
        if self._branch is None:
            self._send([ROOT], ["withdraw", self._group_rank])
        else:
            self._send(self._branch[:1], ["recall", self.done])

    def take(self) -> list[Any]:
        """Every sender's next value, once they are all here."""
        inboxes = self._inboxes[self.senders.start :]
        values = list(map(deque.popleft, inboxes))
        self._empty = len(inboxes) - sum(map(bool, inboxes))
        self.done -= values[0] is None
        self._parsed.clear()
        return values

    def ignore(self) -> None:
        """Drop every sender's next value, now or when it comes."""
        self._parsed.clear()
        for sender in self.senders:
            if inbox := self._inboxes[sender]:
                inbox.popleft()
                self._empty += not inbox
            else:
                self._unwanted[sender] += 1

    def is_missed(self, done: int) -> bool:
        """Whether the round that this rank waits in needs a peer that has left, having `done` so many."""
        return done < self.done + self._is_root

    def handle(self, sender: int, message: list[Any]) -> bool:
        """Deal with a message, if it belongs to a round. Returns whether it did."""
        match message:
            case ["data", value]:
                self._deliver([sender if self._is_root else ROOT], value)
            case ["batch", groups]:
                for text, members in groups:
                    if text not in self._parsed:
                        self._parsed[text] = json.loads(text)
                    self._deliver(members, self._parsed[text])
            case ["withdraw", member]:
                if inbox := self._inboxes[member]:
                    inbox.pop()
                    self._empty += not inbox
                    self._send([member], ["returned"])
            case ["returned"]:  # It may overtake an answer that is to be dropped, so it can't count as one.
                self._inboxes[ROOT].append(None)
                self._empty = 0
            case _:
                return self._relay is not None and self._relay.handle(sender, message)
        return True

    def _deliver(self, senders: list[int], value: Any) -> None:
        inboxes, unwanted, filled = self._inboxes, self._unwanted, 0
        for sender in senders:
            if unwanted[sender]:
                unwanted[sender] -= 1
            else:
                filled += not (inbox := inboxes[sender])
                inbox.append(value)
        self._empty -= filled


class _Relay:
    """A leader's work. It holds a round's values until every member has sent one; a replacement then goes at once."""

    def __init__(self, branch: range, send: Send) -> None:
        self._branch, self._send = branch, send
        self._held: dict[int, dict[int, Any]] = defaultdict(dict)  # by round, and then by member
        self._sent_rounds = 0

    def handle(self, sender: int, message: list[Any]) -> bool:
        match message:
            case ["up", number, value]:
                self._held[number][sender] = value
                if number <= self._sent_rounds or len(self._held[number]) == len(self._branch):
                    self._sent_rounds = max(number, self._sent_rounds)
                    self._send([ROOT], ["batch", _merged(self._held.pop(number))])
            case ["recall", number] if sender in self._held.get(number, ()):
                del self._held[number][sender]
                self._send([sender], ["returned"])
            case ["recall", _]:
                self._send([ROOT], ["withdraw", sender])
            case ["down", answer]:
                self._send(self._branch, ["data", answer])
            case _:
                return False
        return True


def _merged(values: dict[int, Any]) -> list[tuple[str, list[int]]]:
    """Each distinct value as JSON, and the members that sent it."""
    groups = defaultdict(list)
    for member, value in values.items():
        groups[json.dumps(value, separators=(",", ":"))].append(member)
    return list(groups.items())
