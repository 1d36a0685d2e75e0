"""What an optimizer is still good for."""

import enum


class Status(enum.IntEnum):
    """The statuses that an optimizer goes through. Each allows less than the one before."""

    ACTIVE = 0
    DETACHED = 1  # It has let go of its parameters. Its state can still be saved and loaded.
    BROKEN = 2  # Its state is half updated, and must never be used or saved.
    CLOSED = 3


class Lifecycle:
    """An optimizer's status, and the reason for it in the user's words. Only a pause is ever taken back."""

    def __init__(self) -> None:
        self.status, self.reason = Status.ACTIVE, ""

    def advance(self, status: Status, reason: str) -> None:
        if status > self.status:
            self.reason, self.status = reason, status

    def reactivate(self) -> None:
        self.status, self.reason = Status.ACTIVE, ""

    def require(self, at_worst: Status) -> None:
        if self.status > at_worst:
            raise RuntimeError(self.reason)
