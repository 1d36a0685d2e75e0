"""What a step did."""

from collections import deque
from dataclasses import dataclass

from zerorng._errors import NonFiniteGradientError
from zerorng._messages import warn
from zerorng.optim._scale import StepScale

MOST_SKIPS_IN_A_ROW = 20
_ADVICE = "Lower the learning rate, check the data, or use GradScaler with float16."


@dataclass(frozen=True)
class StepReport:
    """What one step did, as `optimizer.last_step` gives it.

    Byte counts are this rank's payload since the step before. The rest is equal on all ranks.
    """

    grad_norm: float  # before clipping
    clipped: bool
    skipped: bool
    nonfinite_parameter: str | None  # the first with inf or NaN in its gradient
    gradient_bytes_sent: int
    parameter_bytes_sent: int
    chunks: int
    largest_chunk_bytes: int


class StepHistory:
    """The count of an optimizer's steps and of its latest skips, and the last step's report.

    A step that the device decides is heard of later, and ranks may hear of it at different steps. So that all raise in
    the same one, none goes on while the skips that it knows of and the steps that it doesn't could make too many.
    """

    def __init__(self) -> None:
        self.steps = self._skips_in_a_row = 0
        self._last: StepReport | None = None
        self._unheard: deque[tuple[int, StepScale, tuple[int, int, int, int]]] = deque()
        self._is_speaker = False

    @property
    def last(self) -> StepReport | None:
        self.catch_up()
        return self._last

    def record(self, scale: StepScale, traffic: tuple[int, int, int, int]) -> None:
        self._unheard.append((self.steps + 1, scale, traffic))
        self.steps += 1

    def catch_up(self) -> None:
        """Wait for the outcome of every step so far, and warn of those that were skipped."""
        while self._unheard:
            if found := self._hear_next():
                warn(f"{found} All ranks skipped the step.", speaker=self._is_speaker)

    def forget_skips(self) -> None:
        self.catch_up()
        self._skips_in_a_row = 0

    def announce_skip(self, policy: str, *, speaker: bool) -> None:
        """Warn or raise, as the option `nonfinite` asks, for each skipped step that has been heard of since."""
        self._is_speaker, unheard = speaker, self._unheard
        while unheard and (unheard[0][1].is_ready() or self._skips_in_a_row + len(unheard) >= MOST_SKIPS_IN_A_ROW):
            if not (found := self._hear_next()):
                continue
            if policy == "raise":
                raise NonFiniteGradientError(f"{found} Nothing was changed. {_ADVICE}")
            if (skips := self._skips_in_a_row) >= MOST_SKIPS_IN_A_ROW:
                raise NonFiniteGradientError(f"{found} That makes {skips} skipped steps in a row. {_ADVICE}")
            warn(f"{found} All ranks skipped the step.", speaker=speaker)

    def _hear_next(self) -> str | None:
        """Take in the oldest unheard step. If it was skipped, say why."""
        number, scale, traffic = self._unheard[0]
        norm, _, clip, culprit = scale.resolve()
        self._last = StepReport(norm, clip < 1, culprit is not None, culprit, *traffic)
        self._unheard.popleft()
        self._skips_in_a_row = 0 if culprit is None else self._skips_in_a_row + 1
        return culprit and (
            f"Step {number} has a non-finite gradient: the norm is {norm}, and the first inf or NaN is in {culprit}."
        )
