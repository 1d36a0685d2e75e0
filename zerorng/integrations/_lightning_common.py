"""What the strategies for Lightning's Trainer and for Fabric share. It imports neither of Lightning's packages."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from zerorng.integrations._options import check_options
from zerorng.integrations._seeding import in_common_order
from zerorng.integrations._windows import Windows

_OF_THE_JOB = (
    *("accelerator", "parallel_devices", "cluster_environment", "checkpoint_io", "precision_plugin", "precision"),
    *("process_group_backend", "timeout", "start_method"),
)
# These only tune DDP's own exchange, and change no result.
_OF_DDP_TUNING = ("find_unused_parameters", "gradient_as_bucket_view", "static_graph", "bucket_cap_mb")


def common_order(sampler: Any) -> Iterator[Any]:
    """`__iter__` for a subclass of `DistributedSamplerWrapper`: the wrapped sampler gives all ranks one order."""
    start = super(type(sampler), sampler).__iter__  # This runs the whole of the wrapped sampler.
    return next(in_common_order(lambda: [start()], sampler.epoch))


class StrategyMixin:
    """The arguments and the loaders of a `DDPStrategy` that uses no DDP."""

    _sampler_class: ClassVar[type]  # The package's `DistributedSamplerWrapper`, with `common_order`.

    def __init__(self, options: Mapping[str, Any] | None, broadcast_buffers: bool, others: Mapping[str, Any]) -> None:
        self._zerorng_options, self._broadcast_buffers = check_options(options), bool(broadcast_buffers)
        self._windows = Windows(self._zerorng_options)
        for name, value in others.items():
            if name not in _OF_THE_JOB + _OF_DDP_TUNING and value is not None:
                raise ValueError(
                    f"zerorng takes the place of DDP, so {name}={value!r} would have no effect. Leave it out, or put "
                    "it in zerorng_options if it is one of zerorng's."
                )
        super().__init__(**{name: value for name, value in others.items() if name in _OF_THE_JOB})

    def process_dataloader(self, dataloader: Any) -> Any:
        """Have a sampler that Lightning deals out give all ranks one order."""
        for owner in (dataloader, getattr(dataloader, "batch_sampler", None)):
            sampler = getattr(owner, "sampler", None)
            if type(sampler) is self._sampler_class.__base__:
                sampler.__class__ = self._sampler_class
        return dataloader
