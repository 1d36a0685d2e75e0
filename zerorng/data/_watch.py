"""Warnings for a sampler that doesn't fit the run that reads it."""

from __future__ import annotations

import threading

import torch

from zerorng._messages import warn
from zerorng.data._course import Course, decode, encode
from zerorng.rng._run import Run
from zerorng.rng._tracker import tracker

_LOOPS_TO_BE_SURE = 3  # A thread that reads during fewer loops may be filling a queue for an evaluation.
_COURSES_KEPT = 16


class Watch:
    """A comparison of one pass over a sampler with the run: with its loops, and with the courses that came before.

    A pass counts as training once a step has come between two of its reads. Reads under `no_grad` don't count.
    """

    def __init__(self, course: Course, shape: tuple[int, int], start_step: int | None) -> None:
        self._course, self._shape, self._start_step = course, shape, start_step  # `shape` is as `Run.loop_shape`.
        self._earlier: list[Course] = []  # over the same data, before this pass or in the checkpoint
        self._run_and_loads: tuple[Run, int] | None = None
        self._first_step = 0
        self._is_training = False
        self._unlike_loops: set[int] | None = set()  # their clocks; None once the count is settled

    def batch_read(self) -> None:
        if (run := tracker.run) is None:
            return
        seen = self._run_and_loads
        if seen is None or seen[0] is not run or seen[1] != run.data_loads:
            self._meet(run)
        if not torch.is_grad_enabled():
            return
        if not self._is_training and run.steps != self._first_step:
            self._is_training = True
            self._check_start_step(run)
            self._record(run)
        is_trainer = threading.get_ident() == run.thread
        if run.before_loop is not None or not is_trainer:
            self._check_count(run, 1 if is_trainer else _LOOPS_TO_BE_SURE)

    def _meet(self, run: Run) -> None:
        self._run_and_loads, self._first_step = (run, run.data_loads), run.steps
        self._earlier = [course for course in decode(run.data_courses) if course.has_data_of(self._course)]
        if not self._is_training:
            self._check_position()
        self._record(run)

    def _record(self, run: Run) -> None:
        """Put this course last. One that was placed with `start_sample` replaces those that it continues."""
        own = self._course
        others = [
            course
            for course in decode(run.data_courses)
            if course != own and not (own.first_step and course.has_data_of(own))
        ]
        run.note_data_courses(encode([*others, own][-_COURSES_KEPT:]))

    def _check_position(self) -> None:
        if not (step := self._start_step):
            return
        position = self._course.position(step)
        earlier = [course for course in self._earlier if course.first_step <= step]
        if not earlier or any(course.position(step) == position for course in earlier):
            return
        last = earlier[-1]
        reached = last.position(step)
        warn(
            f"This zerorng.data sampler does not go on where the run stopped. At {last.step_size} samples a step, "
            f"the run reached sample {reached} at step {step}. At {self._course.step_size} a step, this sampler starts "
            f"at sample {position}, so it {'repeats' if position < reached else 'skips'} {abs(reached - position)} "
            f"samples. Pass start_sample={reached} with start_step={step} to go on, or check=False if this is meant."
        )

    def _check_start_step(self, run: Run) -> None:
        if self._start_step is None and run.data_loads and self._earlier:
            warn(
                "This run was resumed, but its zerorng.data sampler has no start_step, so it repeats the batches of "
                "the first steps. Pass start_step= the number of steps done, or start_step=0 to begin the data anew."
            )

    def _check_count(self, run: Run, loops_needed: int) -> None:
        if self._unlike_loops is None or (shape := run.loop_shape) is None:
            return
        if shape == self._shape:
            if loops_needed > 1:  # A thread can't tell which of a step's loops it reads for.
                self._unlike_loops = None
            return
        self._unlike_loops.add(run.clock)
        if len(self._unlike_loops) >= loops_needed:
            self._unlike_loops = None
            name, place = ("microbatches", 0) if shape[0] != self._shape[0] else ("per_exchange", 1)
            arguments = f"{shape[0]}, per_exchange={shape[1]}" if place else shape[0]
            warn(
                f"A zerorng.data sampler with {name}={self._shape[place]} is read by a loop over "
                f"zerorng.microbatches({arguments}), so a micro-batch's samples depend on the number of replicas, and "
                f"start_step misses its place. Give the sampler {name}={shape[place]}, or check=False if this is meant."
            )
