"""A model's parameters without their values: from a function that builds it, or from their number alone."""

from __future__ import annotations

import pkgutil

import torch

_WIDTH_A_LAYER = 128  # as in most published transformers
_MOST_NUMEL = 10**14
_BLOCKS_SHARE = 0.96  # The embedding and the head get the rest.


def of_model(name: str, dtype: torch.dtype | None) -> list[torch.Tensor]:
    """The parameters of what `package.module:function` returns, called on the meta device."""
    if ":" not in name:
        raise ValueError(f"--model {name} names no function. Write it as package.module:function.")
    try:
        build = pkgutil.resolve_name(name)
    except Exception as error:
        raise ValueError(f"--model {name} can't be imported ({error!r}). Check the name and PYTHONPATH.") from error
    try:
        with torch.device("meta"):
            model = build()
    except Exception as error:
        raise ValueError(
            f"--model {name} raised {error!r} on the meta device. It must take no arguments and read no tensor's value."
        ) from error
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"--model {name} returned a {type(model).__name__}. It must return an nn.Module.")
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise ValueError(f"--model {name} has lazy parameters, which have no shape yet. Give their layers sizes.")
    params: list[torch.Tensor] = list((model if dtype is None else model.to(dtype)).parameters())
    if not any(param.requires_grad and param.numel() for param in params):
        raise ValueError(f"--model {name} has no trainable parameters, so there is nothing to plan.")
    return params


def of_transformer(numel: int, dtype: torch.dtype) -> list[torch.Tensor]:
    """Exactly `numel` parameters, in the proportions of a GPT."""
    if numel > _MOST_NUMEL:
        raise ValueError(f"--parameters {numel:.3g} is too many. Give at most 100T.")
    width = max(round((numel * _WIDTH_A_LAYER / 12) ** (1 / 3) / 64), 1) * 64
    block = [(width,), (3 * width, width), (width, width), (width,), (4 * width, width), (width, 4 * width)]
    block_numel = sum(torch.Size(shape).numel() for shape in block)
    layers = int(numel * _BLOCKS_SHARE / block_numel)
    vocabulary, left_over = divmod(numel - layers * block_numel, 2 * width)
    shapes = [(vocabulary, width), *block * layers, (left_over,), (vocabulary, width)]
    return [torch.empty(shape, dtype=dtype, device="meta", requires_grad=True) for shape in shapes if all(shape)]
