"""This process's open channels, by name and ranks."""

import functools
import hashlib
import weakref
from collections import Counter
from collections.abc import Collection

import torch.distributed as dist

from zerorng._compat.distributed import default_store, group_timeout
from zerorng._layout import world
from zerorng.comm._control import rendezvous
from zerorng.comm._control.channel import Channel
from zerorng.comm._control.endpoint import Endpoint

_open: dict[tuple[str, tuple[int, ...]], Endpoint] = {}
_opened: Counter[tuple[str, tuple[int, ...]]] = Counter()
_job: weakref.ref[dist.ProcessGroup] | None = None
_given_timeout_s: float | None = None


def set_default_timeout(timeout_s: float | None) -> None:
    """Set the timeout of `init`. With None, each process group's own applies."""
    global _given_timeout_s
    _given_timeout_s = timeout_s


def default_timeout_s(group: dist.ProcessGroup | None = None) -> float:
    """How long to wait for a peer when the call itself was given no timeout."""
    return _given_timeout_s or group_timeout(group).total_seconds()


def open_channel(ranks: tuple[int, ...], name: str = "main", timeout_s: float | None = None) -> Channel:
    """The channel called `name` among `ranks`. The first call connects them, so all of them must make it.

    One rank gets a new channel each time, so that unrelated optimizers share nothing, not even a failure.
    """
    global _job
    if len(ranks) == 1:
        return Channel(Endpoint(ranks, ranks[0], "", {}, default_timeout_s()), timeout_s)
    job = dist.group.WORLD if dist.is_initialized() else None
    if job is not None and (_job is None or _job() is not job):
        _open.clear()
        _opened.clear()
        _job = weakref.ref(job)
    endpoint = _open.get((name, ranks))
    if endpoint is not None and not endpoint.closed:
        endpoint.check()  # Connecting afresh would mean waiting for a rank that may be dead.
    if endpoint is None or endpoint.failed:
        _opened[name, ranks] += 1
        key = f"zerorng/{name}/{hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]}/{_opened[name, ranks]}"
        rank, default_s = world()[0], default_timeout_s(job)
        check = functools.partial(_require_none_lost, set(ranks))
        met = rendezvous.connect_with_branch(default_store(), key, ranks, rank, timeout_s or default_s, check)
        endpoint = _open[name, ranks] = Endpoint(ranks, rank, *met, default_s)
    return Channel(endpoint, timeout_s or _given_timeout_s)


def _require_none_lost(ranks: set[int]) -> None:
    """Raise if another channel has heard that one of these ranks is gone."""
    for endpoint in list(_open.values()):
        if endpoint.has_lost_a_rank and not endpoint.closed and ranks.issuperset(endpoint.ranks):
            endpoint.check()


def regroup_after_errors(within: Collection[int] | None = None, timeout_s: float | None = None) -> None:
    """Let ranks that have all outlived an exception start again: their failed channels will be connected anew.

    Every rank must call it, or every rank `within` a group whose optimizer concerns no others.
    """
    for (name, ranks), endpoint in sorted(_open.items()):
        is_theirs = within is None or name != "main" or set(ranks) <= set(within)
        if endpoint.failed and not endpoint.closed and is_theirs:
            endpoint.regroup(timeout_s or _given_timeout_s or endpoint.default_timeout_s)


def has_connected() -> bool:
    """Whether this process has ever opened a channel to another."""
    return _job is not None


def is_current(endpoint: Endpoint) -> bool:
    """Whether an endpoint works, and does not belong to a process group that has since been destroyed."""
    is_same_job = dist.is_initialized() and _job is not None and _job() is dist.group.WORLD
    return not endpoint.failed and (len(endpoint.ranks) == 1 or (is_same_job and endpoint in _open.values()))


def world_channel(timeout_s: float | None = None) -> Channel:
    """The main channel among all ranks."""
    return open_channel(tuple(range(world()[1])), timeout_s=timeout_s)
