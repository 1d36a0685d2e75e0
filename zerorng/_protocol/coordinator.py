"""One rank's side of the agreements."""

from collections.abc import Callable
from typing import Any

from zerorng._compat.autograd import profiled
from zerorng._errors import RankMismatchError
from zerorng._protocol.decide import are_one_proposal, decide
from zerorng._protocol.edits import Edit
from zerorng._protocol.requests import RESCAN, Decision, Progress, Proposal, Read, Reduce, Request
from zerorng.comm._control.channel import Channel
from zerorng.comm._control.differences import group_equal


class Rider:
    """A `Channel.reduce` that would follow a request, and that goes along with it instead, to save a round trip.

    `make` gives this rank's value, or None if it can't be known yet. `result` stays None unless every rank has given a
    value and made the same proposal, which is then granted. So it is None on all ranks or on none.
    """

    def __init__(self, make: Callable[[], Any], merge: Callable[[list[Any]], Any]) -> None:
        self.make, self.merge = make, merge
        self.result: Any = None

    def arrive(self, result: Any) -> None:
        self.result = result


class Coordinator:
    """The keeper of a rank's progress and of its fault, which go with every request. It carries out nothing."""

    def __init__(self) -> None:
        self.progress = Progress()
        self.fault: str | None = None
        self._mishap: str | None = None

    def report(self, fault: str | None) -> None:
        """Note a misuse that was seen on this rank, if any was. All ranks raise it at the next agreement."""
        self.fault = fault or self.fault

    def note_mishap(self, mishap: str, *, is_exact: bool) -> None:
        """Note an error that the program has caught, in case the ranks turn out to differ because of it."""
        self._mishap = mishap if is_exact else self._mishap or mishap

    def enter_loop(self) -> None:
        self.progress = Progress(self.progress.loop_id + 1, has_ended=False)

    def start_lap(self, lap: int) -> None:
        self.progress = Progress(self.progress.loop_id, has_ended=False, lap=lap)

    def leave_loop(self) -> None:
        self.progress = Progress(self.progress.loop_id)

    def agree(
        self,
        channel: Channel,
        request: Request,
        logs: dict[str, list[Edit]],
        at: Progress | None,
        gives_up: Callable[[], bool] | None,
        rider: Rider | None,
    ) -> Decision:
        """Make a request, as of now or of the earlier point `at`, in one round trip. All ranks raise, or none."""

        def merge(rows: list[Any]) -> list[Any]:
            proposals, values = [row[0] for row in rows], [row[1] for row in rows]
            groups = group_equal(proposals, channel.ranks)
            return [groups, rider.merge(values) if rider and None not in values and are_one_proposal(groups) else None]

        value = None if rider is None else rider.make()
        own, self.fault = Proposal(request, at or self.progress, logs, self.fault, self._mishap), None
        with profiled("zerorng.agree"):
            distinct, result = channel.reduce([own.to_json(), value], merge, request.call, "training", gives_up)
        if rider is not None:
            rider.arrive(result)
        try:
            decision = decide(distinct, own)
        except RankMismatchError:
            self._mishap = None
            self._align_loops(distinct)
            raise
        if not isinstance(decision.request, Reduce | Read) and decision.request != RESCAN:
            self._mishap = None
            self._align_loops(distinct)
        return decision

    def _align_loops(self, distinct: list[list[Any]]) -> None:
        """Where all ranks meet, take the highest count of loops: an error may have kept some out of one that others
        had entered. They would otherwise never again seem to be at the same point."""
        if len(distinct) > 1:
            highest = max(Proposal.from_json(row).progress.loop_id for row, _, _ in distinct)
            self.progress = self.progress._replace(loop_id=max(highest, self.progress.loop_id))
