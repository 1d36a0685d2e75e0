"""What start-up, the optimizer, `microbatches` and checkpoints tell the tracker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from zerorng._layout import Layout
from zerorng._messages import warn
from zerorng.rng import _forward, _generators
from zerorng.rng._given import given
from zerorng.rng._habits import habits
from zerorng.rng._keys import check_count, check_seed, derive
from zerorng.rng._ranks import call_before_collectives
from zerorng.rng._run import Draws, Run, check_draws
from zerorng.rng._saved import (
    check_local_state,
    has_common_generators,
    load_local_state,
    load_resharded_state,
    local_state,
    saved_seed,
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
    "earlier_seed",
    "fingerprint",
    "has_common_generators",
    "has_drawn_between_microbatches",
    "has_equal_masks",
    "is_seeded",
    "keeps_seed_against",
    "load_data_courses",
    "load_local_state",
    "load_resharded_state",
    "load_seed_and_clock",
    "local_state",
    "loop_computed_with",
    "loop_finished",
    "loop_started",
    "microbatch_started",
    "optimizer_built",
    "seed_and_clock",
    "seed_conflict",
    "set_draws",
    "start",
    "step_finished",
    "stop",
    "trainers_microbatch_started",
]


def is_seeded() -> bool:
    """Whether the tracker has a seed."""
    return tracker.run is not None


def start(
    seed: int,
    layout: Layout,
    *,
    stream: str = "init",
    draws: Draws = None,
    is_given: bool = False,
    keep_seed: bool = False,
) -> None:
    """Restart at clock 0, dropping the streams added since the last start.

    `draws` says when the host's generators differ between replicas: from now on ("different"), once an optimizer is
    built (None), or only inside forward passes, micro-batches and forks ("same"). If the seed `is_given` by the
    program, a load that replaces it says so, and with `keep_seed` none does.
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
    given.restart(seed if is_given else None, is_kept=keep_seed)
    habits.restart(is_replicated=layout.dp_size > 1)
    if draws == "same":
        _forward.start_watching()


def stop() -> None:
    """Forget the seed and every added stream."""
    tracker.reset()
    given.restart(None)
    habits.restart(is_replicated=False)
    _forward.stop_watching()
    _generators.use_device(torch.device("cpu"))


def earlier_seed() -> int | None:
    """The seed that the program set before it called `init` with none, if any."""
    return given.earlier_seed()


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
    if tracker.run is None:
        if seed is None:
            return
        start(seed, layout, stream="dropout", is_given=True)
    run = tracker.seeded_run()
    given.optimizer_built(seed)
    run.note_optimizer()
    _finish_building(run, layout)
    habits.optimizer_built()


def _finish_building(run: Run, layout: Layout) -> None:
    if _settle(run, layout) or run.building or run.open_streams[0].name == "init":
        tracker.finish_building()
        tracker.start_interval(run.latest.interval.microbatch, run.latest)


def step_finished() -> None:
    """Tick the clock and re-key torch's generators."""
    if tracker.run is not None:
        given.before_rekeying()
        tracker.tick()
        given.after_rekeying(is_step=True)
        habits.step_finished()


def loop_started() -> None:
    """Tick the clock. The generators go on as they were until a micro-batch starts or the loop ends."""
    if tracker.run is not None:
        tracker.run.tick()


def _give_loop_its_own_clock(run: Run) -> None:
    """Two loops that were both made before either ran would otherwise share a clock, and so their draws."""
    if run.looped:
        loop_started()


def microbatch_started(index: int, shape: tuple[int, int] | None = None) -> None:
    """Re-key, so that the draws to come depend on the seed, the clock and `index` alone."""
    if (run := tracker.run) is None:
        return
    if run.before_loop is None:
        habits.entering_loop()
        tracker.look_for_host_seeding()
    given.before_rekeying()
    _give_loop_its_own_clock(run)
    tracker.note_positions()
    run.note_loop_shape(shape)
    run.enter_microbatch()
    tracker.start_interval(index)
    given.after_rekeying()


def trainers_microbatch_started(index: int) -> Callable[[], None]:
    """As `microbatch_started`, until the call that this returns, or a step. The generators then go on as before.

    Between its micro-batches a trainer loads data and evaluates, which must not meet the same numbers each time.
    """
    run, named, before = tracker.seeded_run(), tracker.tokens.named(), _generators.get_torch_state()
    microbatch_started(index)

    def finish() -> None:
        if tracker.run is run and run.before_loop is not None:
            habits.leaving_loop()
            given.before_rekeying()
            tracker.return_from_microbatch(named, before)
            given.after_rekeying()
            habits.left_trainers_microbatch()

    return finish


def has_drawn_between_microbatches() -> bool:
    """On several replicas: whether the default generators have drawn since a trainer's last micro-batch or step."""
    return habits.has_drawn_since_trainers_microbatch()


def loop_finished() -> None:
    """Re-key, so that no later draw depends on which micro-batches this rank ran."""
    if (run := tracker.run) is not None:
        habits.leaving_loop()
        given.before_rekeying()
        _give_loop_its_own_clock(run)
        tracker.note_positions()
        tracker.start_interval(carried=run.leave_microbatch())
        run.finish_loop()
        given.after_rekeying()
        habits.left_step_or_loop()


def loop_computed_with(threads: list[int]) -> None:
    """Note the replicas' distinct thread counts, after a loop on the CPU has run to its end."""
    if (run := tracker.run) is not None:
        habits.compare_threads(threads, run.threads)
        run.note_threads(threads[0])


def fingerprint() -> str:
    """A digest that is equal in a tensor group unless a stream that it shares has drifted during this step."""
    if (run := tracker.run) is None:
        return _generators.torch_digest()
    return derive(run.seed, run.clock, sorted(run.history.items()), sorted(tracker.positions().items()))[:16]


def has_equal_masks() -> bool:
    """Whether dropout is drawing from the `init` stream, which all replicas share."""
    if (run := tracker.run) is None or run.draws == "same":
        return False
    return tracker.state().stream == "init" and tracker.manual_seed() is None


def seed_and_clock() -> tuple[int, int] | None:
    """What an optimizer's state dict carries."""
    return None if tracker.run is None else (tracker.run.seed, tracker.run.clock)


def data_courses() -> str:
    """zerorng.data's record of its samplers, which an optimizer's state dict carries too. Empty if there were none."""
    run = tracker.run
    # A fresh optimizer's state dict may be the list of keys that torch.distributed.checkpoint demands of a file.
    return run.data_courses if run is not None and (run.steps or run.data_loads) else ""


def load_data_courses(courses: str) -> None:
    tracker.seeded_run().note_data_courses(courses, loaded=True)


def keeps_seed_against(state: Any) -> bool:
    """Whether the program has asked that a load leave this saved random state out."""
    return given.outranks(saved_seed(state))


def seed_conflict(state: Any, source: str) -> str | None:
    """A notice if loading this saved random state would replace a seed that the program gave."""
    return given.conflict(saved_seed(state), source)


def load_seed_and_clock(seed: int, clock: int, layout: Layout, *, is_blank: bool = False) -> bool:
    """Go on as after the step that ended at `clock`, and return whether that moved the run.

    Loading what is in force rewinds nothing. Nor does a reset: a state that `is_blank`, from before its optimizer's
    first step in this run. Python's and NumPy's generators are left to the caller, who may have restored them already.
    """
    seed, clock, run = check_seed(seed), check_count("clock", clock), tracker.run
    if run is not None:
        is_again = given.note_state_dict(seed, clock)
        is_reset = is_blank and run.was_before_a_first_step(seed, clock)
        if is_reset or (run.seed, run.clock) == (seed, clock) or given.outranks(seed):
            _finish_building(run, layout)
            return False
        if (notice := given.conflict(seed, "The optimizer's state")) is not None:
            warn(notice)
        elif is_again and seed == run.seed:
            given.tell_of_replay()
    given.note_loaded(seed)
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
    habits.generators_replaced()
    return True


def _settle(run: Run, layout: Layout) -> bool:
    """Replace coordinates that were a guess. Returns whether they changed."""
    if run.knows_coords:
        return False
    guess = run.coords
    run.place(Coordinates.of(layout), is_known=True)
    _generators.use_device(layout.device)
    if guess.dp != run.coords.dp and not run.building and run.draws != "same":
        tracker.key_python_and_numpy(per_replica=True)
    return guess != run.coords
