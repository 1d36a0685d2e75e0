"""Running a scenario on ranks that each have a simulated device."""

from tests.ranks import on_ranks, run_ranks
from tests.simulated import build, device, nccl
from tests.simulated.watch import take_races


def run_simulated(size, function, *args, **kwargs):
    """As `run_ranks`, with the device on every rank. A race fails the test."""
    return run_ranks(size, _rank_main, build.library(), function, *args, **kwargs)


def on_simulated(*sizes):
    """As `on_ranks`, with the device on every rank. A race fails the test."""
    return on_ranks(*sizes, run=run_simulated)


def _rank_main(library, function, /, *args, **kwargs):
    device.install(library)
    nccl.install()
    result = function(*args, **kwargs)
    races = take_races()
    assert not races, "\n".join([f"The device saw {len(races)} races:", *races[:20]])
    return result
