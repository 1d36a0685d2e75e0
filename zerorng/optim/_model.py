"""The modules that an optimizer knows, and the names of their tensors."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from zerorng._compat.modules import has_buffer_slots, is_ignored_by_ddp, own_buffers, plain_key

Named = dict[str, torch.Tensor]


class _Member(NamedTuple):
    """One module of a model, without its children."""

    prefix: str
    module: weakref.ref[nn.Module]
    ignored: frozenset[str]  # Its own tensors that DDP was told to leave alone.
    shares_buffers: bool


@dataclass(frozen=True)
class Model:
    """What `model=` gave: every module in it, under its name.

    Modules are held weakly, since one may hold its optimizer, and singly, since the container may be a temporary.
    """

    members: tuple[_Member, ...] = ()

    @classmethod
    def of(cls, roots: Iterable[tuple[str, nn.Module]], shares_buffers: bool = True) -> Model:
        """The model made of these modules, each with a prefix for its names."""
        members: dict[int, _Member] = {}
        for first, root in roots:
            for path, module in root.named_modules():
                prefix = f"{path}." if path else ""
                tensors = [*module.named_parameters(recurse=False), *own_buffers(module)]
                ignored = frozenset(name for name, tensor in tensors if is_ignored_by_ddp(root, prefix + name, tensor))
                member = _Member(first + plain_key(prefix), weakref.ref(module), ignored, shares_buffers)
                members.setdefault(id(module), member)
        return cls(tuple(members.values()))

    @classmethod
    def parse(cls, given: Any, broadcast_buffers: Any) -> Model | None:
        """The options `model` and `broadcast_buffers`, checked."""
        if not isinstance(broadcast_buffers, bool):
            raise ValueError(f"broadcast_buffers={broadcast_buffers!r} must be True or False.")
        if given is None:
            if not broadcast_buffers:
                raise ValueError("broadcast_buffers=False would have no effect without model=. Leave it out.")
            return None
        roots = [given] if isinstance(given, nn.Module) or not isinstance(given, list | tuple) else list(given)
        for root in roots:
            if not isinstance(root, nn.Module):
                raise TypeError(f"model= takes a module or a list of modules, not a {type(root).__name__}.")
            if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in root.modules()):
                raise ValueError("The model is wrapped in DistributedDataParallel. zerorng takes its place: remove it.")
        return cls.of([(f"{n}." if roots[1:] else "", root) for n, root in enumerate(roots)], broadcast_buffers)

    def beyond(self, known: Model) -> Model:
        """The modules that `known` lacks, under names that differ from all of its."""
        seen = {id(module) for _, module in known._alive()}
        first = f"model{len(known.members)}." if known.members else ""
        new = [member for member, module in self._alive() if id(module) not in seen]
        return Model(tuple(member._replace(prefix=first + member.prefix) for member in new))

    def parameters(self, *, ignored: bool = False) -> Named:
        """The parameters that replicas share, or else the `ignored` ones. A tied one has its first name."""
        return _once_each(
            (member.prefix + name, param)
            for member, module in self._alive()
            for name, param in module.named_parameters(recurse=False)
            if (name in member.ignored) == ignored
        )

    def buffers(self) -> Named:
        """The buffers that replicas share, as they are now: a module may replace one."""
        return _once_each(
            (member.prefix + name, buffer)
            for member, module in self._alive()
            for name, buffer in (own_buffers(module) if member.shares_buffers else ())
            if name not in member.ignored
        )

    def may_have_buffers(self) -> bool:
        """Whether any buffer is registered, if only as None."""
        return any(member.shares_buffers and has_buffer_slots(module) for member, module in self._alive())

    def names(self) -> dict[int, str]:
        """Every parameter's name, by its `id`, in the model's order."""
        return {id(param): name for name, param in (self.parameters() | self.parameters(ignored=True)).items()}

    def _alive(self) -> Iterator[tuple[_Member, nn.Module]]:
        return ((member, module) for member in self.members if (module := member.module()) is not None)


def _once_each(named: Iterable[tuple[str, torch.Tensor]]) -> Named:
    first: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in named:
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())
