"""The tensor that stands in `p.grad` for a gradient that is spread over the ranks."""

from zerorng._grads.placeholder.source import Owner, Source
from zerorng._grads.placeholder.tensor import Placeholder, guard_sharing

__all__ = ["Owner", "Placeholder", "Source", "guard_sharing"]
