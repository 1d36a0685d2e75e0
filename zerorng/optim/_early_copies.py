"""Finding a copy of the model that differs between replicas, because it was made too early."""

from typing import Any

import torch

from zerorng._compat.modules import live_modules, own_parameters
from zerorng._messages import warn
from zerorng.comm._control.channel import Channel
from zerorng.optim._drift import quick_checksum
from zerorng.optim._model import Named
from zerorng.optim._replica import is_averaged, unheld

_WHAT = "a comparison of the replicas' set-up"
_SAMPLED_MATRICES = 8


class EarlyCopies:
    """The check for a copy of the model, such as a teacher, that was made before the first replica's weights arrived.

    A script that made it below DDP's line had the same one on all replicas. One that is neither frozen nor in eval
    mode is kept to start again from, and is let be.
    """

    def __init__(self, tensors: list[torch.Tensor], channel: Channel) -> None:
        matrices = [tensor for tensor in tensors if not torch.nn.parameter.is_lazy(tensor) and tensor.dim() > 1]
        sample = matrices[:: len(matrices) // _SAMPLED_MATRICES + 1]
        self._channel, self._own = channel, set(map(id, tensors))
        self._before = [(tensor.shape, quick_checksum(tensor)) for tensor in sample]

    def tell(self) -> None:
        """Warn if there is one, at the first step. Collective. The second replica looks, if its weights changed."""
        first = self._channel.first([checksum for _, checksum in self._before], _WHAT) or []
        replaced = {checksum: shape for shape, checksum in self._before if checksum not in [None, *first]}
        if replaced and self._channel.group_rank == 1 and (holder := self._holder_of(replaced)) is not None:
            warn(
                f"A copy of the model, with a {holder} in it, was made before the optimizer copied the first replica's "
                "weights, so each replica has another. Call zerorng.broadcast_module(model) before making the copy, "
                "or list the copy in model=. If they are meant to differ, call zerorng.shard(optimizer, model=[]).",
                speaker=True,
            )

    def _holder_of(self, checksums: dict[Any, torch.Size]) -> str | None:
        """The class of a module outside the model that has a weight with one of these checksums."""
        shapes = set(checksums.values())
        for module in live_modules():
            others = [p for p in own_parameters(module) if type(p) is torch.nn.Parameter and id(p) not in self._own]
            others = [param for param in others if not param.requires_grad or not module.training]
            alike: Named = {str(id(param)): param for param in others if param.shape in shapes}
            if any(not is_averaged(p) and quick_checksum(p) in checksums for p in unheld(alike).values()):
                return type(module).__name__
        return None
