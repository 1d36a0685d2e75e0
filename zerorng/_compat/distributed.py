"""Process groups' insides: the default store, timeouts, and groups outside torch's registry."""

from __future__ import annotations

import contextlib
import multiprocessing
import sys
import traceback
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist


def default_store() -> dist.Store:
    """The key-value store of the default process group."""
    return dist.distributed_c10d._get_default_store()


def store_host() -> str:
    """The host that serves the default group's store, if that is a TCP one, or else ""."""
    store: Any = default_store() if dist.is_initialized() else None
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return str(getattr(store, "host", ""))


def group_timeout(group: dist.ProcessGroup | None) -> timedelta:
    """The timeout that a process group was made with."""
    group = group or dist.group.WORLD
    for device in group._device_types if group is not None else ():
        options = getattr(group._get_backend(device), "options", None)  # type: ignore[union-attr]
        if options is not None:
            return options._timeout
    return dist.constants.default_pg_timeout


def set_group_timeout(group: dist.ProcessGroup, device: torch.device, timeout: timedelta) -> None:
    """Change the timeout of a group's later collectives. torch 2.8 has no public way."""
    if hasattr(group, "set_timeout"):
        group.set_timeout(timeout)
    else:
        group._get_backend(device)._set_default_timeout(timeout)


def real_cause(error: BaseException) -> BaseException:
    """What a collective raised. torch's logger of errors hides that with one of its own, if the group is unlisted."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    is_loggers = any(frame.f_code.co_name == "_get_msg_dict" for frame in frames)
    return error.__context__ if is_loggers and error.__context__ is not None else error


def accelerator_type(group: dist.ProcessGroup | None) -> str | None:
    """The type of accelerator for which a listed group has a backend of the accelerator's own, such as NCCL."""
    if not torch.accelerator.is_available():
        return None
    pairs = (pair.split(":") for pair in dist.get_backend_config(group).split(","))
    return next((kind for kind, backend in pairs if kind != "cpu" and backend not in ("gloo", "mpi", "fake")), None)


def unlisted_group(name: str, rank: int, size: int, device_type: str, timeout: timedelta) -> dist.ProcessGroup:
    """A gloo or NCCL group that torch does not keep in its registry: only its members take part in making it.

    With gloo, `timeout` bounds connecting, and operations get a week, because the caller keeps their time.
    With NCCL it is the watchdog's limit, and the first collective connects, without any.
    """
    backend: Any
    store = dist.PrefixStore(name, default_store())
    if device_type == "cpu":
        kind, backend = dist.ProcessGroup.BackendType.GLOO, dist.ProcessGroupGloo(store, rank, size, timeout)
        backend.barrier().wait()  # gloo fails a rank that is still connecting when a quicker one has ended.
        backend._set_default_timeout(timedelta(weeks=1))
    else:
        options: Any = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        options.group_name = name  # The watchdog's messages and the flight recorder show it.
        kind, backend = dist.ProcessGroup.BackendType.NCCL, dist.ProcessGroupNCCL(store, rank, size, options)
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(kind)
    group._register_backend(torch.device(device_type), kind, backend)
    return group


def listed_group_count() -> int:
    """How many groups this rank belongs to. torch names a group made by its members alone after this number."""
    return len(dist.distributed_c10d._world.pg_names)


def all_gather_single(output: torch.Tensor, input: torch.Tensor, group: dist.ProcessGroup) -> dist.Work:
    """Start an all-gather, by the name that this version of torch has for it."""
    start: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return cast(dist.Work, start(output, input, group=group, async_op=True))


def reduce_scatter_single(output: torch.Tensor, input: torch.Tensor, group: dist.ProcessGroup) -> dist.Work:
    """Start a reduce-scatter, by the name that this version of torch has for it."""
    start: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return cast(dist.Work, start(output, input, group=group, async_op=True))


def has_had_process_group() -> bool:
    """Whether this process has ever started the default group, which leaves its exception hook behind."""
    return getattr(sys.excepthook, "__name__", "") == "_distributed_excepthook"


def spawn_index() -> int | None:
    """This process's number, if `torch.multiprocessing.spawn` or `start_processes` has started it."""
    process = multiprocessing.current_process()
    is_worker = getattr(getattr(process, "_target", None), "__module__", None) == "torch.multiprocessing.spawn"
    return int(process._args[1]) if is_worker else None  # type: ignore[attr-defined]


def collectives_started() -> dict[str, int]:
    """How many collectives this rank has started on each backend of each listed group. A key ends in its class."""
    counts = {}
    for group, ranks in list(dist.distributed_c10d._world.pg_group_ranks.items()):
        for device in getattr(group, "_device_types", ()):
            with contextlib.suppress(RuntimeError):  # Not every backend counts.
                backend = group._get_backend(device)
                key = f"{group.group_name} {min(ranks)} {device.type} {type(backend).__name__}"
                counts[key] = backend._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


def accelerator_collectives_started(peers: frozenset[int]) -> dict[str, int]:
    """As `collectives_started`, on accelerators alone, and for the groups that have one of these global ranks."""
    counts = {}
    for group, ranks in list(dist.distributed_c10d._world.pg_group_ranks.items()):
        for device in getattr(group, "_device_types", ()) if not peers.isdisjoint(ranks) else ():
            backend: Any = group._get_backend(device)
            if device.type != "cpu" and not isinstance(backend, dist.ProcessGroupGloo):
                with contextlib.suppress(RuntimeError):
                    counts[f"{group.group_name} {next(iter(ranks))}"] = backend._get_sequence_number_for_group()
    return counts
