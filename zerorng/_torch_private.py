"""The core's uses of torch's private interfaces. tests/test_torch_private.py fails when torch changes one."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import FrameType
from typing import Any, TypeVar

import torch
import torch.distributed as dist

_Function = TypeVar("_Function", bound=Callable[..., Any])


# A number for the backward pass that is running on this thread, or -1.
backward_id: Callable[[], int] = torch._C._current_graph_task_id


def is_accumulating() -> bool:
    """Whether autograd is adding a gradient to a leaf's `.grad` right now."""
    return type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad"


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the outermost running backward pass ends, unless it raises.

    Reentrant checkpointing runs a backward pass inside a node of another. The inner pass's callbacks run
    while that node is still current, so we queue again from the node's post-hook.
    """

    def at_end() -> None:
        node = torch._C._current_autograd_node()
        if node is None:
            callback()
            return

        def in_outer_pass(*_: Any) -> None:
            handle.remove()
            after_backward(callback)

        handle = node.register_hook(in_outer_pass)

    torch.autograd.Variable._execution_engine.queue_callback(at_end)


def will_get_gradient(param: torch.Tensor) -> bool:
    """Whether the running backward pass reaches `param`. It can't see into reentrant checkpoints."""
    if not param.requires_grad:
        return False
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(param).node
    return bool(torch._C._will_engine_execute_node(node))


def storageless(cls: type, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of the tensor subclass `cls` that owns no memory."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


no_torch_function: Any = torch._C._disabled_torch_function_impl


def outside_compiler(function: _Function) -> _Function:
    """`torch.compiler.disable`, without importing the compiler until the first call."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def never_compile(function: Callable[..., Any]) -> None:
    """Keep the compiler out of a hook and all that it calls. Unlike `outside_compiler`, it costs nothing a call."""
    from torch._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def profiled(name: str) -> contextlib.AbstractContextManager[Any]:
    """`record_function`, at a fraction of its cost when no profiler is running."""
    return torch.profiler.record_function(name) if torch._C._autograd._profiler_enabled() else contextlib.nullcontext()


def owns_its_memory(tensor: torch.Tensor) -> bool:
    """Whether the CPU's allocator gave this tensor all of its storage, and no other tensor shares it."""
    storage = tensor.untyped_storage()
    is_whole = tensor.is_cpu and storage.resizable() and storage.nbytes() == tensor.nbytes
    return is_whole and torch._C._storage_Use_Count(storage._cdata) == 2  # The second user is `storage`.


def is_dtensor(tensor: object) -> bool:
    """`isinstance(tensor, DTensor)`, without paying for the import in programs that have none."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's own part, sharing its memory; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def managed_by_fsdp(params: list[torch.Tensor]) -> bool:
    """Whether either generation of FSDP has taken one of `params`."""
    if any(hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param") for param in params):
        return True
    if "torch.distributed.fsdp" not in sys.modules:
        return False
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    sharded = {id(p) for module in _module_state_mapping if isinstance(module, FSDPModule) for p in module.parameters()}
    return any(id(param) in sharded for param in params)


def default_store() -> dist.Store:
    """The key-value store of the default process group."""
    return dist.distributed_c10d._get_default_store()


def group_timeout(group: dist.ProcessGroup | None) -> timedelta:
    """The timeout that a process group was made with."""
    group = group or dist.group.WORLD
    for device in group._device_types if group is not None else ():
        options = getattr(group._get_backend(device), "options", None)  # type: ignore[union-attr]
        if options is not None:
            return options._timeout
    return dist.constants.default_pg_timeout


def unlisted_group(store: dist.Store, rank: int, size: int, device_type: str, timeout: timedelta) -> dist.ProcessGroup:
    """A gloo or NCCL group that torch does not keep in its registry: only its members take part in making it.

    With gloo, `timeout` bounds connecting, and operations get a week, because the caller keeps their time.
    With NCCL it is the watchdog's limit, and the first collective connects, without any.
    """
    backend: Any
    if device_type == "cpu":
        kind, backend = dist.ProcessGroup.BackendType.GLOO, dist.ProcessGroupGloo(store, rank, size, timeout)
        backend._set_default_timeout(timedelta(weeks=1))
    else:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        kind, backend = dist.ProcessGroup.BackendType.NCCL, dist.ProcessGroupNCCL(store, rank, size, options)
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(kind)
    group._register_backend(torch.device(device_type), kind, backend)
    return group


def listed_group_count() -> int:
    """How many groups this rank belongs to. torch names a group made by its members alone after this number."""
    return len(dist.distributed_c10d._world.pg_names)


def step_without_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Step an inner optimizer without firing the global step hooks, which its wrapper has fired already."""
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


def state_dict_hooks(optimizer: torch.optim.Optimizer, event: str) -> list[Callable[..., Any]]:
    """An optimizer's hooks for `event`: `state_dict` or `load_state_dict`, then `_pre` or `_post`."""
    return list(getattr(optimizer, f"_optimizer_{event}_hooks").values())


def distributed_checkpoint_options() -> Any:
    """The options of the `torch.distributed.checkpoint.state_dict` helper that is calling us, or None if none is."""
    frames = _frames_in("torch.distributed.checkpoint.state_dict")
    return next((frame.f_locals["info"] for frame in frames if "info" in frame.f_locals), None)


def is_clipping() -> bool:
    """Whether torch's `clip_grad_norm_` is calling us."""
    return any(frame.f_code.co_name == "clip_grad_norm_" for frame in _frames_in("torch.nn.utils.clip_grad", 20))


def version_of(tensor: torch.Tensor) -> int:
    """A number that grows with each write to `tensor`."""
    return 0 if tensor.is_inference() else tensor._version


def _frames_in(module: str, depth: int = sys.maxsize) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None and (depth := depth - 1) >= 0:
        if frame.f_globals.get("__name__") == module:
            yield frame
        frame = frame.f_back
