"""Checking that this torch has the private interfaces that zerorng uses, in place of an upper limit on its version."""

import functools
import importlib

import torch

OLDEST, NEWEST_TESTED = (2, 8), (2, 16)

# By module. These come with `import torch`, and are checked when zerorng is imported.
CORE = {
    "torch": [
        "nn.Module._compiled_call_impl",
        "_disable_dynamo",
        "Tensor._make_wrapper_subclass",
        "Tensor._version",
        "ops.aten.add.Tensor._schema",
    ],
    "torch.utils._pytree": ["tree_leaves", "tree_map_only"],
    "torch._ops": ["OpOverload.overloadpacket", "OpOverload.name"],
    "torch._C": [
        *("_current_graph_task_id", "_current_autograd_node", "_will_engine_execute_node"),
        *("_autograd._get_sequence_nr", "_autograd._profiler_enabled"),
        *("_dispatch_keys", "_get_dispatch_mode", "_len_torch_dispatch_stack", "_are_functorch_transforms_active"),
        *("_TorchDispatchModeKey.PROXY", "_TorchDispatchModeKey.FAKE", "_DisableTorchDispatch", "_DisableFuncTorch"),
        *("_disabled_torch_function_impl", "_storage_Use_Count", "_set_conj", "_set_neg", "_is_alias_of"),
        *("_dispatch_has_kernel", "_dispatch_has_kernel_for_dispatch_key", "TensorBase._post_accumulate_grad_hooks"),
        *("_SetExcludeDispatchKeyGuard", "DisableTorchFunctionSubclass", "_set_throw_on_mutable_data_ptr"),
        *("_ExcludeDispatchKeyGuard", "_parse_dispatch_key"),
    ],
    "torch.autograd": ["Variable._execution_engine.queue_callback"],
    "torch.distributed.distributed_c10d": [
        *("_get_default_store", "_world.pg_names", "_world.pg_group_ranks"),
        *("ProcessGroup._device_types", "ProcessGroup._get_backend", "ProcessGroup._register_backend"),
        "ProcessGroup._set_default_backend",
    ],
    "torch.utils._python_dispatch": ["TorchDispatchMode"],
    "torch.utils.data.dataset": ["randperm"],
}
# These take a second to import, so they are checked at their first use.
COMPILER = {
    "torch._dynamo.eval_frame": ["set_code_exec_strategy", "skip_code", "_maybe_set_eval_frame"],
    "torch._dynamo.callback": ["callback_handler.start_callbacks", "callback_handler.register_start_callback"],
    "torch._dynamo.output_graph": ["OutputGraph.call_user_compiler"],
    "torch._dynamo.types": ["FrameAction.SKIP", "FrameExecStrategy"],
}


def check_core() -> None:
    """Raise ImportError if zerorng can't run on this torch."""
    if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST:
        raise ImportError(f"zerorng needs torch {_text(OLDEST)} or newer, but this is {torch.__version__}. Upgrade it.")
    if not torch.distributed.is_available():
        raise ImportError(f"torch {torch.__version__} was built without torch.distributed. Install a build with it.")
    _require(_missing(CORE))
    from zerorng._compat.cpu_generator import has_known_layout

    _require([] if has_known_layout() else ["the layout of the CPU generator's state"])


@functools.cache
def check_compiler() -> None:
    """As `check_core`, for what zerorng uses of `torch.compile`."""
    _require(_missing(COMPILER))


def _missing(interfaces: dict[str, list[str]]) -> list[str]:
    missing = []
    for module, names in interfaces.items():
        for name in names:
            try:
                functools.reduce(getattr, name.split("."), importlib.import_module(module))
            except (ImportError, AttributeError):
                missing.append(f"{module}.{name}")
    return missing


def _require(changed: list[str]) -> None:
    if changed:
        raise ImportError(
            f"torch {torch.__version__} has changed what zerorng relies on: {', '.join(changed)}. Upgrade zerorng, or "
            f"install a torch from {_text(OLDEST)} to {_text(NEWEST_TESTED)}."
        )


def _text(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"
