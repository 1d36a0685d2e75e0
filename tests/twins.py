"""A sharded model beside its plain twin, which replays every rank's work in one process."""

import copy
import hashlib

import torch
import torch.distributed as dist
from torch import nn

import zerorng


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


def mlp(dtype=torch.float32):
    """Prime sizes, with tensors that are cut across ranks and tensors that fall to one."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 131), nn.Tanh(), nn.Linear(131, 13), nn.Tanh(), nn.Linear(13, 3)).to(dtype)


def batch(*labels, shape=(5, 7), dtype=torch.float32):
    seed = int.from_bytes(hashlib.sha256(repr(labels).encode()).digest()[:4], "little")
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def loss_of(model, *labels):
    dtype = next(model.parameters()).dtype
    return model(batch(*labels).to(dtype)).float().square().mean()


def digest(tensors):
    data = b"".join(
        t.detach().cpu().flatten().clone().view(torch.uint8).numpy().tobytes() for t in tensors if t.numel()
    )
    return hashlib.sha256(data).hexdigest()


def gathered(value):
    values = [value] * world()
    if world() > 1:
        dist.all_gather_object(values, value)
    return values


def assert_same_everywhere(value):
    assert gathered(value) == [value] * world()


def with_lazy_state(optimizer):
    """A plain optimizer whose added groups get state at their first step, which torch 2.8's Adagrad does not do."""

    def make_state(*_):
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            if param.grad is not None and not optimizer.state[param]:
                optimizer.state.update(torch.optim.Adagrad([param]).state)

    if type(optimizer) is torch.optim.Adagrad:
        optimizer.register_step_pre_hook(make_state)
    return optimizer


class Twins:
    """`groups(model)` picks the parameters. SGD is the default, because Adam hides a gradient of the wrong scale."""

    def __init__(self, model=None, name="SGD", groups=lambda model: model.parameters(), options=None, **hyper):
        self.model = mlp() if model is None else model
        self.plain_model = copy.deepcopy(self.model)
        hyper = hyper or {"lr": 0.1, "momentum": 0.5}
        self.options = {"max_chunk_bytes": 4000, "timeout": 30} | (options or {})
        self.optimizer = getattr(zerorng.optim, name)(groups(self.model), **copy.deepcopy(hyper), **self.options)
        self.plain = getattr(torch.optim, name)(groups(self.plain_model), **hyper)
        self.sides = [(self.model, self.optimizer), (self.plain_model, self.plain)]
        self.steps = 0

    def backward(self, work=None):
        """`work(model, rank, scale)` makes that rank's backward calls, on losses multiplied by `scale`."""
        work = work or (lambda model, who, scale: (loss_of(model, self.steps, who) * scale).backward())
        work(self.model, rank(), 1.0)
        for who in range(world()):
            work(self.plain_model, who, 1 / world())

    def both(self, action):
        return [action(model, optimizer) for model, optimizer in self.sides]

    def step(self, clear=True):
        if limit := self.options.get("max_grad_norm"):
            norm = nn.utils.clip_grad_norm_([p for group in self.plain.param_groups for p in group["params"]], limit)
        self.both(lambda _, optimizer: optimizer.step())
        if limit:
            torch.testing.assert_close(self.optimizer.last_step.grad_norm, norm.item(), rtol=1e-5, atol=0)
        if clear:
            self.both(lambda _, optimizer: optimizer.zero_grad())
        self.steps += 1
        self.check()

    def train(self, steps=3, work=None):
        for _ in range(steps):
            self.backward(work)
            self.step()

    def check(self):
        torch.testing.assert_close(dict(self.model.named_parameters()), dict(self.plain_model.named_parameters()))
        assert_same_everywhere(digest(self.model.parameters()))
