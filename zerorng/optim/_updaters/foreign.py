"""A class that zerorng does not know, run on this rank's part of the real parameters."""

import contextlib
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from zerorng import _ops
from zerorng._compat.optimizers import step_without_hooks
from zerorng._compat.tensors import local_tensor
from zerorng._grads.params import ParamTable, ShardedParam, as_real
from zerorng._messages import warn_once
from zerorng.comm._control.channel import Channel
from zerorng.optim import _packing
from zerorng.optim._foreign.choice import Choice
from zerorng.optim._foreign.draws import drawing_as_first
from zerorng.optim._foreign.instance import Instance, Loan, Others, attributes_of
from zerorng.optim._foreign.probe import names_in
from zerorng.optim._foreign.sample import outline
from zerorng.optim._foreign.trial import load_keeping_integers
from zerorng.optim._options import ELEMENTS, NONE
from zerorng.optim._param_groups import Group, numbered
from zerorng.optim._state import Entries, ShardedState
from zerorng.optim._state_format import MASTER, StateFormat
from zerorng.optim._updaters.base import Operands
from zerorng.optim._updaters.torch_updater import TorchUpdater, blank_state, refresh_master


class ForeignUpdater:
    """The updater for a class that is not torch's. It is used as `TorchUpdater` is, and runs the class's methods.

    The class's optimizer shares the program's groups, so what it counts in them is seen, and saved.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, choice: Choice, data: Channel) -> None:
        self._choice, self._data, self._instance = choice, data, Instance(optimizer)
        self.optimizer, self.partition = optimizer, choice.finding.partition
        is_whole, packages = self.partition != ELEMENTS, _packing.packages_of(type(optimizer))
        scalars, keys = choice.finding.scalars, choice.finding.keys
        self.format = StateFormat(is_whole, scalars, keys=keys, everywhere=self.partition == NONE, packages=packages)
        self._params: ParamTable = ()
        self.added_keys: set[str] = set()  # Those that the class's steps have put in its groups.
        self._confirmed: set[str] = set()  # The outlines of groups for which the partition is right.
        self._attributes: list[str] | None = None  # Those of the parameters, until the first step.
        self._operands: Operands | None = None
        self._has_stepped = False  # ahead of the usual step
        self._left: dict[torch.Tensor, Any] = {}  # The entries that stay in the class's `state` between calls.
        self.early_calls: Counter[str] = Counter()  # of the class's own methods, before any step

    @property
    def defaults(self) -> dict[str, Any]:
        return self.optimizer.defaults

    @property
    def compared_keys(self) -> list[str]:
        """What must be equal in all replicas' groups. A rank's count that strayed from the others' would show here."""
        return [*self.defaults, *(() if self.partition == NONE else sorted(self.added_keys))]

    def add(self, groups: list[Group], new: ParamTable) -> Entries:
        """Take on groups. The first are the class's own already."""
        if self._params:
            for group in groups:
                self.optimizer.add_param_group(group)
            self._choice.confirm(groups)
        self._params += new
        self._confirmed.update(map(self._outline, groups))
        self._attributes = self._outline_attributes()
        return {}

    def truncate(self, groups: int, params: int) -> None:
        """Undo `add`, after some rank has refused the groups."""
        del self.optimizer.param_groups[groups:]
        self._params = self._params[:params]

    def replace_params(self, params: ParamTable) -> None:
        """Take the same parameters in new shapes, for which the first step confirms the partition."""
        self._params, self._attributes = params, []

    def take_state(
        self, new: ParamTable, sharded: ShardedState, broadcast: Callable[[list[torch.Tensor]], None]
    ) -> Entries:
        """This rank's part of the state that the optimizer came with. The class may have made it from the weights."""
        state = self.optimizer.state
        found = {param: state.pop(param.tensor) for param in new if param.tensor in state}
        tensors = [leaf for leaf in _packing.leaves(list(found.values())) if type(leaf) is torch.Tensor]
        tensors = [each for each in tensors if each.device == new[0].device and each.layout == torch.strided]
        if len(self._data.distinct([(str(each.dtype), each.numel()) for each in tensors], "the first state")) == 1:
            broadcast(tensors)
        own = {param.tensor: self._own_part(param, entry) for param, entry in found.items() if param.holds_state}
        sharded.entries.update(state)  # What belongs to no parameter.
        return {key: entry for key, entry in own.items() if entry}

    def _own_part(self, param: ShardedParam, entry: Any) -> Any:
        def widen(tensor: torch.Tensor) -> torch.Tensor:
            local = local_tensor(tensor)
            return local.float() if param.needs_master and local.dtype == param.dtype else local

        entry = _packing.map_tensors(entry, widen)
        for key, value in list(entry.items()) if isinstance(entry, dict) else ():
            if key == MASTER:
                del entry[key]
            elif self.format.is_sharded(key, value):
                entry[key] = value.detach().reshape(-1)[slice(*param.element_range())].clone()
        return entry

    def problem(self, groups: list[Group]) -> str | None:
        """What to tell the user, if options or attributes have changed so that the partition is wrong."""
        outlines, attributes = set(map(self._outline, groups)), self._attributes
        if outlines - self._confirmed or (attributes is not None and attributes != self._outline_attributes()):
            try:
                self._choice.confirm(groups)
            except ValueError as error:
                return str(error)
            self._confirmed |= outlines
        self._attributes = None
        return None

    def _outline(self, group: Group) -> str:
        ignored = {"params", "param_names", *self._choice.finding.written, *self.added_keys}
        return outline({key: value for key, value in group.items() if key not in ignored})

    def _outline_attributes(self) -> list[str]:
        return [outline(attributes_of(param.tensor)) for param in self._params]

    def prepare(self, operands: Operands) -> None:
        """`commit` makes the whole update."""
        if operands.scale.resolve().culprit is None:
            operands.state.make_masters(operands.params, operands.weights)
            self._operands = operands

    def commit(self) -> None:
        """If the class's own step raises, what it has updated stays updated, as in plain torch."""
        operands, self._operands, finding = self._operands, None, self._choice.finding
        has_stepped, self._has_stepped = self._has_stepped, False
        if operands is None or has_stepped or not (operands.params or finding.idles):
            return
        params, groups, weights, grads, state, scale, grads_are_copies = operands
        _, divisor, clip, _ = scale.resolve()
        divide = torch.Tensor.div_ if grads_are_copies else torch.Tensor.div
        with contextlib.ExitStack() as stack:
            loans = {}
            for param in params:
                data = stack.enter_context(self._weights(param, weights[param.index], state))
                loans[param.tensor] = Loan(
                    data, param.typed(divide(grads[param.index], divisor).mul_(clip)).view_as(data)
                )
            if self.partition == NONE:
                loans |= self._lend_masters(
                    [param for param in self._params if param.tensor not in loans], state, stack
                )
                stack.enter_context(drawing_as_first(self._data))
            with self._lent(groups, state, loans, finding.others):
                step_without_hooks(self.optimizer)

    def reset(self) -> None:
        self._operands, self._has_stepped = None, False

    @property
    def uses_closure(self) -> bool:
        return self._choice.finding.uses_closure and len(inspect.signature(self.optimizer.step).parameters) > 0

    def step_with(self, closure: Callable[[], Any]) -> None:
        """Take the class's step inside `lent_whole`. The next `commit` then has nothing left to do."""
        step_without_hooks(self.optimizer, closure)
        self.note_step()

    def note_step(self) -> None:
        """The class has made the update of the step that follows."""
        self._has_stepped = True

    @contextlib.contextmanager
    def lent_whole(
        self, groups: list[Group], state: ShardedState, grads: dict[torch.Tensor, torch.Tensor]
    ) -> Iterator[None]:
        """Lend all parameters, with these gradients. One that the class clears stays cleared. Collective."""
        wide = [param for param in self._params if param.needs_master and param.tensor.requires_grad]
        weights = _ops.TensorTable(len(self._params), self._params[0].device)
        for param in wide:
            weights.put(param.index, local_tensor(param.tensor).detach().contiguous())
        state.make_masters(wide, weights)
        with contextlib.ExitStack() as stack:
            loans = {param.tensor: Loan(local_tensor(param.tensor).detach()) for param in self._params}
            loans |= self._lend_masters(self._params, state, stack)
            loans = {tensor: Loan(loan.data, grads.get(tensor)) for tensor, loan in loans.items()}
            with drawing_as_first(self._data), self._lent(groups, state, loans, Others.WITHOUT_GRADIENT):
                yield
                cleared = [tensor for tensor in grads if self._instance.is_cleared(tensor)]
        for tensor in cleared:
            tensor.grad = None

    @property
    def has_whole_state(self) -> bool:
        return self.partition == NONE or (self._data.size == 1 and self.format.whole_tensors)

    @contextlib.contextmanager
    def lent_as_it_is(self, groups: list[Group], state: ShardedState) -> Iterator[None]:
        """Lend the whole state and the masters, and leave the gradients as the program sees them."""
        with contextlib.ExitStack() as stack:
            masters = self._lend_masters(self._params, state, stack)
            with self._lent(groups, state, masters, Others.AS_THEY_ARE):
                yield

    def call(self, name: str, groups: list[Group], state: ShardedState, *args: Any, **kwargs: Any) -> Any:
        """Call one of the class's own methods on this rank alone, which has only a part of the state."""
        method, where = getattr(self.optimizer, name), f"{type(self.optimizer).__name__}.{name}()"
        cure = f'but under partition="{self.partition}" a rank has only its part of the state. Pass partition="none".'
        if "state" not in (names := names_in(type(self.optimizer), name)):
            with state.taken_back(), self._lent(groups, state, {}, Others.AS_THEY_ARE):
                return method(*args, **kwargs)
        if "grad" in names and any(param.tensor.grad is not None for param in self._params):
            raise RuntimeError(f"{where} works on the gradient and the state, {cure}")
        held = [param for param in self._params if param.holds_state]
        loans = {param.tensor: Loan(self._copy_of_part(param)) for param in held}
        counted = state.edits.as_one_edit(self._params, name)
        with state.taken_back(), self._lent(groups, state, loans, Others.HIDDEN), counted:
            result = method(*args, **kwargs)
        if not all(torch.equal(loans[param.tensor].data, self._copy_of_part(param)) for param in held):
            raise RuntimeError(f"{where} changes the weights, {cure}")
        if result is not None:
            warn_once(f"{where} answers from the state, {cure}")
        return result

    def state_dict(self, groups: list[Group], state: ShardedState) -> dict[str, Any]:
        """What the class's own method gives, under partition="none". The tensors are the live ones."""
        with self._lent(groups, state, {}, Others.AS_THEY_ARE):
            return dict(self.optimizer.state_dict())

    def finish_loading(self, groups: list[Group], state: ShardedState, extras: dict[str, Any]) -> None:
        """Pass the entries that have been loaded through the class's own `load_state_dict`, with the `extras`."""
        if self.partition == ELEMENTS:
            return
        entries = {
            param.index: entry
            for param in self._params
            if param.holds_state and (entry := state.entries.pop(param.tensor, None))
        }
        saved = extras | {"state": entries | extras.get("state", {}), "param_groups": numbered(groups)}
        # The class gives the state its parameters' dtype, and needs only to see that.
        wide = [param for param in self._params if param.needs_master and param.holds_state]
        loans = {param.tensor: Loan(torch.zeros((), device=param.device).float().expand(param.shape)) for param in wide}
        with self._lent(groups, state, loans, Others.AS_THEY_ARE):
            load_keeping_integers(self.optimizer, saved)

    def blank_state(self, param: ShardedParam, group: Group) -> dict[str, Any]:
        """All zeros, in the shape that a whole parameter's state takes after its first step."""
        return blank_state(self._choice.make, param, group)

    @contextlib.contextmanager
    def _lent(
        self, groups: list[Group], state: ShardedState, loans: dict[torch.Tensor, Loan], others: Others
    ) -> Iterator[None]:
        ours, keys = {param.tensor for param in self._params}, [set(group) for group in groups]
        held = [param for param in self._params if param.holds_state]
        for param in held if self.partition == NONE else ():
            if (entry := self.optimizer.state.get(param.tensor)) and entry is not self._left.get(param.tensor):
                state.set_entry(param, entry)
        own = {param.tensor: state.entry_for_class(param) for param in held if state.entries.get(param.tensor)}
        own |= (shared := {key: value for key, value in state.entries.items() if key not in ours})
        try:
            with self._instance.lent(groups, own, loans, others):
                yield
        finally:
            self.added_keys.update(*(group.keys() - known for group, known in zip(groups, keys, strict=True)))
            for param in held:
                state.set_entry(param, own.get(param.tensor, {}))
            for key in shared.keys() - own.keys():
                state.entries.pop(key)
            state.entries.update({key: value for key, value in own.items() if key not in ours})
            if self.partition == NONE:  # The program may step or save an optimizer inside, which shares this dict.
                self._left = {key: value for key, value in own.items() if key in ours and value}
                self.optimizer.state.update(self._left)

    def _lend_masters(
        self, params: list[ShardedParam] | ParamTable, state: ShardedState, stack: contextlib.ExitStack
    ) -> dict[torch.Tensor, Loan]:
        """Loans for the 16-bit parameters that are trained, which a class may change even without a gradient."""
        loans = {}
        for param in params:
            if param.needs_master and (param.tensor.requires_grad or state.masters.tensors[param.index] is not None):
                local = local_tensor(param.tensor).detach()
                whole = local.contiguous()
                if whole is not local:
                    stack.callback(local.copy_, whole)
                loans[param.tensor] = Loan(stack.enter_context(self._weights(param, whole, state)))
        return loans

    @contextlib.contextmanager
    def _weights(self, param: ShardedParam, whole: torch.Tensor, state: ShardedState) -> Iterator[torch.Tensor]:
        """This rank's part of a parameter's real, contiguous values, or else their master, which is then rounded."""
        values = wide = param.own_elements(whole)
        if param.needs_master:
            master = state.masters.tensors[param.index]
            wide = values.float() if master is None else refresh_master(master, values)
        try:
            yield param.typed(wide).view(self.format.shape(param))
        finally:
            if wide is not values:
                values.copy_(wide)

    def _copy_of_part(self, param: ShardedParam) -> torch.Tensor:
        values = param.own_elements(as_real(local_tensor(param.tensor).detach().contiguous()))
        return param.typed(values.to(param.sum_dtype, copy=True)).view(self.format.shape(param))


ClassUpdater = TorchUpdater | ForeignUpdater  # Those that run the optimizer's own class.
