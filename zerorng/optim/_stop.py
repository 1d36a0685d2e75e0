"""Carrying the news of a signal to every rank, on the round trips that a step makes anyway.

Signals travel as a mask, with bit `n` for signal `n`. The step's agreement ORs the replicas' masks, and the exchange
of the norm then ORs those of the ranks that hold other parts of the model.
"""

from functools import reduce
from operator import or_
from typing import Protocol

from zerorng._grads.comms import Topology


class Listener(Protocol):
    """What catches signals on this rank."""

    @property
    def caught(self) -> int:
        """The mask of the signals that it has caught."""

    def agree(self, signals: int) -> None:
        """Take the mask of all ranks' signals. Every rank is given the same one, in the same step."""


listeners: list[Listener] = []


def caught() -> int:
    return reduce(or_, [listener.caught for listener in listeners], 0)


def reaches_every_rank(topology: Topology) -> bool:
    """Whether an optimizer's step hears from the whole job. One on a few ranks, such as an expert's, does not."""
    return len(topology.data) * len(topology.model) == topology.layout.world_size


def announce(signals: int, topology: Topology) -> None:
    if reaches_every_rank(topology):
        for listener in list(listeners):
            listener.agree(signals)
