"""A small model with awkward parameters, and the ways in which a program may run backward through it."""

import contextlib
import functools
from typing import NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

WIDTH = 6
LAYERS = {  # Cuts between ranks fall on multiples of 128 elements.
    "matrix": ((23, 19), torch.float32),
    "vector": ((131,), torch.float32),
    "small": ((5,), torch.float32),
    "scalar": ((), torch.float32),
    "empty": ((0, 3), torch.float32),
    "transposed": ((17, 21), torch.float32),
    "channels_last": ((7, 5, 3, 3), torch.float32),
    "sparse": ((50, WIDTH), torch.float32),
    "float64": ((7, 41), torch.float64),
    "complex": ((150,), torch.complex64),
    "bfloat16": ((301,), torch.bfloat16),
    "float16": ((17, 9), torch.float16),
}
HALVES = ("bfloat16", "float16")
STYLES = ("plain", "twice", "create_graph", "penalty", "checkpoint", "reentrant", "nested", "inputs", "grad", "retried")


class Pass(NamedTuple):
    """One forward and backward through `layers`, in that order. A name may come twice: its weight is then shared."""

    layers: tuple
    style: str = "plain"  # one of STYLES, or "raises"
    seed: int = 0
    poison: str | None = None  # "inf" or "nan", for one element of the first layer's gradient


class PlannedError(Exception):
    pass


class _Raise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise PlannedError


def values(name, seed):
    """Eighths, which every dtype holds exactly, in the layer's shape, dtype and memory format."""
    shape, dtype = LAYERS[name]
    parts = torch.randint(-8, 9, (2, *shape), generator=torch.Generator().manual_seed(seed)) / 8
    made = (torch.complex(*parts) if dtype.is_complex else parts[0].clone()).to(dtype)
    if name == "transposed":
        return made.t().contiguous().t()
    return made.contiguous(memory_format=torch.channels_last) if name == "channels_last" else made


def _flat(tensor):
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1).float()


@functools.cache
def _mixer(numel):
    return torch.randn(numel, WIDTH, generator=torch.Generator().manual_seed(numel)) / max(numel, 1) ** 0.5


class Model(torch.nn.Module):
    """With `is_oracle`, 16-bit parameters are their own FP32 masters, and the embedding's gradient is dense."""

    def __init__(self, names, seed, is_oracle):
        super().__init__()
        self.is_oracle = is_oracle
        self.weights = {name: torch.nn.Parameter(self.values(name, seed)) for name in names}
        for name, weight in self.weights.items():
            self.register_parameter(f"{name}_weight", weight)

    def values(self, name, seed):
        return values(name, seed).float() if self.is_oracle and name in HALVES else values(name, seed)

    def layer(self, name, seed, hidden, extra):
        weight = self.weights[name]
        if name in HALVES:  # A linear term: its gradient is exact in 16 bits, and no rounded weight affects it.
            return hidden + 0, extra + (weight.float() * values(name, seed).float()).sum()
        if name == "sparse":
            rows = torch.tensor([seed % 50, (7 * seed + 30) % 50, seed % 50])
            shift = torch.nn.functional.embedding(rows, weight, sparse=not self.is_oracle).mean(0)
        else:
            flat = _flat(weight)
            shift = flat @ _mixer(len(flat))
        return torch.tanh(hidden + shift), extra + 0

    def loss(self, plan, inputs):
        state = (inputs, inputs.sum() * 0)
        for place, name in enumerate(plan.layers):
            if plan.style == "raises" and place == len(plan.layers) // 2:
                state = (_Raise.apply(state[0]), state[1])
            layer = functools.partial(self.layer, name, plan.seed)
            if plan.style == "nested":
                layer = functools.partial(checkpoint, layer, use_reentrant=True)
            if plan.style in ("checkpoint", "reentrant", "nested"):
                layer = functools.partial(checkpoint, layer, use_reentrant=plan.style != "checkpoint")
            state = layer(*state)
        loss = (state[0] - 0.5).square().sum() + state[1]
        if plan.poison and plan.layers[0] != "sparse":
            loss = loss + _flat(self.weights[plan.layers[0]])[-1:].sum() * float(plan.poison)
        return loss

    def run(self, plan, factor=1):
        if plan.style == "retried":
            self.run(plan._replace(style="raises"), factor)
        inputs = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(plan.seed)).requires_grad_()
        loss = self.loss(plan, inputs) * factor
        trainable = [self.weights[name] for name in plan.layers if self.weights[name].requires_grad]
        if plan.style == "penalty":
            (slope,) = torch.autograd.grad(loss, inputs, create_graph=True)
            loss = loss + slope.square().sum() / 16
        if plan.style == "twice":
            loss.backward(retain_graph=True)
        if plan.style == "grad":
            torch.autograd.grad(loss, [inputs, *trainable], retain_graph=True)
        with contextlib.suppress(PlannedError):
            only = [inputs, *trainable[:1]] if plan.style == "inputs" else None
            loss.backward(create_graph=plan.style == "create_graph", inputs=only)
