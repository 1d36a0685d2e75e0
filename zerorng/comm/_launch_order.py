"""Noticing ranks that start zerorng's collectives and the program's in different orders.

NCCL needs all ranks to start the collectives of all groups in one order. zerorng keeps one order within its own group.
But with unequal work, a chunk may go out before one of the program's collectives on one rank, and after it on another.
The hosts don't wait for either, so the devices would hang without a word.
"""

import threading
from collections import deque

from zerorng._compat.distributed import accelerator_collectives_started
from zerorng._messages import logger
from zerorng.comm._control.endpoint import ROOT, Endpoint

_Counts = dict[str, int]  # How many collectives have been started on each of the program's groups.
_MESSAGE = "launch_order"
_REMEMBERED = 4096
_WARNING = (
    "Ranks %d and %d started zerorng's collectives and the program's own, such as SyncBatchNorm's or an all_reduce of "
    "the loss, in different orders, and NCCL may hang on that. It happens when ranks make different backward passes, "
    "or leave different parameters unused. Give them the same work, or run backward inside optimizer.no_sync() and "
    "make the program's other collectives after step()."
)


class LaunchOrder:
    """One rank's record of where the program's collectives fell among those of one of zerorng's groups.

    A *turn* is the number of one of zerorng's collectives. When the program's fall in a way that this rank has not seen
    before, it tells the ranks that it is connected to, and they compare. So a steady run sends nothing, and none waits.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._peers = frozenset(endpoint.ranks[1:] if endpoint.group_rank == ROOT else endpoint.ranks[:1])
        self._turn = 0
        self._changes: deque[tuple[int, _Counts]] = deque([(0, {})], maxlen=_REMEMBERED)  # The counts from a turn on.
        self._patterns: set[object] = set()
        self._claims: deque[tuple[int, int, _Counts, _Counts]] = deque(maxlen=_REMEMBERED)
        self._has_spoken = False
        self._lock = threading.Lock()
        endpoint.subscribe(_MESSAGE, self._hear)

    def note(self) -> None:
        """Call it before each of zerorng's collectives."""
        counts = accelerator_collectives_started(self._peers)
        with self._lock:
            self._turn += 1
            last_turn, before = self._changes[-1]
            if counts != before:
                self._changes.append((self._turn, counts))
            self._compare()
        pattern = self._turn - last_turn, *((key, count - before.get(key, 0)) for key, count in counts.items())
        if counts != before and pattern not in self._patterns and len(self._patterns) < _REMEMBERED:
            self._patterns.add(pattern)
            self._endpoint.tell_others(_MESSAGE, self._turn, before, counts)

    def _hear(self, sender: int, turn: int, before: _Counts, counts: _Counts) -> None:
        with self._lock:
            self._claims.append((sender, turn, before, counts))
            self._compare()

    def _compare(self) -> None:
        """Check what peers have said of the turns that this rank has reached."""
        for _ in range(len(self._claims)):
            sender, turn, before, counts = claim = self._claims.popleft()
            if turn > self._turn:
                self._claims.append(claim)
            elif not self._has_spoken and (self._differs(turn - 1, before) or self._differs(turn, counts)):
                self._has_spoken = True
                logger.warning(_WARNING, *sorted((self._endpoint.rank, self._endpoint.ranks[sender])))

    def _differs(self, turn: int, theirs: _Counts) -> bool:
        own = next((counts for since, counts in reversed(self._changes) if since <= turn), {})
        return any(own[key] != theirs[key] for key in own.keys() & theirs.keys())
