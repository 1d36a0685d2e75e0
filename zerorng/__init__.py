"""A ZeRO-2 optimizer for PyTorch with seeding built in."""

from zerorng import comm, data, nn, optim, rng
from zerorng._errors import NonFiniteGradientError, PeerError, PeerTimeoutError, RankMismatchError
from zerorng._layout import Layout
from zerorng._sharding.microbatches import Microbatches, microbatches
from zerorng._startup import broadcast_module, init
from zerorng.optim._join import join
from zerorng.optim._sharded import ShardedOptimizer

__version__ = "0.1.0"

__all__ = [
    "Layout",
    "Microbatches",
    "NonFiniteGradientError",
    "PeerError",
    "PeerTimeoutError",
    "RankMismatchError",
    "ShardedOptimizer",
    "broadcast_module",
    "comm",
    "data",
    "init",
    "join",
    "microbatches",
    "nn",
    "optim",
    "rng",
]
