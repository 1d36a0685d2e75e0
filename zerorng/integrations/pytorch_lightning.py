"""The classes of `zerorng.integrations.lightning`, for the packages `pytorch_lightning` and `lightning_fabric`."""

# The mixins are typed against `lightning`, of whose classes these are copies.
# mypy: disable-error-code="misc"
from zerorng.integrations._extras import importing, overriding
from zerorng.integrations._lightning_common import common_order
from zerorng.integrations._lightning_fabric import FabricStrategyMixin
from zerorng.integrations._lightning_trainer import SaveOnSignalMixin, TrainerStrategyMixin

with importing("pytorch_lightning", "pytorch_lightning", "lightning_fabric"):
    from lightning_fabric.strategies import DDPStrategy as FabricDDPStrategy
    from lightning_fabric.utilities.distributed import DistributedSamplerWrapper
    from pytorch_lightning import Callback
    from pytorch_lightning.strategies import DDPStrategy

__all__ = ["FabricStrategy", "SaveOnSignal", "Strategy"]


class _CommonOrderSampler(DistributedSamplerWrapper):
    """A distributed sampler whose wrapped sampler gives the same order on all ranks."""

    __iter__ = common_order


@overriding
class Strategy(TrainerStrategyMixin, DDPStrategy):
    """`zerorng.integrations.lightning.Strategy`, for a `pytorch_lightning.Trainer`."""

    _sampler_class = _CommonOrderSampler


@overriding
class FabricStrategy(FabricStrategyMixin, FabricDDPStrategy):
    """`zerorng.integrations.lightning.FabricStrategy`, for a `lightning_fabric.Fabric`."""

    _sampler_class = _CommonOrderSampler


@overriding
class SaveOnSignal(SaveOnSignalMixin, Callback):
    """`zerorng.integrations.lightning.SaveOnSignal`, for a `pytorch_lightning.Trainer`."""
