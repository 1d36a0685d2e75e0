"""A step's verdict as a device keeps it: a few doubles that the update reads, so that the host need not."""

from __future__ import annotations

from typing import NamedTuple

import torch

# SKIPPED is 1 or 0, and SKIPS counts all skipped steps so far. BEHIND counts those before this step that the host has
# not heard of: its step counts are too high by that many.
DIVISOR, CLIP, SKIPPED, SKIPS, BEHIND, NORM = range(6)
VERDICT_WORDS = 6
CLIP_EPSILON = 1e-6  # as in torch's clip_grad_norm_


class ScaleOnDevice(NamedTuple):
    """A `Scale` that an update reads from a `verdict`. The update writes nothing if that says to skip.

    The host has not heard the outcome of the `unknown` steps before this one. So the update takes `unknown + 1` sets of
    coefficients, one after another: set `k` is the one to use if `k` of those steps were skipped.
    """

    verdict: torch.Tensor
    unknown: int
