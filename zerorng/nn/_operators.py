"""Dropout as a torch operator: a pure function of a key, which _keys.py makes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zerorng._compat import dispatch
from zerorng._ops import dropout as kernels
from zerorng.nn._keys import next_key

_library = torch.library.Library("zerorng", "FRAGMENT")
# The key reaches a GPU as launch arguments, which a CUDA graph would freeze.
_library.define(
    "dropout(Tensor x, Tensor key, float p, SymInt[] starts, SymInt[] full_shape) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
)


def _dropout(x: Tensor, key: Tensor, p: float, starts: Sequence[int], full_shape: Sequence[int]) -> Tensor:
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "zerorng.nn.dropout can't be captured in a CUDA graph, which would repeat one mask at every replay. "
            "Use torch.nn.Dropout in the captured region."
        )
    return kernels.dropout(x, key.tolist(), p, starts, full_shape)


class _Dropout(torch.autograd.Function):
    """The dropout operator as an autograd function, for both modes of autograd and for `torch.func`.

    The mask is a diagonal matrix, so every derivative is the same operator with the same key.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Tensor:  # unnamed, because torch inspects this signature at every call
        return torch.ops.zerorng.dropout.default(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, key, *ctx.options = inputs
        ctx.save_for_backward(key)
        ctx.save_for_forward(key)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Dropout.jvp(ctx, grad), None, None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return _differentiable(tangent, *ctx.saved_tensors, *ctx.options)


class _PlainDropout(torch.autograd.Function):
    """A faster `_Dropout` that calls the kernel directly, for plain CPU tensors with no tracer, transform or mode.

    It skips the dispatcher, and has no `setup_context`, with which torch inspects a signature at every call.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, key: Tensor, *options: Any) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(key)
        ctx.save_for_forward(key)
        return kernels.dropout(x, key.tolist(), *options)

    backward = staticmethod(_Dropout.backward)
    jvp = staticmethod(_Dropout.jvp)


def _differentiable(x: Tensor, key: Tensor, *options: Any) -> Tensor:
    """An operator's own autograd rule covers neither forward mode nor torch.func; a Function does."""
    plain = not torch.compiler.is_compiling() and dispatch.dispatches_plainly(x, key)
    return (_PlainDropout if plain else _Dropout).apply(x, key, *options)


_library.impl("dropout", _dropout, "CompositeExplicitAutograd")
torch.library.register_fake("zerorng::dropout", lambda x, *_: torch.empty_like(x), lib=_library)
torch.library.register_autograd(
    "zerorng::dropout", _Dropout.backward, setup_context=_Dropout.setup_context, lib=_library
)


def drop(x: Tensor, p: float, starts: Sequence[int], full_shape: Sequence[int]) -> Tensor:
    """Take one key, whatever the shape, and apply its mask to `x`, the part of `full_shape` at `starts`."""
    key = next_key()
    if torch.compiler.is_compiling():
        return torch.ops.zerorng.dropout.default(x, key, p, starts, full_shape)
    return _differentiable(x, key, p, tuple(starts), tuple(full_shape))
