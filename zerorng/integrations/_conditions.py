"""Telling the user, once, of each thing that makes a trainer's run depend on the number of ranks."""

from __future__ import annotations

import os
from typing import Any

import torch

from zerorng import _layout
from zerorng._messages import inform, warn

_NOTICE = (
    "This run would end on other bits on another number of ranks: {} If that is fine, pass "
    'zerorng_options={{"same_bits": False}}.'
)
RAGGED = (
    "the epoch's samples don't fill a last batch on each of the {ranks} ranks, so the framework repeats or drops some. "
    "Make the length of the data set a multiple of the global batch."
)
OWN_DEALING = (
    "the training loader's {what} decides which samples each rank gets. Give the framework a DataLoader over the "
    "whole of a map-style data set, or use zerorng.data.loader."
)
OTHER_RUNS = (
    "the zerorng.data loader deals {count} micro-batches in runs of {given}, but the trainer's {ranks} rank(s) each "
    "take runs of {per_exchange}. Give the loader the trainer's per_exchange, and its micro-batches a step."
)
UNORDERED = (
    "with per_exchange={per_exchange} a rank must take a step's batches in another order, and this loader does not. "
    "Use the loader that prepare() returned, or the method accelerator.skip_first_batches."
)
UNEVEN_RUNS = (
    "a step has {size} micro-batches on each rank, which is not a multiple of per_exchange={per_exchange}. Choose a "
    "per_exchange that divides them, in an epoch's last step too."
)
DRAWS = (
    "each step draws from the global generators outside its micro-batches, as a data set or a collator that augments "
    "or masks does. Draw in the model or the training step, or from a generator that is seeded by the sample."
)
STATISTICS = (
    "the running statistics of {name!r} come from rank 0's batches alone. Use a norm that has none, such as GroupNorm, "
    "or keep it in eval mode."
)
LOOSE = (
    "no sharded optimizer holds the trainable parameter {name!r}, so its gradient is averaged as under DDP. Freeze it, "
    "or give it to an optimizer that the framework sets up."
)
PASSES = "a micro-batch made several backward passes. Add up its losses, and call backward once."
OWN_BACKWARD = (
    "the script's own backward pass starts from a loss that was divided by {size}, which rounds. Leave that pass to "
    "the framework, or accumulate over a power of two."
)
NOT_LINEAR = (
    "backward runs {what}, which may add to a gradient or clamp it, so the loss's division by {size} is left to round. "
    'If all such code is linear in its gradient, as nearly all is, put "linear_backward": True in zerorng_options.'
)
RECIPROCAL = "a GPU divides the loss by {size} with a rounding that can't be undone. Accumulate over another number."
UNCLEARED = "a step began with a gradient from before it. Clear the gradient before each step's first backward pass."
MIDWAY = (
    "the gradient was changed between two micro-batches of a step, or read while per_exchange held some of it back. "
    "Clip, edit and log it after the step's last backward pass."
)
NO_SYNC = 'optimizer.no_sync() adds up each rank\'s micro-batches first. Put "per_exchange" in zerorng_options instead.'
BY_HAND = "the script accumulates gradients by hand. Put each batch's work in `with accelerator.accumulate(model):`."
JOINED = "ranks may run out of data at different steps. Give every rank the same number of batches."
OWN_TOKENS = (
    "each rank divides its loss by its own number of tokens. Set average_tokens_across_devices=True in "
    "TrainingArguments."
)
SCHEDULER = (
    "Accelerate steps a prepared scheduler {ranks} times a step, once for each rank. Multiply each of its lengths by "
    "accelerator.num_processes, or pass step_scheduler_with_optimizer=False and step it `if "
    "accelerator.sync_gradients`."
)
RESUMED = "the checkpoint's run had {what} of {then}, and this one has {now}. {cure}"


class Conditions:
    """The notices that one trainer has given. With `same_bits=False` it gives none."""

    def __init__(self, *, is_wanted: bool) -> None:
        self._is_wanted = is_wanted
        self._told: set[str] = set()

    def tell(self, cause: str, *, even_alone: bool = False, **values: Any) -> None:
        """Most causes leave the run of one rank as the one that others miss, so it hears only those `even_alone`."""
        ranks = _layout.world()[1]
        if self._is_wanted and cause not in self._told and (ranks > 1 or even_alone):
            self._told.add(cause)
            warn(_NOTICE.format(cause.format(ranks=ranks, **values)))


def log_arithmetic(device: torch.device) -> None:
    """These are torch's defaults, and change only roundings, so they are no cause for a warning."""
    if device.type != "cpu" and not torch.are_deterministic_algorithms_enabled():
        inform("For the same bits in every run, on any number of ranks, call zerorng.rng.set_deterministic() first.")
    elif device.type == "cpu" and "OMP_NUM_THREADS" not in os.environ:
        inform("For the same bits on any number of ranks, give every launch the same OMP_NUM_THREADS.")
