"""The error for a framework that is not installed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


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
