"""An optimizer of the user's class, and the lending of a rank's weights, gradients and state to it."""

import contextlib
import enum
import io
import pickle
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from zerorng._compat.optimizers import is_hook_table
from zerorng._compat.tensors import any_grad_dtype, assign_grad, is_dtensor, local_tensor
from zerorng.optim._param_groups import Group

Maker = Callable[[list[Group]], Optimizer]  # It builds an optimizer like the user's, on other parameters.
_TABLES = ("defaults", "state", "param_groups")
_COPIED_NUMEL = 2**16


class Loan(NamedTuple):
    """What a parameter's `.data` and `.grad` are while the class runs."""

    data: torch.Tensor
    grad: torch.Tensor | None = None


class Others(enum.Enum):
    """How the class sees the parameters for which there is no loan."""

    AS_THEY_ARE = enum.auto()  # All gradients are then left as they are, too.
    WITHOUT_GRADIENT = enum.auto()
    HIDDEN = enum.auto()  # They are left out of its groups, for a class that can't pass over them.


class Instance:
    """An optimizer of the user's class, which holds the real parameters.

    So it finds their attributes, and whatever it has noted under their ids. For the length of a call, their `.data` and
    `.grad` are this rank's parts. Only a DTensor, whose data can't be exchanged, has a stand-in.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._stand_ins: dict[torch.Tensor, torch.Tensor] = {}

    @contextlib.contextmanager
    def lent(
        self, groups: list[Group], entries: dict[Any, Any], loans: dict[torch.Tensor, Loan], others: Others
    ) -> Iterator[None]:
        """Let the class work on these. Afterwards `groups` and `entries` hold what it has left.

        The loans' tensors do too, even if it has replaced a parameter's `.data` where most classes write to it.
        """
        optimizer, listed = self.optimizer, [group["params"] for group in groups]
        handles = {param: self._handle(param) for params in listed for param in params}
        with contextlib.ExitStack() as undo:
            for param, handle in handles.items():
                if param in loans:
                    undo.enter_context(_lending(handle, loans[param], keeps_grad=others is Others.AS_THEY_ARE))
                elif others is not Others.AS_THEY_ARE and handle.grad is not None:
                    undo.callback(assign_grad, handle, handle.grad)
                    handle.grad = None
            optimizer.param_groups[:] = groups
            state = {handles.get(key, key): value for key, value in entries.items()}
            optimizer.state.clear()
            optimizer.state.update(state)
            try:
                for group, params in zip(groups, listed, strict=True):
                    group["params"] = [handles[p] for p in params if p in loans or others is not Others.HIDDEN]
                yield
            finally:
                for each in (groups, optimizer.param_groups):  # Loading gives it new ones.
                    for group, params in zip(each, listed, strict=False):
                        group["params"] = params
                groups[:] = optimizer.param_groups[: len(groups)]
                real = {handle: param for param, handle in handles.items()}
                left = {real.get(key, key): value for key, value in optimizer.state.items()}
                optimizer.state.clear()
                for key in entries.keys() - left.keys():
                    del entries[key]
                entries.update(left)

    def is_cleared(self, param: torch.Tensor) -> bool:
        """Whether the gradient that the class sees is None, or all zeros."""
        return (grad := self._handle(param).grad) is None or not grad.any()

    def _handle(self, param: torch.Tensor) -> torch.Tensor:
        if not is_dtensor(param):
            return param
        if param not in self._stand_ins:
            self._stand_ins[param] = torch.nn.Parameter(local_tensor(param).detach(), param.requires_grad)
        vars(self._stand_ins[param]).update(attributes_of(param))
        return self._stand_ins[param]


@contextlib.contextmanager
def _lending(param: torch.Tensor, loan: Loan, *, keeps_grad: bool) -> Iterator[None]:
    data, grad = param.data, param.grad
    try:
        param.data = loan.data
        if keeps_grad:
            yield
            return
        param.grad = None
        with any_grad_dtype(param):
            try:
                param.grad = loan.grad
                yield
            finally:
                param.grad = None
    finally:
        result = param.data
        param.data = data
        if not keeps_grad:
            assign_grad(param, grad)
        if result.data_ptr() != loan.data.data_ptr():
            loan.data.copy_(result.reshape(loan.data.shape))


def attributes_of(param: torch.Tensor) -> dict[str, Any]:
    """What the program has set on a parameter."""
    return {name: value for name, value in vars(param).items() if name not in ("_local_tensor", "_spec")}


def settings_of(optimizer: Optimizer) -> dict[str, Any]:
    """What a class keeps in attributes of its own."""
    own = vars(optimizer).items()
    return {name: value for name, value in own if name not in (*_TABLES, "step") and not is_hook_table(name)}


def refers_to(value: Any, ids: set[int], depth: int = 4) -> bool:
    """Whether a value holds one of these parameters or its id, or a module or an optimizer, which may."""
    if isinstance(value, dict | list | tuple | set | frozenset):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return depth > 0 and any(refers_to(item, ids, depth - 1) for item in items)
    return isinstance(value, torch.nn.Module | Optimizer) or (value if type(value) is int else id(value)) in ids


def copier_of(optimizer: Optimizer) -> Maker:
    """A maker of copies of an optimizer as it is now, with no state. Its attributes must not refer to parameters."""
    kind, shared, file = type(optimizer), [], io.BytesIO()

    class Pickler(pickle.Pickler):
        """It leaves out what is large, or can't be pickled, and which copies may share."""

        def persistent_id(self, value: Any) -> int | None:
            is_large = isinstance(value, torch.Tensor) and value.numel() > _COPIED_NUMEL
            if is_large or isinstance(value, torch.nn.Module | torch.nn.Parameter | type | types.FunctionType):
                shared.append(value)
                return len(shared) - 1
            return None

    class Unpickler(pickle.Unpickler):
        """It puts that back."""

        def persistent_load(self, number: int) -> Any:
            return shared[number]

    Pickler(file).dump((settings_of(optimizer), optimizer.defaults))

    def make(groups: list[Group]) -> Optimizer:
        settings, defaults = Unpickler(io.BytesIO(file.getvalue())).load()
        made = object.__new__(kind)
        vars(made).update(settings)
        Optimizer.__init__(made, groups, defaults)
        return made

    return make
