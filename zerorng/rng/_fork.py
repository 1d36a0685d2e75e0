"""Drawing from another stream."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from zerorng._compat.autograd import in_backward
from zerorng._compat.compiler import keep_wrapper, outside_compiler
from zerorng.rng import _generators
from zerorng.rng._keys import derive, encode_labels
from zerorng.rng._run import OpenStream, Run
from zerorng.rng._streams import TrackerState, common_key, stream_key
from zerorng.rng._tracker import tracker

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _Entry(NamedTuple):
    """One entry into a fork: what is needed to put the outer stream back when it ends."""

    outer: TrackerState
    inner: TrackerState
    outer_generators: _generators.TorchState
    labelled: bool
    run: Run | None
    depth: int
    rekeyings: int


class fork:
    """A context manager and decorator that draws from the stream `name`, then puts the outer stream back.

    Each entry gives fresh numbers, counted for each stream. With `labels`, the numbers depend on the labels and not
    on what came before, and so do those of the forks inside. Stock activation checkpointing replays both kinds.
    Only torch's generators change, not Python's or NumPy's.
    """

    def __init__(self, name: str, *labels: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(f'fork takes a stream\'s name, as in rng.fork("tensor"), but got {name!r}.')
        self._name, self._labels = name, labels
        self._entries: list[_Entry] = []

    def __enter__(self) -> None:
        _enter(self._entries, self._name, self._labels)

    def __exit__(self, *exception: object) -> None:
        _leave(self._entries)

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        lazy = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
        if any(test(function) for test in lazy):
            raise TypeError(
                f"fork can't decorate {function!r}: its body would run after the fork has ended. "
                "Put `with rng.fork(...)` around the draws inside it."
            )

        @keep_wrapper
        @functools.wraps(function)
        def forked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with fork(self._name, *self._labels):
                return function(*args, **kwargs)

        return forked


@outside_compiler
def _enter(entries: list[_Entry], name: str, labels: tuple[Any, ...]) -> None:
    opened = OpenStream(name, encode_labels(labels) if labels else "")
    if labels:
        outer = tracker.replayable_state()
        inner = outer._replace(stream=name, scope=derive(*opened), counts=(), pinned=(), passes=None)
        key = derive(stream_key(outer, name, tracker.stream(name)), "labels", opened.labels)
    else:
        outer, inner, key = tracker.next_entry(name)
    outer_generators, run = _generators.get_torch_state(), tracker.run
    tracker.install(inner, key)
    depth, rekeyings = (len(run.open_streams), run.rekeyings) if run else (0, 0)
    entries.append(_Entry(outer, inner, outer_generators, bool(labels), run, depth, rekeyings))
    if run is not None:
        run.open_fork(opened)


@outside_compiler
def _leave(entries: list[_Entry]) -> None:
    entry = entries.pop()
    run = tracker.run
    if run is not entry.run:  # seeded again or loaded meanwhile, which wins
        return
    if run is not None:
        run.close_forks(entry.depth)
        if run.rekeyings != entry.rekeyings:  # a step went by, so the outer generators' states are out of date
            tracker.rekey(_with_later_counts(run.latest, entry.outer, unclocked_only=True))
            return
    state = entry.outer
    if not entry.labelled:
        # Forks made inside this one stay counted. After a manual_seed, the generator no longer names their state.
        last = tracker.tokens.named() or (tracker.recomputed if in_backward() or run is None else run.latest)
        if last is None or (last.interval, last.scope) != (state.interval, state.scope):
            last = entry.inner
        state = _with_later_counts(state._replace(counts=last.counts, pinned=last.pinned), entry.inner)
    tracker.install(state, entry.outer_generators)


def _with_later_counts(state: TrackerState, other: TrackerState, *, unclocked_only: bool = False) -> TrackerState:
    """`state`, with each count raised to `other`'s, so that no entry repeats unless its state was set."""
    for name, count in other.counts:
        if name in dict(state.pinned) or (unclocked_only and tracker.stream(name).clocked):
            continue
        if count > state.count(name):
            state = state.with_count(name, count)
    return state


@outside_compiler
def switch(name: str) -> str:
    """Draw from the stream `name` from now on, and return the name of the stream that was current.

    It counts as one entry, so it gives fresh numbers. It lasts through steps, but not past the end of the fork or
    the micro-batch in which it was made.
    """
    outer, inner, key = tracker.next_entry(name)
    if (run := tracker.run) is not None and not in_backward():
        run.switch(name)
        if run.is_common(inner.interval.microbatch) and not run.open_passes:
            inner = inner._replace(passes=0)
            key = key if name == "init" else derive(common_key(inner.interval), "switch", inner.count(name))
    tracker.install(inner, key)
    return outer.stream


@outside_compiler
def current_stream() -> str:
    """The name of the stream that torch's generators draw from."""
    return tracker.state().stream
