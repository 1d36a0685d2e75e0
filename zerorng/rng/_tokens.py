"""Tokens, which keep the tracker's state where stock activation checkpointing saves it: in the default CPU generator.

Checkpointing recomputes a region after putting back the default generators, and nothing else. A fork in that
region must give the same numbers again, maybe micro-batches later. So the generator's initial-seed field holds a
token that names an immutable `TrackerState`: whoever restores the generator restores the clock and the counts with it.

`torch.manual_seed` overwrites the field. Such a seed is bound to the state in force when a fork first meets it, so
it leaves forks as they were, and the recomputation finds the same state. Masks follow such a seed: they are drawn.
"""

from __future__ import annotations

import hashlib
import math
from typing import NamedTuple

import numpy as np
import torch

from zerorng._compat.autograd import in_backward, next_node_number, running_node_number
from zerorng.rng._keys import derive
from zerorng.rng._recent import RecentStates
from zerorng.rng._streams import TrackerState

CAPACITY = 2**13  # 68 bytes each; a fork uses two states, and a mask or a re-keying one

_TAG, _HASH_BITS = 0x2E9, 53


def is_token(initial_seed: int) -> bool:
    """Whether a tracker wrote this initial seed, though maybe another process's."""
    return initial_seed >> _HASH_BITS == _TAG


def _text_of(state: TrackerState) -> str:
    """What a token hashes. Saved generator states hold tokens, so this text is frozen, and a test pins it.

    It leaves out this process's own coordinates, so that ranks on one stream hold equal generator states.
    """
    (seed, clock, microbatch, building, salt), coords, stream, scope, counts, pinned, borrowed, passes, masks = state
    when = f"Moment(seed={seed}, clock={clock}, microbatch={microbatch}, building={building}, salt={salt!r})"
    counter = None if masks is None else f"Masks(key={masks.key!r}, made={masks.made})"
    if passes is not None:
        counter = f"{counter}, passes={passes}"
    if not borrowed:
        return f"({when}, {stream!r}, {scope!r}, {counts}, {pinned}, False, {counter})"
    where = "Place(rank={}, dp={}, sp={}, pp={}, tp={})".format(*coords)
    rest = f"stream={stream!r}, scope={scope!r}, counts={counts}, pinned={pinned}, borrowed=True, masks={counter}"
    return f"Frame(moment={when}, place={where}, {rest})"


class _Binding(NamedTuple):
    """The tracker state that a seed from `torch.manual_seed` stands for, and since when."""

    state: TrackerState
    boundaries: int  # how often `mark_boundary` had been called when it was made
    first_node: float  # autograd nodes before this one may have met the same seed with another state


class _Horizon:
    """How far back a table of recent entries can be trusted, as the number of an autograd node.

    Nodes before `node` may have met an entry that the table has since lost. It trails the newest entry by a quarter to
    a half of the table, so that no checkpointed region of a usual size crosses it.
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
    """A table of the last `CAPACITY` bindings, by manual seed."""

    def __init__(self) -> None:
        self._states = RecentStates(CAPACITY)
        self._made_at = np.empty((CAPACITY, 2), np.float64)
        self.horizon = _Horizon()

    def get(self, seed: int) -> _Binding | None:
        if (state := self._states.get(seed)) is None:
            return None
        boundaries, first_node = self._made_at[self._states.keys.slot(seed)].tolist()
        return _Binding(state, int(boundaries), first_node)

    def put(self, seed: int, binding: _Binding) -> None:
        self._made_at[self._states.put(seed, binding.state)] = binding.boundaries, binding.first_node
        self.horizon.count_put()


class TokenTable:
    """A table that tells the tracker's state from the CPU generator's initial seed: a token, or a manual seed.

    It holds the last `CAPACITY` of each. A recomputation gets the state that its forward pass had, or raises.
    """

    def __init__(self) -> None:
        self._by_token = RecentStates(CAPACITY)
        self._token_horizon = _Horizon()
        self._by_manual_seed = _Bindings()
        self._boundaries = 0
        self._boundary_node = 0
        self.last_manual_seed: int | None = None  # the last one to be bound

    def mark_boundary(self) -> None:
        """Note a point that no checkpointed region crosses, such as a step."""
        self._boundaries += 1
        self._boundary_node = next_node_number()

    def token(self, state: TrackerState) -> int:
        """Remember `state`, and return the token that names it."""
        digest = hashlib.sha256(_text_of(state).encode()).digest()
        token = _TAG << _HASH_BITS | int.from_bytes(digest[:8], "little") >> (64 - _HASH_BITS)
        self._remember(token, state)
        return token

    def _remember(self, token: int, state: TrackerState) -> None:
        self._by_token.put(token, state)
        self._token_horizon.count_put()

    def named(self) -> TrackerState | None:
        """The state whose token the generator holds."""
        return self._by_token.get(torch.initial_seed())

    def resolve(self, latest: TrackerState | None, *, bind: bool) -> TrackerState | None:
        """The state in force. `latest` is the last one that the tracker installed outside a backward pass."""
        initial_seed = torch.initial_seed()
        if (state := self._by_token.get(initial_seed)) is not None:
            if bind:  # An old state may have been put back, and must now last until this pass's backward.
                self._remember(initial_seed, state)
            return state
        binding = self._by_manual_seed.get(initial_seed)
        latest = latest and latest._replace(masks=None, passes=latest.passes and 0)
        if in_backward():
            return self._recomputed(initial_seed, binding) or latest
        if latest is None:
            return None
        if (worker := torch.utils.data.get_worker_info()) is not None and not latest.interval.salt:
            # Every worker inherits one state from its parent, and would repeat the others' forks.
            latest = latest._replace(interval=latest.interval._replace(salt=derive("worker", worker.seed)))
        first_node: float
        if binding is None:
            first_node = self._by_manual_seed.horizon.node
            if is_token(initial_seed):  # An earlier pass may have met it while it still named its own state.
                first_node = max(first_node, self._boundary_node, self._token_horizon.node)
        elif binding.boundaries != self._boundaries:
            first_node = self._boundary_node
        elif (binding.state.interval, binding.state.coords) == (latest.interval, latest.coords):
            latest, first_node = binding.state, binding.first_node
        else:  # inside and outside rng.seeded, which one region may cross
            first_node = math.inf
        if bind:
            self._by_manual_seed.put(initial_seed, _Binding(latest, self._boundaries, first_node))
            self.last_manual_seed = None if is_token(initial_seed) else initial_seed
        return latest

    def knows(self, initial_seed: int) -> bool:
        """Whether this is a token or a manual seed for which the table has a state."""
        return self._by_token.get(initial_seed) is not None or self._by_manual_seed.get(initial_seed) is not None

    def forget_manual_seeds(self) -> None:
        self._by_manual_seed = _Bindings()

    @staticmethod
    def _recomputed(initial_seed: int, binding: _Binding | None) -> TrackerState | None:
        if binding is None:
            return None
        node = running_node_number()
        if node is not None and node < binding.first_node:
            if is_token(initial_seed):
                raise _forgotten()
            raise RuntimeError(
                f"A checkpointed rng.fork can't be replayed: torch.manual_seed({initial_seed}) was called before its "
                "forward pass, and again before its backward pass, in another step, micro-batch or rng.seeded block, "
                "or after a load, a reseeding or thousands of other seeds. Run backward first, use another seed, or "
                "use rng.fork(name, label) in place of torch.manual_seed."
            )
        return binding.state

    def check_not_forgotten(self) -> None:
        """Refuse to recompute a fork from a state that is gone: its gradient would be wrong."""
        initial_seed = torch.initial_seed()
        if self.knows(initial_seed):
            return
        if is_token(initial_seed):
            raise _forgotten()
        node = running_node_number()
        if node is not None and node < self._by_manual_seed.horizon.node:
            raise RuntimeError(
                f"A checkpointed rng.fork can't be replayed: it ran under torch.manual_seed({initial_seed}), and a "
                "load, a reseeding or thousands of other seeds came between its forward and backward passes. Run "
                "backward sooner, or use rng.fork(name, label) in place of torch.manual_seed."
            )


def _forgotten() -> RuntimeError:
    return RuntimeError(
        f"A checkpointed rng.fork can't be replayed: rng.reset(), or more than {CAPACITY // 2} other forks or "
        f"{CAPACITY} masks, steps and micro-batches, came between its forward and backward passes. Run backward sooner."
    )
