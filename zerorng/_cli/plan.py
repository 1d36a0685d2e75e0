"""`plan`: memory per rank and traffic per step, beside DDP's, before any job starts."""

from __future__ import annotations

import argparse
from typing import Any

import torch

from zerorng._cli import estimate, shapes, text
from zerorng._cli.estimate import OPTIMIZERS, Footprint
from zerorng.comm._limits import default_chunk_bytes, parse_chunk_bytes
from zerorng.optim._options import NONE, PARTITIONS

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp64": torch.float64}
_HELD = {"parameters": "parameters", "gradients": "gradients", "masters": "FP32 masters", "state": "optimizer state"}


def add_commands(subparsers: Any) -> None:
    summary = "memory per rank and traffic per step, beside DDP's"
    parser = subparsers.add_parser("plan", help=summary, description=f"Print the {summary}.")
    add, source = parser.add_argument, parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--parameters", type=text.count, metavar="COUNT", help="such as 7B, shaped like a GPT")
    source.add_argument("--model", metavar="MODULE:FUNCTION", help="builds the model; it is called on the meta device")
    add("--ranks", type=text.count, required=True, help="the data-parallel ranks that share the state")
    add("--dtype", choices=_DTYPES, help="of the parameters (default: the model's own, or fp32)")
    add("--optimizer", choices=OPTIMIZERS, default="adamw", help="default: adamw")
    add("--partition", choices=PARTITIONS, help="how the state is divided (default: the optimizer's)")
    add("--microbatches", type=text.count, default=1, metavar="COUNT", help="a rank a step (default: 1)")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="sets the chunks and buffers (default: cuda)")
    add("--max-chunk-bytes", metavar="SIZE", help="such as 16MiB (default: the optimizer's)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    limit, dtype, rule = args.max_chunk_bytes, _DTYPES.get(args.dtype), OPTIMIZERS[args.optimizer]
    chunk_bytes = default_chunk_bytes(torch.device(args.device)) if limit is None else parse_chunk_bytes(limit)
    if args.model is None:
        params = shapes.of_transformer(args.parameters, dtype or torch.float32)
    else:
        params = shapes.of_model(args.model, dtype)

    relays = args.device == "cuda"
    ours, chunks = estimate.sharded(params, args.ranks, rule, chunk_bytes, relays=relays, partition=args.partition)
    columns = {"zerorng": _column(ours, args.microbatches)}
    columns["DDP"] = _column(estimate.replicated(params, args.ranks, rule, masters=False), 1)
    if ours.masters.any():
        columns["DDP with masters"] = _column(estimate.replicated(params, args.ranks, rule, masters=True), 1)
    labels = [*(f"  {label}" for label in _HELD.values()), "  total", "  gradients", "  parameters", "  total"]
    rows = [[label, *map(text.size, sizes)] for label, *sizes in zip(labels, *columns.values(), strict=True)]
    blank = [""] * len(columns)
    held, sent = rows[: len(_HELD) + 1], rows[len(_HELD) + 1 :]

    print(_describe(params, args), end="\n\n")
    print(
        text.table(
            [["Held by a rank", *columns], *held, ["", *blank], ["Sent by a rank in a step", *blank], *sent], ">"
        )
    )
    print("", *_notes(params, args, chunks, chunk_bytes), sep="\n")
    return 0


def _column(footprint: Footprint, passes: int) -> list[int]:
    """What the fullest rank holds, then what the busiest sends, each with its total."""
    held = [getattr(footprint, name) for name in _HELD]
    sent = [footprint.gradients_sent * float(passes) + footprint.gradients_relayed, footprint.parameters_sent]
    column = []
    for parts in (held, sent):
        total = sum(parts[1:], parts[0])
        column += [int(part[total.argmax()]) for part in (*parts, total)]
    return column


def _describe(params: list[torch.Tensor], args: argparse.Namespace) -> str:
    dtypes = " and ".join(sorted({str(param.dtype).removeprefix("torch.") for param in params}))
    frozen = sum(param.numel() for param in params if not param.requires_grad)
    return (
        f"{sum(param.numel() for param in params):,} {dtypes} parameters{f' ({frozen:,} frozen)' if frozen else ''} "
        f"in {len(params):,} tensors; {args.optimizer}; {args.ranks:,} rank{'s' * (args.ranks > 1)} on {args.device}"
    )


def _notes(params: list[torch.Tensor], args: argparse.Namespace, chunks: int, chunk_bytes: int) -> list[str]:
    largest = max(param.nbytes for param in params if param.requires_grad)
    notes = [f"Activations come on top. So does, in backward, about the largest gradient: {text.size(largest)}."]
    if args.ranks > 1 and args.device == "cuda":
        notes.append(f"Gradients that wait to be sent take up to {text.size(2 * largest)} more.")
    if args.ranks > 1 and args.partition == NONE:
        whole = sum(param.numel() * max(param.itemsize, 4) for param in params if param.requires_grad)
        notes.append(f"During a step every rank also holds the whole gradient: {text.size(whole)}.")
    if args.ranks > 1:
        private, shared = (estimate.buffer_bytes(args.ranks, chunk_bytes, shared_memory=way) for way in (False, True))
        on_one_host = f", or {text.size(shared)} in all on one host" if args.device == "cpu" else ""
        notes.append(f"Buffers take at most {text.size(private)} a rank{on_one_host}.")
        notes.append(f"Chunks: {chunks:,} in each backward and each step, of at most {text.size(chunk_bytes)}.")
        if args.device == "cuda" and args.ranks > 6 and any(p.itemsize == 2 and p.requires_grad for p in params):
            notes.append("Between hosts of three or more GPUs, NCCL's ring sends the gradients in FP32: twice this.")
        if args.microbatches > 1:
            notes.append(
                "DDP is counted with no_sync(). per_exchange= also sends once, but holds whole FP32 gradients."
            )
    return notes
