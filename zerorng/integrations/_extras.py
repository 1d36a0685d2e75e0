"""The errors for a framework that is not installed, or has changed."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import TypeVar

_Class = TypeVar("_Class", bound=type)


@contextlib.contextmanager
def importing(extra: str, *packages: str) -> Iterator[None]:
    """Name the cure if one of `packages` is missing. A failure inside an installed package stays as it is."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in packages:
            raise
        raise ModuleNotFoundError(
            f"zerorng.integrations.{extra} needs the package {package}. In a clone of zerorng, run: "
            f'pip install ".[{extra}]"',
            name=package,
        ) from error


def overriding(cls: _Class) -> _Class:
    """Refuse a subclass of a framework's class if that has lost a method which the subclass overrides.

    The framework would no longer call it, and might train with DDP or without zerorng. A method counts as an override
    if it is public, or calls the one of its own name. The framework's class is the last base, after any mixins.
    """
    base = cls.__bases__[-1]
    members = [pair for own in cls.__mro__ if own not in base.__mro__ for pair in vars(own).items()]
    methods = {name: inspect.unwrap(value) for name, value in members if inspect.isfunction(value)}
    overrides = [
        name for name, method in methods.items() if not name.startswith("_") or name in method.__code__.co_names
    ]
    if gone := [name for name in overrides if not hasattr(base, name)]:
        package = base.__module__.partition(".")[0]
        raise ImportError(
            f"{package} {getattr(sys.modules[package], '__version__', '')} has no {base.__name__}.{', '.join(gone)}, "
            f"which zerorng overrides. Upgrade zerorng, or install a version of {package} that its manual names."
        )
    return cls
