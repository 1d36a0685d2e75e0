"""Noticing when a loop's gradients were not added in the order of their micro-batches."""

from __future__ import annotations

from zerorng._messages import logger
from zerorng._sharding.agreement import Position
from zerorng._sharding.store import Store


class OrderWatch:
    """Runs at the hub. Within one lap of a loop, no rank may add to a parameter after a higher rank has."""

    def __init__(self) -> None:
        self._position: Position | None = None
        self._from_higher: dict[str, list[int]] = {}
        self._has_spoken = False

    def add_pass(self, store: Store, position: Position, masks: list[int]) -> int:
        """Note which parameters each rank sends in a pass, and return their union."""
        if position != self._position:
            self._position, self._from_higher = position, {}
        from_higher = self._from_higher.setdefault(store.key, [0] * len(masks))
        union = 0
        for rank in reversed(range(len(masks))):
            if position[0] % 2 and (late := masks[rank] & from_higher[rank]) and not self._has_spoken:
                self._has_spoken = True
                logger.warning(
                    "The gradients of %s were not added in the order of their micro-batches, because one micro-batch "
                    "gave it several, or micro-batches made different backward() calls. The result is right, but its "
                    "rounding depends on the number of replicas. Add up the losses and call backward() once, and "
                    "checkpoint with use_reentrant=False.",
                    store.members[late.bit_length() - 1].name,
                )
            from_higher[rank] |= union
            union |= masks[rank]
        return union
