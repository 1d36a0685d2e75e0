"""Carrying the news of a signal to every rank, on the round trips that a step makes anyway.

Signals travel as a mask, with bit `n` for signal `n`. The step's agreement ORs the replicas' masks, and the exchange
of the norm then ORs those of the ranks that hold other parts of the model.
"""

from functools import reduce
from operator import or_

from zerorng._engine.registry import live_engines
from zerorng._grads.comms import Topology


class News:
    """What one `StopOnSignal` knows: the signals that it has `caught`, and those that all ranks have `agreed` on."""

    def __init__(self) -> None:
        self.caught = self.agreed = 0
        self._has_ridden = False

    def add_caught(self, number: int) -> None:
        self.caught |= 1 << number

    def withdraw(self, number: int) -> None:
        self.caught &= ~(1 << number)

    def add_agreed(self, signals: int, *, in_step: bool = False) -> None:
        """Every rank is given the same mask, at the same point of its program."""
        self.agreed |= signals
        self._has_ridden |= in_step

    def rides_on_steps(self) -> bool:
        """Whether some optimizer's steps bring the news, or did so."""
        topologies = (grads.comms.topology for engine in live_engines() for grads in engine.grads)
        return self._has_ridden or any(map(_reaches_every_rank, topologies))


_subscribed: list[News] = []


def subscribe(news: News) -> None:
    _subscribed.append(news)


def unsubscribe(news: News) -> None:
    _subscribed.remove(news)


def caught() -> int:
    """The signals that this rank has yet to tell the others of."""
    return reduce(or_, [news.caught & ~news.agreed for news in _subscribed], 0)


def announce(signals: int, topology: Topology) -> None:
    if _reaches_every_rank(topology):
        for news in list(_subscribed):
            news.add_agreed(signals, in_step=True)


def _reaches_every_rank(topology: Topology) -> bool:
    """Whether an optimizer's step hears from the whole job. One on a few ranks, such as an expert's, does not."""
    return len(topology.data) * len(topology.model) == topology.layout.world_size
