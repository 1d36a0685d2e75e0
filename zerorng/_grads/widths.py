"""Which gradients can be sent in 16 bits with no loss."""

from collections.abc import Iterable

from zerorng._grads.params import PARTIAL, ParamTable
from zerorng._plan.masks import to_flags, to_mask, where


class GradWidths:
    """What this rank expects of its 16-bit parameters' gradients: *narrow*, as autograd makes them, or *wide*, in FP32.

    A gradient is wide once it is a sum, as under no_sync(). The ranks must agree on a chunk's dtype before they have
    its gradients, so each names those that it expects to be wide. A wrong guess loses nothing: such a gradient waits
    for the reduction's second wave, which is always wide, and is named from then on.
    """

    def __init__(self, replicas: int) -> None:
        self._has_peers, self._size = replicas > 1, 0
        self._halves: set[int] = set()
        self._wide: set[int] = set()

    def extend(self, new: ParamTable) -> None:
        self._size += len(new)
        self._halves |= {param.index for param in new if param.needs_master and self._has_peers}
        self._wide |= {param.index for param in new if param.placement == PARTIAL or param.has_fp32_grad}

    def note_wide(self, index: int) -> None:
        self._wide.add(index)

    def wide_mask(self, pending: Iterable[int]) -> int:
        """The parameters to name, given those that have a gradient pending."""
        return to_mask(self._halves & self._wide.union(pending), self._size) if self._halves else 0

    def narrow(self, named: int) -> set[int]:
        """The parameters whose gradients go in 16 bits, given the mask of those that any rank has named."""
        return self._halves.difference(where(to_flags(named, self._size))) if named else self._halves
