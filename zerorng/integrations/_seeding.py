"""Starting the random streams from a framework's seed, and keeping samplers equal on all ranks afterwards."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from zerorng import _layout, rng
from zerorng._engine.registry import gather_from_world
from zerorng.comm._control.registry import regroup_after_errors
from zerorng.rng import _generators
from zerorng.rng import _hooks as rng_hooks
from zerorng.rng._keys import derive
from zerorng.rng._tracker import tracker

_Item = TypeVar("_Item")


class _Habit(NamedTuple):
    """How a script has seeded one rank."""

    seed: int
    running: int | None  # The run's seed, if the generators are on zerorng's streams.
    torch: int  # This and the next two are equal on ranks that would draw alike.
    python: str
    numpy: str


def start_streams(options: Mapping[str, Any]) -> int:
    """Seed the streams for training, and return the seed in force. Every rank must call it.

    Unless `options` has a seed, the last one that the script set on rank 0 counts. That is torch's, which `set_seed`
    and `seed_everything` set, unless the generators are on zerorng's streams already: then those go on.

    Unless it has `draws`, generators that the script seeded alike on all ranks stay equal outside forward passes, as
    with the stock class, and the others differ.
    """
    layout = _layout.current()
    if layout.dp_size != layout.world_size:
        raise ValueError(
            f"zerorng.init() made {layout.dp_size} replica(s) of {layout.world_size} ranks, but the framework gives "
            "every rank its own batches. Leave out tensor_parallel= and mesh=, or write the training loop yourself."
        )
    regroup_after_errors()  # An earlier run in these processes may have failed.
    host = _generators.get_host_state()
    rows = gather_from_world(_habit(options.get("seed"), host), "seeding the framework's ranks")
    habits = [_Habit(*row) for row in rows]
    seed = habits[0].seed
    differing = {name for name in ("torch", "python", "numpy") if len({getattr(each, name) for each in habits}) > 1}
    draws = options.get("draws", rng_hooks.declared_draws())
    may_infer = len(habits) > 1 or options.get("same_bits", True)  # One rank must then draw as several would.
    if is_inferred := "draws" not in options and draws != "different" and may_infer:
        draws = None if "torch" in differing else "same"
    if is_new := any(habit.running != seed for habit in habits):
        added = dict(tracker.streams)
        rng.seed_all(seed)
        tracker.use_streams(added)
    rng_hooks.set_draws(draws)
    start_training()
    if is_new and is_inferred and options.get("seed") is None:
        _keep_host_habits(host, differing)
    return seed


def _habit(seed: int | None, host: _generators.HostState) -> _Habit:
    run = tracker.run if tracker.tokens.named() is not None else None
    running = None if run is None else run.seed
    own = torch.initial_seed() if running is None else running
    is_shared = run is None or run.building or run.draws == "same"
    sharing = own if is_shared else _layout.world()[0]
    return _Habit(own if seed is None else seed, running, sharing, derive(host.python), derive(host.numpy))


def _keep_host_habits(before: _generators.HostState, differing: set[str]) -> None:
    """Python's and NumPy's generators go on from the script's own states if those were equal, and else still differ."""
    if rng_hooks.declared_draws() == "same":
        _generators.key_python_and_numpy(derive("host", rng.seed_for("framework"), _layout.world()[0]))
    own = _generators.get_host_state()
    _generators.set_host_state(own._replace(**{name: getattr(before, name) for name in {*own._fields} - differing}))


def start_training() -> None:
    """Give each replica its own numbers, as building an optimizer does."""
    rng_hooks.optimizer_built(None, _layout.current())


def follow_saved_draws(states: Any) -> None:
    """Take the `draws` of `rng.gather_states()`'s result where that lets the generators go on exactly."""
    size = _layout.world()[1]
    if isinstance(states, list) and states and size in (1, len(states)) and (saved := states[0].get("tracker")):
        rng_hooks.set_draws(saved.get("draws"))


def in_common_order(start: Callable[[], Iterable[_Item]], *labels: Any) -> Iterator[_Item]:
    """Run a sampler with the global generators equal on all ranks, and set by the seed and `labels` alone.

    Frameworks run the whole sampler on every rank, and deal out its order. One that shuffles with a global generator
    would otherwise give each replica another order, so that an epoch repeats some samples and leaves out others.
    """
    if not rng_hooks.is_seeded():
        yield from start()
        return
    items, end = None, object()
    for place in itertools.count():
        with rng.seeded(rng.seed_for("sampler", *labels, place)):
            items = iter(start()) if items is None else items
            item: Any = next(items, end)
        if item is end:
            return
        yield item
