"""Connecting a set of ranks: every rank to the first, which is the root."""

import contextlib
import json
import secrets
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch.distributed as dist

from zerorng._errors import PeerError, PeerTimeoutError
from zerorng._messages import logger, name_ranks
from zerorng.comm._control import wire
from zerorng.comm._control.addresses import allowed_ports, reachable_address
from zerorng.comm._control.endpoint import PATIENCE_S, POLL_S
from zerorng.comm._control.rounds import branches
from zerorng.comm._control.wire import Connection

_ADVICE = (
    "Every rank must make this call. If all do, check that the hosts can reach each other over TCP, "
    "name their interface in GLOO_SOCKET_IFNAME, and behind a firewall give its open ports in ZERORNG_PORTS."
)

Met = tuple[str, dict[int, Connection]]  # The job's token, and this rank's connections by their peers' group ranks.
Check = Callable[[], None]  # Called while a rank waits. It raises if there is no more use in that.


def connect_with_branch(
    store: dist.Store, key: str, ranks: tuple[int, ...], rank: int, timeout_s: float, check: Check
) -> Met:
    """As `connect`. In a large job the ranks of each branch then meet their leader, in the same way."""
    token, connections = connect(store, key, ranks, rank, timeout_s, check)
    branch = next((each for each in branches(len(ranks)) if ranks.index(rank) in each), range(0))
    if len(branch) > 1:
        _, near = connect(store, f"{key}/{branch.start}", ranks[branch.start : branch.stop], rank, timeout_s, check)
        connections |= {branch[place]: connection for place, connection in near.items()}
    return token, connections


def connect(store: dist.Store, key: str, ranks: tuple[int, ...], rank: int, timeout_s: float, check: Check) -> Met:
    """Meet the other `ranks` through `key` in the store."""
    host, _ = reachable_address(), allowed_ports()  # On every rank, so that all refuse a bad setting.
    if rank == ranks[0]:
        return _accept(store, key, ranks, host, timeout_s, check)
    start, pause_s = time.monotonic(), 0.002
    problem, is_reported = "", False
    while (waited_s := time.monotonic() - start) < timeout_s:
        check()
        # A restarted job may find the key of the attempt before it, until the new root overwrites it.
        if store.check([key]):
            root, token = json.loads(store.get(key))
            try:
                connection = Connection.dial(root, token, ranks.index(rank), min(timeout_s, 10.0))
                if connection.receive() == "welcome":
                    return token, {0: connection}
            except (OSError, ValueError) as error:
                problem = f" Rank {rank} can't reach it at {root[0]}, port {root[1]} ({error})."
        if problem and waited_s > PATIENCE_S and not is_reported:
            is_reported = True
            logger.warning("zerorng is still waiting for rank %d to connect.%s %s", ranks[0], problem, _ADVICE)
        time.sleep(pause_s := min(2 * pause_s, POLL_S))
    raise PeerTimeoutError(f"zerorng waited {timeout_s:g} s for rank {ranks[0]} to connect.{problem} {_ADVICE}")


def _accept(store: dist.Store, key: str, ranks: tuple[int, ...], host: str, timeout_s: float, check: Check) -> Met:
    wire.allow_connections(len(ranks))
    token, connections = secrets.token_hex(16), dict[int, Connection]()
    deadline = time.monotonic() + timeout_s
    with wire.listen(host) as listener, _passing_on_failure(connections):
        store.set(key, json.dumps([listener.getsockname()[:2], token]))
        listener.settimeout(POLL_S)
        while len(connections) < len(ranks) - 1:
            try:
                caller = Connection.answer(listener, token)
            except TimeoutError:
                check()
                if time.monotonic() < deadline:
                    continue
                late = name_ranks([rank for peer, rank in enumerate(ranks) if peer and peer not in connections])
                raise PeerTimeoutError(f"zerorng waited {timeout_s:g} s for {late} to connect. {_ADVICE}") from None
            if caller is not None:
                connection, group_rank = caller
                connections[group_rank] = connection
                connection.send(wire.encode("welcome"))
    store.delete_key(key)
    return token, connections


@contextlib.contextmanager
def _passing_on_failure(connections: dict[int, Connection]) -> Iterator[None]:
    """Tell the ranks that have connected already why the others never will."""
    try:
        yield
    except PeerError as error:
        for connection in connections.values():
            with contextlib.suppress(OSError):
                connection.send(wire.encode(["failed", str(error), isinstance(error, PeerTimeoutError)]))
        raise


def unused_part(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """A part of `store` that no earlier attempt at this job has written to.

    After a restart, torchrun's store still holds the addresses of the ranks that died, and its hosts need not agree on
    how many restarts there were. So rank 0 draws a prefix, and gives it to each rank under a name that the rank drew.
    """
    drawn = secrets.token_hex(16)
    if rank != 0:
        store.set(f"zerorng/hello/{rank}", drawn)
        fresh = dist.PrefixStore(store.get(f"zerorng/welcome/{drawn}").decode(), store)
        fresh.set(f"here/{rank}", "")
        return fresh
    fresh, missing = dist.PrefixStore(drawn, store), list(range(1, size))
    deadline = time.monotonic() + timeout.total_seconds()
    while missing := [other for other in missing if not fresh.check([f"here/{other}"])]:
        if time.monotonic() > deadline:
            raise PeerTimeoutError(f"zerorng.init() waited {timeout} for {name_ranks(missing)}. {_ADVICE}")
        for other in missing:
            if store.check([f"zerorng/hello/{other}"]):
                store.set(f"zerorng/welcome/{store.get(f'zerorng/hello/{other}').decode()}", drawn)
        time.sleep(0.01)
    return fresh
