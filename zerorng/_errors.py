"""The exceptions that a program may want to catch."""


class RankMismatchError(RuntimeError, ValueError):
    """Ranks disagree on something that they must share. Every rank raises it, before any weight changes."""


class PeerError(RuntimeError):
    """Another rank died, left or failed, so this one can't go on."""


class PeerTimeoutError(PeerError, TimeoutError):
    """Another rank did not arrive within the timeout."""


class NonFiniteGradientError(RuntimeError, FloatingPointError):
    """The gradient holds inf or NaN, and the policy is not to skip the step."""
