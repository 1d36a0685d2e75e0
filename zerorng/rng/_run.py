"""The record of a seeded training run. No generator is touched here."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from zerorng.rng._generators import HostState
from zerorng.rng._keys import derive
from zerorng.rng._streams import Coordinates, TrackerState

Draws = Literal["same", "different"] | None
_OPEN = 2**63  # the end of a range of clocks that has not ended


def check_draws(draws: object) -> None:
    if draws not in ("same", "different", None):
        raise ValueError(
            f'draws={draws!r} is unknown. Pass "same" for a script that gave all ranks one seed, or "different" for '
            "one that used seed + rank."
        )


class OpenStream(NamedTuple):
    """An entry of `Run.open_streams`: the base stream, which is first, or a fork that has not ended."""

    name: str
    labels: str = ""


@dataclass
class Run:
    """What a seeded tracker knows of the training run: its seed, its clock, and which streams are open.

    Unlike a `TrackerState`, it is not rewound when a program restores torch's generator.
    """

    seed: int
    clock: int
    coords: Coordinates
    open_streams: list[OpenStream]
    latest: TrackerState  # the last state installed outside a backward pass
    building: bool = False  # no optimizer has been built, and no step taken
    loaded: bool = False  # the seed came from a checkpoint
    knows_coords: bool = True  # false while `coords` are a guess that the first optimizer may correct
    before_loop: tuple[list[OpenStream], TrackerState] | None = None
    looped: bool = False  # a loop has run at this clock
    rekeyings: int = 0
    first_stream: str = ""  # the stream that the last re-keying started
    history: dict[str, str] = field(default_factory=dict)  # `positions` at this step's re-keyings, chained
    steps: int = 0  # taken by this process, so not saved
    loop_shape: tuple[int, int] | None = None  # the count and `per_exchange` of the last loop to start
    thread: int = field(default_factory=threading.get_ident)  # the one that trains, and so owns the generators
    data_courses: str = ""  # zerorng.data's record of its samplers, which is saved with the run
    data_loads: int = 0  # how often a checkpoint has replaced that record
    draws: Draws = None
    open_passes: int = 0  # forward passes that have forked and not ended
    has_looped: bool = False
    host_mark: HostState | str | None = None  # Python's and NumPy's states at the last loop's start, or their key since
    is_host_seeded: bool = False  # the program has seeded one of them since zerorng did
    threads: int | None = None  # how many the last loop computed with on the CPU, in this process or the saved one
    stepless: list[range] = field(default_factory=list)  # the clocks from each optimizer's building to the next step
    set_aside: HostState | None = None  # Python's and NumPy's states, while a micro-batch has its own

    def is_common(self, microbatch: int | None) -> bool:
        """Whether all replicas are to have the same generators on the host, outside forward passes."""
        is_on_base = len(self.open_streams) == 1 and self.open_streams[0].name in ("init", "dropout")
        return self.draws == "same" and microbatch is None and is_on_base

    def declare(self, draws: Draws) -> None:
        self.draws = draws

    def count_open_passes(self, change: int) -> None:
        self.open_passes += change

    def mark_host(self, mark: HostState | str | None, *, is_seeded: bool) -> None:
        self.host_mark, self.is_host_seeded = mark, is_seeded

    def keep_aside(self, state: HostState | None) -> None:
        self.set_aside = state

    def place(self, coords: Coordinates, *, is_known: bool) -> None:
        self.coords, self.knows_coords = coords, is_known

    def note_installed(self, state: TrackerState) -> None:
        self.latest = state

    def note_rekeying(self, stream: str) -> None:
        self.rekeyings, self.first_stream = self.rekeyings + 1, stream
        self.thread = threading.get_ident()

    def note_data_courses(self, courses: str, *, loaded: bool = False) -> None:
        self.data_courses, self.data_loads = courses, self.data_loads + loaded

    def note_loop_shape(self, shape: tuple[int, int] | None) -> None:
        self.loop_shape = shape

    def note_positions(self, positions: dict[str, str]) -> None:
        for name, position in positions.items():
            self.history[name] = derive(self.history.get(name), position)

    def open_fork(self, opened: OpenStream) -> None:
        self.open_streams.append(opened)

    def close_forks(self, depth: int) -> None:
        """End every open stream but the first `depth`."""
        del self.open_streams[depth:]

    def switch(self, name: str) -> None:
        self.open_streams[-1] = self.open_streams[-1]._replace(name=name)

    def finish_building(self) -> None:
        self.building = False
        self._leave_init()

    def _leave_init(self) -> None:
        if self.open_streams[0].name == "init":
            self.open_streams[0] = OpenStream("dropout")

    def tick(self) -> None:
        self.clock, self.looped = self.clock + 1, False

    def finish_step(self) -> None:
        self.steps += 1
        self._end_stepless()
        self.tick()
        self.history.clear()

    def jump_to(self, seed: int, clock: int) -> None:
        """Go on as after a saved run's step."""
        self._end_stepless()
        self.seed, self.clock, self.loaded, self.looped = seed, clock, True, False
        self.open_streams[0] = OpenStream("dropout")
        self.history.clear()

    def enter_microbatch(self) -> None:
        outside = self.leave_microbatch()
        self.before_loop = (list(self.open_streams), outside)
        self._leave_init()  # which would give every micro-batch the same masks

    def leave_microbatch(self) -> TrackerState:
        """Undo what a micro-batch did to the open streams, and return the last state outside one."""
        if self.before_loop is None:
            return self.latest
        (open_streams, state), self.before_loop = self.before_loop, None
        self.open_streams[: len(open_streams)] = open_streams[: len(self.open_streams)]
        return state

    def finish_loop(self) -> None:
        self.looped = self.has_looped = True

    def note_threads(self, threads: int | None) -> None:
        self.threads = threads

    def note_optimizer(self) -> None:
        if not self._awaits_step():
            self.stepless.append(range(self.clock, _OPEN))

    def _awaits_step(self) -> bool:
        return bool(self.stepless) and self.stepless[-1].stop == _OPEN

    def _end_stepless(self) -> None:
        if self._awaits_step():
            self.stepless[-1] = range(self.stepless[-1].start, self.clock + 1)

    def was_before_a_first_step(self, seed: int, clock: int) -> bool:
        """Whether this run has passed that point, at its start or with an optimizer that had yet to step."""
        is_past = seed == self.seed and clock < self.clock
        return is_past and (clock == 0 or any(clock in clocks for clocks in self.stepless))
