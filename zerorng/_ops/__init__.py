"""One function a kernel, with native code, Triton or plain torch behind it."""

from zerorng._ops.backend import describe, native_available
from zerorng._ops.coefficients import adam_coefficients, sgd_coefficients
from zerorng._ops.kernels import Sums, Update, ordered_sum, pack, sum_squares, unpack, update
from zerorng._ops.links import IN_FLIGHT, LINE_BYTES, BrokenLinkError, Link, links_available, ring_bytes
from zerorng._ops.memory import lasting_zeros
from zerorng._ops.squares import BLOCK_NUMEL, Squares, add_totals, root
from zerorng._ops.tables import TensorTable, UpdateTables

__all__ = [
    "BLOCK_NUMEL",
    "IN_FLIGHT",
    "LINE_BYTES",
    "BrokenLinkError",
    "Link",
    "Squares",
    "Sums",
    "TensorTable",
    "Update",
    "UpdateTables",
    "adam_coefficients",
    "add_totals",
    "describe",
    "lasting_zeros",
    "links_available",
    "native_available",
    "ordered_sum",
    "pack",
    "ring_bytes",
    "root",
    "sgd_coefficients",
    "sum_squares",
    "unpack",
    "update",
]
