"""A training script that can be killed at any moment. Run it with python or torchrun; it resumes by itself."""

from __future__ import annotations

import argparse
import hashlib
import sys
import time
from pathlib import Path

import torch
from torch import nn

import zerorng

MICROBATCHES = 6


def weight_hash(model: nn.Module) -> str:
    return hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the run's folder of checkpoints")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--save-every", type=int, default=5)
    parser.add_argument("--pause", type=float, default=0.0, help="seconds to sleep a step, to leave time for a kill")
    options = parser.parse_args()

    layout = zerorng.init(seed=1234, device="cpu", deterministic=True)
    model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 32))
    optimizer = zerorng.optim.AdamW(model.parameters(), lr=1e-2, max_grad_norm=1.0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def say(line: str) -> None:
        if layout.is_main:
            print(line, flush=True)

    done = 0
    if path := zerorng.latest_checkpoint(options.out):
        done = zerorng.load(path, **state)["step"]
    say(f"starting after step {done}, world size {layout.world_size}")

    stop = zerorng.StopOnSignal()  # A kill costs the steps since the last save. SIGTERM or Ctrl-C costs none.
    for step in range(done + 1, options.steps + 1):
        loop = zerorng.microbatches(MICROBATCHES)
        for _ in loop:
            x = torch.randn(16, 32)  # Draws in this loop depend on the step and the micro-batch, not on the rank.
            loss = nn.functional.mse_loss(model(x), x.roll(1, dims=1).sin())
            loss.backward()
            loop.record(loss=loss)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        time.sleep(options.pause)
        if step % options.save_every == 0 or stop.requested:
            zerorng.save(options.out / f"step-{step}", **state, step=step)
            zerorng.prune_checkpoints(options.out, keep=2)
            say(f"saved step {step}, world size {layout.world_size}, loss {loop.means['loss']:.4f}")
        if stop.signal:
            sys.exit(128 + stop.signal)  # Not 0, which would tell torchrun that the job is done.
    say(f"weights {weight_hash(model)}")


if __name__ == "__main__":
    main()
