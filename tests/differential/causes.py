"""What a port may be told, and which of its differences from DDP that accounts for."""

from collections.abc import Callable
from typing import NamedTuple

NUMBERS = {"replicas", "weights", "buffers", "logged norm", "evaluation", "validation", "checkpoint", "average"}
SHARED_DRAWS = {"split", "order"}
OWN_DRAWS = {"batch", "mask", "noise"}


class Cause(NamedTuple):
    """Something that a port lacks. A message that has `words` is true of the scripts that it `is_in`."""

    words: str
    is_in: Callable
    explains: set
    may_be_harmless: bool = False  # The message is true even of a run that ends as DDP's did.


def _seeds_after_zerorng(script):
    if script.gives_seed == "no init":
        return False
    own = ["seed"] * (script.gives_seed != "to init") + ["reseed"] * (script.seeding == "one seed, then seed + rank")
    seeded_at = script.inits_at or script.shards_at
    return script.reseeds_each_epoch or any(script.is_before(seeded_at, stage) for stage in own)


def _weights_differ_at_first(script):
    return script.loads == "rank 0" or script.seeding == "seed + rank" or script.is_before("model", "seed")


CAUSES = [
    Cause("model=", lambda script: not script.gives_model, NUMBERS | {"raised"}),
    Cause(
        "Weights were changed on some ranks only",
        lambda script: script.loads == "rank 0" and script.is_before(script.shards_at, "load"),
        NUMBERS,
        may_be_harmless=True,
    ),
    Cause(
        "A copy of the model",
        lambda script: script.teacher == "a copy" and _weights_differ_at_first(script),
        NUMBERS,
    ),
    Cause("changes in forward", lambda script: script.buffers_lag, NUMBERS),
    Cause('draws="same"', lambda script: script.draws is None and script.seeding != "seed + rank", SHARED_DRAWS),
    Cause('draws="different"', lambda script: script.draws is None and script.seeding != "one seed", OWN_DRAWS),
    Cause("drew from the `init` stream", lambda script: script.inits_after_the_optimizer, OWN_DRAWS),
    # A seed that no longer has its old effect is worth a warning, whatever the draws turn out to be.
    Cause("came after zerorng was seeded", _seeds_after_zerorng, set(), may_be_harmless=True),
    Cause(
        "The ranks had different seeds",
        lambda script: script.gives_seed == "no" and script.seeding != "one seed",
        OWN_DRAWS,
        may_be_harmless=True,
    ),
    # So are masks that are equal on all replicas, though DDP's were too.
    Cause(
        "Replicas hold equal random states",
        lambda script: script.seeding == "one seed" and script.dropout and script.gives_seed == "no init",
        set(),
        may_be_harmless=True,
    ),
]
