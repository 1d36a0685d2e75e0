"""The program that saved the folder format-2-fields, on two ranks. Never save it again.

It stands for users' checkpoints with format 2's optional fields. It names this module's classes, so don't rename them.
"""

import enum
from pathlib import Path

import torch

import zerorng

FOLDER = Path(__file__).with_name("format-2-fields")


class Phase(enum.Enum):
    EARLY = 1
    LATE = 2


class Moment:
    def __init__(self, values):
        self.values, self.phase = values, Phase.EARLY


class Boxed(torch.optim.Optimizer):
    """Its state has objects, a transposed tensor, a generator, and a count that belongs to no parameter."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for param in self.param_groups[0]["params"]:
            if not (state := self.state[param]):
                state["moment"] = Moment(torch.zeros_like(param).t().contiguous().t())
                state["generator"] = torch.Generator().manual_seed(5)
            else:
                state["moment"].phase = Phase.LATE
            param -= state["moment"].values.add_(param.grad)


class Wrapper(torch.optim.Optimizer):
    def __init__(self, optimizer):
        super().__init__(optimizer.param_groups[0]["params"], {})
        self.optimizer = optimizer


def build():
    zerorng.init(seed=1234, device="cpu")
    model = torch.nn.ParameterDict({"boxed": torch.zeros(2, 3), "wrapped": torch.zeros(300)})
    boxed = zerorng.shard(Boxed([model["boxed"]]), model=[], partition="none")
    inner = zerorng.optim.SGD([model["wrapped"]], lr=1.0, momentum=0.5, model=[])
    return {"model": model, "boxed": boxed, "wrapper": Wrapper(inner)}


def train(run):
    ((run["model"]["boxed"] * torch.arange(6.0).view(2, 3)).sum() + run["model"]["wrapped"].sum()).backward()
    run["boxed"].step(), run["wrapper"].optimizer.step(), run["model"].zero_grad()


def save():
    run = build()
    train(run), train(run)
    param, wrapper = run["model"]["wrapped"], run["wrapper"]
    wrapper.state[param]["slow"], wrapper.optimizer.state[param]["mean"] = torch.arange(300.0), -torch.arange(300.0)
    zerorng.save(FOLDER, **run)
