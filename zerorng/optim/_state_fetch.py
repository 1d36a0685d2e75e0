"""Fetching the peers' shards of the state as they are at this rank's point of the program.

A peer answers from a thread, while its program may be before or after an edit of `optimizer.state` that all ranks make.
One that is behind is waited for. One that is ahead has overwritten what was asked for, which can only be told.
"""

import math
import time
from collections.abc import Iterator
from typing import Any

import torch

from zerorng._compat.tensors import local_tensor
from zerorng._engine.lone_reads import is_held_up
from zerorng._grads.lifecycle import Status
from zerorng._messages import warn
from zerorng.optim._runtime import Runtime
from zerorng.optim._state_edits import METHOD, Edits, Place
from zerorng.optim._state_shard import StateShard

_PATIENCE_S = 20.0
_HELD_UP_S = 1.0  # Peers that all wait for so long are waiting for this rank, and will make no more edits.
_UNSEEN_S = 3.0  # The patience with an edit that the peer may have made without counting it.
_POLL_S = 0.02
_CURE = (
    "The state dict may have values from both before and after the edit. If all ranks make that edit, call "
    "torch.distributed.barrier() between the two. An edit inside `with optimizer.full_state(p) as state:` needs none, "
    "and may depend on the values."
)


class PeerShards:
    """The peers' part in one `state_dict()`. `own` is this rank's."""

    def __init__(self, runtime: Runtime, own: list[StateShard]) -> None:
        self._parts, self._state = runtime.parts(Status.DETACHED), runtime.state
        self._version = self._state.changes.version
        self._counts = self._state.edits.counts(self._version)
        self._most_by_key = {key: count for (_, key), count in sorted(self._counts.items(), key=lambda item: item[1])}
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
            warn(f"{problem} {_CURE}", speaker=True)

    def _await_edits(self, peers: list[int]) -> str | None:
        """Wait until the peers have made this rank's edits, or plainly won't. Returns the problem in that case."""
        data = self._parts.comms.data
        start = last_busy = time.monotonic()
        while True:
            waited_s = time.monotonic() - start
            found: dict[int, Edits] = {peer: self._ask(peer, "edits") for peer in peers}
            with_unseen = waited_s < _UNSEEN_S
            peers = [peer for peer, its in found.items() if its.is_queued or self._lacking(peer, its, with_unseen)]
            if not peers:
                return None
            if not all(found[p].is_gathering or is_held_up(self._parts.grads, self._parts.server, p) for p in peers):
                last_busy = time.monotonic()
            if start + waited_s > last_busy + _HELD_UP_S or waited_s > min(_PATIENCE_S, data.timeout_s):
                break
            time.sleep(_POLL_S)
        for peer in peers:
            if place := self._lacking(peer, found[peer], with_unseen=False):
                return (
                    f"This rank edited {self._name(place)} before optimizer.state_dict(), and rank "
                    f"{data.ranks[peer]} has not done so after {waited_s:.0f} s."
                )
        return None

    def _lacking(self, peer: int, edits: Edits, with_unseen: bool) -> Place | None:
        """A place that this rank has edited more often than a peer who sends it."""
        for place, count in self._counts.items():
            index, key = place
            if count <= edits.counts.get(place, 0) or not self._comes_from(peer, place):
                continue
            # A sole holder may have an ordinary tensor, which counts no write through `data`.
            may_be_unseen = index in self._state.edits.through_data and not self._state.params[index].holds_state
            is_there = index == METHOD or key in edits.keys or self._state.is_class_key(key)
            if is_there and (with_unseen or not may_be_unseen):
                return place
        return None

    def _overtaking(self, peer: int) -> str | None:
        """The problem, if a peer that has just sent its shards has made an edit that this rank has not."""
        for place, count in self._ask(peer, "edits").counts.items():
            if self._comes_from(peer, place) and count > self._own_count(place):
                return (
                    f"Rank {self._parts.comms.data.ranks[peer]} has edited {self._name(place)}, while this rank is "
                    "in optimizer.state_dict() and has not."
                )
        return None

    def _own_count(self, place: Place) -> float:
        """Where this rank has no shard, its program may pass over an empty slice, or never see the value at all."""
        (index, key), state, count = place, self._state, self._counts.get(place, 0)
        if index == METHOD:
            return count if any(param.holds_state for param in state.params) else math.inf
        if (param := state.params[index]).holds_state:
            return count
        if state.is_class_key(key) and key not in state.entries.get(param.tensor, {}):
            return math.inf
        return self._most_by_key.get(key, 0)

    def _comes_from(self, peer: int, place: Place) -> bool:
        index, key = place
        if index == METHOD:
            return any(start < stop for start, stop in (param.element_range(peer) for param in self._state.params))
        start, stop = self._state.params[index].element_range(peer)
        is_sent = start == 0 or key not in self._own[index].kept
        return start < stop and is_sent and place not in self._needless

    def _name(self, place: Place) -> str:
        index, key = place
        return f"the state in {key}()" if index == METHOD else f"{key!r} of {self._state.params[index].name}"

    def _ask(self, peer: int, question: str) -> Any:
        parts, data = self._parts, self._parts.comms.data
        return parts.server.fetch(data, peer, parts.grads.optimizer_id, question, self._version, data.timeout_s)
