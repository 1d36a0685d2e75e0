"""Noticing, for an optimizer that was given no model, what DDP would have kept equal and nothing now does."""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from zerorng._compat.modules import children, live_modules, own_parameters
from zerorng._compat.tensors import is_dtensor, managed_by_fsdp
from zerorng._grads.comms import Channels
from zerorng._messages import warn
from zerorng.optim._drift import sampled_checksum
from zerorng.optim._model import Model
from zerorng.optim._replica import is_averaged, unheld

_WHAT = "a comparison of the replicas' models"
_SURE_STEPS = (1, 2)
_LATER_STEPS = (4, 8, 16)  # Only while the model has trainable parameters that no sharded optimizer holds.
_TRAINED = (
    "Replicas differ in trainable parameters that no zerorng optimizer holds: {}. Nothing copies them or averages "
    "their gradients, as DDP would. Give the zerorng optimizer model=, with every module that DDP would wrap."
)
_FROZEN = (
    "Replicas differ in frozen parameters that no zerorng optimizer holds: {}. Nothing has copied the first "
    "replica's, as DDP would. Give the optimizer model=model, or load the same weights on every rank."
)
_CONSTANT = (
    "Replicas differ in buffers that training does not change: {}. Nothing has copied the first replica's, as DDP "
    "would. Give the optimizer model=model, or load the same buffers on every rank."
)
_CHANGING = (
    "Replicas differ in buffers that training changes: {}. Each replica goes on with its own, where DDP would copy the "
    "first replica's. Give the optimizer model=model."
)
_MESSAGES = (_TRAINED, _FROZEN, _CONSTANT, _CHANGING)
_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")
_CLIPPED = (
    "Ranks clipped by different factors, because each has its own gradient for parameters that no zerorng optimizer "
    "holds: {}. Give the optimizer model=model, which averages those too; or freeze them, or clip only the "
    "optimizer's parameters. The gradient has been discarded."
)
_told: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()  # by id, for all optimizers


class _Watched(NamedTuple):
    """A tensor that should be equal on all replicas, and what to say if it is not."""

    message: str
    name: str
    tensor: torch.Tensor

    @property
    def label(self) -> str:
        """What pairs it with other ranks' tensors. Two models of one class have the same labels."""
        return f"{_MESSAGES.index(self.message)} {self.name} {tuple(self.tensor.shape)}"


def find_models(tensors: Iterable[torch.Tensor]) -> list[Model]:
    """The outermost modules that hold any of these parameters, which is what DDP would have wrapped."""
    wanted = {id(tensor) for tensor in tensors if isinstance(tensor, nn.Parameter)}
    modules = live_modules() if wanted else []
    parents: dict[int, list[nn.Module]] = {}
    for module in modules:
        for child in children(module):
            parents.setdefault(id(child), []).append(module)
    reached = {id(each): each for each in modules if not wanted.isdisjoint(map(id, own_parameters(each)))}
    climbing = list(reached)
    while climbing:
        above = {id(each): each for each in parents.get(climbing.pop(), ()) if id(each) not in reached}
        reached |= above
        climbing += above
    roots = sorted((each for key, each in reached.items() if key not in parents), key=lambda root: type(root).__name__)
    return [Model.of([(f"{type(root).__name__}.", root)]) for root in roots]


class Watch:
    """A comparison of the replicas during an optimizer's first steps. It warns only of what does differ.

    It covers the models that were `found` around the optimizer's parameters, and any that a plain optimizer steps.
    """

    def __init__(self, found: list[Model], is_wanted: bool, channels: Channels) -> None:
        self._channels, self._found = channels, found
        self._due = list(_SURE_STEPS + _LATER_STEPS) if is_wanted and channels.data.size > 1 else []
        self._stepped: dict[int, torch.Tensor] = {}
        self._buffer_sums: dict[int, str | None] = {}

    def stop(self) -> None:
        """End the comparisons. All ranks do so together."""
        self._due, self._stepped, self._buffer_sums = [], {}, {}

    def plain_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Note the parameters that a plain optimizer steps."""
        if self._due:
            stepped = (param for group in optimizer.param_groups for param in group["params"])
            self._stepped |= {id(param): param for param in stepped if isinstance(param, nn.Parameter)}

    def step(self, number: int) -> None:
        """Compare the replicas, if this step is due for it. Collective."""
        if not self._due or number < self._due[0]:
            return
        del self._due[0]
        params = self._parameters()
        goes_on = any(each.message == _TRAINED for each in params)
        if number in _SURE_STEPS:
            watched = params + self._buffers()
        else:
            watched = [each for each in params if each.message == _TRAINED]
        sums: dict[str, list[str]] = {}
        for each in filter(self._is_comparable, watched):
            if (checksum := sampled_checksum(each.tensor)) is not None:
                sums.setdefault(each.label, []).append(checksum)
        differing, goes_on = self._channels.data.reduce([sums, goes_on], _compare, _WHAT)
        for message in _MESSAGES:
            self._tell(message, [each for each in watched if each.message == message and each.label in differing])
        if not self._due or (number >= _SURE_STEPS[-1] and not goes_on):
            self.stop()

    def explain_unequal_scaling(self) -> str | None:
        """Why ranks have scaled the gradient by different factors, if the model shows why."""
        params = [pair for model in self._found for pair in unheld(model.parameters()).items()]
        names = [name for name, param in params if param.grad is not None and not is_averaged(param)]
        return _CLIPPED.format(_listed(names)) if names else None

    def _parameters(self) -> list[_Watched]:
        named = {id(p): (name, p) for model in self._found for name, p in unheld(model.parameters()).items()}
        elsewhere = unheld({str(key): param for key, param in self._stepped.items() if key not in named})
        for model in find_models(elsewhere.values()):
            named |= {id(p): (name, p) for name, p in model.parameters().items() if str(id(p)) in elsewhere}
        return [
            _Watched(_TRAINED if param.requires_grad or key in self._stepped else _FROZEN, name, param)
            for key, (name, param) in named.items()
        ]

    def _buffers(self) -> list[_Watched]:
        """From the second step on. A norm's statistics are left out while they run, since training won't read them."""
        named = {id(buffer): (name, buffer) for model in self._found for name, buffer in model.buffers().items()}
        before, self._buffer_sums = self._buffer_sums, {key: sampled_checksum(pair[1]) for key, pair in named.items()}
        watched = [
            _Watched(_CONSTANT if before.get(key, "") == self._buffer_sums[key] else _CHANGING, *named[key])
            for key in (named if before else ())
        ]
        return [each for each in watched if each.message == _CONSTANT or not each.name.endswith(_STATISTICS)]

    def _is_comparable(self, watched: _Watched) -> bool:
        """Ranks that this optimizer takes for replicas may hold different parts of a DTensor."""
        tensor = watched.tensor
        return not is_dtensor(tensor) or (self._channels.tensor is not None and not managed_by_fsdp([tensor]))

    def _tell(self, message: str, differing: list[_Watched]) -> None:
        is_news = bool(differing) and not any(id(each.tensor) in _told for each in differing)
        _told.update({id(each.tensor): each.tensor for each in differing})
        if is_news:
            names = _listed([each.name for each in differing])
            text = f"{message.format(names)} If they are meant to differ, pass model=[]."
            warn(text, speaker=self._channels.topology.is_first)


def _compare(rows: list[Any]) -> list[Any]:
    """The labels whose tensors every rank has and some differ in, and whether any rank wants to look again."""
    by_rank, differing = [sums for sums, _ in rows], []
    for label in by_rank[0]:
        found = {tuple(sorted(sums.get(label, ()))) for sums in by_rank}
        if len(found) > 1 and len(set(map(len, found))) == 1:
            differing.append(label)
    return [differing, any(goes_on for _, goes_on in rows)]


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
