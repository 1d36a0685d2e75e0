"""Comparing what ranks say, so that all raise when one refuses its input or when they differ."""

import contextlib
import itertools
import json
import operator
from collections.abc import Callable, Iterator
from typing import Any

from zerorng._errors import RankMismatchError
from zerorng._messages import name_ranks


def group_equal(values: list[Any], ranks: tuple[int, ...]) -> list[list[Any]]:
    """The distinct values as `[value, its first few ranks, how many ranks]`, so the size does not grow with W."""
    # Ranks in branches share one object for equal values, so the root mostly has its own and one other.
    is_shared = all(map(operator.is_, values[1:], itertools.repeat(values[-1])))
    objects = {id(value): value for value in ([values[0], values[-1]] if is_shared else values)}
    texts = {key: json.dumps(value) for key, value in objects.items()}
    if len(set(texts.values())) == 1:
        return [[values[0], list(ranks[:8]), len(values)]]
    groups: dict[str, list[Any]] = {}
    for value, rank in zip(values, ranks, strict=True):
        group = groups.setdefault(texts[id(value)], [value, [], 0])
        group[2] += 1
        if len(group[1]) < 8:
            group[1].append(rank)
    return list(groups.values())


def first_difference(a: Any, b: Any, path: str = "") -> tuple[str, Any, Any] | None:
    """The path to the first place where two JSON values differ, and both sides there."""
    if isinstance(a, dict) and isinstance(b, dict):
        for key in a | b:
            inner = f"{path}, {key}" if path else key
            if found := first_difference(a.get(key, "absent"), b.get(key, "absent"), inner):
                return found
        return None
    return None if json.dumps(a) == json.dumps(b) else (path, a, b)


def require_equal(groups: list[list[Any]], what: str, cure: str) -> None:
    """Raise if the groups of `group_equal` differ. A value `{"error": text}` is a rank's refusal of its input."""
    for value, ranks, count in groups:
        if isinstance(value, dict) and "error" in value:
            raise RankMismatchError(f"{what} failed on {name_ranks(ranks, count)}: {value['error']}")
    first, ranks, count = groups[0]
    for value, other_ranks, other_count in groups[1:]:
        if found := first_difference(first, value):
            path, a, b = found
            raise RankMismatchError(
                f"Ranks disagree in {what}: {path or 'the value'} is {a} on {name_ranks(ranks, count)} "
                f"but {b} on {name_ranks(other_ranks, other_count)}. {cure}"
            )


def different_calls(groups: list[list[Any]]) -> RankMismatchError:
    """The error for ranks that are in different calls, given `group_equal` of the calls' names."""
    where = "; ".join(f"{name_ranks(ranks, count)} in {name}" for name, ranks, count in groups[:4])
    return RankMismatchError(
        f"Ranks are in different calls: {where}. Every rank must make these calls, in the same order. "
        "If data runs out early on some ranks, train inside `with zerorng.join():`."
    )


@contextlib.contextmanager
def all_or_none(compare: Callable[[dict[str, Any]], object]) -> Iterator[dict[str, Any]]:
    """Run checks that may fail on some ranks only. Then all raise, as they do if the facts put here differ.

    `compare` is a collective that ends in `require_equal`. A rank that refused raises its own exception.
    """
    facts: dict[str, Any] = {}
    try:
        yield facts
    except Exception as refusal:
        with contextlib.suppress(RankMismatchError):
            compare({"error": str(refusal)})
        raise
    compare(facts)
