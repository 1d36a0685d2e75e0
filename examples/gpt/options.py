"""The command line."""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import torch

# The options that shape the weights. A run resumes only if they and the text are the same; all others may change.
SETTINGS = (
    *("layers", "heads", "width", "context", "dropout", "dtype", "seed"),
    *("steps", "microbatches", "microbatch_size", "lr", "warmup", "weight_decay", "clip"),
)
# More of them, with their defaults, at which they are left out of a run's name and of its checkpoint.
OPTIONAL_SETTINGS = {"beta2": 0.99, "per_exchange": 1, "state_bits": 32}


def leave(message: str | None, status: int) -> NoReturn:
    """End with one line a host. The other ranks end quietly and well, or torchrun would stop the speaker early."""
    if os.environ.get("LOCAL_RANK", "0") != "0":
        sys.exit(0)
    if message:
        print(message, file=sys.stderr, flush=True)
    sys.exit(status)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        leave(f"error: {message} (see --help)", 2)


def _number(kind: type, least: float, below: float = math.inf) -> Callable[[str], float]:
    def convert(text: str) -> float:
        if not least <= (value := kind(text)) < below:
            limit = "" if below == math.inf else f" and below {below}"
            raise argparse.ArgumentTypeError(f"{text} is out of range: it must be at least {least}{limit}")
        return value

    convert.__name__ = kind.__name__  # argparse names it when the text is no number
    return convert


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name} is not a text encoding that Python knows") from None
    return name


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = _Parser(
        prog="python -m examples.gpt",
        description="Train a character-level GPT with zerorng. Start it with torchrun for several ranks.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    positive, count, amount = _number(int, 1), _number(int, 0), _number(float, 0)

    add = parser.add_argument_group("text").add_argument
    add("--data", type=Path, help="a text file; without one, Python's reference manual")
    add("--encoding", type=_encoding, help="the file's encoding, if it is neither Unicode nor Windows-1252")

    add = parser.add_argument_group("model").add_argument
    add("--layers", type=positive, default=4, help="transformer blocks")
    add("--heads", type=positive, default=4, help="attention heads")
    add("--width", type=positive, default=128, help="embedding width")
    add("--context", type=positive, default=64, help="characters in a sequence")
    add("--dropout", type=_number(float, 0, 1), default=0.1, help="on embeddings, attention and residuals")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the weights; masters are float32")

    add = parser.add_argument_group("training").add_argument
    add("--steps", type=positive, default=2000, help="optimizer steps")
    add("--microbatches", type=positive, default=4, help="in a step, over all replicas")
    add("--microbatch-size", type=positive, default=3, help="sequences in a micro-batch")
    add("--per-exchange", type=positive, help="micro-batches that a replica adds up before it sends them")
    add("--state-bits", type=int, choices=[32, 16, 8], help="of each element of AdamW's moments")
    add("--beta2", type=_number(float, 0, 1), help="the decay of AdamW's second moment")
    add("--lr", type=amount, default=1e-3, help="peak learning rate; the cosine ends at a tenth of it")
    add("--warmup", type=count, help="steps of warm-up; without it, a twentieth of --steps")
    add("--weight-decay", type=amount, default=0.1, help="on matrices")
    add("--clip", type=amount, default=1.0, help="limit on the gradient's norm; 0 for none")
    add("--seed", type=count, default=1234, help="of weights, batches and dropout")

    add = parser.add_argument_group("ranks").add_argument
    add("--tensor-parallel", type=positive, default=1, help="ranks that split each block")
    add("--chunk-bytes", help="limit on one message, such as 65536 or 1MiB; without it, the optimizer's own")
    add("--overlap-gather", action="store_true", help="gather the new weights during the next forward pass")
    add("--offload", action="store_true", help="keep a GPU's gradients and state in the host's memory")
    add("--device", choices=["cpu", "cuda"], help="without it, zerorng.init chooses")

    add = parser.add_argument_group("output").add_argument
    add("--out", type=Path, help="the run's folder; without it, one in runs/ that is named after the settings")
    add(
        "--save-every",
        type=count,
        default=250,
        help="steps between checkpoints; 0 saves only on SIGTERM and at the end",
    )

    parser.set_defaults(**OPTIONAL_SETTINGS)
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none")
    if options.warmup is None:
        options.warmup = options.steps // 20
    if options.chunk_bytes and options.chunk_bytes.isdecimal():
        options.chunk_bytes = int(options.chunk_bytes)
    return options
