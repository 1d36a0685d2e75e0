"""Any operation at all: gather the gradients that it takes, run it, and give back those that it has written to."""

from collections.abc import Callable
from typing import Any

import torch

from zerorng._compat.operators import tensors_in, with_tensors, written_arguments
from zerorng._compat.tensors import detached, local_tensor, shares_memory
from zerorng._grads.placeholder.source import Source
from zerorng._grads.placeholder.views import View


def values_of(view: View, *, is_kept: bool = False) -> torch.Tensor:
    """A placeholder's values, which must not be written to. Those that the caller keeps are nobody else's."""
    source = view.source
    if (values := own_values(source)) is None:
        values = _shown(source, source.owner.gather(source.param.index, will_return=not view.is_whole))
        if is_kept:
            source.owner.forget_gathered()
    return view.of(values)


def own_values(source: Source) -> torch.Tensor | None:
    """The values of any source but a live gradient."""
    values = source.local_values()
    if values is None and source.formula is not None:
        mean = source.owner.gather(source.param.index)
        return source.fetch(mean) if source.values is None else source.values
    return values


def run(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    views = [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, View)]
    targets = [tensor for tensor in tensors_in(written_arguments(func, args, kwargs)) if isinstance(tensor, View)]
    written = {view.source for view in targets}
    values: dict[Source, torch.Tensor] = {}
    means: dict[Source, torch.Tensor] = {}
    for view in views:
        source = view.source
        source.note_use()
        if source not in values and (own := own_values(source)) is not None:
            values[source] = detached(own)  # An assigned tensor that has an alias stays in its slot.
        elif source not in values:
            means[source] = source.owner.gather(source.param.index, will_return=not view.is_whole)
            values[source] = _shown(source, means[source], copy=source in written)
    plain = {id(view): view.of(values[view.source]) for view in views}
    for view in targets:  # torch may resize a tensor that it writes to.
        plain[id(view)] = plain[id(view)].detach() if type(plain[id(view)]) is torch.Tensor else plain[id(view)]
    args, kwargs = with_tensors(lambda tensor: plain.get(id(tensor), tensor), (args, kwargs))
    result = func(*args, **kwargs)
    for view in targets:
        if plain[id(view)].shape != view.shape:
            raise RuntimeError(
                f"{func} would resize a gradient from {tuple(view.shape)} to {tuple(plain[id(view)].shape)}. "
                "Give out= a tensor of the result's shape."
            )
    for source in dict.fromkeys(view.source for view in targets):
        if source in means:
            source.owner.write(source.param.index, _merged(means[source], local_tensor(values[source])))
        elif not values[source].is_inference():
            torch.autograd.graph.increment_version(values[source])
    returned = {id(plain[id(view)]): view for view in targets}
    result = with_tensors(lambda tensor: returned.get(id(tensor), tensor), result)
    for source, mean in means.items():
        if any(shares_memory(tensor, mean) for tensor in tensors_in((result, written_arguments(func, args, kwargs)))):
            source.owner.forget_gathered()
    return result


def _shown(source: Source, mean: torch.Tensor, *, copy: bool = False) -> torch.Tensor:
    return source.param.as_param(mean.to(source.dtype, copy=copy))


def _merged(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """The gradient after a write. An element of a 16-bit one that has not changed keeps all of its FP32 bits."""
    if after.dtype == before.dtype:
        return after
    return torch.where(after.view(torch.int16) == before.to(after.dtype).view(torch.int16), before, after)
