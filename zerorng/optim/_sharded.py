"""The optimizer as programs see it."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, Literal, NoReturn

import torch
import torch.distributed as dist
from torch.optim.optimizer import ParamsT

from zerorng._compat.compiler import outside_compiler
from zerorng._compat.interrupts import undisturbed
from zerorng._compat.optimizers import state_dict_hooks
from zerorng._grads.lifecycle import Status
from zerorng._protocol.requests import Read
from zerorng.optim import _build, _closures, _full_state, _members, _resizing, _state_dict, _step
from zerorng.optim._foreign.choice import Origin
from zerorng.optim._pause import is_superseded, resume, take_turns
from zerorng.optim._report import StepReport
from zerorng.optim._runtime import Parts, Runtime
from zerorng.optim._sharing import keeper_of, read_norms


class ShardedOptimizer(torch.optim.Optimizer):
    """An optimizer that runs `optimizer_class` with its gradients and state spread over the replicas (ZeRO-2).

    Every rank builds one on its own copy of the model, with no DDP. Keywords other than the ones below go to
    `optimizer_class`.

    Args:
        model: The module that DDP would have wrapped, or a list of them. Its frozen parameters and buffers are then
            copied from the first replica, its buffers are kept equal, and gradients that no zerorng optimizer holds
            are averaged. An empty list says that replicas need share nothing but this optimizer's parameters.
        broadcast_buffers: As in DDP: False leaves each replica of `model` its own buffers.
        max_chunk_bytes: A hard limit on the tensor of one collective: an int, or a string such as "16MiB".
        max_grad_norm: Clip the gradient to this 2-norm, taken over all ranks, inside `step()`.
        seed: Seed the random streams here, in a script that never calls `zerorng.init`.
        process_group: The ranks that hold the same parameters. By default the layout's replicas, or the world.
        nonfinite: On inf or NaN gradients all ranks "skip" the step and warn, or all "raise".
        partition: How the state is divided: "elements", "tensors" or "none". By default, as finely as is right.
        transport: "auto", "shared_memory", "sockets" or "process_group".
        timeout: The longest wait for a peer, in seconds or as a timedelta. By default the process group's.
        check_every: Compare the replicas' weights at every so many steps, and raise if they have drifted.
        overlap_gather: `step()` returns before the parameters have arrived, and each one's next use waits for it. It
            needs `model`, and changes no bit.
        state_bits: 16 or 8: the bits of each moment's element, for Adam, AdamW and SGD. A group may have its own.
        offload: Keep the gradient, the state and the masters in the host's memory, where the CPU updates them.
    """

    _zerorng: Runtime  # Under a name that no subclass is likely to use.

    def __init__(
        self,
        params: ParamsT,
        optimizer_class: type[torch.optim.Optimizer],
        *,
        model: torch.nn.Module | Sequence[torch.nn.Module] | None = None,
        broadcast_buffers: bool = True,
        max_chunk_bytes: int | str | None = None,
        max_grad_norm: float | None = None,
        seed: int | None = None,
        process_group: dist.ProcessGroup | None = None,
        nonfinite: Literal["skip", "raise"] = "skip",
        partition: Literal["elements", "tensors", "none"] | None = None,
        transport: Literal["auto", "shared_memory", "sockets", "process_group"] = "auto",
        timeout: float | timedelta | None = None,
        check_every: int | None = None,
        overlap_gather: bool = False,
        state_bits: Literal[32, 16, 8] = 32,
        offload: bool = False,
        **defaults: Any,
    ) -> None:
        options = dict(locals())  # The signature is the one list of them. The build reads those that it knows.
        # A bare Optimizer puts the groups in torch's normal form, and lends this one its tables of hooks.
        bare = torch.optim.Optimizer.__new__(torch.optim.Optimizer)

        def read_groups() -> list[dict[str, Any]]:
            torch.optim.Optimizer.__init__(bare, params, {})
            return bare.param_groups

        origin = optimizer_class if isinstance(optimizer_class, Origin) else Origin(optimizer_class, defaults)
        self._zerorng = _build.build(read_groups, origin, options)
        self.__setstate__({key: value for key, value in vars(bare).items() if key not in ("state", "param_groups")})
        self.defaults = dict(self._zerorng.parts().torch_updater.defaults)
        weakref.finalize(self, self._zerorng.finalize).atexit = False

    def __getattr__(self, name: str) -> Any:
        """The public attributes and methods of a class that is not torch's."""
        return _members.get(vars(self).get("_zerorng"), name, self)

    def __setattr__(self, name: str, value: Any) -> None:
        if not _members.set_if_its(vars(self).get("_zerorng"), name, value):
            super().__setattr__(name, value)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The real parameters and their hyperparameters, as in any optimizer."""
        return self._zerorng.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._zerorng.set_param_groups(groups)

    @property  # type: ignore[override]
    def state(self) -> dict[torch.Tensor, Any]:
        """This rank's slices of the state, by parameter. `full_state()` and `state_dict()` have the whole."""
        return self._zerorng.state.show()

    @state.setter
    def state(self, state: dict[torch.Tensor, Any]) -> None:
        given, entries = dict(state), self._zerorng.state.show()
        entries.clear()
        entries.update(given)

    @property
    def last_step(self) -> StepReport | None:
        """What the last `step()` did; None before the first. On an accelerator, reading it waits for that step."""
        return self._zerorng.history.last

    @property
    def max_chunk_bytes(self) -> int:
        """The limit in force."""
        return self._zerorng.config.chunk_bytes

    @property
    def partition(self) -> str:
        """The partition in use: "elements", "tensors" or "none"."""
        return self._zerorng.state.format.partition

    @property
    def transport(self) -> str:
        """The transport in use: "shared_memory", "sockets", "process_group", or "none" with one replica."""
        return self._zerorng.parts(Status.DETACHED).comms.transport.name

    @outside_compiler
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. Every rank must call it."""
        runtime, loss = _resizing.follow(take_turns(resume(self._zerorng), has_closure=closure is not None)), None
        if closure is not None and _closures.wants_closure(runtime):
            loss = _closures.ClosureStep(runtime, closure).run()
        elif closure is not None:
            with torch.enable_grad():
                loss = closure()
        _step.step(runtime)
        return loss

    @outside_compiler
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradient. Every rank must do so between the same backward passes."""
        if (error := sys.exc_info()[1]) is not None:
            self._zerorng.note_clear_after(error)
        if not set_to_none:
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None
        self._zerorng.free_cleared()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, and copy its weights from the first replica. Every rank must call it."""
        resume(self._zerorng)
        append = functools.partial(super().add_param_group, param_group)
        if self._zerorng.config.topology.layout.world_size == 1:
            undisturbed(_build.add_group, self._zerorng, append)
        else:
            _build.add_group(self._zerorng, append)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Add up this rank's gradients locally, in FP32, and send them once, with the next backward or step.

        It saves traffic on slow links. It costs 4 bytes a parameter on every rank, and the rounding then depends
        on the number of replicas.
        """
        with _parts_to_read(self._zerorng).grads.no_sync():
            yield

    @outside_compiler
    def full_grad(self, param: torch.Tensor) -> torch.Tensor | None:
        """A copy of a parameter's whole averaged gradient, in FP32 or wider; None if it has none.

        One rank may ask alone: the others answer at their next backward or step.
        """
        engine, own = _parts_to_read(self._zerorng).engine, self._zerorng.state.find(param)
        if (keeper := keeper_of(param, engine)) is None:
            raise RuntimeError(self._zerorng.lifecycle.reason)
        gradient = keeper.engine.read(keeper.grads, Read(keeper.grads.optimizer_id, keeper.param.index))
        keeper.grads.slots.widen(keeper.param.index)
        return None if gradient is None else own.as_param(gradient)

    @outside_compiler
    def grad_norms(self, norm_type: float = 2.0) -> dict[str | int, float]:
        """The norm of every gradient there is, by the parameter's name, or else its number in `state_dict()`.

        One rank may ask alone, as for `full_grad`.
        """
        engine = _parts_to_read(self._zerorng).engine
        norms = read_norms(self._zerorng.state.params, engine, float(norm_type))
        names = [name for group in self.param_groups for name in group.get("param_names", ())]
        return {names[index] if names else index: norm for index, norm in norms.items()}

    def full_state(self, param: torch.Tensor) -> contextlib.AbstractContextManager[dict[str, Any]]:
        """A `with` block that gets one parameter's whole state, as plain torch has it. Every rank must enter it.

        What the block writes, adds or deletes is kept at its end, and must be the same on all ranks. If it is not, or
        if the block raises on any rank, all raise and nothing is kept.
        """
        return _full_state.full_state(_resizing.follow(self._zerorng), param)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole state, on the CPU, which plain `torch.optim` loads. Any ranks may call it, or all."""
        for hook in state_dict_hooks(self, "state_dict_pre"):
            hook(self)
        state_dict = _state_dict.gather(self._zerorng)
        for hook in state_dict_hooks(self, "state_dict_post"):
            state_dict = hook(self, state_dict) or state_dict
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict()` or a plain optimizer gave, at any number of ranks. Every rank must call it."""
        state_dict = dict(state_dict) if isinstance(state_dict, dict) else state_dict
        for hook in state_dict_hooks(self, "load_state_dict_pre"):
            state_dict = hook(self, state_dict) or state_dict
        _state_dict.load(_resizing.follow(self._zerorng), state_dict)
        for hook in state_dict_hooks(self, "load_state_dict_post"):
            hook(self)

    def consolidate_state_dict(self, to: int = 0) -> None:
        """For code written for ZeroRedundancyOptimizer. `state_dict()` needs no preparation, on any rank `to`."""
        self._zerorng.lifecycle.require(Status.DETACHED)

    def close(self) -> None:
        """Release the hooks, the state, and the channels if no other optimizer uses them. Every rank must call it."""
        self._zerorng.close()

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "A zerorng optimizer can't be copied or pickled: it holds one rank's slices, and connections to the "
            "other ranks. Save optimizer.state_dict(), and load that into a new optimizer."
        )


def _parts_to_read(runtime: Runtime) -> Parts:
    """An optimizer's parts, if its parameters' gradients can be reached, in itself or in newer optimizers."""
    return resume(runtime).parts(Status.DETACHED if is_superseded(runtime) else Status.ACTIVE)
