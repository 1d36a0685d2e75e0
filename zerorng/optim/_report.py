"""What a step did."""

from dataclasses import dataclass

from zerorng._errors import NonFiniteGradientError
from zerorng._messages import warn
from zerorng.optim._scale import Verdict

MOST_SKIPS_IN_A_ROW = 20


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
    """The count of an optimizer's steps and of its latest skips, and the last step's report."""

    def __init__(self) -> None:
        self.last: StepReport | None = None
        self.steps = self._skips_in_a_row = 0

    def record(self, verdict: Verdict, traffic: tuple[int, int, int, int]) -> None:
        self.last = StepReport(verdict.norm, verdict.clip < 1, verdict.culprit is not None, verdict.culprit, *traffic)
        self.steps += 1
        self._skips_in_a_row = self._skips_in_a_row + 1 if self.last.skipped else 0

    def forget_skips(self) -> None:
        self._skips_in_a_row = 0

    def announce_skip(self, policy: str, *, speaker: bool) -> None:
        """Warn or raise, as the option `nonfinite` asks, if the last step was skipped."""
        if self.last is None or not self.last.skipped:
            return
        found = (
            f"Step {self.steps} has a non-finite gradient: the norm is {self.last.grad_norm}, and the first inf or NaN "
            f"is in {self.last.nonfinite_parameter}."
        )
        advice = "Lower the learning rate, check the data, or use GradScaler with float16."
        if policy == "raise":
            raise NonFiniteGradientError(f"{found} Nothing was changed. {advice}")
        if self._skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise NonFiniteGradientError(f"{found} That makes {self._skips_in_a_row} skipped steps in a row. {advice}")
        warn(f"{found} All ranks skipped the step.", speaker=speaker)
