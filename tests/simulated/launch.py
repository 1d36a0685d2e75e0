"""Running a scenario on ranks that each have a simulated device."""

import importlib
import inspect

import pytest

from tests.ranks import run_ranks
from tests.simulated import build, device, nccl
from tests.simulated.watch import take_races


def run_simulated(size, function, *args, **kwargs):
    """As `run_ranks`, with the device on every rank. A race fails the test."""
    return run_ranks(size, _rank_main, build.library(), function, *args, **kwargs)


def on_simulated(*sizes):
    """As `on_ranks`, with the device on every rank. A race fails the test."""

    def decorate(function):
        def test(size, **kwargs):
            run_simulated(size, _call_body, function.__module__, function.__name__, **kwargs)

        size = inspect.Parameter("size", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([size, *inspect.signature(function).parameters.values()])
        test.__name__, test.__doc__, test.body = function.__name__, function.__doc__, function
        return pytest.mark.parametrize("size", sizes)(test)

    return decorate


def _call_body(module, name, /, **kwargs):
    getattr(importlib.import_module(module), name).body(**kwargs)


def _rank_main(library, function, /, *args, **kwargs):
    device.install(library)
    nccl.install()
    result = function(*args, **kwargs)
    races = take_races()
    assert not races, "\n".join([f"The device saw {len(races)} races:", *races[:20]])
    return result
