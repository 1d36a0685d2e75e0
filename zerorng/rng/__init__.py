"""Random streams that ranks share or keep apart, as each use needs. See docs/randomness.md."""

from zerorng.rng._fork import current_stream, fork, switch

__all__ = ["current_stream", "fork", "switch"]
