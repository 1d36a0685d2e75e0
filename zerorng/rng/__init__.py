"""Random streams that ranks share or keep apart, as each use needs. See docs/randomness.md."""

from zerorng.rng._fork import current_stream, fork, switch
from zerorng.rng._identity import Identity, identity, replay
from zerorng.rng._ranks import check, gather_states, load_states
from zerorng.rng._registry import add_stream, get_stream_state, set_stream_state, streams
from zerorng.rng._seeding import advance, generator, random_seed, reset, seed_all, seed_for, seeded
from zerorng.rng._switches import set_deterministic, set_high_precision

__all__ = [
    "Identity",
    "add_stream",
    "advance",
    "check",
    "current_stream",
    "fork",
    "gather_states",
    "generator",
    "get_stream_state",
    "identity",
    "load_states",
    "random_seed",
    "replay",
    "reset",
    "seed_all",
    "seed_for",
    "seeded",
    "set_deterministic",
    "set_high_precision",
    "set_stream_state",
    "streams",
    "switch",
]
