"""Fetching the peers' shards of the state as they are at this rank's point of the program.

A peer answers from a thread, while its program may be before or after an edit of `optimizer.state` that all ranks make.
One that is behind is waited for. One that is ahead has overwritten what was asked for, which can only be told.
"""

import time
from collections.abc import Iterator
from typing import Any

import torch

from zerorng._compat.tensors import local_tensor
from zerorng._engine.lone_reads import is_held_up
from zerorng._grads.lifecycle import Status
from zerorng._messages import warn
from zerorng.optim._runtime import Runtime
from zerorng.optim._state_edits import Edits, Place
from zerorng.optim._state_shard import StateShard

_HELD_UP_S = 1.0  # A peer that waits for this rank for so long has made all the edits that it will.
_PATIENCE_S = 20.0
_POLL_S = 0.02
_CURE = (
    "Call torch.distributed.barrier() between the two on every rank, or edit inside "
    "`with optimizer.full_state(p) as state:`."
)


class PeerShards:
    """The peers' part in one `state_dict()`. `own` is this rank's."""

    def __init__(self, runtime: Runtime, own: list[StateShard]) -> None:
        self._parts, self._state = runtime.parts(Status.DETACHED), runtime.state
        self._version = self._state.changes.version
        self._counts = self._state.edits.counts(self._version)
        # Every rank has these in full, so this one's are right whatever the peers have done to theirs.
        self._needless = {
            (param.index, key)
            for param, shard in zip(self._state.params, own, strict=True)
            for key, value in shard.kept.items()
            if isinstance(value, torch.Tensor) and local_tensor(value).shape == param.shape
        }
        self._own = own

    def in_order(self) -> Iterator[tuple[int, list[StateShard]]]:
        """Each replica's rank in its group, and its shards, this one's among them."""
        data = self._parts.comms.data
        ranks = [data.group_rank] if self._state.format.everywhere else range(data.size)
        with self._state.edits.gathering():
            problem = self._await_edits([peer for peer in ranks if peer != data.group_rank and self._counts])
            for peer in ranks:
                if peer == data.group_rank:
                    yield peer, self._own
                    continue
                shards = self._ask(peer, "state")
                problem = problem or self._overtaking(peer)
                for index, key in self._needless:
                    shards[index].kept.pop(key, None)
                yield peer, shards
        if problem:
            warn(f"{problem} The state dict may have values from both before and after the edit. {_CURE}", speaker=True)

    def _await_edits(self, peers: list[int]) -> str | None:
        """Wait until the peers have made this rank's edits, or plainly won't. Returns the problem if the time is up."""
        data = self._parts.comms.data
        patience_s = min(_PATIENCE_S, data.timeout_s)
        deadline, last_busy = time.monotonic() + patience_s, dict.fromkeys(peers, time.monotonic())
        while last_busy:
            for peer in list(last_busy):
                edits: Edits = self._ask(peer, "edits")
                lacking = next(self._lacking(peer, edits), None)
                if lacking is None and not edits.is_queued:
                    del last_busy[peer]
                elif edits.is_gathering or is_held_up(self._parts.grads, self._parts.server, peer):
                    if time.monotonic() > last_busy[peer] + _HELD_UP_S:
                        del last_busy[peer]
                elif time.monotonic() < deadline:
                    last_busy[peer] = time.monotonic()
                else:
                    return (
                        f"This rank edited {self._name(lacking or next(iter(edits.counts)))} before "
                        f"optimizer.state_dict(), and rank {data.ranks[peer]} has not done so after {patience_s:g} s."
                    )
            time.sleep(_POLL_S if last_busy else 0)
        return None

    def _lacking(self, peer: int, edits: Edits) -> Iterator[Place]:
        for place, count in self._counts.items():
            if count > edits.counts.get(place, 0) and self._comes_from(peer, place):
                yield place

    def _overtaking(self, peer: int) -> str | None:
        """The problem, if a peer that has just sent its shards has made an edit that this rank has not."""
        for place, count in self._ask(peer, "edits").counts.items():
            could_edit = not self._state.is_left_to_holders(self._state.params[place[0]], place[1])
            if count > self._counts.get(place, 0) and could_edit and self._comes_from(peer, place):
                return (
                    f"Rank {self._parts.comms.data.ranks[peer]} has edited {self._name(place)}, while this rank is "
                    "in optimizer.state_dict() and has not."
                )
        return None

    def _comes_from(self, peer: int, place: Place) -> bool:
        start, stop = self._state.params[place[0]].element_range(peer)
        return stop > start and place not in self._needless

    def _name(self, place: Place) -> str:
        return f"{place[1]!r} of {self._state.params[place[0]].name}"

    def _ask(self, peer: int, question: str) -> Any:
        parts, data = self._parts, self._parts.comms.data
        return parts.server.fetch(data, peer, parts.grads.optimizer_id, question, self._version, data.timeout_s)
