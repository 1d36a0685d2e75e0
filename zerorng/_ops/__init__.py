"""One function a kernel, with native code, Triton or plain torch behind it."""

from zerorng._ops.backend import describe, native_available
from zerorng._ops.kernels import Sums, Update, pack, sum_squares, unpack
from zerorng._ops.links import IN_FLIGHT, BrokenLinkError, Link, links_available, shm_bytes
from zerorng._ops.memory import LINE_BYTES, persistent_zeros
from zerorng._ops.rules import ADAM, SGD, Rule, rule_for
from zerorng._ops.squares import BLOCK_NUMEL, Squares, Total, add_totals, sqrt_total
from zerorng._ops.tables import Int64s, Scale, TensorTable, UpdateTables

__all__ = [
    "ADAM",
    "BLOCK_NUMEL",
    "IN_FLIGHT",
    "LINE_BYTES",
    "SGD",
    "BrokenLinkError",
    "Int64s",
    "Link",
    "Rule",
    "Scale",
    "Squares",
    "Sums",
    "TensorTable",
    "Total",
    "Update",
    "UpdateTables",
    "add_totals",
    "describe",
    "links_available",
    "native_available",
    "pack",
    "persistent_zeros",
    "rule_for",
    "shm_bytes",
    "sqrt_total",
    "sum_squares",
    "unpack",
]
