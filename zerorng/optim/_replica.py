"""What DDP does for a model, apart from the gradients that a sharded optimizer averages."""

import functools
import weakref

import torch

from zerorng._compat.autograd import will_accumulate
from zerorng._compat.compiler import never_compile
from zerorng._compat.tensors import local_tensor
from zerorng._engine.engine import Engine
from zerorng._engine.loops import before_gradient
from zerorng._engine.registry import live_engines
from zerorng._grads.params import TRAINABLE_DTYPES
from zerorng._grads.sharded_grads import ShardedGrads
from zerorng.optim._buffers import copy_tensors, share_buffers, tell_of_lagging_buffers
from zerorng.optim._model import Model, Named


class Replica:
    """This rank's copy of an optimizer's model, which it keeps equal to the other replicas'. torch holds it weakly.

    Without `model=` it has no modules, and does nothing.
    """

    def __init__(self, engine: Engine, grads: ShardedGrads) -> None:
        self._engine, self._grads, self._comms = engine, grads, grads.comms
        self.model = Model()
        self._has_buffers = False  # Equal on all ranks.
        self._looks_left = 0  # for buffers: at once, and at the first step, since a forward pass may register some
        self._reductions_at_first_copy: int | None = None  # until the second

    def add(self, model: Model, *, copies: bool = True) -> None:
        """Take on modules that `describe` has shown to be alike on all ranks, and copy the first one's. Collective."""
        self.model = Model(self.model.members + model.members)
        if not self.model.members:
            return
        params, loose = self.model.parameters(), self._grads.loose
        self._looks_left = 2 if self._comms.data.size > 1 else 0
        if self._comms.data.size > 1 and copies:
            copy_tensors([tensor for _, tensor in sorted(unheld(params).items())], self._comms, 0)
            self._reductions_at_first_copy = None
            self._share_buffers()
            self._reductions_at_first_copy = self._engine.reductions
        # Another optimizer's parameters get a hook too, for the day it ends, and frozen ones for the day they thaw.
        new = {name: tensor for name, tensor in params.items() if self._may_be_loose(tensor)}
        never_compile(_before_accumulating)
        hooks = []
        for name, tensor in new.items():
            trainable, hook = tensor.requires_grad, functools.partial(_before_accumulating, weakref.ref(self), name)
            hooks.append(tensor.requires_grad_().register_hook(torch.utils.hooks.unserializable_hook(hook)))
            tensor.requires_grad_(trainable)
        loose.extend(new, hooks)

    def has_new_parameters(self) -> bool:
        """Whether its modules have gained any since they were added."""
        return any(map(self._may_be_loose, self.model.parameters().values()))

    def meet(self, *, has_joined: bool = False) -> None:
        """Make the replicas equal at a step, where all ranks are sure to come. Collective."""
        self._grads.loose.resolve_doubts()
        self._share_buffers(has_joined=has_joined)

    def _share_buffers(self, *, has_joined: bool = False) -> None:
        """Copy the buffers of the first replica that is still training. Collective.

        DDP does this before the next forward pass. That needs a hook, and hangs if one rank evaluates alone.
        """
        if self._looks_left and not self._has_buffers:
            self._looks_left -= 1
            self._has_buffers = self._comms.data.reduce(self.model.may_have_buffers(), any, "looking for buffers")
        before, self._reductions_at_first_copy = self._reductions_at_first_copy, None
        if self._has_buffers and before is not None and self._engine.reductions - before > 1:
            tell_of_lagging_buffers(self.model.buffers(), self._comms)
        if self._has_buffers:
            share_buffers(self.model.buffers(), self._comms, may_be_source=not has_joined)

    def catch_up_with(self, group_rank: int) -> None:
        """After a `join`, take what the rank that finished last has trained without the others. Collective."""
        if not self.model.members:
            return
        loose = self.averaged()
        is_source = group_rank == self._comms.data.group_rank
        trained = [name for name, tensor in loose.items() if tensor.requires_grad] if is_source else None
        names = self._comms.data.first(trained, "the end of zerorng.join()") or []
        copy_tensors([self._grads.loose.tensors[name] for name in names], self._comms, group_rank)
        self._grads.loose.copy_from(group_rank, loose)
        self._share_buffers(has_joined=not is_source)

    def averages(self, tensor: torch.Tensor) -> bool:
        """Whether this parameter's gradient falls to this object: of those that know it, the widest and oldest."""
        everyone = _all_grads()
        if any(grads.holds(tensor) for grads in everyone):
            return False
        knowing = [grads for grads in everyone if grads.loose.holds(tensor)]
        return max(knowing, key=lambda grads: grads.comms.data.size, default=None) is self._grads

    def averaged(self) -> Named:
        return {name: tensor for name, tensor in self._grads.loose.tensors.items() if self.averages(tensor)}

    def expect_gradient(self, name: str) -> None:
        """Have the gradient that autograd is about to accumulate averaged at the end of its backward pass."""
        tensor = self._grads.loose.tensors.get(name)
        if tensor is None or not self.averages(tensor) or not will_accumulate():
            return
        before_gradient(self._engine)
        if self._comms.data.size > 1 or self._engine.coordinator.progress.in_loop:
            self._engine.loose_gradient_coming(self._grads, name)

    def _may_be_loose(self, tensor: torch.Tensor) -> bool:
        """Whether it can have a gradient that these ranks share, and that this optimizer does not shard."""
        if not _has_values(tensor) or tensor.dtype not in TRAINABLE_DTYPES or tensor.is_inference():
            return False
        if self._grads.loose.holds(tensor):
            return False
        holders = [grads for grads in _all_grads() if grads.holds(tensor)]
        return all(grads is not self._grads and grads.comms.data.ranks == self._comms.data.ranks for grads in holders)


def describe(model: Model, own: list[torch.Tensor]) -> dict[str, str]:
    """What must be equal on all replicas in the part of a model that `own`, an optimizer's parameters, leaves."""
    facts, taken = {}, set(map(id, own))
    for name, tensor in sorted(unheld(model.parameters()).items()):
        if not _has_values(tensor):
            raise ValueError(f"The model's {name!r} has no values yet. Initialise the model, on its device, first.")
        if id(tensor) not in taken:
            facts[f"the model's {name!r}"] = (
                f"{tensor.dtype} {tuple(local_tensor(tensor).shape)} on {tensor.device.type}"
            )
    return facts


def unheld(params: Named) -> Named:
    """Those that no sharded optimizer trains."""
    everyone = _all_grads()
    return {name: tensor for name, tensor in params.items() if not any(grads.holds(tensor) for grads in everyone)}


def is_averaged(tensor: torch.Tensor) -> bool:
    """Whether this parameter is in some optimizer's model."""
    return any(grads.loose.holds(tensor) for grads in _all_grads())


def _has_values(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and not tensor.is_meta


def _all_grads() -> list[ShardedGrads]:
    return [grads for engine in live_engines() for grads in engine.grads]


def _before_accumulating(reference: weakref.ref[Replica], name: str, gradient: torch.Tensor | None) -> None:
    if gradient is not None and (replica := reference()) is not None:
        replica.expect_gradient(name)
