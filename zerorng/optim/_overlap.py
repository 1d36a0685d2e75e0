"""`overlap_gather=True`: gathering the parameters while the next forward pass runs."""

import contextlib
from collections.abc import Callable
from functools import partial

import torch

from zerorng import _ops
from zerorng._compat import guards, native_readers
from zerorng._compat.tensors import alias_count, is_surely_private, local_tensor
from zerorng._grads.comms import Comms
from zerorng._grads.params import ParamTable, ShardedParam, as_real
from zerorng._messages import warn
from zerorng._plan.chunks import Chunk
from zerorng._plan.stages import Stage, plan_stages
from zerorng.comm._background import Arrival, Background

_WHAT = "the gather of parameters"
_ALIASED = (
    "With overlap_gather=True, step() still waits for {} and all that the forward pass uses before it, because "
    "something else shares its memory: a view, an array, a file, or a kept `.data` or `state_dict()`. Keep the "
    "parameter itself or a clone in its place, or leave out overlap_gather."
)


class Overlap:
    """One optimizer's gather in the background, in stages, with a guard on each parameter until its stage is done."""

    def __init__(self, comms: Comms, table: _ops.TensorTable) -> None:
        self._comms, self._table = comms, table
        self._background = Background(comms.data, comms.device, comms.stream)
        self._plans = _ops.LaunchCache()
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._private: dict[int, int] = {}  # By parameter: an address at which its memory was seen to be torch's own.
        self._guarded: list[torch.Tensor] = []
        self._last: Arrival | None = None
        self._has_warned = False
        native_readers.install()

    def extend(self, new: ParamTable) -> None:
        for param in new:
            self._has_private_memory(param)

    def start(self, params: ParamTable, chunks: list[Chunk], update: _ops.Update | None, staged: list[int]) -> None:
        """Apply `update`, and return while the parameters arrive. For the `staged` ones the table has a copy."""
        stages, own = self._plans.get(tuple(chunks), partial(plan_stages, chunks, self._comms.data.group_rank))
        in_copies, ending = set(staged), [params[index] for stage in stages for index in stage.ending]
        aliased = [param for param in ending if self._is_aliased(param, is_staged=param.index in in_copies)]
        stand_ins = {param.index: self._stand_in(param) for param in ending}
        if update is not None and not update.is_on_host:  # One launch, which is planned once.
            update.apply(own)
            update = None
        waits: dict[int, Callable[[], None]] = {}
        for number, stage in enumerate(stages):
            if update is not None:  # Earlier stages travel meanwhile.
                update.apply(stage.own)
            targets = {index: local_tensor(params[index].tensor).data for index in in_copies.intersection(stage.ending)}
            self._last = self._background.begin(partial(self._gather, number, stage, targets), _WHAT)
            waits |= dict.fromkeys(stage.ending, partial(self._wait, self._last))
        self._guarded = [param.tensor for param in ending]
        for param in ending:
            guards.guard(param.tensor, stand_ins[param.index], waits[param.index])
        native_readers.look_out()
        guards.release(param.tensor for param in aliased)
        if aliased and not self._has_warned:
            self._has_warned = True
            warn(_ALIASED.format(aliased[-1].name))

    def finish(self) -> None:
        """Wait for all the parameters."""
        guards.release(self._guarded)
        self._guarded, self._last = [], None

    def abandon(self) -> None:
        """As `finish`, later. The garbage collector may call this, so it waits for nothing."""
        if self._last is not None:
            self._last.then(self.finish)

    def _gather(self, number: int, stage: Stage, targets: dict[int, torch.Tensor]) -> None:
        self._comms.transport.all_gather(stage.chunks, self._table, None, number).wait()
        for index, target in targets.items():
            as_real(target).copy_(self._table[index])

    def _wait(self, arrival: Arrival) -> None:
        """After a failure it raises that once. The weights are then a mix, as after a `step()` that has failed."""
        try:
            arrival.wait()
        except Exception:
            if self._last is not None:
                with contextlib.suppress(Exception):
                    self._last.wait()
            guards.drop(self._guarded)
            if not self._comms.data.endpoint.closed:  # Else the program has heard of it, and is starting anew.
                raise

    def _is_aliased(self, param: ShardedParam, *, is_staged: bool) -> bool:
        """Whether its memory can be read in some way that no guard covers. The table's own aliases don't count."""
        in_table = 0 if is_staged else 2 if param.dtype.is_complex else 1
        return alias_count(local_tensor(param.tensor)) > in_table or not self._has_private_memory(param)

    def _has_private_memory(self, param: ShardedParam) -> bool:
        local = local_tensor(param.tensor)
        if self._private.get(param.index) != local.data_ptr() and is_surely_private(local):
            self._private[param.index] = local.data_ptr()
        return self._private.get(param.index) == local.data_ptr()

    def _stand_in(self, param: ShardedParam) -> torch.Tensor:
        local, made = local_tensor(param.tensor), self._stand_ins.get(param.index)
        if made is None or made.shape != local.shape or made.stride() != local.stride():
            made = self._stand_ins[param.index] = guards.stand_in_for(local)
        return made
