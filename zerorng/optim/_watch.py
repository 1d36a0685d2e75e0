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
from zerorng.optim._buffers import is_statistic
from zerorng.optim._drift import quick_checksum
from zerorng.optim._early_copies import EarlyCopies
from zerorng.optim._model import Model
from zerorng.optim._replica import is_averaged, unheld

_WHAT = "a comparison of the replicas' models"
_SURE_STEPS = (1, 2)
_LATER_STEPS = (4, 8, 16)  # Only while there are trainable parameters that nothing seems to have trained yet.
_LATECOMERS = 3  # How often plain optimizers that take on more parameters after those get a comparison of their own.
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
_CLIPPED = (
    "Ranks clipped by different factors, because each has its own gradient for parameters that no zerorng optimizer "
    "holds: {}. Give the optimizer model=model, which averages those too; or freeze them, or clip only the "
    "optimizer's parameters. The gradient has been discarded."
)
_READ = (
    "The program reads gradients, but nothing averages those of parameters that no zerorng optimizer holds: {}. A norm "
    "that includes them has this rank's own. Give the optimizer model=model, or freeze them."
)
_told: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()  # by id, for all optimizers


class _Watched(NamedTuple):
    """A tensor that should be equal on all replicas, and what to say if it is not."""

    message: str
    name: str
    tensor: torch.Tensor
    checksum: str | None = None  # if it has been taken already

    @property
    def label(self) -> str:
        """What pairs it with other ranks' tensors. Two models of one class have the same labels."""
        return f"{_MESSAGES.index(self.message)} {self.name} {tuple(self.tensor.shape)}"


class _PlainProgress(NamedTuple):
    """The most parameters that a plain optimizer has trained in one step, and whether a comparison is owed for them."""

    trained: int = 0
    is_owed: bool = False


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

    It covers the models that were `found` around the optimizer's parameters, and any other that a plain optimizer
    steps. What surrounds a `given` model was left out on purpose, and an empty one turns the watch off.
    """

    def __init__(self, found: list[Model], given: Model | None, own: list[torch.Tensor], channels: Channels) -> None:
        self._channels, self._found, self._given = channels, found if given is None else [], given or Model()
        is_wanted = channels.data.size > 1 and (given is None or bool(given.members))
        self._due = list(_SURE_STEPS + _LATER_STEPS) if is_wanted else []
        self._stepped: dict[int, torch.Tensor] = {}
        self._plain_steps: weakref.WeakKeyDictionary[torch.optim.Optimizer, _PlainProgress] = (
            weakref.WeakKeyDictionary()
        )
        self._latecomers_left = _LATECOMERS if is_wanted else 0
        self._has_idled = False  # A plain optimizer has stepped with a learning rate of 0, which parts nothing.
        self.has_news = False  # A plain optimizer has begun to train since the comparisons ended.
        self._buffer_sums = {key: quick_checksum(buffer) for key, (_, buffer) in self._named_buffers().items()}
        known = [param for model in [*found, self._given] for param in model.parameters().values()]
        tensors = list({id(tensor): tensor for tensor in own + known}.values())
        self._copies = EarlyCopies(tensors, channels.data) if is_wanted else None

    def stop(self) -> None:
        """End the comparisons. All ranks do so together."""
        self._due, self._stepped, self._latecomers_left, self.has_news = [], {}, 0, False
        self._copies = None

    def plain_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Note the parameters that a plain optimizer steps."""
        if not self._latecomers_left and not self._due:
            return
        params = [param for group in optimizer.param_groups for param in group["params"]]
        before, trained = self._plain_steps.get(optimizer, _PlainProgress()), sum(p.grad is not None for p in params)
        # The comparison waits for a second step, as the first may have a learning rate of 0.
        is_late, is_growing = before.is_owed, trained > before.trained and not self._due
        self._plain_steps[optimizer] = _PlainProgress(max(trained, before.trained), is_owed=is_growing and not is_late)
        if self._due or is_late:
            stepped = {id(p): p for p in params if isinstance(p, nn.Parameter) and not is_averaged(p)}
            self._stepped |= stepped
            self._has_idled |= any(group.get("lr") == 0 for group in optimizer.param_groups)
            if is_late and stepped:
                self._latecomers_left, self.has_news = self._latecomers_left - 1, True

    def step(self, number: int, any_has_news: bool, *, has_shown_norms: bool) -> None:
        """Compare the replicas, if this step is due for it. Collective."""
        if self._copies is not None:
            copies, self._copies = self._copies, None
            copies.tell()
        if not any_has_news and (not self._due or number < self._due[0]):
            return
        self._due, self.has_news = [due for due in self._due if due > number], False
        params = self._parameters()
        goes_on = self._has_idled or any(
            each.message == _TRAINED and id(each.tensor) not in self._stepped for each in params
        )
        if number in _SURE_STEPS:
            watched = params + (self._buffers() if number == _SURE_STEPS[-1] else [])
        else:
            watched = [each for each in params if each.message == _TRAINED]
        sums: dict[str, list[str]] = {}
        for each in filter(self._is_comparable, watched):
            if (checksum := each.checksum or quick_checksum(each.tensor)) is not None:
                sums.setdefault(each.label, []).append(checksum)
        differing, goes_on, is_read = self._channels.data.reduce([sums, goes_on, has_shown_norms], _compare, _WHAT)
        for message in _MESSAGES:
            self._tell(message, [each for each in watched if each.message == message and each.label in differing])
        if is_read and number == _SURE_STEPS[-1]:
            unaveraged = [
                each for each in params if each.tensor.grad is not None and id(each.tensor) not in self._stepped
            ]
            self._tell(_READ, unaveraged)
        if not self._due or (number >= _SURE_STEPS[-1] and not goes_on):
            self._due, self._stepped = [], {}

    def explain_unequal_scaling(self) -> str | None:
        """Why ranks have scaled the gradient by different factors, if the model shows why."""
        params = [pair for model in self._found for pair in unheld(model.parameters()).items()]
        names = [name for name, param in params if param.grad is not None and not is_averaged(param)]
        return _CLIPPED.format(_listed(names)) if names else None

    def _parameters(self) -> list[_Watched]:
        named = {id(p): (name, p) for model in self._found for name, p in unheld(model.parameters()).items()}
        elsewhere = unheld({str(key): param for key, param in self._stepped.items() if key not in named})
        given = self._given.names().keys()
        for model in [each for each in find_models(elsewhere.values()) if given.isdisjoint(each.names())]:
            named |= {id(p): (name, p) for name, p in model.parameters().items() if str(id(p)) in elsewhere}
        return [
            _Watched(_TRAINED if param.requires_grad or key in self._stepped else _FROZEN, name, param)
            for key, (name, param) in named.items()
            if not is_averaged(param)
        ]

    def _named_buffers(self) -> dict[int, tuple[str, torch.Tensor]]:
        return {id(buffer): (name, buffer) for model in self._found for name, buffer in model.buffers().items()}

    def _buffers(self) -> list[_Watched]:
        """A norm's statistics are left out if they have run since the build, as training then won't read them."""
        watched = []
        for key, (name, buffer) in self._named_buffers().items():
            checksum = quick_checksum(buffer)
            message = _CONSTANT if self._buffer_sums.get(key, "") == checksum else _CHANGING
            watched.append(_Watched(message, name, buffer, checksum))
        return [each for each in watched if each.message == _CONSTANT or not is_statistic(each.name)]

    def _is_comparable(self, watched: _Watched) -> bool:
        """Ranks that this optimizer takes for replicas may hold different parts of a DTensor."""
        tensor = watched.tensor
        return not is_dtensor(tensor) or (self._channels.tensor is not None and not managed_by_fsdp([tensor]))

    def _tell(self, message: str, differing: list[_Watched]) -> None:
        is_news = bool(differing) and not any(id(each.tensor) in _told for each in differing)
        _told.update({id(each.tensor): each.tensor for each in differing})
        if is_news:
            names = _listed([each.name for each in differing])
            cure = "also call zerorng.shard(optimizer, model=[])" if self._given.members else "pass model=[]"
            text = f"{message.format(names)} If they are meant to differ, {cure}."
            warn(text, speaker=self._channels.topology.is_first)


def _compare(rows: list[Any]) -> list[Any]:
    """The labels whose tensors every rank has and some differ in, and whether any rank set each of its flags."""
    by_rank, differing = [sums for sums, *_ in rows], []
    for label in by_rank[0]:
        found = {tuple(sorted(sums.get(label, ()))) for sums in by_rank}
        if len(found) > 1 and len(set(map(len, found))) == 1:
            differing.append(label)
    return [differing, *map(any, zip(*(flags for _, *flags in rows), strict=True))]


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
