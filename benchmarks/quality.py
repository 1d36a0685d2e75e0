"""The GPT example's validation loss with compact state, beside five seeds in FP32: `python -m benchmarks.quality`.

Runs with bf16 weights widen them for each forward pass, so that a processor with no bf16 instructions can take part.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import itertools
import multiprocessing
import os
import warnings
from typing import NamedTuple

import torch

from examples.gpt import report
from examples.gpt.options import parse
from examples.gpt.text import load_corpus
from examples.gpt.train import Trainer

_SEEDS, _BETAS = range(1, 6), (0.95, 0.999)
_COMPACT = list(itertools.product((16, 8), ("float32", "bfloat16")))


class Run(NamedTuple):
    """One training, on one rank."""

    beta2: float
    seed: int
    state_bits: int = 32
    dtype: str = "float32"


def validation_loss(run: Run, arguments: list[str]) -> float:
    warnings.filterwarnings("ignore", "PYTHONHASHSEED")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in run._asdict().items()]
    options = parse([*flags, "--microbatches=1", "--microbatch-size=12", "--device=cpu", *arguments])
    corpus = load_corpus(options.data, options.context, options.encoding)
    trainer = Trainer(options, corpus)
    model = trainer.model
    trainer.model = lambda tokens: torch.func.functional_call(
        model, {name: param.float() for name, param in model.named_parameters()}, tokens
    )
    while len(trainer.losses) < options.steps:
        trainer.losses.append(trainer.step())
    return report.validation_loss(model.float().eval(), corpus.validation, trainer.layout)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the example.")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time")
    args, others = parser.parse_known_args(arguments)
    print(
        "| beta2 | five seeds in FP32 | the first of them | " + " | ".join(f"{b} bits, {d}" for b, d in _COMPACT) + " |"
    )
    print("|---" * (3 + len(_COMPACT)) + "|")
    with concurrent.futures.ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        rows = [
            [*(Run(beta2, seed) for seed in _SEEDS), *(Run(beta2, _SEEDS[0], *each) for each in _COMPACT)]
            for beta2 in _BETAS
        ]
        pending = [[pool.submit(validation_loss, run, others) for run in row] for row in rows]
        for beta2, futures in zip(_BETAS, pending, strict=True):
            losses = [future.result() for future in futures]
            plain, cells = losses[: len(_SEEDS)], [f"{loss:.4f}" for loss in (losses[0], *losses[len(_SEEDS) :])]
            print(f"| {beta2} | {min(plain):.4f} to {max(plain):.4f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
