"""An 8-bit moment, as programs find it in `optimizer.state`."""

from __future__ import annotations

import copy
from typing import Any

import torch

from zerorng._compat.operators import tensors_in, with_tensors
from zerorng._compat.tensors import shares_memory, storageless, version_of, without_subclass_functions
from zerorng._ops import compact
from zerorng.optim._state_slice import CURE, Origin, StateSlice

_OF_FORM = {"shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "dtype", "device", "is_cpu", "is_cuda"}
_OF_FORM |= {"layout", "requires_grad", "is_sparse", "is_floating_point", "is_complex", "__hash__"}


class CodedMoment(torch.Tensor):
    """A rank's part of a moment, which is kept as `codes` and behaves as an FP32 tensor.

    Each use decodes it, and a write encodes it again. No step ever computes on one.
    """

    codes: torch.Tensor
    has_sign: bool
    origin: Origin | None  # Set if it is a slice.

    @classmethod
    @torch.inference_mode(False)
    def of(cls, codes: torch.Tensor, shape: tuple[int, ...], has_sign: bool) -> CodedMoment:
        made: CodedMoment = storageless(cls, torch.Size(shape), torch.float32, codes.device)
        vars(made).update(codes=codes, has_sign=has_sign, origin=None)
        return made

    def mark_as_slice(self, origin: Origin) -> None:
        self.origin = origin

    @torch.inference_mode(False)
    def decoded(self, dtype: torch.dtype = torch.float32, device: torch.device | None = None) -> torch.Tensor:
        """A copy of the values. bfloat16 holds them exactly."""
        values = torch.empty(self.shape, dtype=dtype, device=device or self.codes.device)
        compact.decode_into(values, self.codes, self.has_sign)
        return values

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        member = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else name
        if member in _OF_FORM:
            with without_subclass_functions():
                return func(*args, **(kwargs or {}))
        if (name, member) == ("__set__", "data"):
            args[0].copy_(args[1])
            return None
        if member in ("numpy", "__array__"):
            (array := func(args[0].decoded(), *args[1:], **(kwargs or {}))).setflags(write=False)  # It is a copy.
            return array
        if member in ("data", "detach", "nbytes"):
            return args[0].codes.nbytes if member == "nbytes" else args[0]
        return _run_decoded(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operator: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"{operator} was given an 8-bit moment from outside Python. Pass its clone().")

    def as_subclass(self, cls: Any) -> Any:
        """With `torch.Tensor`: the same moment, without a slice's checks."""
        return (
            CodedMoment.of(self.codes, self.shape, self.has_sign)
            if cls is torch.Tensor
            else self.decoded().as_subclass(cls)
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _shown(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(_shown(self), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.decoded())


class _DecodedView(torch.Tensor):
    """A view of a copy of an 8-bit moment, which raises at a write, since that would be lost."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclass_functions():
            views = [(each, version_of(each)) for each in tensors_in((args, kwargs)) if isinstance(each, cls)]
            result = func(*args, **(kwargs or {}))
            if any(version_of(view) != version for view, version in views):
                raise RuntimeError(f"An 8-bit moment can't be changed through a view, and is as it was. {CURE}")
            return with_tensors(lambda made: _guarded(made, [view for view, _ in views]), result)


def stored(value: Any) -> Any:
    """The tensor that a kernel reads for a value of the state."""
    return value.codes if type(value) is CodedMoment else value


def _shown(moment: CodedMoment) -> torch.Tensor:
    return moment.decoded() if moment.origin is None else StateSlice.of(moment.decoded(), moment.origin)


def _run_decoded(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    moments = {id(each): each for each in tensors_in((args, kwargs)) if isinstance(each, CodedMoment)}
    shown = {key: _shown(moment) for key, moment in moments.items()}
    versions = {key: version_of(values) for key, values in shown.items()}
    args, kwargs = with_tensors(lambda tensor: shown.get(id(tensor), tensor), (args, kwargs))
    result = func(*args, **kwargs)
    for key, moment in moments.items():
        if writes := version_of(shown[key]) - versions[key]:
            compact.encode_into(moment.codes, shown[key].as_subclass(torch.Tensor), moment.has_sign)
            torch.autograd.graph.increment_version([moment] * writes)
    themselves = {id(values): moments[key] for key, values in shown.items()}
    return with_tensors(lambda t: themselves[id(t)] if id(t) in themselves else _guarded(t, [*shown.values()]), result)


def _guarded(tensor: torch.Tensor, copies: list[torch.Tensor]) -> torch.Tensor:
    is_view = tensor.layout is torch.strided and any(shares_memory(tensor, each) for each in copies)
    return tensor.as_subclass(_DecodedView) if is_view and type(tensor) is not _DecodedView else tensor
