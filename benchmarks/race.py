"""Running entries side by side: each in processes of its own, all alive at once, taking turns.

Start-up and warm-up are paid once, so rounds can be short, and a slow spell of the machine falls on all alike.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import random
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait

from benchmarks.rank import Entry, Turn, serve

Launcher = Callable[[Entry], contextlib.AbstractContextManager[list[Connection]]]
WARM_UP_STEPS = 2  # DDP rebuilds its buckets, and zerorng its schedule, after the first.
_TURN_LIMIT_S = 900


@dataclass(frozen=True)
class Result:
    """`turns[round][rank]`; round 0 is the warm-up."""

    entry: Entry
    turns: list[list[Turn]]

    @property
    def step_ms(self) -> list[float]:
        """Every timed step, as rank 0 saw it."""
        return [1000 * seconds for turns in self.turns[1:] for seconds in turns[0].seconds]

    @property
    def round_ms(self) -> list[float]:
        """The median step of each timed round."""
        return [1000 * statistics.median(turns[0].seconds) for turns in self.turns[1:]]

    @property
    def median_ms(self) -> float:
        return statistics.median(self.step_ms)

    @property
    def quartiles_ms(self) -> tuple[float, float]:
        low, _, high = statistics.quantiles(self.step_ms * 2, method="inclusive")  # Doubled, so one step will do.
        return low, high

    @property
    def losses(self) -> list[float]:
        return [loss for turns in self.turns for loss in turns[0].losses]

    @property
    def parameters(self) -> int:
        return self.turns[0][0].parameters

    @property
    def peak_bytes(self) -> int:
        """On the fullest rank."""
        return max(turn.peak_bytes for turn in self.turns[-1])

    @property
    def peak_per_parameter(self) -> float:
        return self.peak_bytes / self.parameters

    def wire_bytes(self, less_a_packet: int = 0) -> float:
        """What a rank sent in a step, on average."""
        sent = sum(turn.wire_bytes - less_a_packet * turn.wire_packets for turns in self.turns[1:] for turn in turns)
        return sent / self.entry.ranks / sum(len(turns[0].losses) for turns in self.turns[1:])


@contextlib.contextmanager
def forked(entry: Entry, **variables: str) -> Iterator[list[Connection]]:
    """Ranks on this host, joined over loopback, with these environment variables."""
    context = multiprocessing.get_context("forkserver")
    with contextlib.ExitStack() as stack:
        folder, connections = stack.enter_context(tempfile.TemporaryDirectory()), []
        for rank in range(entry.ranks):
            ours, theirs = context.Pipe()
            environment = {"RANK": str(rank), "WORLD_SIZE": str(entry.ranks)}
            environment |= {f"LOCAL_{name}": value for name, value in environment.items()}
            environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} | variables
            process = context.Process(target=serve, args=(theirs, f"file://{folder}/store", environment))
            process.start()
            theirs.close()
            stack.enter_context(ours)
            stack.callback(process.join)
            stack.callback(process.kill)
            connections.append(ours)
        yield connections


def race(entries: list[Entry], rounds: int, steps: int, launch: Launcher = forked) -> list[Result]:
    """Warm every entry up, then give each `rounds` turns of `steps` steps. Each round has an order of its own."""
    results = [Result(entry, []) for entry in entries]
    with contextlib.ExitStack() as stack:
        jobs = []
        for result in results:
            print(f"starting {result.entry.contender} {result.entry.options or ''}", file=sys.stderr)
            connections = stack.enter_context(launch(result.entry))
            for connection in connections:
                connection.send(result.entry)
            _take_turn(result, connections, WARM_UP_STEPS)
            jobs.append((result, connections))
        for number in range(rounds):
            for result, connections in random.Random(number).sample(jobs, len(jobs)):
                _take_turn(result, connections, steps)
    return results


def _take_turn(result: Result, connections: list[Connection], steps: int) -> None:
    name, answers = result.entry.contender, {}
    try:
        for connection in connections:
            with contextlib.suppress(BrokenPipeError):  # It has failed, and its last words say why.
                connection.send(steps)
        while waiting := [connection for connection in connections if connection not in answers]:
            if not (ready := wait(waiting, _TURN_LIMIT_S)):
                raise RuntimeError(f"{name} did not finish {steps} steps in {_TURN_LIMIT_S} s.")
            answers[ready[0]] = answer = ready[0].recv()
            if isinstance(answer, str):
                raise RuntimeError(f"{name} failed:\n{answer}")
    except (EOFError, ConnectionError) as error:
        raise RuntimeError(f"A rank of {name} died. If memory ran out, run fewer --contenders at a time.") from error
    result.turns.append([answers[connection] for connection in connections])
