"""The command line."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from examples.gpt.options import _encoding, _number, _Parser


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = _Parser(
        prog="python -m examples.finetune",
        description="Fine-tune a language model on a text file. Start it with torchrun for several ranks.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add, positive, count = parser.add_argument, _number(int, 1), _number(int, 0)
    add("--data", type=Path, help="a text file; without one, Python's reference manual")
    add("--encoding", type=_encoding, help="the file's encoding, if it is neither Unicode nor Windows-1252")
    add("--model", default="distilbert/distilgpt2", help="a causal language model: its name on the Hub, or a folder")
    add("--stock", action="store_true", help="use Transformers' own Trainer, and so DDP")
    add("--steps", type=positive, default=50, help="optimizer steps")
    add("--context", type=_number(int, 2), default=128, help="tokens in a sequence")
    add("--batch-size", type=positive, default=2, help="sequences in one rank's forward pass")
    add("--accumulate", type=positive, default=1, help="forward passes in a step")
    add("--per-exchange", type=positive, default=1, help="forward passes whose gradients a rank sends as one")
    add("--state-bits", type=int, choices=[32, 16, 8], default=32, help="of each element of AdamW's moments")
    add("--overlap-gather", action="store_true", help="gather the new weights during the next forward pass")
    add("--offload", action="store_true", help="keep a GPU's gradients and state in the host's memory")
    add("--lr", type=_number(float, 0), default=5e-5, help="peak learning rate")
    add("--seed", type=_number(int, 0, 2**32), default=1234, help="of batches and dropout")
    add("--validation-blocks", type=count, default=16, help="sequences to measure the loss on, before and after")
    add("--out", type=Path, default=Path("runs/finetune"), help="the folder for the model and checkpoints")
    add("--save-every", type=count, default=0, help="steps between checkpoints; 0 for none")
    add("--resume", action="store_true", help="go on from the last checkpoint in --out")
    return parser.parse_args(arguments)
