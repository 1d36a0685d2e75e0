"""Catching weights that only some ranks loaded after the optimizer was built, which DDP, built later, copied."""

from typing import Any

from zerorng._messages import warn
from zerorng.optim._buffers import copy_tensors
from zerorng.optim._drift import quick_checksum
from zerorng.optim._runtime import Parts

_WHAT = "a comparison of the first weights"


def mend_late_weights(parts: Parts) -> None:
    """Before the first update, copy the first replica's weights again if any differ, and say so. Collective.

    The update would otherwise make replicas equal by taking each shard from its owner, and so mix their weights.
    """
    comms, replica = parts.comms, parts.replica
    if comms.data.size == 1:
        return
    tensors = {param.name: param.tensor for param in parts.grads.params}
    tensors |= {f"parameter {name!r}": param for name, param in sorted(replica.averaged().items())}
    sums = {name: quick_checksum(tensor) for name, tensor in tensors.items()}
    if (found := comms.data.reduce(sums, _first_difference, _WHAT)) is not None:
        name, shared = found
        copy_tensors([tensors[each] for each in shared], comms, 0)
        warn(
            f"Weights were changed on some ranks only after the optimizer was built: {name} differs between replicas. "
            "The first replica's have been copied again, but the other ranks made this step's gradient with their "
            "own. Load weights before building the optimizer, or call zerorng.broadcast_module(model) after loading.",
            speaker=comms.data.group_rank == 0,
        )


def _first_difference(by_rank: list[dict[str, Any]]) -> list[Any] | None:
    """The first name whose checksums differ, and all the names that every rank has."""
    shared = [name for name in by_rank[0] if all(name in sums for sums in by_rank)]
    return next(([name, shared] for name in shared if len({sums[name] for sums in by_rank}) > 1), None)
