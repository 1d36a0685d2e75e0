"""The tensors that programs find in `optimizer.state`: slices that notice when they are taken for the whole."""

from __future__ import annotations

import copy
import functools
import math
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from zerorng._compat.tensors import local_tensor, without_subclass_functions
from zerorng._grads.params import ShardedParam
from zerorng._messages import logger, warn

CURE = "For the whole tensor, in its own shape, enter `with optimizer.full_state(p) as state:` on every rank."
_IF_FOREIGN = 'If the code is not yours to change, build the optimizer with partition="none".'
_IF_MEANT = "If you mean the slice, use its `.as_subclass(torch.Tensor)`."

_INDEXED_WRITES = {"__setitem__", "index_put_", "index_fill_", "index_copy_", "index_add_", "scatter_", "scatter_add_"}
_INDEXED_READS = {"__getitem__", "index_select", "select", "narrow", "gather", "index_fill", "index_put", "index_copy"}
_EXTREMES = {"max": -math.inf, "amax": -math.inf, "min": math.inf, "amin": math.inf}  # with that of no elements
_STATISTICS = {"norm", "linalg_norm", "linalg_vector_norm", "_foreach_norm", "sum", "mean", "std", "var", "median"}
_STATISTICS |= {"quantile", "kthvalue", "topk", "histc", "count_nonzero", *_EXTREMES}
_ELEMENTWISE = {"copy", "masked_fill", "where", "rsub", "rdiv", "invert", "and", "or", "iand", "ior"}  # with no tag
_FLATTENINGS = {"flatten", "ravel", "view", "reshape"}
_COPIES = {"detach", "clone", "contiguous", "to", "cpu", "cuda", "float", "double", "half", "bfloat16"}


@dataclass(frozen=True)
class Origin:
    """What a slice is a part of."""

    param: ShardedParam
    told: set[str]  # The kinds of notice that its optimizer has given.
    entries: weakref.ref[dict[torch.Tensor, Any]]  # That optimizer's state.
    through_data: set[int]  # The parameters of whose slices the program has taken `data`.


class StateSlice(torch.Tensor):
    """This rank's slice of one of a parameter's moments, or a tensor that was worked out from it element by element.

    It is an alias of an ordinary tensor, and behaves as one. Beyond that, an operand in the parameter's shape is cut
    to the slice, and a use that would mean something else for the whole tensor is told. No step ever computes on one.
    Every write counts in its version, also one to no elements or through `data`, so that all ranks count alike.
    """

    origin: Origin

    @classmethod
    def of(cls, tensor: torch.Tensor, origin: Origin) -> StateSlice:
        made = tensor.as_subclass(cls)
        vars(made)["origin"] = origin
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        given = [each for arg in (*args, *kwargs.values()) for each in (arg if type(arg) in (list, tuple) else [arg])]
        own = next((each for each in given if isinstance(each, cls) and "origin" in vars(each)), None)
        with without_subclass_functions():
            return func(*args, **kwargs) if own is None else _run(own, name, func, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if "origin" in vars(self) and self.origin.param.partition.ranks > 1 and _is_first(self, "saved"):
            logger.warning(
                f"{_describe(self)}, and only that is being saved. For the whole state, use zerorng.save(), or the "
                f"zerorng optimizer's own state_dict() and not a wrapper's. {_IF_MEANT}"
            )
        return plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(plain(self), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(plain(self))


def plain(value: Any) -> Any:
    """The ordinary tensor behind a slice, in the same memory; any other value as it is."""
    return value.as_subclass(torch.Tensor) if isinstance(value, StateSlice) else value


def _run(own: StateSlice, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    param = own.origin.param
    if name == "data":
        own.origin.through_data.add(param.index)
        return StateSlice.of(own.detach(), own.origin)
    if name == "__set__" and func.__self__.__name__ == "data":
        own.origin.through_data.add(param.index)
        torch.autograd.graph.increment_version(args[0])
    if name.startswith("_foreach_") and _is_elementwise(name.removeprefix("_foreach_")):
        return _run_for_each(name, func, args, kwargs)
    if name in _INDEXED_READS | _INDEXED_WRITES and args[:1] and args[0] is own:
        return _index(own, name, func, args, kwargs)
    if name in _STATISTICS and param.partition.ranks > 1 and _is_first(own, "statistic"):
        # A program may well add the ranks' parts up itself, so this is no warning, which some turn into errors.
        logger.warning(f"{_describe(own)}, so its {name}() leaves out the other ranks' elements. {CURE} {_IF_MEANT}")
    if name in _EXTREMES and not own.numel() and len(args) == 1 and not kwargs:
        return torch.full((), _EXTREMES[name], device=own.device)
    is_elementwise = _is_elementwise(name)
    if is_elementwise:
        if name.endswith("_") and not name.endswith("__") and not _prepare_target(own, name, args[0]):
            return args[0]
        args, kwargs = [_cut(own, arg) for arg in args], {key: _cut(own, arg) for key, arg in kwargs.items()}
    result = func(*args, **kwargs)
    is_alike = is_elementwise or name in _COPIES or name.endswith("_like")
    is_alike |= name in _FLATTENINGS and param.partition.ranks > 1
    if is_alike and type(result) is torch.Tensor and result.shape == own.shape:
        return result if result is kwargs.get("out") else StateSlice.of(result, own.origin)
    return result


def _run_for_each(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A `torch._foreach_` operation, whose lists may have slices of many parameters."""
    results = []
    for place in range(len(args[0])):
        row = [arg[place] if type(arg) in (list, tuple) else arg for arg in args]
        own = next((each for each in row if isinstance(each, StateSlice)), None)
        if own is None or not name.endswith("_") or _prepare_target(own, name, row[0]):
            row = row if own is None else [_cut(own, each) for each in row]
            lists = [[each] if type(arg) in (list, tuple) else each for arg, each in zip(args, row, strict=True)]
            made = func(*lists, **kwargs)
            results += [] if name.endswith("_") else [made[0] if own is None else StateSlice.of(made[0], own.origin)]
    return args[0] if name.endswith("_") else tuple(results)


def _prepare_target(own: StateSlice, name: str, target: torch.Tensor) -> bool:
    """Before an operation in place that involves this slice. Returns whether there are any elements to write.

    A whole tensor that the program keeps beside the slice, and updates from it, becomes a slice. One that came from
    plain torch's state dict is whole at first, for one.
    """
    param = own.origin.param
    if target.shape in (param.shape, param.tensor.shape) and target.shape != own.shape:
        beside = (own.origin.entries() or {}).get(param.tensor, {}).values()
        if type(target) is not torch.Tensor or not any(target is each for each in beside):
            raise ValueError(f"{_describe(own)}, so {name}() can't apply it to a whole tensor. {CURE} {_IF_FOREIGN}")
        target.data = _cut(own, target).clone()
    if not target.numel():
        torch.autograd.graph.increment_version(target)
    return bool(target.numel())


def _index(own: StateSlice, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An operation that picks elements by their place, which in a slice is not their place in the parameter."""
    param, is_write = own.origin.param, name in _INDEXED_WRITES
    if name in ("__getitem__", "__setitem__") and _picks_alike(own, args[1]):
        if _is_everything(args[1]) and not is_write:
            return StateSlice.of(own.detach(), own.origin)
        index = ... if _is_everything(args[1]) else _cut(own, args[1])
        return func(own, index, *(_cut(own, value) if index is ... else value for value in args[2:]))
    is_whole_elsewhere = own.dim() == len(param.shape) and param.partition.lengths().max() == param.partition.numel
    if is_write and is_whole_elsewhere:  # The owner has the tensor in its own shape, and makes the edit.
        torch.autograd.graph.increment_version(own)
        return own
    problem = f"{_describe(own)}, so an index does not mean what it means for the parameter. {CURE} {_IF_FOREIGN}"
    try:
        result = func(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        raise type(error)(f"{problem} ({error})") from None
    if _is_first(own, "index"):
        warn(f"{problem} {_IF_MEANT}", speaker=True)
    return result


def _picks_alike(own: StateSlice, index: Any) -> bool:
    """Whether an index picks the same elements however the tensor is cut: all of them, or those of a mask."""
    is_mask = isinstance(index, torch.Tensor) and index.dtype is torch.bool
    if (
        is_mask
        and not isinstance(index, StateSlice)
        and index.shape == own.origin.param.shape[:1] != own.origin.param.shape
    ):
        return False  # a mask of rows
    return _is_everything(index) or (is_mask and index.shape in (own.shape, own.origin.param.shape))


def _is_everything(index: Any) -> bool:
    parts = index if type(index) is tuple else (index,)
    return all(part is ... or (isinstance(part, slice) and part == slice(None)) for part in parts)


def _cut(own: StateSlice, operand: Any) -> Any:
    """The part of an operand that meets this slice, if it was made for the parameter's shape."""
    if not isinstance(operand, torch.Tensor) or isinstance(operand, StateSlice):
        return operand
    param, local = own.origin.param, local_tensor(operand)
    sizes = zip(reversed(local.shape), reversed(param.shape), strict=False)
    fits = local.dim() <= len(param.shape) and all(size in (1, whole) for size, whole in sizes)
    if not fits or local.shape in ((), own.shape):
        return operand
    start, stop = param.element_range()
    return local.expand(param.shape).reshape(-1)[start:stop].view(own.shape).to(own.device)


@functools.cache
def _is_elementwise(name: str) -> bool:
    name = name.strip("_")
    packet: Any = getattr(torch.ops.aten, name, None) if name else None
    overloads = [getattr(packet, each) for each in packet.overloads()] if hasattr(packet, "overloads") else []
    return name in _ELEMENTWISE or any(torch.Tag.pointwise in overload.tags for overload in overloads)


def _is_first(own: StateSlice, kind: str) -> bool:
    is_first = kind not in own.origin.told
    own.origin.told.add(kind)
    return is_first


def _describe(own: StateSlice) -> str:
    param = own.origin.param
    start, stop = param.element_range()
    held = f"elements {start} to {stop}, flat," if stop > start else "none of the elements"
    return f"On this rank, optimizer.state holds {held} of {param.name}, whose shape is {tuple(param.shape)}"
