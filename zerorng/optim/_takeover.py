"""Handing parameters from an older optimizer to a newer one."""

from __future__ import annotations

import torch

from zerorng._sharding.exchange import live_exchanges
from zerorng._sharding.masks import where
from zerorng._sharding.members import PARTIAL
from zerorng._sharding.store import Store


def take_over(params: list[torch.Tensor], newcomer: Store) -> None:
    """Retire older optimizers that hold any of `params`. The gradients that they have go back into `.grad`."""
    wanted = set(map(id, params))
    for exchange in live_exchanges():
        for store in list(exchange.stores.values()):
            if store is newcomer or not any(id(member.param) in wanted for member in store.members):
                continue
            if exchange is not newcomer.exchange:
                exchange.meet("building the optimizer")
            kept = [] if store.retired or store.gradients.problem() else where(store.gradients.present)
            gradients = [store.reads.serve("values", index) for index in kept]
            store.retire("A newer optimizer has taken over these parameters. Step that one.")
            for index, gradient in zip(kept, gradients, strict=True):
                member = store.members[index]
                if member.role == PARTIAL and store.peers.tensor is not None and store.peers.tensor.position:
                    gradient.zero_()  # It is the tensor group's sum already, and will be summed again.
                member.param.grad = member.as_param(gradient.to(member.dtype))
