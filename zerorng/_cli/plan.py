"""`plan`: memory per rank and traffic per step, beside DDP's, before any job starts."""

from __future__ import annotations

import argparse
from typing import Any

import torch

from zerorng._cli import estimate, shapes, text
from zerorng._cli.estimate import OPTIMIZERS, Footprint
from zerorng._cli.settings import Job, Settings
from zerorng.comm._limits import default_chunk_bytes, parse_chunk_bytes
from zerorng.optim._options import NONE, PARTITIONS, STATE_BITS

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp64": torch.float64}
_HELD = {"parameters": "parameters", "gradients": "gradients", "masters": "masters", "state": "optimizer state"}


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
    add("--per-exchange", type=text.count, default=1, metavar="COUNT", help="micro-batches in a run (default: 1)")
    add("--state-bits", type=int, choices=STATE_BITS, default=32, help="of each moment's element (default: 32)")
    add("--offload", action="store_true", help="keep gradients, state and masters on the host")
    add("--overlap-gather", action="store_true", help="it changes neither memory nor traffic")
    add("--memory", type=_size, metavar="SIZE", help="of a device, such as 80GiB: name the cheapest settings that fit")
    add("--activations", type=_size, default=0, metavar="SIZE", help="to leave free of --memory (default: 0)")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="sets the chunks and buffers (default: cuda)")
    add("--max-chunk-bytes", metavar="SIZE", help="such as 16MiB (default: the optimizer's)")
    parser.set_defaults(run=run)


def _size(given: str) -> int:
    try:
        return parse_chunk_bytes(given)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{given!r} is not a size. Give one such as 80GiB or 24GB") from None


def run(args: argparse.Namespace) -> int:
    limit, dtype, rule = args.max_chunk_bytes, _DTYPES.get(args.dtype), OPTIMIZERS[args.optimizer]
    chunk_bytes = default_chunk_bytes(torch.device(args.device)) if limit is None else parse_chunk_bytes(limit)
    if args.model is None:
        params = shapes.of_transformer(args.parameters, dtype or torch.float32)
    else:
        params = shapes.of_model(args.model, dtype)

    job = Job(params, args.ranks, rule, chunk_bytes, args.device, args.partition, args.microbatches)
    settings = Settings(args.state_bits, args.offload, args.per_exchange)
    if problem := job.problem(settings):
        raise ValueError(problem)
    ours, chunks, offloaded = job.footprint(settings)
    columns = {"zerorng": _column(ours, job.exchanges(settings))}
    columns["DDP"] = _column(estimate.replicated(params, args.ranks, rule, masters=False), 1)
    if any(param.itemsize == 2 and param.requires_grad for param in params):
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
    print("", *_notes(job, settings, chunks, offloaded), sep="\n")
    if args.memory is not None:
        print("", _advice(job, settings, args.memory - args.activations), sep="\n")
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


def _notes(job: Job, settings: Settings, chunks: int, offloaded: int) -> list[str]:
    largest, limit, has_runs = job.largest_gradient_bytes(), job.chunk_bytes, job.exchanges(settings) < job.microbatches
    notes = [f"Activations come on top. So does, in backward, about the largest gradient: {text.size(largest)}."]
    if offloaded:
        notes.append(f"The host holds {text.size(offloaded)} for each of its ranks.")
    if job.ranks == 1:
        return notes
    if job.device == "cuda":
        notes.append(f"Gradients that wait to be sent take up to {text.size(2 * largest)} more.")
    if job.partition == NONE:
        notes.append(
            f"During a step every rank also holds the whole gradient: {text.size(job.whole_gradient_bytes())}."
        )
    private, shared = (estimate.buffer_bytes(job.ranks, limit, shared_memory=way) for way in (False, True))
    on_one_host = f", or {text.size(shared)} in all on one host" if job.device == "cpu" else ""
    notes.append(f"Buffers take at most {text.size(private)} a rank{on_one_host}.")
    notes.append(f"Chunks: {chunks:,} in each backward and each step, of at most {text.size(limit)}.")
    is_narrow = not has_runs and any(param.itemsize == 2 and param.requires_grad for param in job.params)
    if job.device == "cuda" and job.ranks > 6 and is_narrow:
        notes.append("Between hosts of three or more GPUs, NCCL's ring sends the gradients in FP32: twice this.")
    if job.exchanges(settings) > 1:
        notes.append(f"DDP is counted with no_sync(). --per-exchange {job.microbatches} also sends once.")
    return notes


def _advice(job: Job, given: Settings, free_bytes: int) -> str:
    needs: dict[Settings, int] = {}
    for settings in job.choices(given.per_exchange):
        if (needed := needs.setdefault(settings, job.peak_bytes(settings))) <= free_bytes:
            left = text.size(free_bytes - needed)
            return (
                f"The cheapest settings that fit are {settings.describe()}: {text.size(needed)}, with {left} to spare."
            )
    least = min(needs, key=needs.__getitem__)
    return (
        f"No settings fit: the smallest, {least.describe()}, take {text.size(needs[least])} before activations. "
        "Every rank holds all the parameters, so split the model with tensor or pipeline parallelism."
    )
