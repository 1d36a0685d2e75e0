"""One rank's side of the agreements."""

from collections.abc import Callable

from zerorng._compat.autograd import profiled
from zerorng._protocol.decide import decide
from zerorng._protocol.edits import Edit
from zerorng._protocol.requests import Decision, Progress, Proposal, Request
from zerorng.comm._control.channel import Channel


class Coordinator:
    """The keeper of a rank's progress and of its fault, which go with every request. It carries out nothing."""

    def __init__(self) -> None:
        self.progress = Progress()
        self.fault: str | None = None

    def report(self, fault: str | None) -> None:
        """Note a misuse that was seen on this rank, if any was. All ranks raise it at the next agreement."""
        self.fault = fault or self.fault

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
    ) -> Decision:
        """Make a request, as of now or of the earlier point `at`, in one round trip. All ranks raise, or none."""
        own, self.fault = Proposal(request, at or self.progress, logs, self.fault), None
        with profiled("zerorng.agree"):
            distinct = channel.distinct(own.to_json(), request.call, topic="training", gives_up=gives_up)
        return decide(distinct, own)
