"""The training loop. It is the same on one rank and on many."""

from __future__ import annotations

import signal
import time
from argparse import Namespace

import torch
import torch.nn.functional as F
from tqdm import tqdm

import zerorng
from examples.gpt.folder import RunFolder
from examples.gpt.model import GPT, GPTConfig, split_over
from examples.gpt.text import Corpus


class Trainer:
    def __init__(self, options: Namespace, corpus: Corpus) -> None:
        self.options, self.corpus = options, corpus
        # `deterministic` pins the threads of a rank, on which the rounding of a matrix product depends.
        self.layout = layout = zerorng.init(
            options.seed, tensor_parallel=options.tensor_parallel, device=options.device, deterministic=True
        )
        config = GPTConfig(
            len(corpus.alphabet), options.context, options.layers, options.heads, options.width, options.dropout
        )
        self.model = GPT(config).to(layout.device, getattr(torch, options.dtype))
        if layout.mesh is not None and layout.tp_size > 1:
            split_over(self.model, layout.mesh["tp"])
        self.optimizer = zerorng.optim.AdamW(
            [
                {"params": [p for p in self.model.parameters() if p.ndim > 1], "weight_decay": options.weight_decay},
                {"params": [p for p in self.model.parameters() if p.ndim == 1], "weight_decay": 0.0},
            ],
            lr=options.lr,
            betas=(0.9, options.beta2),
            max_grad_norm=options.clip or None,
            model=self.model,
            overlap_gather=options.overlap_gather,
            state_bits=options.state_bits,
            offload=options.offload,
            **({} if options.chunk_bytes is None else {"max_chunk_bytes": options.chunk_bytes}),
        )
        self.scheduler = zerorng.optim.WarmupCosineLR(self.optimizer, options.warmup, options.steps, min_ratio=0.1)
        self.state = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        self.losses: list[float] = []  # one for each step taken

    def step(self) -> float:
        """Take the next step, and return its mean loss."""
        options = self.options
        self.optimizer.zero_grad()
        loop = zerorng.microbatches(options.microbatches, per_exchange=options.per_exchange)
        for i in loop:
            # A batch depends on the step and on `i`, never on the rank, so a resumed run has no data state to load.
            generator = zerorng.rng.generator("batch", len(self.losses), i)
            tokens = self.corpus.windows(options.microbatch_size, options.context, generator).to(self.layout.device)
            loss = F.cross_entropy(self.model(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())
            loss.backward()
            loop.record(loss=loss)
        self.optimizer.step()
        self.scheduler.step()
        return loop.means["loss"]

    def train(self, folder: RunFolder) -> signal.Signals | None:
        """Take the steps that are left. If a signal comes first, save the run and return the signal."""
        options, losses = self.options, self.losses
        step_tokens = options.microbatches * options.microbatch_size * options.context
        first_step, start = len(losses), time.perf_counter()
        bar = tqdm(total=options.steps, initial=first_step, unit="step", disable=not self.layout.is_main)
        with bar, zerorng.StopOnSignal() as stop:
            while len(losses) < options.steps:
                losses.append(self.step())
                rate = (len(losses) - first_step) * step_tokens / (time.perf_counter() - start)
                bar.set_postfix_str(f"loss {losses[-1]:.3f}, {rate:,.0f} tokens/s", refresh=False)
                bar.update()
                is_due = options.save_every and len(losses) % options.save_every == 0
                if stop.requested or is_due or len(losses) == options.steps:
                    folder.save_checkpoint(self.state, losses)
                if stop.requested:  # True on all ranks after the same step, whichever got the signal.
                    break
        return stop.signal
