"""The tracker: one a process. It holds the clock, and decides which key torch's generators carry."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch

from zerorng import _layout
from zerorng._compat import cpu_generator
from zerorng._compat.autograd import in_backward
from zerorng.rng import _generators
from zerorng.rng._keys import derive
from zerorng.rng._lineage import follows
from zerorng.rng._run import Draws, OpenStream, Run
from zerorng.rng._streams import (
    BUILT_IN,
    Coordinates,
    Interval,
    MaskCounter,
    Stream,
    TrackerState,
    common_key,
    entries_key,
    stream_key,
)
from zerorng.rng._tokens import TokenTable, is_token


class Tracker:
    """The process's bookkeeper of random streams: their definitions, the run, and the states that tokens name.

    The state in force is the one that the CPU generator's initial seed names. Everything that the tracker draws or
    keys follows from it, so restoring the generator, as activation checkpointing does, repeats those numbers.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget the run and every added stream."""
        self.run: Run | None = None
        self.tokens = TokenTable()
        self.declared = dict(BUILT_IN)  # with the streams added before seeding, which outlive a restart
        self.streams = dict(BUILT_IN)
        self.recomputed: TrackerState | None = None  # the last state installed inside a backward pass

    def seeded_run(self) -> Run:
        if self.run is None:
            raise _unseeded()
        return self.run

    def own_coords(self) -> tuple[Coordinates, bool]:
        """This rank's coordinates, and whether they are more than the guess that every rank is a replica."""
        if self.run is not None and self.run.knows_coords:
            return self.run.coords, True
        return Coordinates.of(_layout.current()), _layout.installed() is not None

    def stream(self, name: str) -> Stream:
        if not isinstance(name, str) or name not in self.streams:
            raise ValueError(
                f"There is no stream named {name!r}. The streams are {', '.join(self.streams)}; "
                "rng.add_stream(name, ...) adds another."
            )
        return self.streams[name]

    def add_stream(self, name: str, stream: Stream) -> None:
        self.streams[name] = stream
        if self.run is None:
            self.declared[name] = stream

    def use_streams(self, streams: Mapping[str, Stream]) -> None:
        """Replace the definitions of all streams."""
        self.streams = dict(streams)

    def adopt(self, run: Run, streams: Mapping[str, Stream]) -> None:
        """Take over a saved run and its added streams. The caller sets the generators."""
        self.run, self.streams = run, self.streams | dict(streams)
        self.tokens.forget_manual_seeds()

    def state(self, *, bind: bool = True) -> TrackerState:
        """The state in force. With `bind=False`, asking leaves no trace."""
        run = self.run
        state = self.tokens.resolve(run.latest if run else None, bind=bind)
        if state is None:
            raise _unseeded()
        return state

    def install(self, state: TrackerState, source: str | _generators.TorchState) -> None:
        """Make `state` the one in force, with torch's generators started on a key, or set to states of their own."""
        if isinstance(source, str):
            state = state._replace(masks=MaskCounter(source))
            device_key = source if state.passes is None or state.stream == "init" else self.replica_key(state, source)
            _generators.key_torch(source, self.tokens.token(state), device_key)
        else:
            _generators.set_torch_state(source, self.tokens.token(state))
        if in_backward():
            self.recomputed = state
        elif self.run is not None:
            self.run.note_installed(state)

    def put_back(self, cpu: torch.Tensor, latest: TrackerState) -> None:
        """Undo an `install` on the CPU. `latest` is what the run's was before it."""
        torch.default_generator.set_state(cpu)
        if not in_backward():
            self.seeded_run().note_installed(latest)

    def last_state(self) -> TrackerState:
        """The state in force or, if a manual seed has replaced its token, the last one that was installed."""
        return self.tokens.named() or (self.recomputed if in_backward() else None) or self.seeded_run().latest

    def manual_seed(self) -> int | None:
        """The seed from `torch.manual_seed` that is in force, even if a fork has since replaced it with a token."""
        if not is_token(initial_seed := torch.initial_seed()):
            return initial_seed
        state = self.tokens.named()
        return self.tokens.last_manual_seed if state is not None and state.masks is None else None

    def state_for_forward_pass(self) -> TrackerState | None:
        """The state in force, or None in a backward pass under a seed that no forward pass has met."""
        if in_backward():
            self.tokens.check_not_forgotten()
            if not self.tokens.knows(torch.initial_seed()):
                return None
        return self.state()

    def replica_key(self, state: TrackerState, common_key: str) -> str:
        """A key that varies as the dropout stream does, made from one that all replicas have."""
        timeless = state._replace(interval=Interval(0))
        return derive(common_key, stream_key(timeless, "dropout", self.streams["dropout"]))

    def next_entry(self, name: str) -> tuple[TrackerState, TrackerState, str]:
        """The state in force, the state inside one more counted entry of `name`, and that entry's key."""
        outer = self.replayable_state()
        count = outer.count(name)
        key = derive(entries_key(outer, name, self.stream(name)), count)
        return outer, outer.with_count(name, count + 1)._replace(stream=name, passes=None), key

    def next_mask(self) -> str | None:
        """Count one more mask and return its key, or None if it is to be drawn from the default generator.

        Only the generator's token decides, not `run`, so a recomputation decides as its forward pass did.
        """
        state = self.tokens.named()
        if state is None or state.masks is None:
            return None
        key, made = state.masks
        cpu_generator.set_initial_seed(self.tokens.token(state._replace(masks=MaskCounter(key, made + 1))))
        return derive(key if state.passes is None else self.replica_key(state, key), "mask", made)

    def replayable_state(self) -> TrackerState:
        if in_backward():
            self.tokens.check_not_forgotten()
        return self.state()

    def begin(
        self, interval: Interval, coords: Coordinates, stream: str, *, borrowed: bool = False, draws: Draws = None
    ) -> Run:
        """Start a run in `interval`, with every default generator seeded."""
        per_replica = self.stream(stream).varies("replica")
        state = TrackerState(interval, coords, stream, borrowed=borrowed)
        run = Run(interval.seed, interval.clock, coords, [OpenStream(stream)], state, interval.building, draws=draws)
        self.run = run
        self.rekey(state)
        self.key_python_and_numpy(per_replica=per_replica)
        self._give_python_and_numpy_to(interval)
        return run

    @contextlib.contextmanager
    def preserved(self, *, keep_tokens: bool = True) -> Iterator[None]:
        """Let a block `begin` runs of its own, then put back the tracker and every generator.

        A block with no backward pass to come needn't `keep_tokens`, and then can't crowd out those that have one.
        """
        outer = self.run, self.streams, self.recomputed, self.tokens
        self.streams = dict(self.streams)
        self.tokens = self.tokens if keep_tokens else TokenTable()
        with _generators.preserved():
            try:
                yield
            finally:
                self.run, self.streams, self.recomputed, self.tokens = outer

    def key_python_and_numpy(self, *, per_replica: bool) -> None:
        run = self.seeded_run()
        replica = ("all" if run.draws == "same" else run.coords.dp) if per_replica else None
        run.keep_aside(None)
        key = derive("host", run.seed, run.clock, replica, run.latest.interval.salt)
        run.mark_host(key, is_seeded=False)
        _generators.key_python_and_numpy(key)

    def is_host_seeded(self) -> bool:
        """Whether the program has seeded Python's or NumPy's generator since zerorng did, with `draws` unset.

        It may count on replicas drawing alike from them, in a micro-batch too, so they are then left to it.
        """
        run = self.seeded_run()
        if run.is_host_seeded or run.draws is not None or (mark := run.host_mark) is None:
            return run.is_host_seeded
        now = run.set_aside or _generators.get_host_state()
        first_key = derive("host", run.seed, 0, run.coords.dp, "")  # A resumed program may put back what it had saved.
        starts = (_generators.host_state_of(start) if isinstance(start, str) else start for start in (mark, first_key))
        return not any(follows(now, then) for then in starts)

    def look_for_host_seeding(self) -> None:
        if (run := self.seeded_run()).draws is None:
            run.mark_host(_generators.get_host_state(), is_seeded=self.is_host_seeded())

    def _give_python_and_numpy_to(self, interval: Interval) -> None:
        """A micro-batch has numbers of its own. Outside one, they go on where they were."""
        run = self.seeded_run()
        if interval.microbatch is not None and not run.is_host_seeded:
            run.keep_aside(run.set_aside or _generators.get_host_state())
            _generators.key_python_and_numpy(derive("host in a loop", *interval[:3]))
        elif run.set_aside is not None:
            _generators.set_host_state(run.set_aside)
            run.keep_aside(None)

    def finish_building(self) -> None:
        """From here on replicas draw different numbers. The caller re-keys torch's generators."""
        run = self.seeded_run()
        was_building = run.building
        run.finish_building()
        if was_building and run.draws != "same":
            self.key_python_and_numpy(per_replica=True)

    def restart_generators(self) -> None:
        """Derive every generator afresh from the run's seed, clock and `draws`."""
        run = self.seeded_run()
        outside = run.leave_microbatch()
        if run.draws == "different":
            run.finish_building()
        if run.building and run.latest.interval.building:
            self.rekey(run.latest._replace(coords=run.coords))
        else:
            self.start_interval(carried=outside)
        if not run.building:
            self.key_python_and_numpy(per_replica=True)

    def start_interval(self, microbatch: int | None = None, carried: TrackerState | None = None) -> None:
        """Enter the interval of the run's clock. Counts restart, but streams without a clock keep `carried`'s."""
        run = self.seeded_run()
        counts = () if carried is None else carried.counts
        kept = tuple(item for item in counts if item[0] in self.streams and not self.streams[item[0]].clocked)
        self.tokens.mark_boundary()
        interval = Interval(run.seed, run.clock, microbatch, False, run.latest.interval.salt)
        self.rekey(TrackerState(interval, run.coords, "", counts=kept, borrowed=run.latest.borrowed))
        self._give_python_and_numpy_to(interval)

    def return_from_microbatch(self, named: TrackerState | None, source: _generators.TorchState) -> None:
        """Let every generator go on from where it was before the micro-batch, when torch's held `named`'s token."""
        run = self.seeded_run()
        outside = run.leave_microbatch()
        if named is not None:
            self.tokens.token(named)
        _generators.set_torch_state(source)
        run.note_installed(outside)
        self._give_python_and_numpy_to(outside.interval)

    def rekey(self, state: TrackerState) -> None:
        """Start the innermost open stream afresh in `state`'s interval."""
        run = self.seeded_run()
        name = run.open_streams[-1].name
        # A stream without a clock must not hand out the first model's numbers again.
        key = stream_key(state, name, self.stream(name), clocked=not state.interval.building)
        scope = ""
        if len(run.open_streams) > 1:
            key = derive(key, "open", run.open_streams)
            scope = next((derive(*opened) for opened in reversed(run.open_streams) if opened.labels), "")
        is_common = run.is_common(state.interval.microbatch)
        if is_common and name != "init":
            key = common_key(state.interval)
        run.note_rekeying(name)
        self.install(state._replace(stream=name, scope=scope, passes=0 if is_common else None), key)

    def positions(self) -> dict[str, str]:
        """How far each stream that a tensor group shares has got in this interval. Unused streams are left out."""
        state = self.state(bind=False)
        positions = {name: str(count) for name, count in state.counts}
        positions[state.stream] = f"{positions.get(state.stream, 0)} {_generators.torch_digest()} {state.masks}"
        streams = self.streams
        return {name: at for name, at in positions.items() if name in streams and not streams[name].varies("tp")}

    def note_positions(self) -> None:
        """Keep what a re-keying in mid-step is about to erase, so that drift is still found at the step."""
        self.seeded_run().note_positions(self.positions())

    def tick(self) -> None:
        """End a step."""
        run = self.seeded_run()
        carried = run.leave_microbatch()
        run.finish_step()
        self.finish_building()
        self.start_interval(carried=carried)


def _unseeded() -> RuntimeError:
    return RuntimeError(
        "zerorng.rng has no seed yet. Call zerorng.init(seed=...) or zerorng.rng.seed_all(...) first, "
        "or give the optimizer seed=...."
    )


tracker = Tracker()
