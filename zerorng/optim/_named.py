"""A sharded class for each of torch's optimizers."""

from __future__ import annotations

import inspect
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from zerorng.optim._sharded import ShardedOptimizer


class _Named(ShardedOptimizer):
    _torch_class: ClassVar[type[torch.optim.Optimizer]]

    def __init__(self, params: ParamsT, *args: Any, **kwargs: Any) -> None:
        """Takes the arguments of torch's class of the same name, and the keywords of `ShardedOptimizer`."""
        positional = inspect.signature(self._torch_class).bind_partial(params, *args).arguments
        super().__init__(optimizer_class=self._torch_class, **positional, **kwargs)


class SGD(_Named):
    """`torch.optim.SGD`, sharded."""

    _torch_class = torch.optim.SGD


class Adam(_Named):
    """`torch.optim.Adam`, sharded."""

    _torch_class = torch.optim.Adam


class AdamW(_Named):
    """`torch.optim.AdamW`, sharded."""

    _torch_class = torch.optim.AdamW


class Adamax(_Named):
    """`torch.optim.Adamax`, sharded."""

    _torch_class = torch.optim.Adamax


class NAdam(_Named):
    """`torch.optim.NAdam`, sharded."""

    _torch_class = torch.optim.NAdam


class RAdam(_Named):
    """`torch.optim.RAdam`, sharded."""

    _torch_class = torch.optim.RAdam


class Adagrad(_Named):
    """`torch.optim.Adagrad`, sharded."""

    _torch_class = torch.optim.Adagrad


class Adadelta(_Named):
    """`torch.optim.Adadelta`, sharded."""

    _torch_class = torch.optim.Adadelta


class RMSprop(_Named):
    """`torch.optim.RMSprop`, sharded."""

    _torch_class = torch.optim.RMSprop


class Rprop(_Named):
    """`torch.optim.Rprop`, sharded."""

    _torch_class = torch.optim.Rprop


class ASGD(_Named):
    """`torch.optim.ASGD`, sharded."""

    _torch_class = torch.optim.ASGD


class Adafactor(_Named):
    """`torch.optim.Adafactor`, sharded."""

    _torch_class = torch.optim.Adafactor


class Muon(_Named):
    """`torch.optim.Muon`, sharded."""

    _torch_class = torch.optim.Muon
