"""A sharded class for each of torch's optimizers."""

import inspect
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from zerorng._compat import optimizers
from zerorng.optim._sharded import ShardedOptimizer


class _Named(ShardedOptimizer):
    """The base of the classes below."""

    _torch_class: ClassVar[type[torch.optim.Optimizer]]

    def __init_subclass__(cls, torch_class: type[torch.optim.Optimizer] | None = None, **others: Any) -> None:
        super().__init_subclass__(**others)
        cls._torch_class = torch_class or cls._torch_class  # A program's own subclass names none.

    def __init__(self, params: ParamsT, *args: Any, **kwargs: Any) -> None:
        """Takes the arguments of torch's class of the same name, and the keywords of `ShardedOptimizer`."""
        positional = inspect.signature(self._torch_class).bind_partial(params, *args).arguments
        super().__init__(optimizer_class=self._torch_class, **positional, **kwargs)


class SGD(_Named, torch_class=torch.optim.SGD):
    """`torch.optim.SGD`, sharded."""


class Adam(_Named, torch_class=torch.optim.Adam):
    """`torch.optim.Adam`, sharded."""


class AdamW(_Named, torch_class=torch.optim.AdamW):
    """`torch.optim.AdamW`, sharded."""


class Adamax(_Named, torch_class=torch.optim.Adamax):
    """`torch.optim.Adamax`, sharded."""


class NAdam(_Named, torch_class=torch.optim.NAdam):
    """`torch.optim.NAdam`, sharded."""


class RAdam(_Named, torch_class=torch.optim.RAdam):
    """`torch.optim.RAdam`, sharded."""


class Adagrad(_Named, torch_class=torch.optim.Adagrad):
    """`torch.optim.Adagrad`, sharded."""


class Adadelta(_Named, torch_class=torch.optim.Adadelta):
    """`torch.optim.Adadelta`, sharded."""


class RMSprop(_Named, torch_class=torch.optim.RMSprop):
    """`torch.optim.RMSprop`, sharded."""


class Rprop(_Named, torch_class=torch.optim.Rprop):
    """`torch.optim.Rprop`, sharded."""


class ASGD(_Named, torch_class=torch.optim.ASGD):
    """`torch.optim.ASGD`, sharded."""


class Adafactor(_Named, torch_class=torch.optim.Adafactor):
    """`torch.optim.Adafactor`, sharded."""


class Muon(_Named, torch_class=optimizers.Muon):
    """`torch.optim.Muon`, sharded."""
