"""The gather of parameters as a few runs of chunks, so that other work can go on between them."""

import math
from typing import NamedTuple

import numpy as np

from zerorng._ops import IN_FLIGHT, Int64s
from zerorng._plan.chunks import Chunk

_MOST_STAGES = 32  # Each ends with the link idle for a moment.


class Stage(NamedTuple):
    """Chunks that are waited for together."""

    chunks: list[Chunk]
    own: Int64s  # This rank's pieces.
    ending: list[int]  # The parameters that are whole after it.


def plan_stages(chunks: list[Chunk], group_rank: int) -> tuple[list[Stage], Int64s]:
    """The stages, and all of this rank's pieces.

    Backward reaches the parameters in the reverse of the order in which the forward pass first uses them, so the
    reduction's chunks are gathered last to first.
    """
    forward, length = chunks[::-1], max(math.ceil(len(chunks) / _MOST_STAGES), IN_FLIGHT)
    runs = [forward[start : start + length] for start in range(0, len(forward), length)]
    own = [np.concatenate([chunk.pieces_of(group_rank) for chunk in run[::-1]]) for run in runs]
    stages = [Stage(run, pieces, []) for run, pieces in zip(runs, own, strict=True)]
    last_stages = {index: stage for stage in stages for chunk in stage.chunks for index in chunk.indices}
    for index, last in last_stages.items():
        last.ending.append(index)
    return stages, np.concatenate(own)
