"""A sharded model on the device beside a plain one on the CPU, which replays every rank's work.

A host wait orders all that came before it, and so hides races. Nothing here waits for the device until `check`.
"""

import contextlib
import copy

import torch
from torch import nn

import zerorng
from tests.simulated.device import DEVICE
from tests.twins import assert_same_everywhere, batch, digest, mlp, rank, world


def inputs_for(model, *labels, **options):
    """A batch on the model's device, sent without a host wait."""
    param = next(model.parameters())
    return batch(*labels, **options).to(param.device, param.dtype, non_blocking=True)


def loss_of(model, *labels):
    return model(inputs_for(model, *labels)).float().square().mean()


@contextlib.contextmanager
def on_stream(stream):
    """Run a block on `stream`, after the current stream's work so far and before its next."""
    current = torch.accelerator.current_stream()
    stream.wait_stream(current)
    with stream:
        yield
    current.wait_stream(stream)


class Pair:
    """`options` go to zerorng's optimizer, and `hyper` to both. The plain optimizer steps FP32 masters.

    SGD is the default, because Adam hides a gradient of the wrong scale.
    """

    def __init__(self, name="SGD", hyper=None, model=None, names_model=False, **options):
        zerorng.init(7, device=DEVICE)
        self.plain_model = mlp() if model is None else model
        self.model = copy.deepcopy(self.plain_model).to(DEVICE)
        self.masters = [param.detach().to(torch.float32, copy=True) for param in self.plain_model.parameters()]
        self.options = {"max_chunk_bytes": 4000, "timeout": 60} | options
        self.options |= {"model": self.model} if names_model else {}
        hyper = hyper or {"lr": 0.1, "momentum": 0.5}
        self.optimizer = getattr(zerorng.optim, name)(self.model.parameters(), **hyper, **self.options)
        self.plain = getattr(torch.optim, name)(self.masters, **hyper)
        self.steps = 0

    def one_batch(self, model, who):
        loss_of(model, self.steps, who).backward()

    def backward(self, work=None):
        """`work(model, rank)` makes that rank's backward calls."""
        (work or self.one_batch)(self.model, rank())
        self.replay(work)

    def replay(self, work=None):
        """Add the mean of all ranks' gradients to the masters'."""
        for who in range(world()):
            (work or self.one_batch)(self.plain_model, who)
            for master, param in zip(self.masters, self.plain_model.parameters(), strict=True):
                if param.grad is not None:
                    master.grad = param.grad.float() / world() + (0 if master.grad is None else master.grad)
            self.plain_model.zero_grad()

    def step(self):
        self.optimizer.step(), self.optimizer.zero_grad()
        self.step_plain()

    def step_plain(self, step=None):
        if limit := self.options.get("max_grad_norm"):
            nn.utils.clip_grad_norm_(self.masters, limit)
        (step or self.plain.step)(), self.plain.zero_grad()
        for master, param in zip(self.masters, self.plain_model.parameters(), strict=True):
            param.detach().copy_(master)
        self.steps += 1

    def train(self, steps=3, work=None):
        for _ in range(steps):
            self.backward(work)
            self.step()

    def check_state(self, **tolerance):
        """Compare the optimizers' states. One rank may do it alone."""
        found, expected = self.optimizer.state_dict()["state"], self.plain.state_dict()["state"]
        found = {index: {key: found[index][key] for key in state} for index, state in expected.items()}
        torch.testing.assert_close(found, expected, **tolerance)

    def check(self, **tolerance):
        """Compare weights and state with plain torch's, and the weights' bits with the other ranks'."""
        weights = [param.detach().cpu() for param in self.model.parameters()]
        torch.testing.assert_close(weights, list(self.plain_model.parameters()), **tolerance)
        self.check_state(**tolerance)
        assert_same_everywhere(digest(weights))
