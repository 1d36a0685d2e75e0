"""The tracker: one a process. It holds the clock, and decides which key torch's generators carry."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from zerorng import _layout
from zerorng._compat import cpu_generator
from zerorng._compat.autograd import in_backward
from zerorng.rng import _generators
from zerorng.rng._frames import Frames
from zerorng.rng._keys import derive
from zerorng.rng._streams import BUILT_IN, Frame, Masks, Moment, Place, Stream, entries_key, stream_key


class Level(NamedTuple):
    """The base stream, or a fork that is open."""

    name: str
    labels: str = ""


@dataclass
class Run:
    """A seeded tracker's state, apart from what rides in the generator (see _frames.py)."""

    seed: int
    clock: int
    place: Place
    levels: list[Level]
    latest: Frame  # the last frame installed outside a backward pass
    building: bool = False  # no optimizer has been built, and no step taken
    loaded: bool = False  # the seed came from a checkpoint
    placed: bool = True  # false while `place` is a guess that the first optimizer may correct
    before_loop: tuple[list[Level], Frame] | None = None
    looped: bool = False  # a loop has run at this clock
    rekeyings: int = 0
    opening: str = ""  # the stream that the last re-keying started
    history: dict[str, str] = field(default_factory=dict)  # `positions` at this step's re-keyings, chained


class Tracker:
    def __init__(self) -> None:
        self.run: Run | None = None
        self.frames = Frames()
        self.declared = dict(BUILT_IN)  # with the streams added before seeding, which outlive a restart
        self.streams = dict(BUILT_IN)
        self.recomputed: Frame | None = None  # the last frame installed inside a backward pass

    def seeded_run(self) -> Run:
        if self.run is None:
            raise _unseeded()
        return self.run

    def own_place(self) -> tuple[Place, bool]:
        """This rank's coordinates, and whether they are more than the guess that every rank is a replica."""
        if self.run is not None and self.run.placed:
            return self.run.place, True
        return Place.of(_layout.current()), _layout.installed() is not None

    def stream(self, name: str) -> Stream:
        if not isinstance(name, str) or name not in self.streams:
            raise ValueError(
                f"There is no stream named {name!r}. The streams are {', '.join(self.streams)}; "
                "rng.add_stream(name, ...) adds another."
            )
        return self.streams[name]

    def frame(self, *, bind: bool = True) -> Frame:
        """The frame in force. With `bind=False`, asking leaves no trace."""
        run = self.run
        frame = self.frames.resolve(run.latest if run else None, bind=bind)
        if frame is None:
            raise _unseeded()
        return frame

    def install(self, frame: Frame, source: str | _generators.TorchState) -> None:
        """Make `frame` the one in force, with torch's generators on a key or a saved state."""
        if isinstance(source, str):
            frame = frame._replace(masks=Masks(source))
            _generators.key_torch(source, self.frames.token(frame))
        else:
            _generators.set_torch_state(source, self.frames.token(frame))
        if in_backward():
            self.recomputed = frame
        elif self.run is not None:
            self.run.latest = frame

    def next_entry(self, name: str) -> tuple[Frame, Frame, str]:
        """The frame in force, the frame inside one more counted entry of `name`, and that entry's key."""
        outer = self.replayable_frame()
        count = outer.count(name)
        key = derive(entries_key(outer, name, self.stream(name)), count)
        return outer, outer.with_count(name, count + 1)._replace(stream=name), key

    def next_mask(self) -> str | None:
        """Count one more mask and return its key, or None if it is to be drawn from the default generator.

        Only the generator's token decides, not `run`, so a recomputation decides as its forward pass did.
        """
        frame = self.frames.named()
        if frame is None or frame.masks is None:
            return None
        key, made = frame.masks
        cpu_generator.set_initial_seed(self.frames.token(frame._replace(masks=Masks(key, made + 1))))
        return derive(key, "mask", made)

    def replayable_frame(self) -> Frame:
        if in_backward():
            self.frames.check_not_forgotten()
        return self.frame()

    def begin(self, moment: Moment, place: Place, stream: str, *, borrowed: bool = False) -> Run:
        """Start a run at `moment`, with every default generator seeded."""
        per_replica = self.stream(stream).varies("replica")
        frame = Frame(moment, place, stream, borrowed=borrowed)
        self.run = run = Run(moment.seed, moment.clock, place, [Level(stream)], frame, building=moment.building)
        self.rekey(frame)
        self.key_python_and_numpy(per_replica=per_replica)
        return run

    @contextlib.contextmanager
    def preserved(self, *, keep_frames: bool = True) -> Iterator[None]:
        """Let a block `begin` runs of its own, then put back the tracker and every generator.

        A block with no backward pass to come needn't `keep_frames`, and then can't crowd out those that have one.
        """
        outer = self.run, self.streams, self.recomputed, self.frames
        self.streams = dict(self.streams)
        self.frames = self.frames if keep_frames else Frames()
        with _generators.preserved():
            try:
                yield
            finally:
                self.run, self.streams, self.recomputed, self.frames = outer

    def key_python_and_numpy(self, *, per_replica: bool) -> None:
        run = self.seeded_run()
        replica = run.place.dp if per_replica else None
        _generators.key_python_and_numpy(derive("host", run.seed, run.clock, replica, run.latest.moment.salt))

    def finish_building(self) -> None:
        """From here on replicas draw different numbers. The caller re-keys torch's generators."""
        run = self.seeded_run()
        if run.levels[0].name == "init":
            run.levels[0] = Level("dropout")
        if run.building:
            run.building = False
            self.key_python_and_numpy(per_replica=True)

    def move_on(self, microbatch: int | None = None, carried: Frame | None = None) -> None:
        """Enter the moment of the run's clock. Counts restart, but streams without a clock keep `carried`'s."""
        run = self.seeded_run()
        counts = () if carried is None else carried.counts
        kept = tuple(item for item in counts if item[0] in self.streams and not self.streams[item[0]].clocked)
        self.frames.mark_boundary()
        moment = Moment(run.seed, run.clock, microbatch, False, run.latest.moment.salt)
        self.rekey(Frame(moment, run.place, "", counts=kept, borrowed=run.latest.borrowed))

    def rekey(self, frame: Frame) -> None:
        """Start the innermost open stream afresh at `frame`'s moment."""
        run = self.seeded_run()
        name = run.levels[-1].name
        # A stream without a clock must not hand out the first model's numbers again.
        key = stream_key(frame, name, self.stream(name), clocked=not frame.moment.building)
        scope = ""
        if len(run.levels) > 1:
            key = derive(key, "open", run.levels)
            scope = next((derive(*level) for level in reversed(run.levels) if level.labels), "")
        run.rekeyings, run.opening = run.rekeyings + 1, name
        self.install(frame._replace(stream=name, scope=scope), key)

    def positions(self) -> dict[str, str]:
        """How far each stream that a tensor group shares has got at this moment. Unused streams are left out."""
        frame = self.frame(bind=False)
        positions = {name: str(count) for name, count in frame.counts}
        positions[frame.stream] = f"{positions.get(frame.stream, 0)} {_generators.torch_digest()} {frame.masks}"
        streams = self.streams
        return {name: at for name, at in positions.items() if name in streams and not streams[name].varies("tp")}

    def note_positions(self) -> None:
        """Keep what a re-keying in mid-step is about to erase, so that drift is still found at the step."""
        history = self.seeded_run().history
        for name, position in self.positions().items():
            history[name] = derive(history.get(name), position)

    def tick(self) -> None:
        """End a step."""
        run = self.seeded_run()
        carried = self.leave_loop()
        run.clock, run.looped = run.clock + 1, False
        run.history.clear()
        self.finish_building()
        self.move_on(carried=carried)

    def leave_loop(self) -> Frame:
        """Undo what a micro-batch did to the open streams, and return the last frame outside one."""
        run = self.seeded_run()
        if run.before_loop is None:
            return run.latest
        (levels, frame), run.before_loop = run.before_loop, None
        run.levels[: len(levels)] = levels[: len(run.levels)]
        return frame


def _unseeded() -> RuntimeError:
    return RuntimeError(
        "zerorng.rng has no seed yet. Call zerorng.init(seed=...) or zerorng.rng.seed_all(...) first, "
        "or give the optimizer seed=...."
    )


tracker = Tracker()
