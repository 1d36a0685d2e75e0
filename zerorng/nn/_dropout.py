"""The public dropout: its checks, and where a shard sits in the unsplit tensor."""

from __future__ import annotations

import math
import numbers
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from torch.fx import Proxy

from zerorng.nn._operators import drop

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_INTEGERS = (int, torch.SymInt, numbers.Integral)
_SEQUENCES = (tuple, list)  # torch 2.8 can't compile a union of types.


def dropout(
    x: Tensor | None = None,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    shard: tuple[int, int, int] | None = None,
    input: Tensor | None = None,
) -> Tensor:
    """Zero each element of `x` with probability `p` and scale the rest by `1 / (1 - p)`, from the current stream.

    It takes the arguments of `torch.nn.functional.dropout`, so `input` is another name for `x`.

    With `shard=(dim, start, full_size)`, `x` is `whole.narrow(dim, start, x.size(dim))` of a tensor that has
    `full_size` along `dim`, and gets that part of the whole's mask. A DTensor says this itself. The ranks that share
    the whole must be in one stream, as a tensor group is by default: don't fork the `tensor` stream around this.
    """
    if x is None:
        x, input = input, None
    if x is None or input is not None:
        raise TypeError("zerorng.nn.dropout takes one tensor. Pass it first, or as either x= or input=.")
    if isinstance(x, Proxy):  # torch.fx is tracing: become one node of its graph
        return x.tracer.create_proxy("call_function", dropout, (x, p, training, inplace), {"shard": shard})
    if not 0 <= p <= 1:
        raise ValueError(f"p={p} is not a probability. Pass a number from 0 to 1.")
    if not training or p == 0:
        return x
    output = _drop_any(x, p, shard)
    return x.copy_(output) if inplace else output


def _drop_any(x: Tensor, p: float, shard: tuple[int, int, int] | None) -> Tensor:
    if not x.is_floating_point() or x.is_nested or x.layout != torch.strided:
        raise TypeError(
            f"zerorng.nn.dropout takes dense floating-point tensors, not a {'nested ' * x.is_nested}{x.layout} tensor "
            f"of {x.dtype}. Convert it, or use torch.nn.Dropout here."
        )
    if hasattr(x, "placements"):  # a DTensor; importing the class to ask would cost everyone a second
        if shard is not None:
            raise ValueError(f"shard={shard} was given with a DTensor, which says how it is split. Leave it out.")
        return _drop_distributed(cast("DTensor", x), float(p))
    starts, full_shape = [0] * x.ndim, list(x.shape)
    if shard is not None:
        _check_shard(x, shard)
        dim = shard[0]
        starts[dim], full_shape[dim] = shard[1:]
        if math.prod(full_shape) >= 2**63:
            raise ValueError(f"shard={shard} makes a tensor of 2**63 elements or more. Pass its true full size.")
    return drop(x, float(p), starts, full_shape)


def _check_shard(x: Tensor, shard: tuple[int, int, int]) -> None:
    if not isinstance(shard, _SEQUENCES) or len(shard) != 3 or not all(isinstance(n, _INTEGERS) for n in shard):
        raise TypeError(f"shard={shard!r} is not three integers. Pass (dim, start, full_size).")
    dim, start, full_size = shard
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"shard={shard} names dimension {dim} of a tensor of shape {tuple(x.shape)}, which lacks it.")
    if start < 0 or start + x.shape[dim] > full_size:
        raise ValueError(
            f"shard={shard} doesn't fit: {x.shape[dim]} elements from {start} are not within {full_size}. "
            "Pass (dim, start, full_size), counted in elements along dim."
        )


def _drop_distributed(x: DTensor, p: float) -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    # Partial values are reduced first, as for torch's dropout, and a shard that is not one box is gathered.
    mesh = x.device_mesh
    placements = [placement if type(placement) is Shard else Replicate() for placement in x.placements]
    if placements != list(x.placements):
        x = x.redistribute(mesh, placements)
    starts, lengths = [0] * x.ndim, list(x.shape)
    for mesh_dim, placement in enumerate(placements):
        if isinstance(placement, Shard):  # cut as torch.chunk cuts: the last shards may be short or empty
            length = lengths[placement.dim]
            most = -(-length // mesh.size(mesh_dim))
            skipped = min(most * mesh.get_group(mesh_dim).rank(), length)  # torch 2.8 can't compile `get_local_rank`.
            starts[placement.dim] += skipped
            lengths[placement.dim] = min(most, length - skipped)
    local = x.to_local()
    if list(local.shape) != lengths:
        raise ValueError(
            f"This rank holds {tuple(local.shape)} of a DTensor of shape {tuple(x.shape)}, but {x.placements} gives it "
            f"{tuple(lengths)}. Cut it as torch.chunk does, or pass the local tensor with shard=."
        )
    return DTensor.from_local(drop(local, p, starts, list(x.shape)), mesh, placements, shape=x.shape, stride=x.stride())


class Dropout(torch.nn.Dropout):
    """A `torch.nn.Dropout` module that calls `zerorng.nn.dropout`. Its `forward` takes that function's `shard`."""

    def forward(self, input: Tensor, *, shard: tuple[int, int, int] | None = None) -> Tensor:
        if isinstance(input, Proxy) and (path := cast(Any, input.tracer).path_of_module(self)):
            # The graph calls this module, so that eval() reaches it. Its hooks have been traced already.
            return input.tracer.create_proxy("get_attr", path, (), {}).forward(input, shard=shard)
        return dropout(input, self.p, self.training, self.inplace, shard=shard)


def replace_dropout(model: torch.nn.Module) -> int:
    """Turn every `torch.nn.Dropout` in `model` into a `zerorng.nn.Dropout`, and return how many there were.

    The modules stay the same objects, with their hooks, mode and names. Subclasses, `F.dropout` calls and the dropout
    inside fused attention are left as they are.
    """
    stock = [module for module in model.modules() if type(module) is torch.nn.Dropout]
    for module in stock:
        module.__class__ = Dropout
    return len(stock)
