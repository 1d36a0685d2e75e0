"""Notices for the user, given once a job and not once a rank."""

from __future__ import annotations

import logging
import warnings

from zerorng._layout import world

logger = logging.getLogger("zerorng")
_given: set[str] = set()


def warn(message: str, *, speaker: bool | None = None) -> None:
    """Warn on one rank: the one for which `speaker` is true, by default global rank 0."""
    if world()[0] == 0 if speaker is None else speaker:
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def warn_once(message: str) -> None:
    """As `warn`, but only the first time in a process, even if warnings are errors."""
    if message not in _given:
        _given.add(message)
        warn(message)


def inform(message: str) -> None:
    """Log at INFO on global rank 0."""
    if world()[0] == 0:
        logger.info(message)


def name_ranks(ranks: list[int] | tuple[int, ...], total: int | None = None) -> str:
    """'rank 1', 'ranks 0, 2', or the first few of `total` ranks."""
    shown = sorted(ranks)[:8]
    more = (len(ranks) if total is None else total) - len(shown)
    listed = ", ".join(map(str, shown)) + (f" and {more} more" if more else "")
    return f"rank {listed}" if len(shown) == 1 and not more else f"ranks {listed}"
