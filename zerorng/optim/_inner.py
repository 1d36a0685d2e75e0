"""The user's optimizer class, run on this rank's slices. It does every update that has no fused kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from zerorng._compat.optimizers import step_without_hooks
from zerorng._sharding.gradients import Gradients
from zerorng._sharding.members import Member
from zerorng._sharding.weights import Weights

State = dict[torch.Tensor, dict[str, Any]]


class Inner:
    """Each parameter has a stand-in, which points at its slice or master for the length of a step."""

    def __init__(self, optimizer_class: type, defaults: dict[str, Any], whole_tensors: bool) -> None:
        self._class, self._given, self._whole = optimizer_class, defaults, whole_tensors
        self._optimizer: Any = None
        self._members: list[Member] = []
        self._stand_ins: list[torch.Tensor] = []

    @property
    def defaults(self) -> dict[str, Any]:
        return self._optimizer.defaults

    def add(self, groups: list[dict[str, Any]], members: list[Member]) -> State:
        """Take on groups, fill in their defaults, and return any state that the class makes right away."""
        stand_ins = [self._stand_in(member) for member in members]
        remaining = iter(stand_ins)
        inner_groups = [_values(group) | {"params": [next(remaining) for _ in group["params"]]} for group in groups]
        if self._optimizer is None:
            self._optimizer = self._class(inner_groups, **self._given)
        else:
            for inner_group in inner_groups:
                self._optimizer.add_param_group(inner_group)
        for group, inner_group in zip(groups, self._optimizer.param_groups[-len(groups) :], strict=True):
            group.update(_values(inner_group))
        self._members += members
        self._stand_ins += stand_ins
        made = [self._optimizer.state.pop(stand_in, None) for stand_in in stand_ins]
        return {
            member.param: state for member, state in zip(members, made, strict=True) if state and member.holds_state
        }

    def keep_first(self, groups: int, members: int) -> None:
        """Undo `add`, after another rank has refused the same groups."""
        del self._optimizer.param_groups[groups:], self._members[members:], self._stand_ins[members:]

    def step(
        self,
        indices: list[int],
        groups: list[dict[str, Any]],
        state: State,
        weights: Weights,
        gradients: Gradients,
        divisor: float,
        clip: float,
    ) -> None:
        """Update these parameters' slices, which must be writable."""
        for group, inner_group in zip(groups, self._optimizer.param_groups, strict=True):
            inner_group.update(_values(group))
        for index in indices:
            member, stand_in = self._members[index], self._stand_ins[index]
            values = weights.reconciled_master(index) if member.needs_master else weights.own_slice(index)
            stand_in.data = member.typed(values).view(stand_in.shape)
            stand_in.grad = member.typed(gradients.slice(index).div(divisor).mul_(clip)).view(stand_in.shape)
            own = self._optimizer.state[stand_in] = state.setdefault(member.param, {})
            if groups[member.group].get("fused") and isinstance(own.get("step"), torch.Tensor):
                own["step"] = own["step"].to(member.device)
        step_without_hooks(self._optimizer)
        for index in indices:
            member, stand_in = self._members[index], self._stand_ins[index]
            state[member.param] = self._optimizer.state.pop(stand_in)
            if not state[member.param]:
                del state[member.param]
            result = torch.view_as_real(stand_in.data) if member.dtype.is_complex else stand_in.data
            # Some classes replace `.data`, where most write to it.
            for target in [weights.own_slice(index), *([weights.master(index)] if member.needs_master else [])]:
                if target.data_ptr() != result.data_ptr():
                    target.copy_(result.reshape(-1))
            stand_in.grad, stand_in.data = None, self._stand_in(member).data

    def blank_state(self, member: Member, group: Mapping[str, Any]) -> dict[str, Any]:
        """All zeros, in the shape that a whole parameter's state takes after its first step."""
        dtype = torch.float32 if member.needs_master else member.dtype
        param = torch.zeros(member.shape, dtype=dtype, device="cpu", requires_grad=True)
        param.grad = torch.zeros_like(param)
        optimizer = self._class([_values(group) | {"params": [param]}], **self._given)
        step_without_hooks(optimizer)
        made = optimizer.state[param]
        return {key: value.zero_() if isinstance(value, torch.Tensor) else 0 for key, value in made.items()}

    def _stand_in(self, member: Member) -> torch.Tensor:
        """A tensor of the slice's shape that takes no memory."""
        if self._whole:
            shape = tuple(member.shape) if member.holds_state else (0,) * max(len(member.shape), 1)
        else:
            shape = ((member.stop - member.start) // (2 if member.dtype.is_complex else 1),)
        dtype = member.dtype if member.dtype.is_complex else member.sum_dtype
        # State made "like" a single element would keep its stride of 0.
        zeros = torch.zeros(shape if math.prod(shape) <= 1 else (), dtype=dtype, device=member.device)
        return zeros.expand(shape).detach().requires_grad_()


def _values(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}
