"""One function a kernel, with native code, Triton or plain torch behind it."""

from zerorng._ops.backend import describe, native_available
from zerorng._ops.kernels import (
    LaunchCache,
    Move,
    Sums,
    Update,
    decide,
    norms,
    pack,
    prepare_moves,
    sum_squares,
    unpack,
)
from zerorng._ops.links import IN_FLIGHT, BrokenLinkError, Link, links_available, shm_bytes
from zerorng._ops.memory import LINE_BYTES, persistent_zeros, pinned_empty
from zerorng._ops.rules import ADAM, SGD, Rule, rule_for
from zerorng._ops.squares import BLOCK_NUMEL, WORDS, Squares, Total, add_totals, make_room, sqrt_total, totals_of
from zerorng._ops.tables import Int64s, Scale, StateTable, TensorTable, UpdateTables, upload
from zerorng._ops.verdict import ScaleOnDevice

__all__ = [
    "ADAM",
    "BLOCK_NUMEL",
    "IN_FLIGHT",
    "LINE_BYTES",
    "SGD",
    "WORDS",
    "BrokenLinkError",
    "Int64s",
    "LaunchCache",
    "Link",
    "Move",
    "Rule",
    "Scale",
    "ScaleOnDevice",
    "Squares",
    "StateTable",
    "Sums",
    "TensorTable",
    "Total",
    "Update",
    "UpdateTables",
    "add_totals",
    "decide",
    "describe",
    "links_available",
    "make_room",
    "native_available",
    "norms",
    "pack",
    "persistent_zeros",
    "pinned_empty",
    "prepare_moves",
    "rule_for",
    "shm_bytes",
    "sqrt_total",
    "sum_squares",
    "totals_of",
    "unpack",
    "upload",
]
