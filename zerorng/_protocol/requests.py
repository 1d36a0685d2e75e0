"""What a rank can ask of the others, and how far its program has come."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zerorng._protocol.edits import Edit


class Progress(NamedTuple):
    """A point in the program, as far as loops over micro-batches go. A later point compares greater."""

    loop_id: int = 0  # How many loops have started.
    has_ended: bool = True  # Whether the last of them has.
    lap: int = 0  # How many of this rank's micro-batches came before, in a loop that has not.

    @property
    def in_loop(self) -> bool:
        return not self.has_ended

    def is_beside(self, other: Progress) -> bool:
        """Whether no loop starts or ends between the two points."""
        return self[:2] == other[:2]


@dataclass(frozen=True)
class Reduce:
    """A request to reduce-scatter a backward pass's gradients. These optimizers' chunks go out while it runs."""

    optimizer_ids: list[str]
    may_repeat: bool = False  # The rank has had passes that can give a parameter several gradients.
    # A checksum, if all that it has to send are tensors which the program may have made from the gradient and
    # assigned. A decision has it if all ranks that have not joined give the same.
    assigned: str | None = None
    # By optimizer, a mask in hex of the 16-bit parameters whose gradients will be FP32; in a decision, on any rank.
    wide: dict[str, str] = field(default_factory=dict)
    call = "backward()"


@dataclass(frozen=True)
class Read:
    """A request for one parameter's gradient, or else for every parameter's norm of one order."""

    optimizer_id: str
    index: int | None = None
    norm_order: float = 2.0
    to_edit: bool = False  # The rank is about to clip or unscale by the answer.
    summary: str | None = None  # One number to give in place of the values.
    generation: int | None = None  # It is for a gradient that has been cleared, after so many clears before.
    offer: str | None = None  # A checksum of assigned tensors, which the rank will send if all ranks give the same.
    is_scanned: bool = field(default=True, compare=False)  # If not, the rank may have made clears that its log lacks.
    call = "a read of the gradient"


@dataclass(frozen=True)
class Step:
    """A request to step. `facts` are the optimizer's id and its hyperparameters, or this rank's refusal."""

    facts: dict[str, Any]
    signals: int = 0  # A mask of those that this rank has caught; in a decision, that any rank has.
    call = "optimizer.step()"


@dataclass(frozen=True)
class Joined:
    """The request of a rank that has run out of data. It `is_last` if it has served nobody since."""

    is_last: bool
    call = "the end of zerorng.join()"
    facts = None


@dataclass(frozen=True)
class Barrier:
    """A request for any other call that every rank must make, with equal `facts`."""

    call: str
    facts: dict[str, Any] | None = None


@dataclass(frozen=True)
class Quit:
    """The request of a rank that closes an optimizer while it handles `error`. If the others don't, they raise that."""

    error: str
    call = "optimizer.close()"
    facts = None


RESCAN = Barrier("a scan")  # In a decision only: ranks whose reads are not scanned are to scan, and ask again.

# Any rank serves a Reduce or a Read for its peers. A joined rank also serves a Step.
Request = Reduce | Read | Step | Joined | Barrier | Quit
_KINDS = {kind.__name__: kind for kind in (Reduce, Read, Step, Joined, Barrier, Quit)}


class Proposal(NamedTuple):
    """What one rank sends to an agreement."""

    request: Request
    progress: Progress
    logs: dict[str, list[Edit]]  # The edits not yet made, for each optimizer that the rank has.
    fault: str | None = None  # A misuse that all ranks must raise.
    mishap: str | None = None  # An error that this rank has outlived since the last step. It explains a mismatch.

    def to_json(self) -> list[Any]:
        logs = {key: [[edit.op, edit.value, *_packed(edit.mask)] for edit in log] for key, log in self.logs.items()}
        fields = list(vars(self.request).values())
        return [type(self.request).__name__, fields, self.progress, logs, self.fault, self.mishap]

    @classmethod
    def from_json(cls, row: list[Any]) -> Proposal:
        kind, fields, progress, logs, fault, mishap = row
        logs = {key: [Edit(op, text, int(bits, 16) << at) for op, text, bits, at in log] for key, log in logs.items()}
        return cls(_KINDS[kind](*fields), Progress(*progress), logs, fault, mishap)


def _packed(mask: int) -> tuple[str, int]:
    """A mask without its lowest zeros, and their number: each of a loop's edits has one bit."""
    zeros = max((mask & -mask).bit_length() - 1, 0)
    return hex(mask >> zeros), zeros


class Decision(NamedTuple):
    """What all ranks do next: make the edits in `logs`, then carry out `request`.

    `logs` names only the optimizers that every rank still has. All but `is_granted` is equal on every rank.
    """

    request: Request
    progress: Progress
    logs: dict[str, list[Edit]]
    is_granted: bool  # It is what this rank asked for, and not a peer's request to be served first.
    is_unanimous: bool  # Every rank asked for it.
    joined: int = 0  # How many ranks have run out of data.
