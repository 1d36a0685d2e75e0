"""Updates by zerorng's own kernels: which classes and options they cover, and the state that they work on."""

from __future__ import annotations

import itertools
import operator
from typing import Any, NamedTuple

import numpy as np
import torch

from zerorng import _ops
from zerorng._sharding.gradients import Gradients
from zerorng._sharding.members import Member
from zerorng._sharding.weights import Weights
from zerorng.comm._transport import Indices
from zerorng.optim._inner import State

Group = dict[str, Any]


_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class _Binding(NamedTuple):
    """Which parameters the kernel takes, and all that this was worked out from."""

    indices: list[int]
    names: list[tuple[str, ...] | None]  # Each group's moments; None if the kernel does not cover its options.
    contents: list[object]  # of `optimizer.state`
    tensors: list[torch.Tensor]  # those of `contents` that the kernel works on
    addresses: list[int]  # of `tensors`, which `.data = ...` and `share_memory_()` change
    taken: Indices
    group_of: list[int]  # for each of `taken`
    rest: list[int]

    def holds(self, state: State) -> bool:
        """Whether the program has left the state's objects as they were, and where they were."""
        now = _contents(state)
        is_same = len(now) == len(self.contents) and all(map(operator.is_, now, self.contents))
        return is_same and _addresses(self.tensors) == self.addresses


class Fused:
    """Works on the tensors in `optimizer.state`, which are torch's own, so a program may read or replace them."""

    def __init__(
        self, rule: _ops.Rule, members: list[Member], weights: Weights, gradients: Gradients, whole: bool
    ) -> None:
        self._rule, self._members, self._weights, self._whole = rule, members, weights, whole
        device = weights.params.device
        self._moments = tuple(_ops.TensorTable(0, device) for _ in range(rule.state_count))
        self._tables = _ops.UpdateTables(weights.params, gradients.slices, weights.masters, self._moments)
        self.grow()

    @torch.inference_mode(False)
    def grow(self) -> None:
        for table in self._moments:
            table.grow(len(self._members))
        # Each state's "step" is a view of one array, which counts them all in one operation.
        self._steps = np.zeros(len(self._members), dtype=np.float32)
        self._step_views = list(torch.from_numpy(self._steps).unbind())
        self._step_addresses = _addresses(self._step_views)
        self._binding: _Binding | None = None

    def forget(self) -> None:
        """Let go of state that is about to be replaced."""
        for table in self._moments:
            for index in range(len(self._members)):
                table.drop(index)
        self.grow()

    def prepare(
        self, indices: list[int], groups: list[Group], state: State, divisor: float, clip: float
    ) -> tuple[_ops.Update, list[int]]:
        """Count a step. Returns the update, not yet applied, and the parameters that the kernel can't take."""
        rule, bound = self._rule, self._binding
        names = [rule.state_keys(group) if rule.covers(group) else None for group in groups]
        if bound is None or bound.indices != indices or bound.names != names or not bound.holds(state):
            bound = self._binding = self._bind_all(indices, names, state)
        self._steps[bound.taken] += 1
        keys = list(zip(bound.group_of, self._steps[bound.taken].tolist(), strict=True))
        rows = {key: row for row, key in enumerate(dict.fromkeys(keys))}
        coefficients = np.array([rule.coefficients(groups[group], step) for group, step in rows], dtype=np.float64)
        row_of = np.full(len(self._members), -1, dtype=np.int64)
        row_of[bound.taken] = [rows[key] for key in keys]
        return _ops.Update(rule, self._tables, coefficients, row_of, _ops.Scale(divisor, clip)), bound.rest

    def _bind_all(self, indices: list[int], names: list[tuple[str, ...] | None], state: State) -> _Binding:
        members = self._members
        taken, rest, lacking = [], [], []
        for index in indices:
            member = members[index]
            moments = names[member.group]
            if moments is None or member.dtype not in _DTYPES:
                rest.append(index)
                continue
            taken.append(index)
            if moments and not self._bind(index, state.setdefault(member.param, {}), moments):
                lacking.append(index)
        self._weights.make_masters([index for index in taken if members[index].needs_master])
        self._make_moments(lacking, names, state)
        group_of = [members[index].group for index in taken]
        tensors = [state[members[index].param][name] for index in taken for name in names[members[index].group] or ()]
        if self._rule.counts_steps:
            tensors += [self._step_views[index] for index in taken]
        array = np.array(taken, dtype=np.int64)
        return _Binding(indices, names, _contents(state), tensors, _addresses(tensors), array, group_of, rest)

    def _bind(self, index: int, own: dict[str, Any], names: tuple[str, ...]) -> bool:
        """Point the tables at a parameter's state, and say whether it has all its moments."""
        if not self._rule.counts_steps:
            self._steps[index] = own.get(names[0]) is not None
        elif own.get("step") is not (view := self._step_views[index]) or view.data_ptr() != self._step_addresses[index]:
            view.data = view.clone()  # The program may have kept it, with the moments that it counted.
            self._steps[index] = float(own.get("step", 0))
            own["step"] = self._step_views[index] = torch.from_numpy(self._steps)[index]
        is_complete = True
        for name, table in zip(names, self._moments, strict=False):
            tensor = own.get(name)
            if tensor is None:
                is_complete = False
            elif tensor.data_ptr() != table.columns()[index, 0] or tensor is not table.tensors[index]:
                member = self._members[index]
                if tensor.shape != self._shape(member):
                    raise ValueError(
                        f"state[{name!r}] of {member.name} has shape {tuple(tensor.shape)}, but this rank holds a "
                        f"slice of shape {self._shape(member)}. To set whole tensors, use load_state_dict()."
                    )
                table.put(index, tensor.to(member.device, torch.float32).contiguous(), member.start)
                own[name] = table.tensors[index]
        return is_complete

    def _make_moments(self, indices: list[int], names_by_group: list[Any], state: State) -> None:
        """Give these parameters the moments that they lack."""
        wanted = [
            (index, member, name, table)
            for index in indices
            for member in [self._members[index]]
            for name, table in zip(names_by_group[member.group], self._moments, strict=False)
            if state[member.param].get(name) is None
        ]
        numels = [member.stop - member.start for _, member, _, _ in wanted]
        made = _ops.persistent_zeros(numels, torch.float32, self._weights.params.device)
        for (index, member, name, table), zeros in zip(wanted, made, strict=True):
            state[member.param][name] = moment = zeros.view(self._shape(member))
            table.put(index, moment, member.start)

    def _shape(self, member: Member) -> tuple[int, ...]:
        return tuple(member.shape) if self._whole else (member.stop - member.start,)


def _contents(state: State) -> list[object]:
    """Every key and value in the state, at both levels."""
    flatten = itertools.chain.from_iterable
    owns = [own for own in state.values() if isinstance(own, dict)]  # torch lets a program keep other values there.
    return [*state, *owns, *flatten(owns), *flatten(map(operator.methodcaller("values"), owns))]


def _addresses(tensors: list[torch.Tensor]) -> list[int]:
    return list(map(torch.Tensor.data_ptr, tensors))
