"""One of torch's optimizer classes, run on this rank's shards."""

import math
from collections.abc import Callable
from typing import Any

import torch

from zerorng._compat.optimizers import bare_step, make_first_state, step_without_hooks
from zerorng._grads.params import ParamTable, ShardedParam, as_real
from zerorng.optim._param_groups import Group
from zerorng.optim._state import Entries
from zerorng.optim._state_format import StateFormat
from zerorng.optim._updaters.base import Operands


class TorchUpdater:
    """The updater for all that has no fused kernel: an instance of torch's class, which sees only shards.

    It has a stand-in for each parameter, which points at the shard, or at its master, for the length of a step.
    """

    def __init__(self, optimizer_class: type, defaults: Group, format: StateFormat) -> None:
        self._class, self._given, self.format = optimizer_class, defaults, format
        self._optimizer: Any = None
        self._stand_ins: list[torch.Tensor] = []
        # A prepared step: whose stand-ins point at shards, the class's step until it is called, and where results go.
        self._lent: list[ShardedParam] = []
        self._due: list[Callable[[], object]] = []
        self._operands: Operands | None = None

    @property
    def defaults(self) -> dict[str, Any]:
        return self._optimizer.defaults

    @property
    def compared_keys(self) -> list[str]:
        """What must be equal in all replicas' groups."""
        return list(self.defaults)

    def add(self, groups: list[Group], new: ParamTable) -> Entries:
        """Take on groups, fill in their defaults, and return any state that the class makes right away."""
        stand_ins = [self._stand_in(param) for param in new]
        remaining = iter(stand_ins)
        inner_groups = [_values(group) | {"params": [next(remaining) for _ in group["params"]]} for group in groups]
        if self._optimizer is None:
            self._optimizer = self._class(inner_groups, **self._given)
        else:
            for inner_group in inner_groups:
                self._optimizer.add_param_group(inner_group)
        for group, inner_group in zip(groups, self._optimizer.param_groups[-len(groups) :], strict=True):
            group.update(_values(inner_group))
        self._stand_ins += stand_ins
        made = [self._optimizer.state.pop(stand_in, None) for stand_in in stand_ins]
        return {param.tensor: own for param, own in zip(new, made, strict=True) if own and param.holds_state}

    def truncate(self, groups: int, params: int) -> None:
        """Undo `add`, after some rank has refused the groups."""
        del self._optimizer.param_groups[groups:], self._stand_ins[params:]

    def replace_params(self, params: ParamTable) -> None:
        """Take the same parameters in new shapes."""
        for param, stand_in in zip(params, self._stand_ins, strict=True):
            stand_in.data = self._stand_in(param).data

    def prepare(self, operands: Operands) -> None:
        """Point the stand-ins at the shards. `commit` makes the whole update."""
        params, groups, weights, grads, state, scale, grads_are_copies = operands
        if not params:
            return
        _, divisor, clip, _ = scale.resolve()
        for group, inner_group in zip(groups, self._optimizer.param_groups, strict=True):
            inner_group.update(_values(group))
        divide = torch.Tensor.div_ if grads_are_copies else torch.Tensor.div
        state.make_masters(params, weights)
        self._lent = params
        for param in params:
            stand_in, values = self._stand_ins[param.index], param.own_elements(weights[param.index])
            if param.needs_master:
                values = refresh_master(state.masters[param.index], values)
            stand_in.data = param.typed(values).view(stand_in.shape)
            stand_in.grad = param.typed(divide(grads[param.index], divisor).mul_(clip)).view(stand_in.shape)
            own = self._optimizer.state[stand_in] = state.entry_for_class(param)
            make_first_state(self._optimizer, groups[param.group_index], stand_in)
            if groups[param.group_index].get("fused") and isinstance(own.get("step"), torch.Tensor):
                own["step"] = own["step"].to(param.device)
        self._due, self._operands = [bare_step(self._optimizer)], operands

    def commit(self) -> None:
        """If the class's own step raises, what it has updated stays updated, as in plain torch."""
        if self._due:
            self._due.pop()()
        if self._operands is not None:
            self._take_results(self._operands)
        self.reset()

    def reset(self) -> None:
        self._due, self._operands = [], None
        for param in self._lent:
            stand_in = self._stand_ins[param.index]
            self._optimizer.state.pop(stand_in, None)
            stand_in.grad, stand_in.data = None, self._stand_in(param).data
        self._lent = []

    def _take_results(self, operands: Operands) -> None:
        state, weights = operands.state, operands.weights
        for param in operands.params:
            stand_in = self._stand_ins[param.index]
            state.set_entry(param, self._optimizer.state[stand_in])
            result, masters = as_real(stand_in.data), [state.masters[param.index]] if param.needs_master else []
            for target in [param.own_elements(weights[param.index]), *masters]:
                if target.data_ptr() != result.data_ptr():  # Some classes replace `.data`, where most write to it.
                    target.copy_(result.reshape(-1))

    def blank_state(self, param: ShardedParam, group: Group) -> dict[str, Any]:
        """All zeros, in the shape that a whole parameter's state takes after its first step."""
        return blank_state(lambda groups: self._class(groups, **self._given), param, group)

    def _stand_in(self, param: ShardedParam) -> torch.Tensor:
        """A tensor of the shard's shape that takes no memory."""
        shape = self.format.shape(param)
        dtype = param.dtype if param.dtype.is_complex else param.sum_dtype
        # State made "like" a single element would keep its stride of 0.
        zeros = torch.zeros(shape if math.prod(shape) <= 1 else (), dtype=dtype, device=param.device)
        return zeros.expand(shape).detach().requires_grad_()


def refresh_master(master: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Take in what was written to the 16-bit parameter, as the fused kernels do."""
    unchanged = master.to(values.dtype).view(torch.int16) == values.view(torch.int16)
    return torch.where(unchanged, master, values.float(), out=master)


def blank_state(
    make: Callable[[list[Group]], torch.optim.Optimizer], param: ShardedParam, group: Group
) -> dict[str, Any]:
    dtype = torch.float32 if param.needs_master else param.dtype
    whole = torch.zeros(param.shape, dtype=dtype, device="cpu", requires_grad=True)
    whole.grad = torch.zeros_like(whole)
    optimizer = make([_values(group) | {"params": [whole]}])
    step_without_hooks(optimizer)
    made = optimizer.state[whole]
    return {key: value.zero_() if isinstance(value, torch.Tensor) else 0 for key, value in made.items()}


def _values(group: Group) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}
