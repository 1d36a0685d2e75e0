"""Strategies for the package `lightning` that shard gradients and optimizer state where DDP replicates them."""

from zerorng.integrations._extras import importing, overriding
from zerorng.integrations._lightning_common import common_order
from zerorng.integrations._lightning_fabric import FabricStrategyMixin
from zerorng.integrations._lightning_trainer import SaveOnSignalMixin, TrainerStrategyMixin

with importing("lightning", "lightning"):
    from lightning.fabric.strategies import DDPStrategy as FabricDDPStrategy
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
    from lightning.pytorch import Callback
    from lightning.pytorch.strategies import DDPStrategy

__all__ = ["FabricStrategy", "SaveOnSignal", "Strategy"]


class _CommonOrderSampler(DistributedSamplerWrapper):
    """A distributed sampler whose wrapped sampler gives the same order on all ranks."""

    __iter__ = common_order


@overriding
class Strategy(TrainerStrategyMixin, DDPStrategy):
    """A Lightning strategy that shards what `configure_optimizers` returns. Use `Trainer(strategy=Strategy())`.

    Other keywords are `DDPStrategy`'s, such as `timeout` and `start_method`.

    Args:
        zerorng_options: Keywords for `zerorng.ShardedOptimizer`, such as `max_chunk_bytes` or `seed`, and
            `per_exchange` and `same_bits`.
        broadcast_buffers: Copy rank 0's buffers to the other ranks after every step.
    """

    _sampler_class = _CommonOrderSampler


@overriding
class FabricStrategy(FabricStrategyMixin, FabricDDPStrategy):
    """A Fabric strategy that shards the optimizers that are set up. Use `Fabric(strategy=FabricStrategy())`.

    It takes the keywords of `Strategy`.
    """

    _sampler_class = _CommonOrderSampler


@overriding
class SaveOnSignal(SaveOnSignalMixin, Callback):
    """A callback for zerorng's strategy: at a signal to any rank, finish the step, save a checkpoint and exit.

    It saves to the file `path`, and takes the `signals` of `zerorng.StopOnSignal`. The exit is a `SystemExit` of 128
    plus the signal's number.
    """
