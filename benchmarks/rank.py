"""One rank of one contender. It takes steps when the driver asks, and sleeps while the others have their turn.

Under torchrun: `-m benchmarks.rank SOCKET`, where the driver listens.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
import time
import traceback
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import zerorng
from benchmarks import network
from benchmarks.contenders import CONTENDERS
from benchmarks.workload import Workload


@dataclass(frozen=True)
class Entry:
    """One row of a table: a contender, and what it is to run."""

    contender: str
    workload: Workload
    ranks: int = 2
    device: str = "cpu"
    options: dict[str, Any] = field(default_factory=dict)
    lead_in: int = 0  # Untimed steps before each turn, so that its first step meets what the one before left running.
    counts_state: bool = False  # Once a program has looked at `optimizer.state`, every step keeps it fit to be seen.


@dataclass(frozen=True)
class Turn:
    """What one rank measured over some steps. Memory is growth since before the model was built."""

    seconds: list[float]
    losses: list[float]
    peak_bytes: int
    resident_bytes: int
    wire_bytes: int  # sent to the other host, with the lead-in
    wire_packets: int
    parameters: int
    state_bytes: int | None  # zerorng's optimizer state, if the entry `counts_state`
    transport: str | None


def serve(driver: Connection, init_method: str = "env://", environment: dict[str, str] | None = None) -> None:
    """Receive an `Entry`, then answer each number of steps with a `Turn`, or with the text of an error."""
    os.environ.update(environment or {})
    os.dup2(2, 1)  # Peers chatter, and standard output is for the tables.
    try:
        rank = _Rank(driver.recv(), init_method)
        while True:
            driver.send(rank.turn(driver.recv()))
    except (EOFError, KeyboardInterrupt):
        os._exit(0)
    except Exception:
        driver.send(traceback.format_exc())
        os._exit(1)


class _Rank:
    def __init__(self, entry: Entry, init_method: str) -> None:
        torch.set_num_threads(1)
        self._entry, self._steps, self._device = entry, 0, torch.device(entry.device)
        self._on_gpu = entry.device == "cuda"
        if self._on_gpu:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        backend, rank = "nccl" if self._on_gpu else "gloo", int(os.environ["RANK"])
        dist.init_process_group(backend, init_method, timedelta(minutes=10), entry.ranks, rank)
        contender = CONTENDERS[entry.contender]
        contender.import_package(entry.device)
        importlib.import_module("torch._dynamo")  # Every optimizer imports it, and that is not the model's memory.
        Path("/proc/self/clear_refs").write_text("5")  # Restart the kernel's high-water mark.
        self._before = _resident()[0]
        model = entry.workload.model().to(self._device)
        self._parameters = sum(param.numel() for param in model.parameters())
        self._contender = contender(model, entry.workload.microbatches, **entry.options)

    def turn(self, steps: int) -> Turn:
        seconds, losses = [], []
        self._meet()
        sent_before = network.sent()
        for _ in range(self._entry.lead_in + steps):
            self._steps += 1
            start = time.perf_counter()
            loss = self._contender.step(functools.partial(self._loss, self._steps))
            self._meet()
            seconds.append(time.perf_counter() - start)
            losses.append(loss.item())
        self._contender.settle()
        self._meet()
        del seconds[: self._entry.lead_in]
        sent = [now - before for now, before in zip(network.sent(), sent_before, strict=True)]
        resident, peak = (size - self._before for size in _resident())
        if self._on_gpu:
            resident, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        state_bytes = transport = None
        if isinstance(optimizer := self._contender.optimizer, zerorng.ShardedOptimizer):
            transport = optimizer.transport
            if self._entry.counts_state:
                values = [value for state in optimizer.state.values() for value in state.values()]
                state_bytes = sum(value.nbytes for value in values if isinstance(value, torch.Tensor))
        return Turn(seconds, losses, peak, resident, *sent, self._parameters, state_bytes, transport)

    def _loss(self, step: int, model: torch.nn.Module, index: int) -> torch.Tensor:
        return self._entry.workload.loss(model, step, index, self._device)

    def _meet(self) -> None:
        """A step has ended when it has on every rank, for forward and backward alone too."""
        if self._on_gpu:
            torch.cuda.synchronize()
        dist.barrier()


def _resident() -> tuple[int, int]:
    """Resident bytes now and at their peak, shared memory included.

    Pages of libraries' code are left out: a forked process maps them anew as it runs, though they cost nothing more.
    """
    lines = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    sizes = {words[0]: int(words[1]) * 1024 for words in lines if words[-1] == "kB"}
    return sizes["VmRSS:"] - sizes["RssFile:"], sizes["VmHWM:"] - sizes["RssFile:"]


if __name__ == "__main__":
    from benchmarks import rank as imported  # The driver can unpickle only classes of the module by this name.

    imported.serve(Client(sys.argv[1]))
