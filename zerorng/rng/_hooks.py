"""What start-up, the optimizer, `microbatches` and checkpoints tell the tracker."""

from __future__ import annotations

from zerorng._layout import Layout
from zerorng.rng import _forward, _generators
from zerorng.rng._keys import check_count, check_seed, derive
from zerorng.rng._ranks import call_before_collectives
from zerorng.rng._run import Draws, Run, check_draws
from zerorng.rng._saved import (
    check_local_state,
    has_common_generators,
    load_local_state,
    load_resharded_state,
    local_state,
)
from zerorng.rng._streams import Coordinates, Interval
from zerorng.rng._tracker import tracker

__all__ = [
    "call_before_collectives",
    "check_draws",
    "check_local_state",
    "check_optimizer_seed",
    "check_seed",
    "data_courses",
    "declared_draws",
    "fingerprint",
    "has_common_generators",
    "is_seeded",
    "load_data_courses",
    "load_local_state",
    "load_resharded_state",
    "load_seed_and_clock",
    "local_state",
    "loop_finished",
    "loop_started",
    "microbatch_started",
    "optimizer_built",
    "seed_and_clock",
    "set_draws",
    "start",
    "step_finished",
]


def is_seeded() -> bool:
    """Whether the tracker has a seed."""
    return tracker.run is not None


def start(seed: int, layout: Layout, *, stream: str = "init", draws: Draws = None) -> None:
    """Restart at clock 0, dropping the streams added since the last start.

    `draws` says when the host's generators differ between replicas: from now on ("different"), once an optimizer is
    built (None), or only inside forward passes, micro-batches and forks ("same").
    """
    seed = check_seed(seed)
    check_draws(draws)
    tracker.stream(stream)
    if draws == "different" and stream == "init":
        stream = "dropout"
    tracker.use_streams(tracker.declared | {stream: tracker.declared.get(stream, tracker.streams[stream])})
    tracker.tokens.forget_manual_seeds()
    _generators.use_device(layout.device)
    tracker.begin(Interval(seed, building=stream == "init"), Coordinates.of(layout), stream, draws=draws)
    if draws == "same":
        _forward.start_watching()


def declared_draws() -> Draws:
    """The `draws` that is in force."""
    return None if tracker.run is None else tracker.run.draws


def set_draws(draws: Draws) -> None:
    """Change the `draws` of a seeded run, and keep its seed and clock. Every rank must call it."""
    check_draws(draws)
    run = tracker.seeded_run()
    if draws == run.draws:
        return
    run.declare(draws)
    if draws == "same":
        _forward.start_watching()
    tracker.restart_generators()


def check_optimizer_seed(seed: int | None) -> None:
    """Raise what `optimizer_built` would, and change nothing."""
    if seed is None:
        return
    seed, run = check_seed(seed), tracker.run
    if run is not None and not run.loaded and seed != run.seed:
        raise ValueError(
            f"The optimizer got seed={seed}, but this process already has seed {run.seed}. Leave the optimizer's seed "
            f"out, or call zerorng.init(seed={seed}) first to start a new run."
        )


def optimizer_built(seed: int | None, layout: Layout) -> None:
    """End the building of models. A seed and a clock that are in force stay."""
    check_optimizer_seed(seed)
    run = tracker.run
    if run is None:
        if seed is not None:
            start(seed, layout, stream="dropout")
        return
    if _settle(run, layout) or run.building or run.open_streams[0].name == "init":
        tracker.finish_building()
        tracker.start_interval(run.latest.interval.microbatch, run.latest)


def step_finished() -> None:
    """Tick the clock and re-key torch's generators."""
    if tracker.run is not None:
        tracker.tick()


def loop_started() -> None:
    """Tick the clock. The generators go on as they were until a micro-batch starts or the loop ends."""
    if tracker.run is not None:
        tracker.run.tick()


def _give_loop_its_own_clock(run: Run) -> None:
    """Two loops that were both made before either ran would otherwise share a clock, and so their draws."""
    if run.looped:
        loop_started()


def microbatch_started(index: int, count: int | None = None) -> None:
    """Re-key, so that the draws to come depend on the seed, the clock and `index` alone."""
    if (run := tracker.run) is None:
        return
    _give_loop_its_own_clock(run)
    tracker.note_positions()
    run.note_loop_count(count)
    run.enter_microbatch()
    tracker.start_interval(index)


def loop_finished() -> None:
    """Re-key, so that no later draw depends on which micro-batches this rank ran."""
    if (run := tracker.run) is not None:
        _give_loop_its_own_clock(run)
        tracker.note_positions()
        tracker.start_interval(carried=run.leave_microbatch())
        run.finish_loop()


def fingerprint() -> str:
    """A digest that is equal in a tensor group unless a stream that it shares has drifted during this step."""
    if (run := tracker.run) is None:
        return _generators.torch_digest()
    return derive(run.seed, run.clock, sorted(run.history.items()), sorted(tracker.positions().items()))[:16]


def seed_and_clock() -> tuple[int, int] | None:
    """What an optimizer's state dict carries."""
    return None if tracker.run is None else (tracker.run.seed, tracker.run.clock)


def data_courses() -> str:
    """zerorng.data's record of its samplers, which an optimizer's state dict carries too. Empty if there were none."""
    return "" if tracker.run is None else tracker.run.data_courses


def load_data_courses(courses: str) -> None:
    tracker.seeded_run().note_data_courses(courses, loaded=True)


def load_seed_and_clock(seed: int, clock: int, layout: Layout) -> None:
    """Go on as after the step that ended at `clock`. Loading what is in force rewinds nothing.

    Python's and NumPy's generators are left to the caller, who may have restored them already.
    """
    seed, clock, run = check_seed(seed), check_count("clock", clock), tracker.run
    if run is not None and (run.seed, run.clock) == (seed, clock):
        optimizer_built(None, layout)
        return
    if run is None:
        _generators.use_device(layout.device)
        with _generators.preserved():
            run = tracker.begin(Interval(seed, clock), Coordinates.of(layout), "dropout")
    _settle(run, layout)
    carried = run.leave_microbatch()
    run.jump_to(seed, clock)
    tracker.tokens.forget_manual_seeds()
    tracker.finish_building()
    tracker.start_interval(carried=carried)


def _settle(run: Run, layout: Layout) -> bool:
    """Replace coordinates that were a guess. Returns whether they changed."""
    if run.knows_coords:
        return False
    guess = run.coords
    run.place(Coordinates.of(layout), is_known=True)
    _generators.use_device(layout.device)
    if guess.dp != run.coords.dp and not run.building:
        tracker.key_python_and_numpy(per_replica=True)
    return guess != run.coords
