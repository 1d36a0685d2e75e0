"""Kinds of script that break the promise. The sweep leaves them out, and a test shows that each still fails."""

from collections.abc import Callable
from typing import NamedTuple

from tests.differential.habits import STAGES, Script


class Gap(NamedTuple):
    """A kind of script, the plainest example of it, and that example's fault."""

    name: str
    is_in: Callable
    example: Script
    fault: str


def _splits_with_numpy_among_its_noise(script):
    is_late = script.draws is None and script.gives_seed != "no init" and script.is_before(script.shards_at, "data")
    return is_late and script.split == script.noise == "numpy"


def _picks_its_data_before_the_optimizer(script):
    return script.draws is None and script.inits_at and script.batches in ("early iterator", "numpy generator")


def _logs_gradients_that_thaw_and_nobody_holds(script):
    is_loose = script.holds == "head" and script.frozen == "body, at first"
    return is_loose and script.alone.startswith("logs") and not script.gives_model


def _is_told_of_masks_that_are_not_equal(script):
    is_unseeded = script.gives_seed == "no init" or script.inits_after_the_optimizer
    stays_so = script.seeding == "one seed" and script.dropout and script.gives_seed == "no init"
    return is_unseeded and script.seeding != "seed + rank" and not stays_so


_DATA_LAST = (*(stage for stage in STAGES if stage != "data"), "data")
GAPS = [
    Gap(
        "without draws, a split by NumPy goes unseen if it draws little more than a step's noise does",
        _splits_with_numpy_among_its_noise,
        Script(order=_DATA_LAST, split="numpy", noise="numpy"),
        "silent: split",
    ),
    Gap(
        "without draws, a generator or iterator made before the optimizer gives all ranks the same data",
        _picks_its_data_before_the_optimizer,
        Script(seeding="seed + rank", batches="numpy generator"),
        "silent: batch",
    ),
    Gap(
        "without model, a logged norm has the local gradient of what thaws after the first steps and is never trained",
        _logs_gradients_that_thaw_and_nobody_holds,
        Script(frozen="body, at first", holds="head", alone="logs norm"),
        "silent: logged norm",
    ),
    Gap(
        "without model, each rank validates with its own running statistics",
        lambda script: script.buffers == "batch norm" and script.validates and not script.gives_model,
        Script(buffers="batch norm", validates=True),
        "silent: validation",
    ),
    Gap(
        "equal masks are announced when the optimizer is built, though the script reseeds later or has no dropout",
        _is_told_of_masks_that_are_not_equal,
        Script(seeding="one seed, then seed + rank", dropout=True, gives_seed="no init"),
        "false message: Replicas hold equal random states, so their dropout masks wi",
    ),
]
