"""Whether samples are dealt to the ranks so that a step has the same micro-batches on any number of them."""

from __future__ import annotations

from zerorng import _layout
from zerorng.data import MicrobatchSampler
from zerorng.integrations import _conditions
from zerorng.integrations._windows import Windows


def is_ragged(samples: int, batch_size: int, ranks: int, *, drop_last: bool) -> bool:
    """Whether the ranks can't share evenly the batches that one rank alone would take from an epoch."""
    batches, rest = divmod(samples, batch_size)
    return batches % ranks > 0 or (rest > 0 and not drop_last)


def check_own_sampler(sampler: MicrobatchSampler, windows: Windows) -> None:
    """zerorng's sampler deals whole runs itself."""
    count, given = sampler._microbatches, sampler._per_exchange  # noqa: SLF001
    if given != windows.per_exchange or count % (given * _layout.world()[1]):
        windows.conditions.tell(_conditions.OTHER_RUNS, count=count, given=given, per_exchange=windows.per_exchange)
