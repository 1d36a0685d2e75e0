"""What planning and agreement cost on many ranks. It takes shapes alone: no weights, and no other process."""

from __future__ import annotations

import json
import math
import socket
import statistics
import time
from collections import defaultdict

import torch

from benchmarks.report import Report
from benchmarks.settings import Settings
from examples.gpt.model import GPT, GPTConfig
from zerorng._plan.chunks import plan_chunks
from zerorng._plan.partition import assign
from zerorng._protocol.coordinator import Coordinator
from zerorng._protocol.requests import Progress, Proposal, Step
from zerorng.comm._control import wire
from zerorng.comm._control.channel import Channel
from zerorng.comm._control.endpoint import Endpoint
from zerorng.comm._control.rounds import branches
from zerorng.comm._control.wire import Connection
from zerorng.comm._limits import default_chunk_bytes
from zerorng.optim._param_groups import hyperparameters

_ROUNDS = 200
_COLUMNS = {
    "ranks": "{:,}",
    "chunks": "{:,}",
    "plan, s": "{:.2f}",
    "tables of pieces, s": "{:.2f}",
    "tables of pieces, MiB": "{:,.1f}",
    "bytes up, a rank": "{:,}",
    "bytes down, a rank": "{:,}",
    "bytes at the root": "{:,}",
    "time at the root, ms": "{:.2f}",
}


def plan(settings: Settings, report: Report) -> None:
    """Planning 70B parameters on up to 1,024 ranks, and the control messages of a step."""
    workload = settings.workload(layers=84, width=8192, vocabulary=128_256)
    with torch.device("meta"):
        model = GPT(GPTConfig(workload.vocabulary, 8192, workload.layers, 1, workload.width, tied=False))
    numels = [param.numel() for param in model.parameters()]
    chunk_bytes = default_chunk_bytes(torch.device("cuda"))
    rows = [
        dict(zip(_COLUMNS, (ranks, *_plan(numels, ranks, chunk_bytes), *_agree(ranks)), strict=True))
        for ranks in (16, 64, 256, 1024)
    ]
    report.measurements += rows
    report.say(
        f"{sum(numels) / 1e9:.1f}B bf16 parameters in {len(numels)} tensors, in chunks of {chunk_bytes // 2**20} MiB. "
        "Every rank plans when the optimizer is built, and makes a chunk's table of pieces when it first sends it. "
        "The messages are those of the agreement on one `step()`; a step has a fixed number of such exchanges."
    )
    report.table(list(_COLUMNS), [[form.format(row[name]) for name, form in _COLUMNS.items()] for row in rows])
    for what, names in (("planning", ("plan, s", "tables of pieces, s")), ("control traffic", ("bytes at the root",))):
        before, after = (sum(row[name] for name in names) for row in rows[-2:])
        power = math.log(after / before, rows[-1]["ranks"] / rows[-2]["ranks"])
        report.target(f"{what} does not grow as W squared", f"W to the power {power:.2f}, from 256 up", power < 1.5)


def _plan(numels: list[int], ranks: int, chunk_bytes: int) -> tuple[int, float, float, float]:
    start = time.perf_counter()
    partitions = assign([(numel, None) for numel in numels], ranks, whole_tensors=False)
    chunks = plan_chunks(
        [(index, partition, torch.bfloat16) for index, partition in enumerate(partitions)][::-1], chunk_bytes
    )
    planned = time.perf_counter()
    table_bytes = sum(chunk.pieces.nbytes + chunk.pieces_of(0).nbytes for chunk in chunks)
    return len(chunks), planned - start, time.perf_counter() - planned, table_bytes / 2**20


def _agree(ranks: int) -> tuple[int, int, int, float]:
    """Put every rank's request to step through a real root, whose peers are the other ends of loopback connections.

    The time is the median of many rounds, from the first request's arrival to the decision, system calls included.
    """
    optimizer = torch.optim.AdamW([torch.zeros(1)])
    step = Step({"optimizer": "1", "hyperparameters": hyperparameters(optimizer.param_groups, optimizer.defaults)})
    call, cut = ["training", [Proposal(step, Progress(), {"1": []}).to_json(), None]], branches(ranks)
    text = json.dumps(call, separators=(",", ":"))
    frames = {branch[0]: wire.encode(["batch", [[text, list(branch)]]]) for branch in cut}
    frames = frames or dict.fromkeys(range(1, ranks), wire.encode(["data", call]))
    with wire.listen("127.0.0.1") as listener:
        peers = {peer: Connection(socket.create_connection(listener.getsockname())) for peer in frames}
        accepted = {peer: Connection(listener.accept()[0]) for peer in frames}
    # Members of branches have no more to do with the root in a round, so one connection stands for theirs.
    root = Endpoint(tuple(range(ranks)), 0, "", defaultdict(lambda: next(iter(accepted.values())), accepted), 60.0)
    times = []
    for _ in range(_ROUNDS):
        with root._changed:  # The listening thread starts on them when this ends.
            for peer, frame in frames.items():
                peers[peer].send(frame)
            start = time.perf_counter()
        Coordinator().agree(Channel(root), step, {"1": []}, None, None, None)
        times.append(time.perf_counter() - start)
        down = max(len(wire.encode(peer.receive())) for peer in peers.values())
    root.close()
    for connection in peers.values():
        connection.close()
    at_root = sum(map(len, frames.values())) + down * len(frames)
    return len(wire.encode(["data", call])), down, at_root, 1000 * statistics.median(times)
