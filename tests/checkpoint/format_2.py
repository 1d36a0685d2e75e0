"""The program that saved the folder format-2, on three ranks. Never save it again: it stands for users' checkpoints."""

from pathlib import Path

import torch

import zerorng
from tests.checkpoint.format_1 import VALUES, draws

FOLDER = Path(__file__).with_name("format-2")


def build():
    """All ranks have a slice of `full`'s state. The buffer is each rank's own, so it goes in their annexes."""
    zerorng.init(seed=1234, device="cpu")
    model = torch.nn.ParameterDict({"low": torch.full((2, 3), 2.0, dtype=torch.bfloat16), "full": torch.arange(400.0)})
    model.register_buffer("own", torch.zeros(3))
    optimizer = zerorng.optim.SGD(model.parameters(), lr=2**-10, momentum=0.5, model=[])
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)}


def save():
    run, rank = build(), torch.distributed.get_rank()
    for _ in range(2):
        (run["model"]["low"].sum() + run["model"]["full"].sum()).backward()
        for act in (run["optimizer"].step, run["optimizer"].zero_grad, run["scheduler"].step):
            act()
    run["model"].own[rank] = 1
    zerorng.save(FOLDER, **run, **VALUES, rank=rank)
    return draws()
