"""`python -m examples.gpt`, or `torchrun --standalone --nproc-per-node 2 -m examples.gpt`."""

from __future__ import annotations

import io
import json
import sys
import warnings

import torch.distributed as dist

import zerorng
from examples.gpt import report
from examples.gpt.folder import RunFolder
from examples.gpt.options import leave, parse
from examples.gpt.text import load_corpus
from examples.gpt.train import Trainer


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The sample or a path may have letters that it can't encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    options = parse(arguments)
    warnings.filterwarnings("ignore", "PYTHONHASHSEED")  # Nothing here depends on the order of a set.
    try:
        corpus = load_corpus(options.data, options.context, options.encoding)
        trainer = Trainer(options, corpus)
        folder = RunFolder(options, corpus)
        trainer.losses = folder.resume(trainer.state)
    except ValueError as error:  # Every rank has the same complaint, zerorng's included.
        leave(f"error: {error}", 2)
    layout, model, losses = trainer.layout, trainer.model, trainer.losses

    def say(text: str) -> None:
        if layout.is_main:
            print(text, flush=True)

    say(f"Text: {corpus.name}, {len(corpus.train):,} characters to train on, {len(corpus.alphabet)} distinct")
    say(f"Model: {sum(p.numel() for p in model.parameters()):,} parameters in {options.dtype}")
    say(f"Ranks: {layout.dp_size} replica(s) x {layout.tp_size} tensor rank(s), on {layout.device.type}")
    say(f"Folder: {folder.path}" + (f", resuming after step {len(losses)}" if losses else ""))
    if caught := trainer.train(folder):
        leave(f"Saved after step {len(losses)}. Run the same command to go on.", 128 + caught)

    model.eval()
    memory = report.memory_table(trainer.optimizer, layout)
    validation = report.validation_loss(model, corpus.validation, layout)
    weight_hash = report.weight_hash(model)
    say(f"\nSample:\n{report.sample(model, corpus, layout.device)}\n\n{memory}\n")
    if layout.is_main:
        report.plot_losses(losses, validation, folder.path / "loss.png")
        results = {"weight_hash": weight_hash, "validation_loss": validation, "losses": losses}
        (folder.path / "results.json").write_text(json.dumps(results))
    say(f"Loss plot: {folder.path / 'loss.png'}\nValidation loss: {validation:.4f}\nWeight hash: {weight_hash}")
    folder.finish(trainer.state, losses)


if __name__ == "__main__":
    try:
        main()
    except zerorng.CheckpointError as error:  # such as a full disk; every rank raises it
        leave(f"error: {error}", 1)
    if dist.is_initialized():
        dist.destroy_process_group()
