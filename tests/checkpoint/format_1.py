"""The program that saved the folder format-1, on two ranks. Never save it again: it stands for users' checkpoints."""

import argparse
import random
from pathlib import Path

import numpy as np
import torch

import zerorng

FOLDER = Path(__file__).with_name("format-1")
VALUES = {"step": 2, "args": argparse.Namespace(betas=(0.9, 0.95), out=Path("run")), "best": {3: float("inf")}}


def build():
    zerorng.init(seed=1234, device="cpu")
    model = torch.nn.ParameterDict(
        {"low": torch.full((2, 3), 2.0, dtype=torch.bfloat16), "full": torch.arange(5.0), "unused": torch.ones(1)}
    )
    optimizer = zerorng.optim.SGD(model.parameters(), lr=2**-10, momentum=0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)}


def draws():
    return [random.getrandbits(32), int(np.random.randint(2**31)), int(torch.randint(2**31, ()))]


def save():
    run = build()
    for _ in range(2):
        (run["model"]["low"].sum() + run["model"]["full"].sum()).backward()
        for act in (run["optimizer"].step, run["optimizer"].zero_grad, run["scheduler"].step):
            act()
    zerorng.save(FOLDER, **run, **VALUES)
    return draws()
