"""Reading what the device has seen: races, and the counts of what a block of code cost."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field

from tests.simulated import device


@dataclass
class Counts:
    """What one rank did during a block, on all of its threads. Each Counter has a `total()`."""

    host_waits: Counter = field(default_factory=Counter)  # calls that block the host, by call and line
    launches: Counter = field(default_factory=Counter)  # kernels and copies, by operator
    collectives: Counter = field(default_factory=Counter)  # on the device, by name
    live_bytes: int = 0  # in tensors, at the end
    peak_bytes: int = 0  # the most that `live_bytes` was
    held_bytes: int = 0  # freed, but kept by `record_stream` at the end


@contextlib.contextmanager
def counting():
    """Yield a `Counts` that is filled in when the block ends. An inner block restarts an outer one's peak."""
    counts, before = Counts(), device.native.read_log()
    device.native.reset_peak()
    yield counts
    after = device.native.read_log()
    for name in ("host_waits", "launches", "collectives"):
        setattr(counts, name, Counter(after[name]) - Counter(before[name]))
    counts.live_bytes, counts.peak_bytes, counts.held_bytes = device.native.memory_bytes()


def take_races():
    """Describe each race since the last call. A race that a scenario does not take fails it."""
    races = sorted(device.native.read_log()["races"])
    device.native.forget_races()
    return races
