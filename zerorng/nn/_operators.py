"""Dropout as a torch operator: a pure function of a key, which an ordinary `torch.randint` draws.

The key comes from torch's default CPU generator, wherever the tensor is. That generator carries the current stream,
and stock activation checkpointing puts it back before it recomputes. The compiler knows `randint` to be random,
so it neither freezes the draw nor merges or reorders two, as it might with an operator of our own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zerorng._ops import dropout as kernels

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
    """The mask is a diagonal matrix, so every derivative is the same operator with the same key."""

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
        return _Dropout.apply(tangent, *ctx.saved_tensors, *ctx.options)


_library.impl("dropout", _dropout, "CompositeExplicitAutograd")
torch.library.register_fake("zerorng::dropout", lambda x, *_: torch.empty_like(x), lib=_library)
torch.library.register_autograd(
    "zerorng::dropout", _Dropout.backward, setup_context=_Dropout.setup_context, lib=_library
)


def drop(x: Tensor, p: float, starts: Sequence[int], full_shape: Sequence[int]) -> Tensor:
    """Draw a key, always the same amount of randomness, and apply its mask to the box `x`."""
    key = torch.randint(2**32, (4,), dtype=torch.int64, device="cpu")
    if torch.compiler.is_compiling():
        return torch.ops.zerorng.dropout.default(x, key, p, starts, full_shape)
    # An operator's own autograd rule covers neither forward mode nor torch.func; a Function does.
    return _Dropout.apply(x, key, p, tuple(starts), tuple(full_shape))
