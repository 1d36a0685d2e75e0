"""What a sharded optimizer is made of, and how it ends."""

from __future__ import annotations

import contextlib
import sys
import time
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from zerorng._compat.tensors import zero_gradient
from zerorng._engine.engine import Engine
from zerorng._engine.hooks import GradHooks
from zerorng._engine.registry import live_engines
from zerorng._errors import PeerError, RankMismatchError
from zerorng._grads.comms import Comms, Topology
from zerorng._grads.lifecycle import Lifecycle, Status
from zerorng._grads.sharded_grads import ShardedGrads
from zerorng._protocol.requests import Barrier, Quit
from zerorng.comm._control.channel import Channel, Withdrawn
from zerorng.comm._devices import is_capturing
from zerorng.comm._state_server import StateServer, is_serving
from zerorng.comm._transports.process_group import ProcessGroupTransport
from zerorng.optim import _param_groups
from zerorng.optim._device_scale import Scales
from zerorng.optim._gather import ParamGather
from zerorng.optim._model import Model
from zerorng.optim._options import Options
from zerorng.optim._param_groups import Group
from zerorng.optim._replica import Replica
from zerorng.optim._report import StepHistory
from zerorng.optim._state import ShardedState
from zerorng.optim._updaters.base import Updater
from zerorng.optim._updaters.foreign import ClassUpdater
from zerorng.optim._watch import Watch

_CLOSE = Quit.call
_GRACE_S = 10.0  # How long a rank that has raised waits for those that hold the rest of its model.
_CLOSED = "This optimizer has been closed. Build a new one."
runtimes: weakref.WeakSet[Runtime] = weakref.WeakSet()
dropped_models: deque[Model] = deque(maxlen=8)  # Those of optimizers that were garbage-collected while they trained.


@dataclass(frozen=True)
class Config:
    """What was settled when an optimizer was built."""

    class_name: str
    options: Options
    topology: Topology
    chunk_bytes: int
    transport_reason: str


@dataclass(frozen=True)
class Parts:
    """The objects that do an optimizer's work. Closing it drops them, and with them their memory."""

    engine: Engine
    comms: Comms
    hooks: GradHooks
    grads: ShardedGrads
    gather: ParamGather
    torch_updater: ClassUpdater  # It also knows the class's defaults.
    updater: Updater
    scales: Scales
    server: StateServer
    replica: Replica
    watch: Watch


@dataclass(eq=False)
class Runtime:
    """Everything behind one `ShardedOptimizer`, which holds nothing itself: frameworks put proxies in front of that."""

    config: Config
    param_groups: list[Group]
    state: ShardedState
    lifecycle: Lifecycle
    _parts: Parts | None
    history: StepHistory = field(default_factory=StepHistory)
    _may_resume: bool = False

    def __post_init__(self) -> None:
        runtimes.add(self)

    def parts(self, at_worst: Status = Status.ACTIVE) -> Parts:
        """The parts, for a use that the optimizer's status must allow."""
        self.lifecycle.require(at_worst)
        if self._parts is None:
            raise RuntimeError(_CLOSED)
        return self._parts

    def set_param_groups(self, groups: list[Group]) -> None:
        self.param_groups = groups

    def hyperparameters(self) -> dict[str, dict[str, Any]]:
        return _param_groups.hyperparameters(self.param_groups, self.parts(Status.BROKEN).torch_updater.compared_keys)

    def detach(self, reason: str) -> None:
        """Let go of the parameters without waiting. The state can still be saved."""
        if self._parts is not None:
            self._parts.engine.detach(self._parts.grads, reason)

    @property
    def is_paused(self) -> bool:
        """Whether it is detached only until it is next used. `_pause.py` has the rest."""
        return self._may_resume and self.lifecycle.status is Status.DETACHED

    def pause(self, reason: str) -> None:
        self.detach(reason)
        self._may_resume = True

    def resume(self, parts: Parts) -> None:
        self._parts, self._may_resume = parts, False
        self.lifecycle.reactivate()

    def leave_device(self, reason: str) -> None:
        """As `detach`, and give up the accelerator's memory. The state goes to the host, where it can still be saved.

        It drops the gradient, so no peer may be about to read that.
        """
        self.detach(reason)
        if (parts := self._parts) is None or parts.comms.device.type == "cpu":
            return
        if self.lifecycle.status is Status.DETACHED and not parts.comms.data.endpoint.failed:
            self.state.move_to_host()
        parts.updater.reset()
        parts.gather.free()
        parts.grads.pending.clear()
        parts.grads.shards.free()
        if isinstance(transport := parts.comms.transport, ProcessGroupTransport):
            transport.free()

    def finalize(self) -> None:
        """For the garbage collector, so it waits for nothing. The state stays until the peers have let go too."""
        if self._parts is not None and self.lifecycle.status is Status.ACTIVE and self._parts.comms.data.size > 1:
            dropped_models.extend([model] if (model := self._parts.replica.model).members else [])
        zeroed = [] if self._parts is None else self._parts.grads.zeroed()
        self.detach(_CLOSED)
        for tensor in zeroed:  # The next optimizer steps these even if no backward pass reaches them.
            tensor.grad = zero_gradient(tensor)
        if self._parts is not None:
            self._parts.gather.abandon()
            self._parts.server.release(self._parts.grads.optimizer_id)

    def free_cleared(self) -> None:
        if (
            self._parts is not None
            and self.lifecycle.status is Status.ACTIVE
            and not is_capturing(self._parts.comms.device)
        ):
            self._parts.engine.free_cleared()

    def note_clear_after(self, error: BaseException) -> None:
        if self._parts is not None:
            self._parts.engine.coordinator.note_mishap(f"zero_grad() was called after {error!r}", is_exact=True)

    def close(self) -> None:
        """Wait until no peer can want this rank's state, then release everything.

        In an `except` or `finally` block it never raises in place of the error that is being handled.
        """
        if (parts := self._parts) is None:
            return
        if (error := sys.exc_info()[1]) is not None:
            with contextlib.suppress(PeerError):
                parts.gather.finish()
            parts.engine.quit(parts.grads, error)
        else:
            parts.gather.finish()  # If that fails, the weights are a mix, which the program must hear.
            with contextlib.suppress(PeerError):
                parts.engine.barrier(Barrier(_CLOSE), parts.comms.data)
                parts.grads.loose.resolve_doubts()
                self.history.catch_up()
        self.detach(_CLOSED)
        self.lifecycle.advance(Status.CLOSED, _CLOSED)
        self._parts = None
        parts.server.stop_serving(parts.grads.optimizer_id)
        self.state.clear()
        channels = filter(None, [parts.comms.tensor, parts.comms.model, parts.comms.data])
        for channel in {channel.endpoint: channel for channel in channels}.values():
            if _is_unused(channel, error):
                channel.endpoint.close()


def _is_unused(channel: Channel, error: BaseException | None) -> bool:
    """Whether no rank has any more use for a channel. Collective."""
    deadline = time.monotonic() + _GRACE_S
    gives_up = None if error is None else lambda: time.monotonic() > deadline
    try:
        return bool(channel.reduce(not live_engines() and not is_serving(channel.endpoint), all, _CLOSE, "", gives_up))
    except PeerError:
        return True
    except (RankMismatchError, Withdrawn):
        if error is None:
            raise
        channel.endpoint.abort("its program", error)
        return True
