"""Kill a rank at random moments of a run that saves at every step: `python -m benchmarks.faults`.

After each kill the survivors must raise and end, the newest checkpoint must be no older than the last save that any
rank saw return, and it must hold the bits that an undisturbed run on one process has at that step. Then the run
resumes from it, on another number of ranks, transport and way of saving.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import itertools
import logging
import multiprocessing
import os
import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import zerorng

PHASES = STARTING, LOADING, TRAINING, SAVING, PRUNING = ("starting", "loading", "training", "saving", "pruning")
WAYS = OVER_ONE_PATH, NEW_FOLDERS, BACKGROUND = ("over one path", "to new folders", "in the background")
TRANSPORTS = ("shared_memory", "sockets", "process_group") if sys.platform == "linux" else ("process_group",)
HEARD = 7  # The exit code of a rank that raised PeerError.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.tensor", "zerorng"])


@dataclass
class Attempt:
    """One life of the job. Each rank writes its own cell of the shared arrays, so a kill can leave no lock held."""

    folder: Path
    number: int
    size: int
    way: str
    transport: str

    def __post_init__(self) -> None:
        self.phases, self.committed = _context.RawArray("i", self.size), _context.RawArray("i", self.size)


def build(**options: Any) -> dict[str, Any]:
    zerorng.init(seed=7, device="cpu", deterministic=True)
    layers = [torch.nn.Linear(64, 509), torch.nn.Dropout(0.1), torch.nn.Linear(509, 211).bfloat16()]
    model = torch.nn.Sequential(*layers)
    return {"model": model, "optimizer": zerorng.optim.AdamW(model.parameters(), max_grad_norm=1.0, **options)}


def train_one_step(model: torch.nn.Sequential, optimizer: torch.optim.Optimizer) -> None:
    for _ in zerorng.microbatches(4):
        model[2](model[:2](torch.randn(2, 64)).bfloat16()).float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def digest(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> str:
    """Of the weights, moments, masters and step counts."""
    state = [values[key] for values in optimizer.state_dict()["state"].values() for key in sorted(values)]
    return hashlib.sha256(
        b"".join(t.detach().float().numpy().tobytes() for t in [*model.parameters(), *state])
    ).hexdigest()


def run_rank(attempt: Attempt, rank: int) -> None:
    def enter(phase: str) -> None:
        attempt.phases[rank] = PHASES.index(phase)

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    warnings.simplefilter("ignore")
    logging.getLogger("zerorng").disabled = True
    store = f"file://{attempt.folder}/store-{attempt.number}"
    dist.init_process_group("gloo", store, world_size=attempt.size, rank=rank)
    run, state, pending = attempt.folder / "run", build(transport=attempt.transport), None
    try:
        enter(LOADING)
        path = zerorng.latest_checkpoint(run)
        for step in itertools.count(zerorng.load(path, **state)["step"] + 1 if path else 1):
            enter(TRAINING)
            train_one_step(**state)
            enter(SAVING)
            if attempt.way != BACKGROUND:
                zerorng.save(run / ("last" if attempt.way == OVER_ONE_PATH else f"step-{step}"), **state, step=step)
                attempt.committed[rank] = step
            else:
                if pending is not None:
                    pending.wait()
                    attempt.committed[rank] = step - 1
                pending = zerorng.save_in_background(run / f"step-{step}", **state, step=step)
            enter(PRUNING)
            zerorng.prune_checkpoints(run, keep=1)
    except zerorng.PeerError:
        if pending is not None:
            with contextlib.suppress(zerorng.PeerError):
                pending.wait()  # A lost save that nobody has asked about would set the exit code.
        sys.exit(HEARD)


def kill_one(attempt: Attempt, chance: random.Random, window_s: float, limit_s: float) -> tuple[str, str | None]:
    """What the victim was doing, and what went wrong with the survivors, if anything did."""
    ranks = [_context.Process(target=run_rank, args=(attempt, rank)) for rank in range(attempt.size)]
    victim, delay_s = chance.randrange(attempt.size), chance.uniform(0, window_s)
    is_early = chance.random() < 0.1  # Most kills come after the first save, or the slow first step would get them all.
    try:
        for process in ranks:
            process.start()
        deadline = time.monotonic() + limit_s
        while not all(attempt.phases) or not (is_early or any(attempt.committed)):
            if time.monotonic() > deadline or not all(process.is_alive() for process in ranks):
                return STARTING, "the job did not start"
            time.sleep(0.002)
        time.sleep(delay_s / 10 if is_early else delay_s)
        ranks[victim].kill()
        deadline = time.monotonic() + limit_s
        for process in ranks:
            process.join(max(deadline - time.monotonic(), 0))
        codes = {rank: process.exitcode for rank, process in enumerate(ranks) if rank != victim}
    finally:
        for process in ranks:
            process.kill()
            process.join()
    problem = "hung" if None in codes.values() else None if set(codes.values()) == {HEARD} else f"exit codes {codes}"
    return PHASES[attempt.phases[victim]], problem


def newest(run: Path) -> tuple[int, str]:
    """The step and the digest of the newest checkpoint. Finding a damaged one is a failure."""
    state = build()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*is the newest good checkpoint")
        path = zerorng.latest_checkpoint(run)
    step = zerorng.load(path, **state)["step"] if path else 0
    return step, digest(**state)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--transports", nargs="+", choices=TRANSPORTS, default=TRANSPORTS, help="taken in turn")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--window", type=float, default=0.5, help="kill within so many seconds of a save")
    parser.add_argument("--limit", type=float, default=60, help="seconds after which a survivor counts as hung")
    parser.add_argument("--folder", type=Path, help="where to save (default: the temporary folder)")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    chance, found, phases, problems, committed = random.Random(options.seed), [], Counter[str](), [], 0
    transports = Counter[str]()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for number in range(options.kills):
            transport = options.transports[number % len(options.transports)]
            attempt = Attempt(
                Path(folder).absolute(), number, chance.choice([2, 3]), WAYS[(number + number // 3) % 3], transport
            )
            phase, problem = kill_one(attempt, chance, options.window, options.limit)
            phases[phase] += 1
            transports[transport] += 1
            found.append(newest(Path(folder, "run")))
            step, committed = found[-1][0], max(committed, *attempt.committed)
            if step < committed:
                problem = f"lost step {committed}"
            committed = max(committed, step)
            problems += [problem] if problem else []
            story = f"{attempt.size} ranks, {transport}, saving {attempt.way}; killed while {phase}; at step {step}"
            print(f"{number + 1:3}: {story}: {problem or 'ok'}", flush=True)

    state, expected = build(), {}
    for step in range(committed + 1):
        expected[step] = digest(**state)
        train_one_step(**state)
    wrong = sum(expected[step] != bits for step, bits in found)
    lost = sum(problem.startswith("lost") for problem in problems)
    print(
        f"{options.kills} kills over {committed} steps: {', '.join(f'{n} while {p}' for p, n in phases.most_common())}."
    )
    print(f"Transports: {', '.join(f'{n} on {name}' for name, n in transports.items())}.")
    print(
        f"Lost checkpoints: {lost}. Wrong bits: {wrong}. Hangs: {problems.count('hung')}. "
        f"Other failures: {len(problems) - lost - problems.count('hung')}."
    )
    return 1 if problems or wrong else 0


if __name__ == "__main__":
    sys.exit(main())
