"""Tensors that the program has assigned to `p.grad`, which may be the gradient itself and not a share of it."""

from zerorng._compat.interrupts import to_the_end
from zerorng._grads.checksums import checksum, digest
from zerorng._grads.sharded_grads import ShardedGrads
from zerorng._protocol.requests import Progress


def checksum_of_pending(optimizers: list[ShardedGrads], at: Progress, replicas: int) -> str | None:
    """A checksum, if all that is pending was assigned and may have been made from the gradient."""
    senders = [grads for grads in optimizers if grads.pending or grads.loose.is_pending]
    if at.in_loop or any(g.loose.is_pending or not g.may_have_been_rewritten for g in senders):
        return None
    if replicas == 1:
        return ""
    tensors = [[grads.pending[index].tensor for index in sorted(grads.pending)] for grads in senders]
    rows = zip(senders, tensors, strict=True)
    return digest([(each.optimizer_id, sorted(each.pending), checksum(own, each.comms)) for each, own in rows])


def take_if_possible(optimizers: list[ShardedGrads], replicas: int, joined: int) -> bool:
    """Make what is pending the gradient, since all ranks that have not joined have the same.

    If it returns False, a reduction must follow, whose mean is then that gradient.
    """
    senders = [grads for grads in optimizers if grads.pending]
    if joined:
        for grads in senders:
            grads.pending.scale(grads.params, replicas / (replicas - joined))
    if joined or any(grads.shards.present[list(grads.pending)].any() for grads in senders):
        return False
    for grads in senders:
        to_the_end(grads.take_as_means)
    return True
