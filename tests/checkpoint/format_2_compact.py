"""The program that saved the folder format-2-compact, on two ranks. Never save it again.

It stands for users' checkpoints with compact state: bfloat16 moments, and integer remainders under "master".
"""

from pathlib import Path

import torch

import zerorng

FOLDER = Path(__file__).with_name("format-2-compact")


def build():
    zerorng.init(seed=1234, device="cpu")
    model = torch.nn.ParameterList(torch.ones(4100, dtype=torch.bfloat16) for _ in range(2))
    groups = [{"params": [param], "state_bits": bits} for param, bits in zip(model, (16, 8), strict=True)]
    return {"model": model, "optimizer": zerorng.optim.AdamW(groups, lr=1e-3, model=[])}


def train(run, steps):
    for step in steps:
        torch.autograd.backward(list(run["model"]), [((torch.arange(4100) * (step + 3)) % 17 - 7).bfloat16()] * 2)
        run["optimizer"].step(), run["optimizer"].zero_grad()


def save():
    train(run := build(), range(3))
    zerorng.save(FOLDER, **run)
