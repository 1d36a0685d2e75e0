"""Kinds of script that break the promise. The sweep leaves them out, and a test shows that each still fails."""

from collections.abc import Callable
from typing import NamedTuple

from tests.differential.habits import Script


class Gap(NamedTuple):
    """A kind of script, the plainest example of it, and that example's fault."""

    name: str
    is_in: Callable
    example: Script
    fault: str


def _shuffles_by_hand_after_the_optimizer(script):
    splits = script.split in ("numpy", "python") and script.is_before(script.shards_at, "data")
    return (
        script.draws is None and script.gives_seed != "no init" and (splits or script.batches == "sliced permutation")
    )


def _picks_its_data_before_the_optimizer(script):
    return script.draws is None and script.inits_at and script.batches in ("early iterator", "numpy generator")


def _copies_the_model_before_it_is_shared(script):
    may_differ = script.loads == "rank 0" or script.seeding == "seed + rank" or script.is_before("model", "seed")
    is_loaded_later = script.loads == "rank 0" and script.is_before(script.shards_at, "load")
    is_shared = script.is_before(script.shards_at, "teacher") and not is_loaded_later
    return script.teacher == "a copy" and may_differ and not is_shared


def _is_told_of_masks_that_are_not_equal(script):
    is_unseeded = script.gives_seed == "no init" or script.inits_after_the_optimizer
    stays_so = script.seeding == "one seed" and script.dropout and script.gives_seed == "no init"
    return is_unseeded and script.seeding != "seed + rank" and not stays_so


def _logs_gradients_that_nobody_averages(script):
    is_loose = script.holds == "head" and script.frozen != "body"
    return is_loose and script.alone.startswith("logs") and not script.gives_model


def _leaves_the_body_to_torch(script):
    return script.holds == "head, body" and not script.ports_both and not script.gives_model


GAPS = [
    Gap(
        "without draws, a shuffle by hand after the optimizer differs between ranks",
        _shuffles_by_hand_after_the_optimizer,
        Script(batches="sliced permutation"),
        "silent: order",
    ),
    Gap(
        "without draws, a generator or iterator made before the optimizer gives all ranks the same data",
        _picks_its_data_before_the_optimizer,
        Script(seeding="seed + rank", batches="numpy generator"),
        "silent: batch",
    ),
    Gap(
        "a copy of the model made between DDP's line and the optimizer is each rank's own",
        _copies_the_model_before_it_is_shared,
        Script(loads="rank 0", teacher="a copy", way="shard", gives_model=True, gives_draws=True),
        "silent: weights",
    ),
    Gap(
        "buffers are copied after each step, and not before each forward pass",
        lambda script: script.buffers == "running mean" and script.accumulates == "yes" and script.gives_model,
        Script(buffers="running mean", accumulates="yes", gives_model=True),
        "silent: weights",
    ),
    Gap(
        "without model, each rank validates with its own running statistics",
        lambda script: script.buffers == "batch norm" and script.validates and not script.gives_model,
        Script(buffers="batch norm", validates=True),
        "silent: validation",
    ),
    Gap(
        "without model, a logged norm has the local gradient of what no optimizer holds",
        _logs_gradients_that_nobody_averages,
        Script(holds="head", alone="logs norm"),
        "silent: logged norm",
    ),
    Gap(
        "without model, a plain optimizer trains weights apart if they were frozen during the first steps",
        lambda script: script.frozen == "body, at first" and _leaves_the_body_to_torch(script),
        Script(frozen="body, at first", holds="head, body", ports_both=False),
        "silent: replicas",
    ),
    Gap(
        "a new optimizer skips an unused parameter whose gradient the old one had set to zeros",
        lambda script: script.branches and script.restarts == "a new optimizer" and script.clears == "to zeros",
        Script(
            batches="sliced permutation",
            branches=True,
            restarts="a new optimizer",
            kind="AdamW",
            clears="to zeros",
            way="shard",
            gives_draws=True,
        ),
        "silent: weights",
    ),
    Gap(
        "equal masks are announced when the optimizer is built, though the script reseeds later or has no dropout",
        _is_told_of_masks_that_are_not_equal,
        Script(seeding="one seed, then seed + rank", dropout=True, gives_seed="no init"),
        "false message: Replicas hold equal random states, so their dropout masks wi",
    ),
]
