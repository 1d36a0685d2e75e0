"""The exceptions that a program may want to catch."""


class RankMismatchError(RuntimeError, ValueError):
    """The error for ranks that disagree on something that they must share. All raise it, before any weight changes."""


class PeerError(RuntimeError):
    """The error of a rank that can't go on, because another has died, left or failed."""


class PeerTimeoutError(PeerError, TimeoutError):
    """The error for a rank that did not arrive within the timeout."""


class NonFiniteGradientError(RuntimeError, FloatingPointError):
    """The error for a gradient with inf or NaN in it, when the policy is not to skip the step."""
