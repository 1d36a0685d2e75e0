"""Answering a read that the ranks have agreed on."""

import math
from functools import partial
from typing import Any

from zerorng._grads.powers import merge_powers, own_powers
from zerorng._grads.queries import Norms, gather_cleared, gather_values, read_norms, summarize
from zerorng._grads.sharded_grads import ShardedGrads
from zerorng._grads.shards import GradShards
from zerorng._grads.summaries import Summary
from zerorng._protocol.coordinator import Rider
from zerorng._protocol.requests import Read


def answer_to(request: Read, grads: ShardedGrads, powers: Any) -> Any:
    """The norms, values or number asked for; None if there is no such gradient. Collective.

    `powers` is the result of `powers_rider`.
    """
    shards, comms, index = grads.shards, grads.comms, request.index
    if index is None:
        if powers is not None:
            return Norms(shards, comms, request.norm_order, powers)
        return read_norms(shards, comms, request.norm_order, to_edit=request.to_edit)
    if request.generation is not None:
        return gather_cleared(comms, shards.params[index], grads.cleared.own_slice(index, request.generation))
    if not shards.present[index]:
        return None
    if request.summary is not None:
        return summarize(shards, comms, index, Summary.from_text(request.summary))
    return gather_values(shards, comms, grads.params[index])


def has_a_mean(shards: GradShards, request: Read) -> bool:
    return request.index is not None and not math.isnan(shards.divisor(request.index))


def powers_rider(grads: ShardedGrads, request: Read) -> Rider:
    """The norms that a tool clips by, which all ranks are likely to ask for together. A device adds up its own."""

    def make() -> Any:
        is_wanted = request.to_edit and grads.comms.data.size > 1 and grads.comms.device.type == "cpu"
        return own_powers(grads.shards, request.norm_order) if is_wanted and not grads.log else None

    return Rider(make, partial(merge_powers, order=request.norm_order))
