"""The few small tensors on which a class is tried in place of the model's."""

import copy
import math
import numbers
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from zerorng._compat.tensors import local_tensor
from zerorng._grads.params import TRAINABLE_DTYPES
from zerorng.optim._foreign.instance import attributes_of
from zerorng.optim._packing import is_code
from zerorng.optim._param_groups import Group

_MOST_NUMEL, _LEAST_NUMEL, _TOTAL_NUMEL = 2**16, 2**12, 2**18  # of one tensor, of its limit, and of the sample
_LEAST_LR = 0.01  # A schedule often starts from 0, at which every optimizer would pass.


class Model(NamedTuple):
    """One tensor of a sample: a parameter whose dtype and attributes it has, and its own shape."""

    like: torch.Tensor
    shape: tuple[int, ...]


class Sample(NamedTuple):
    """Groups that have the program's options, with two or more tensors in each."""

    values: list[Group]
    models: list[list[Model]]
    device: torch.device

    def groups(self) -> list[Group]:
        """New groups, whose parameters have the same values each time."""
        generator, groups = torch.Generator().manual_seed(0), []
        for values, models in zip(self.values, self.models, strict=True):
            params = [torch.nn.Parameter(self.draw(model, generator) * 0.1) for model in models]
            for param, model in zip(params, models, strict=True):
                vars(param).update(attributes_of(model.like))
            groups.append({key: copy_option(value) for key, value in values.items()} | {"params": params})
        return groups

    def draw(self, model: Model, generator: torch.Generator) -> torch.Tensor:
        """Random values whose scale grows along the tensor, so that any norm over a part of it shows."""
        dtype = torch.promote_types(model.like.dtype, torch.float32)
        if self.device.type == "meta":
            return torch.empty(model.shape, dtype=dtype, device=self.device)
        scales = torch.logspace(-1, 1, math.prod(model.shape), dtype=torch.float32, device="cpu").view(model.shape)
        return (torch.randn(model.shape, generator=generator, dtype=dtype, device="cpu") * scales).to(self.device)


def kinds_of(groups: list[Group]) -> dict[str, tuple[Group, list[torch.Tensor]]]:
    """The distinct kinds of group, each with its options and the parameters of all its like."""
    kinds: dict[str, tuple[Group, list[torch.Tensor]]] = {}
    for group in groups:
        usable = [param for param in group["params"] if _is_usable(param)]
        if params := [param for param in usable if param.requires_grad] or usable:
            values = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            kinds.setdefault(outline(values), (_with_speed(values), []))[1].extend(params)
    return kinds


def small_sample(groups: list[Group]) -> Sample:
    """Of each kind of group and of parameter, the smallest tensor and the largest, which is shrunk if it is large."""
    values, chosen = [], []
    for options, params in kinds_of(groups).values():
        values.append(options)
        chosen.append([pick(alike, key=_numel) for alike in _by_kind(params) for pick in (min, max)])
    limit = max(_LEAST_NUMEL, min(_MOST_NUMEL, _TOTAL_NUMEL // max(sum(map(len, chosen)), 1)))
    models = [[Model(param, _shrunk(_shape(param), limit)) for param in params] for params in chosen]
    return Sample(values, models, local_tensor(chosen[0][0]).device if chosen else torch.device("cpu"))


def real_shapes(groups: list[Group]) -> Iterator[tuple[Group, list[Model]]]:
    """For each kind of group and of parameter, its options and every shape that it has."""
    for options, params in kinds_of(groups).values():
        for alike in _by_kind(params):
            yield options, list({_shape(param): Model(param, _shape(param)) for param in alike}.values())


def outline(values: dict[str, Any]) -> str:
    """Options or attributes, as far as they are likely to choose a branch: numbers count as zero or not."""

    def coarse(value: Any) -> Any:
        if isinstance(value, str):
            return re.sub(r"\d+", "", value)
        if isinstance(value, bool | int | None):
            return value if value is None or abs(value) < 3 else "many"
        if isinstance(value, tuple | list):
            return list(map(coarse, value[:8]))
        return value != 0 if isinstance(value, numbers.Real) else type(value).__name__

    return repr([(key, coarse(value)) for key, value in values.items() if not str(key).endswith("lr")])


def _by_kind(params: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    kinds: dict[Any, list[torch.Tensor]] = {}
    for param in params:
        kinds.setdefault((param.dim(), param.is_complex(), outline(attributes_of(param))), []).append(param)
    return list(kinds.values())


def _is_usable(param: torch.Tensor) -> bool:
    has_values = not torch.nn.parameter.is_lazy(param) and not param.is_meta
    return has_values and param.dtype in TRAINABLE_DTYPES and _numel(param) > 0


def _shape(param: torch.Tensor) -> tuple[int, ...]:
    return tuple(local_tensor(param).shape)


def _numel(param: torch.Tensor) -> int:
    return local_tensor(param).numel()


def _shrunk(shape: tuple[int, ...], limit: int) -> tuple[int, ...]:
    """A shape of at most `limit` elements, if halving gets there. Its largest side stays the largest."""
    cap, sides = 2**13, shape
    while math.prod(sides) > limit and cap > 1:
        cap //= 2
        sides = tuple(min(side, 2 * cap if side == max(shape) > min(shape) else cap) for side in shape)
    return sides


def _with_speed(values: Group) -> Group:
    lr = values.get("lr")
    if isinstance(lr, torch.Tensor):
        return values | {"lr": lr.clamp(min=_LEAST_LR)}
    return values | ({"lr": max(lr, _LEAST_LR)} if isinstance(lr, int | float) else {})


def copy_option(value: Any) -> Any:
    """A value that a trial may change. Functions and modules are not copied."""
    return value if is_code(value) or isinstance(value, torch.nn.Module) else copy.deepcopy(value)
