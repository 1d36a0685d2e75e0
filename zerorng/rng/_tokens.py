"""Keeps the tracker's state where stock activation checkpointing saves it: in the default CPU generator.

Checkpointing recomputes a region after putting back the default generators, and nothing else. A fork in that
region must give the same numbers again, maybe micro-batches later. So the generator's initial-seed field holds a
token that names an immutable `Frame`: whoever restores the generator restores the clock and the counts with it.

`torch.manual_seed` overwrites the field. Such a seed is bound to the frame in force when a fork first meets it, so
it leaves forks as they were, and the recomputation finds the same frame. Masks follow such a seed: they are drawn.
"""

from __future__ import annotations

import hashlib
import math
from typing import NamedTuple

import numpy as np
import torch

from zerorng._compat.autograd import in_backward, next_node_number, running_node_number
from zerorng.rng._keys import derive
from zerorng.rng._recent import RecentFrames
from zerorng.rng._streams import Frame

CAPACITY = 2**13  # 68 bytes each; a fork uses two frames, and a mask or a re-keying one

_TAG, _HASH_BITS = 0x2E9, 53


def is_token(field: int) -> bool:
    """Whether a tracker wrote this initial seed, though maybe another process's."""
    return field >> _HASH_BITS == _TAG


class _Binding(NamedTuple):
    frame: Frame
    boundaries: int  # how many had passed when it was made
    first_node: float  # autograd nodes before this one may have met the same seed with another frame


class _Horizon:
    """Autograd nodes before `node` may have met an entry that a table has since lost.

    It trails the newest entry by a quarter to a half of the table, so that no region of a usual size spans it.
    """

    def __init__(self) -> None:
        self.node = self._next_node = next_node_number()
        self._puts = 0

    def count_put(self) -> None:
        self._puts += 1
        if self._puts % (CAPACITY // 4) == 0:
            if self._puts >= CAPACITY:
                self.node = self._next_node
            self._next_node = max(self._next_node, next_node_number())


class _Bindings:
    """The most recent bindings, by manual seed."""

    def __init__(self) -> None:
        self._frames = RecentFrames(CAPACITY)
        self._made_at = np.empty((CAPACITY, 2), np.float64)
        self.horizon = _Horizon()

    def get(self, seed: int) -> _Binding | None:
        if (frame := self._frames.get(seed)) is None:
            return None
        boundaries, first_node = self._made_at[self._frames.keys.slot(seed)].tolist()
        return _Binding(frame, int(boundaries), first_node)

    def put(self, seed: int, binding: _Binding) -> None:
        self._made_at[self._frames.put(seed, binding.frame)] = binding.boundaries, binding.first_node
        self.horizon.count_put()


class Frames:
    """The most recent frames, by token."""

    def __init__(self) -> None:
        self._by_token = RecentFrames(CAPACITY)
        self._token_horizon = _Horizon()
        self._by_manual_seed = _Bindings()
        self._boundaries = 0
        self._boundary_node = 0

    def mark_boundary(self) -> None:
        """Note a point that no checkpointed region spans, such as a step."""
        self._boundaries += 1
        self._boundary_node = next_node_number()

    def token(self, frame: Frame) -> int:
        """Remember `frame`. Its token leaves out the rank, so ranks on one stream hold equal generator states."""
        named = frame if frame.borrowed else (frame.moment, *frame[2:])
        digest = hashlib.sha256(repr(named).encode()).digest()
        token = _TAG << _HASH_BITS | int.from_bytes(digest[:8], "little") >> (64 - _HASH_BITS)
        self._remember(token, frame)
        return token

    def _remember(self, token: int, frame: Frame) -> None:
        self._by_token.put(token, frame)
        self._token_horizon.count_put()

    def named(self) -> Frame | None:
        """The frame whose token the generator holds."""
        return self._by_token.get(torch.initial_seed())

    def resolve(self, latest: Frame | None, *, bind: bool) -> Frame | None:
        """The frame in force. `latest` is the last one that the tracker installed outside a backward pass."""
        field = torch.initial_seed()
        if (frame := self._by_token.get(field)) is not None:
            if bind:  # An old state may have been put back, and must now last until this pass's backward.
                self._remember(field, frame)
            return frame
        binding = self._by_manual_seed.get(field)
        latest = latest and latest._replace(masks=None)
        if in_backward():
            return self._recomputed(field, binding) or latest
        if latest is None:
            return None
        if (worker := torch.utils.data.get_worker_info()) is not None and not latest.moment.salt:
            # Every worker inherits one frame from its parent, and would repeat the others' forks.
            latest = latest._replace(moment=latest.moment._replace(salt=derive("worker", worker.seed)))
        first_node: float
        if binding is None:
            first_node = self._by_manual_seed.horizon.node
            if is_token(field):  # An earlier pass may have met it while it still named its own frame.
                first_node = max(first_node, self._boundary_node, self._token_horizon.node)
        elif binding.boundaries != self._boundaries:
            first_node = self._boundary_node
        elif (binding.frame.moment, binding.frame.place) == (latest.moment, latest.place):
            latest, first_node = binding.frame, binding.first_node
        else:  # inside and outside rng.seeded, which one region may span
            first_node = math.inf
        if bind:
            self._by_manual_seed.put(field, _Binding(latest, self._boundaries, first_node))
        return latest

    def forget_manual_seeds(self) -> None:
        self._by_manual_seed = _Bindings()

    @staticmethod
    def _recomputed(field: int, binding: _Binding | None) -> Frame | None:
        if binding is None:
            return None
        node = running_node_number()
        if node is not None and node < binding.first_node:
            if is_token(field):
                raise _forgotten()
            raise RuntimeError(
                f"A checkpointed rng.fork can't be replayed: torch.manual_seed({field}) was called before its forward "
                "pass, and again before its backward pass, in another step, micro-batch or rng.seeded block, or "
                "after a load, a reseeding or thousands of other seeds. Run backward first, use another seed, or use "
                "rng.fork(name, label) in place of torch.manual_seed."
            )
        return binding.frame

    def check_not_forgotten(self) -> None:
        """Refuse to recompute a fork from a frame that is gone: its gradient would be wrong."""
        field = torch.initial_seed()
        if self._by_token.get(field) is not None or self._by_manual_seed.get(field) is not None:
            return
        if is_token(field):
            raise _forgotten()
        node = running_node_number()
        if node is not None and node < self._by_manual_seed.horizon.node:
            raise RuntimeError(
                f"A checkpointed rng.fork can't be replayed: it ran under torch.manual_seed({field}), and a load, a "
                "reseeding or thousands of other seeds came between its forward and backward passes. Run backward "
                "sooner, or use rng.fork(name, label) in place of torch.manual_seed."
            )


def _forgotten() -> RuntimeError:
    return RuntimeError(
        f"A checkpointed rng.fork can't be replayed: rng.reset(), or more than {CAPACITY // 2} other forks or "
        f"{CAPACITY} masks, steps and micro-batches, came between its forward and backward passes. Run backward sooner."
    )
