"""A ZeRO-2 optimizer for PyTorch with seeding built in."""

from zerorng import comm, data, nn, optim, rng
from zerorng._checkpoint.errors import CheckpointError
from zerorng._checkpoint.loading import load, load_without_rng
from zerorng._checkpoint.pruning import prune_checkpoints
from zerorng._checkpoint.runs import latest_checkpoint
from zerorng._checkpoint.saving import BackgroundSave, save, save_in_background
from zerorng._engine.microbatches import Microbatches, microbatches
from zerorng._errors import NonFiniteGradientError, PeerError, PeerTimeoutError, RankMismatchError
from zerorng._layout import Layout
from zerorng._signals import StopOnSignal
from zerorng._startup import broadcast_module, init
from zerorng.optim._convert import shard
from zerorng.optim._join import join
from zerorng.optim._sharded import ShardedOptimizer

__version__ = "0.1.0"

__all__ = [
    "BackgroundSave",
    "CheckpointError",
    "Layout",
    "Microbatches",
    "NonFiniteGradientError",
    "PeerError",
    "PeerTimeoutError",
    "RankMismatchError",
    "ShardedOptimizer",
    "StopOnSignal",
    "broadcast_module",
    "comm",
    "data",
    "init",
    "join",
    "latest_checkpoint",
    "load",
    "load_without_rng",
    "microbatches",
    "nn",
    "optim",
    "prune_checkpoints",
    "rng",
    "save",
    "save_in_background",
    "shard",
]
