"""One function a kernel, with native code, Triton or plain torch behind it."""

from zerorng._ops.backend import describe, native_available
from zerorng._ops.coefficients import adam_coefficients, sgd_coefficients
from zerorng._ops.counters import await_counters, counters_available, publish
from zerorng._ops.kernels import ordered_sum, pack, sum_squares, unpack, update
from zerorng._ops.squares import BLOCK_NUMEL, Squares, add_totals, root
from zerorng._ops.tables import TensorTable, UpdateTables

__all__ = [
    "BLOCK_NUMEL",
    "Squares",
    "TensorTable",
    "UpdateTables",
    "adam_coefficients",
    "add_totals",
    "await_counters",
    "counters_available",
    "describe",
    "native_available",
    "ordered_sum",
    "pack",
    "publish",
    "root",
    "sgd_coefficients",
    "sum_squares",
    "unpack",
    "update",
]
