"""What an updater is."""

from typing import NamedTuple, Protocol

from zerorng import _ops
from zerorng._grads.params import ShardedParam
from zerorng.optim._param_groups import Group
from zerorng.optim._scale import StepScale
from zerorng.optim._state import ShardedState
from zerorng.optim._state_format import StateFormat


class Operands(NamedTuple):
    """What one update works on."""

    params: list[ShardedParam]  # Those that have a gradient, and a shard on this rank.
    param_groups: list[Group]
    weights: _ops.TensorTable  # whole, real and contiguous
    grads: _ops.TensorTable  # this rank's shards, undivided
    state: ShardedState
    scale: StepScale
    grads_are_copies: bool = False  # Then an updater may write to them.


class Updater(Protocol):
    """One way to take a step on this rank's shards, and the `format` in which it keeps their state."""

    @property
    def format(self) -> StateFormat: ...

    def prepare(self, operands: Operands) -> _ops.Update | None:
        """Allocate and plan a step. It may add blank state, and changes nothing else that outlasts `reset`.

        Returns the work, if any, which the gather does chunk by chunk while each is in the cache.
        """

    def commit(self) -> None:
        """Count the prepared step, and update what must be updated at once. A second call finishes a first."""

    def reset(self) -> None:
        """Let go of state that is about to be replaced, and of a step that was prepared in vain."""
