"""Following weights that were resized through `.data` after the optimizer was built, and before its first gradient."""

import dataclasses
import weakref

from zerorng._compat.tensors import local_tensor
from zerorng._engine.hooks import GradHooks
from zerorng._grads.lifecycle import Status
from zerorng._grads.params import ParamTable, ShardedParam, real_numel
from zerorng._plan.partition import assign
from zerorng.comm._control.differences import all_or_none
from zerorng.optim import _pause, _validation
from zerorng.optim._runtime import Runtime, runtimes

_CALL, _CURE = "following a resized parameter", "Resize it in the same way on every rank."


def follow_at_first_gradient(runtime: Runtime) -> None:
    """Have the optimizer's first gradient look for resized weights. If a reduction has opened before it, they raise."""
    reference, engine = weakref.ref(runtime), runtime.parts().engine
    reductions = engine.reductions

    def look() -> GradHooks | None:
        if (own := reference()) is None:
            return None
        if engine.reductions != reductions:
            if resized := next(filter(_is_resized, own.state.params), None):
                raise RuntimeError(resized.change())
            return None
        active = [each for each in list(runtimes) if each.lifecycle.status is Status.ACTIVE]
        for each in sorted(active, key=lambda each: each.parts().grads.optimizer_id):
            if each.parts().engine is engine:
                follow(each)
        return own.parts().hooks

    runtime.parts().hooks.call_before_first_gradient(look)


def follow(runtime: Runtime) -> Runtime:
    """Cut the resized parameters anew, if the optimizer has not begun to train. Collective if there are any."""
    if runtime.history.steps or runtime.lifecycle.status is not Status.ACTIVE:
        return runtime
    parts, state = runtime.parts(), runtime.state
    resized = list(filter(_is_resized, state.params))
    if not resized or parts.grads.pending or parts.grads.shards.present.any():
        return runtime
    # This may be inside backward, where the engine takes no barrier. It has nothing to send, so it needs none.
    with all_or_none(lambda facts: parts.comms.data.require_equal(facts, _CALL, _CURE)) as facts:
        for param in resized:
            if state.entries.get(param.tensor) or state.masters.tensors[param.index] is not None:
                raise ValueError(f"{param.change()} It has state in its old shape already.")
        params = _cut_anew(runtime, resized)
        facts |= _validation.describe(params)
    _pause.pause(runtime, frees_gradient=False)
    for holder in (state, parts.gather, parts.torch_updater):
        holder.replace_params(params)
    hooks = GradHooks(parts.engine, parts.comms, runtime.lifecycle)
    _pause.attach(runtime, hooks).replica.add(parts.replica.model, copies=False)
    return runtime


def _is_resized(param: ShardedParam) -> bool:
    now = local_tensor(param.tensor)
    return now.shape != param.shape and now.dtype == param.dtype and now.device == param.device


def _cut_anew(runtime: Runtime, resized: list[ShardedParam]) -> ParamTable:
    """The other parameters keep their partitions, since they may have state."""
    params, format, data = list(runtime.state.params), runtime.state.format, runtime.parts().comms.data
    sizes = [(real_numel(param.tensor), param.category) for param in resized]
    loads = [(param.partition, param.category) for param in params if not _is_resized(param)]
    cuts = assign(sizes, data.size, whole_tensors=format.whole_tensors, everywhere=format.everywhere, earlier=loads)
    for param, cut in zip(resized, cuts, strict=True):
        start, stop, holds_state = _validation.own_part(cut, data.group_rank)
        shape = local_tensor(param.tensor).shape
        params[param.index] = dataclasses.replace(
            param, shape=shape, partition=cut, start=start, stop=stop, holds_state=holds_state
        )
    return tuple(params)
