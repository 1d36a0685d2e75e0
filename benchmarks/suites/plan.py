"""What planning and agreement cost on many ranks. It takes shapes alone: no weights, and no other process."""

from __future__ import annotations

import json
import math
import time

import torch

from benchmarks.report import Report
from benchmarks.settings import Settings
from examples.gpt.model import GPT, GPTConfig
from zerorng._plan.chunks import plan_chunks
from zerorng._plan.partition import assign
from zerorng._protocol.decide import decide
from zerorng._protocol.requests import Progress, Proposal, Step
from zerorng.comm._control.differences import group_equal
from zerorng.comm._limits import default_chunk_bytes
from zerorng.optim import _param_groups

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
    """Put every rank's request to step through the root's own code."""
    optimizer = torch.optim.AdamW([torch.zeros(1)])
    values = _param_groups.hyperparameters(optimizer.param_groups, optimizer.defaults)
    proposal = Proposal(Step({"optimizer": "1", "hyperparameters": values}), Progress(), {"1": []})
    up = json.dumps(proposal.to_json())
    start = time.perf_counter()
    down = json.dumps(group_equal([json.loads(up) for _ in range(ranks)], tuple(range(ranks))))
    decide(json.loads(down), proposal)
    return len(up), len(down), (len(up) + len(down)) * (ranks - 1), 1000 * (time.perf_counter() - start)
