"""Training a sample with a class, as one process would or as one rank would."""

import contextlib
import copy
import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from zerorng._compat.op_watch import Handler, OpWatch
from zerorng._compat.optimizers import step_without_hooks
from zerorng._compat.tensors import without_subclass_functions
from zerorng._ops import BLOCK_NUMEL
from zerorng.optim import _packing
from zerorng.optim._foreign.instance import Instance, Loan, Maker, Others, settings_of
from zerorng.optim._foreign.sample import Sample
from zerorng.optim._param_groups import numbered

_LATE = 1_008_000  # A step past any warm-up, on which every usual period ends. FP32 holds it exactly.
_MOST_ANSWERS = 2000


class Act(enum.Enum):
    """One thing that a trial does. Any but `STEP` is left out if the class fails at it in one process too."""

    STEP = enum.auto()
    GAP = enum.auto()  # A step in which the last tensor has no gradient.
    RESUME = enum.auto()  # The state is saved, and loaded into a new optimizer.
    LEAP = enum.auto()  # A step, after which whatever has counted it is moved on to just before step `_LATE`.
    YES = enum.auto()  # A step in which every question about a tensor's values is answered so, to reach rare branches.
    NO = enum.auto()


SCRIPT = (*[Act.STEP] * 3, Act.GAP, Act.STEP, Act.STEP, Act.RESUME, Act.LEAP, *[Act.STEP] * 3, Act.NO, Act.YES)
_SCALES = (1.0, 30.0, 0.01)  # of the gradients, in turn, so that a threshold is met from both sides

# Which part of tensor number `index`, with `numel` elements, a rank has: all of it, a flat slice, or none.
Share = Callable[[int, int], slice | bool]


def whole(index: int, numel: int) -> bool:
    return True


def cut_of(numel: int) -> int:
    """Where a trial cuts a tensor in two."""
    return BLOCK_NUMEL * max(1, numel // (3 * BLOCK_NUMEL)) if numel > BLOCK_NUMEL else numel // 2


class Moment(NamedTuple):
    """What a trial has after an act."""

    weights: list[torch.Tensor]  # flat
    groups: list[dict[str, str]]
    settings: dict[str, str]


class Trial:
    """One optimizer on a sample, of which it has a `share`. A rank that `idles` steps even with no gradient."""

    def __init__(self, make: Maker, sample: Sample, share: Share, others: Others, *, idles: bool = True) -> None:
        self._make, self._sample, self._others, self._idles = make, sample, others, idles
        self._generator, self._steps = torch.Generator().manual_seed(1), 0
        groups = sample.groups()
        self.params = [param for group in groups for param in group["params"]]
        self._models = [model for models in sample.models for model in models]
        self.shares = [share(index, param.numel()) for index, param in enumerate(self.params)]
        self._is_plain, self.has_stepped_last = share is whole, True
        self._build(groups)

    def _build(self, groups: list[dict[str, Any]]) -> None:
        optimizer = self._make(groups)
        self.instance, self.groups, self.entries = (
            Instance(optimizer),
            list(optimizer.param_groups),
            {**optimizer.state},
        )
        for param, share in zip(self.params, self.shares, strict=True):
            if (entry := self.entries.pop(param, None)) and share is not False:
                self.entries[param] = {
                    key: _part(value, share).clone() if getattr(value, "shape", None) == param.shape else value
                    for key, value in entry.items()
                }
        if all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval")):
            self.call("train")  # Schedule-free classes refuse to step without.

    def moment(self) -> Moment:
        values = [{key: _text(value) for key, value in each.items() if key != "params"} for each in self.groups]
        own = settings_of(self.instance.optimizer).items()
        # A private flag is most likely the note of a warning that has been given.
        settings = {name: _text(value) for name, value in own if not (name[0] == "_" and isinstance(value, bool))}
        return Moment([param.detach().reshape(-1).clone() for param in self.params], values, settings)

    def act(self, act: Act, operators: Handler | None = None) -> None:
        """`operators` is called in place of each operator of the class's step."""
        self.has_stepped_last = act is not Act.GAP
        if act is Act.RESUME:
            self._resume()
        elif act is Act.LEAP:
            before = {(id(holder), key): _count(holder[key]) for holder, key in self._counters()}
            self.step(operators)
            for holder, key in self._counters():
                if before.get((id(holder), key)) == _count(holder[key]) - 1:
                    holder[key] += _LATE - self._steps - 2
        elif act in (Act.YES, Act.NO):
            self.step(_answering(act is Act.YES, operators))
        else:
            self.step(operators, has_gap=act is Act.GAP)

    def step(self, operators: Handler | None = None, *, has_gap: bool = False) -> None:
        loans, scale = {}, _SCALES[self._steps % len(_SCALES)]
        self._steps += 1
        for index, (param, share) in enumerate(zip(self.params, self.shares, strict=True)):
            gradient = self._gradient(index, scale)
            if share is not False and not (has_gap and param is self.params[-1]):
                loans[param] = Loan(_part(param.data, share), _part(gradient, share))
        if loans or self._idles:
            watch = contextlib.nullcontext() if operators is None else OpWatch(operators)
            with self.instance.lent(self.groups, self.entries, loans, self._others), watch:
                step_without_hooks(self.instance.optimizer)

    def step_with_closure(self) -> list[bool]:
        """For each use that the class makes of a closure or its loss, whether it is a call at the first weights."""
        loans = {param: Loan(param.data, torch.ones_like(param)) for param in self.params}  # from an earlier backward
        start, calls, scale = self.moment().weights, [], _SCALES[self._steps % len(_SCALES)]
        self._steps += 1

        class Loss(torch.Tensor):
            """It notes any use, since one value of it may happen to change nothing."""

            @classmethod
            def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                calls.append(False)
                with without_subclass_functions():
                    return func(*args, **kwargs or {})

        def closure() -> torch.Tensor:
            calls.append(all(map(torch.equal, start, self.moment().weights)))
            for index, param in enumerate(self.params):
                param.grad = self._gradient(index, scale)
            return torch.ones((), device=self._sample.device).as_subclass(Loss)

        with self.instance.lent(self.groups, self.entries, loans, self._others):
            step_without_hooks(self.instance.optimizer, closure)
        return calls

    def _gradient(self, index: int, scale: float) -> torch.Tensor:
        return self._sample.draw(self._models[index], self._generator) * scale * (1 + index % 3 * 4)

    def call(self, name: str) -> Any:
        """Call one of the class's methods."""
        with self.instance.lent(self.groups, self.entries, {}, Others.AS_THEY_ARE):
            return getattr(self.instance.optimizer, name)()

    def _resume(self) -> None:
        """One process saves by the class's method, and a rank by its entries. The class loads all but flat slices."""
        packages = _packing.packages_of(type(self.instance.optimizer))
        state = {index: self.entries[param] for index, param in enumerate(self.params) if self.entries.get(param)}
        saved = self.call("state_dict") if self._is_plain else {"state": state, "param_groups": numbered(self.groups)}
        saved = _packing.map_tensors(_packing.pack(saved, packages), lambda tensor: tensor.detach().clone())
        saved = _packing.unpack(saved, packages, self._sample.device)
        fresh = zip(self._sample.groups(), self.groups, strict=True)
        self._build([group | {"params": old["params"]} for group, old in fresh])
        if any(isinstance(share, slice) for share in self.shares):
            self.entries = {self.params[index]: entry for index, entry in saved["state"].items()}
            for group, values in zip(self.groups, saved["param_groups"], strict=True):
                group.update(values | {"params": group["params"]})
        else:
            with self.instance.lent(self.groups, self.entries, {}, Others.AS_THEY_ARE):
                load_keeping_integers(self.instance.optimizer, saved)

    def _counters(self) -> Iterator[tuple[dict[Any, Any], Any]]:
        entries = [entry for entry in self.entries.values() if isinstance(entry, dict)]
        for holder in [*self.groups, *entries, self.entries, vars(self.instance.optimizer)]:
            for key, value in list(holder.items()):
                if type(value) in (int, float) or (type(value) is torch.Tensor and _is_readable_number(value)):
                    yield holder, key


def load_keeping_integers(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """The class's `load_state_dict`, but for torch's way of turning masks and codes into floating-point tensors."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    exact = [
        (params[index], key, value)
        for index, entry in saved["state"].items()
        if type(index) is int and isinstance(entry, dict)
        for key, value in entry.items()
        if isinstance(value, torch.Tensor) and not value.is_floating_point() and not value.is_complex()
    ]
    optimizer.load_state_dict(copy.copy(saved))
    for param, key, value in exact:
        loaded = optimizer.state.get(param, {}).get(key)
        if isinstance(loaded, torch.Tensor) and loaded.dtype != value.dtype:
            optimizer.state[param][key] = value.to(loaded.device)


def _part(tensor: torch.Tensor, share: slice | bool) -> torch.Tensor:
    return tensor.reshape(-1)[share] if isinstance(share, slice) else tensor


def _is_readable_number(tensor: torch.Tensor) -> bool:
    return tensor.numel() == 1 and not tensor.is_meta and not tensor.is_complex()


def _count(value: Any) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)


def _text(value: Any) -> str:
    """Equal for equal numbers, tensors and containers of them. Other objects go by their type."""
    texts = []
    for leaf in _packing.leaves(value):
        if isinstance(leaf, torch.Tensor):
            is_plain = type(leaf) is torch.Tensor and not leaf.is_meta
            texts.append(str(leaf.detach().sum().item() if is_plain else tuple(leaf.shape)))
        else:
            texts.append(repr(leaf) if isinstance(leaf, int | float | str | None) else type(leaf).__name__)
    return ", ".join(texts)


def _answering(answer: bool, inner: Handler | None) -> Handler:
    asked = iter(range(_MOST_ANSWERS))

    def handle(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs) if inner is None else inner(operator, args, kwargs)
        if not isinstance(result, bool):
            return result
        if next(asked, None) is None:
            raise RuntimeError("This answer keeps a loop from ending.")
        return answer

    return handle
