"""Every name, argument and flag that was released is still there. Compatible additions pass."""

import argparse
import importlib
import json
import types
from pathlib import Path

import pytest

from tests.released import surface

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())

LIBRARY = """
import dataclasses

__all__ = ["Failure", "Report", "Thing", "gather", "make"]

def make(size, scale=1.0, *, seed=None, strict=False): ...
def gather(first, *others): ...

class Failure(RuntimeError, ValueError): ...

@dataclasses.dataclass
class Report:
    norm: float

class _Base:
    def __init__(self, count):
        self.count = count
    def close(self): ...

class Thing(_Base):
    def __iter__(self): ...
    @property
    def state(self): ...
    @state.setter
    def state(self, value): ...
"""


def library_surface(source):
    module = types.ModuleType(__name__)
    exec(source, vars(module))
    return surface.of_module(module)


def library_losses(old, new):
    assert LIBRARY.count(old) == 1
    return surface.losses(library_surface(LIBRARY), library_surface(LIBRARY.replace(old, new)))


def command_surface(**flags):
    parser = argparse.ArgumentParser()
    command = parser.add_subparsers().add_parser("plan")
    for name, keywords in flags.items():
        command.add_argument(f"--{name}", **keywords)
    return surface.of_parser("tool", parser)


def test_everything_that_was_recorded_is_checked():
    assert list(RELEASED) == [*surface.MODULES, *surface.COMMANDS]
    assert all(RELEASED.values())


@pytest.mark.parametrize("module", surface.MODULES)
def test_a_module_keeps_its_released_names(module):
    assert surface.losses(RELEASED[module], surface.of_module(importlib.import_module(module))) == []


@pytest.mark.parametrize("command", surface.COMMANDS)
def test_a_command_keeps_its_released_flags(command):
    assert surface.losses(RELEASED[command], surface.of_command(command)) == []


@pytest.mark.parametrize(
    ("old", "new", "culprit"),
    [
        (', "make"]', "]", "make is gone"),
        ("size, scale", "count, scale", "make: parameters"),
        ("scale=1.0", "scale=2.0", "make: parameters"),
        ("scale=1.0", "scale", "make: parameters"),
        ("scale=1.0, *", "*, scale=1.0", "make: parameters"),
        ("size, scale", "size, /, scale", "make: parameters"),
        ("size, scale", "size, shift=0, scale", "make: parameters"),
        ("seed=None, ", "", "make: parameters"),
        ("seed=None, ", "seed=None, device, ", "make: parameters"),
        ("first, *others", "first, second=None, *others", "gather: parameters"),
        ("RuntimeError, ValueError", "RuntimeError", "Failure: bases"),
        ("norm: float", "length: float", "Report.norm is gone"),
        ("Thing(_Base)", "Thing", "Thing.close is gone"),
        ("def close(self)", "def close(self, now)", "Thing.close: parameters"),
        ("self.count = count", "self._count = count", "Thing.count is gone"),
        ("__iter__", "_iterate", "Thing.__iter__ is gone"),
        ("@state.setter\n    def state", "def _set_state", "Thing.state: settable"),
    ],
)
def test_the_check_catches_a_loss(old, new, culprit):
    assert any(line.startswith(f"{__name__}.{culprit}") for line in library_losses(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("scale=1.0", "scale=1.0, shift=0"),
        ("seed=None, ", "seed=None, device=None, "),
        ("strict=False", "strict=False, **more"),
        ("(size, ", "(size=1, "),
        ("norm: float", "norm: float\n    clipped: bool = False"),
        ("RuntimeError, ValueError", "NotImplementedError, ValueError"),
        ("class Thing(_Base):", "class Thing(_Base):\n    def close(self): ...\n    def open(self): ..."),
        ("self.count = count", "self._count = count\n    count = property(lambda self: self._count)"),
    ],
)
def test_the_check_allows_an_addition(old, new):
    assert library_losses(old, new) == []


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"dtype": {"choices": "abc", "default": "a"}, "ranks": {}}, None),
        ({}, "--dtype is gone"),
        ({"dtype": {"choices": "a", "default": "a"}}, "--dtype: choices"),
        ({"dtype": {"choices": "ab", "default": "b"}}, "--dtype: default"),
        ({"dtype": {"choices": "ab", "default": "a", "required": True}}, "--dtype: required"),
        ({"dtype": {"choices": "ab", "default": "a"}, "ranks": {"required": True}}, "--ranks is new and required"),
    ],
)
def test_the_check_judges_a_change_of_flags(flags, expected):
    found = surface.losses(command_surface(dtype={"choices": "ab", "default": "a"}), command_surface(**flags))
    assert [line.partition(" changed")[0] for line in found] == ([f"tool plan {expected}"] if expected else [])
