"""A training script in one process, played by zerorng and by plain torch, with one call interrupted.

The loss is linear, so parameters don't affect each other. After an interruption each parameter must therefore be as
in one of two plain runs: the one that left the call out, or the one that completed it. That is what torch gives. A
step and a load promise more: all parameters follow the same run.
"""

import contextlib
import copy
import functools

import torch
from torch import nn

import zerorng

SIZES = (300, 5, 131, 700, 17)  # In chunks of 256 elements, some are cut and some share one.
THAWED, TRANSPOSED = 4, 0  # One is frozen at first, so it comes in a reduction's second wave. One is not contiguous.
SETUPS = {
    "SGD": ("SGD", {"lr": 0.1, "momentum": 0.5, "dampening": 0.25}, torch.float32),
    "AdamW in bf16": ("AdamW", {"lr": 0.1}, torch.bfloat16),
    "RMSprop in bf16": ("RMSprop", {"lr": 0.01, "momentum": 0.5}, torch.bfloat16),  # It has no kernel.
}
SCRIPTS = [
    ["backward", "step", "zero_grad", "backward", "backward", "norms", "clip", "values", "step"],
    ["backward", "zero_in_place", "no_sync", "no_sync", "backward", "clamp", "halve", "step", "step"],
    [
        "backward",
        "thaw",
        "backward",
        "assign",
        "backward",
        "step",
        "state_dict",
        "zero_grad",
        "no_sync",
        "step",
        "load",
    ],
    ["backward", "zero_grad", "assign", "values", "zero_grad", "loop", "step", "zero_grad", "loop", "clip"],
]
# What the user does next. Nothing looks at the optimizer before that, since a look might mend it.
SEQUELS = [["step"], ["backward", "step"], ["zero_grad", "backward", "step"], ["halve", "no_sync", "values", "step"]]
EPILOGUE = ["zero_grad", "loop", "step", "zero_grad", "backward", "halve", "step"]


class Run:
    """One side. The plain one has FP32 parameters, which stand for zerorng's masters."""

    def __init__(self, setup, is_sharded, device="cpu"):
        name, hyper, dtype = SETUPS[setup]
        self.is_sharded, self.turn = is_sharded, 0
        values = [self._numbers(index, size) for index, size in enumerate(SIZES)]
        values[TRANSPOSED] = values[TRANSPOSED].view(20, -1).t()
        self.params = [nn.Parameter(value.to(device, dtype) if is_sharded else value) for value in values]
        self.params[THAWED].requires_grad_(False)
        if is_sharded:
            self.optimizer = getattr(zerorng.optim, name)(self.params, **hyper, seed=1, model=[])
        else:
            self.optimizer = getattr(torch.optim, name)(self.params, **hyper)
        self.saved = None

    def _numbers(self, index, size):
        """Few enough bits for bf16, and others at each turn."""
        return (torch.arange(size) * (index + 3) + 5 * self.turn).remainder(31).sub(14.5).div(8)

    def _like(self, index):
        param = self.params[index]
        return self._numbers(index, param.numel()).view(param.shape).to(param.device, param.dtype)

    def play(self, calls):
        for call in calls:
            self.turn += 1
            getattr(self, call)()

    def nothing(self):
        pass

    def backward(self, scale=1.0):
        sum((param * self._like(index)).sum() * scale for index, param in enumerate(self.params)).backward()

    def no_sync(self):
        with self.optimizer.no_sync() if self.is_sharded else contextlib.nullcontext():
            self.backward()

    def loop(self):
        for index in zerorng.microbatches(2) if self.is_sharded else range(2):
            self.backward((index + 1) / (1 if self.is_sharded else 2))

    def thaw(self):
        self.params[THAWED].requires_grad_()

    def assign(self):
        for index in (2, 3):
            self.params[index].grad = self._like(index)

    def zero_grad(self):
        self.optimizer.zero_grad()

    def zero_in_place(self):
        self.optimizer.zero_grad(set_to_none=False)

    def _grads(self):
        return [param.grad for param in self.params if param.grad is not None]

    def clip(self):
        """The factor is a power of two, as a bf16 norm would make it differ from the plain run's."""
        norm = nn.utils.get_total_norm(self._grads())
        nn.utils.clip_grads_with_norm_(self.params, 0.25, torch.ones_like(norm) - 1e-6)

    def clamp(self):
        for grad in self._grads():
            grad.clamp_(min=-1.0)

    def halve(self):
        for grad in self._grads():
            grad.div_(2)

    def norms(self):
        if self.is_sharded:
            self.optimizer.grad_norms()

    def values(self):
        return [self.optimizer.full_grad(param) if self.is_sharded else param.grad for param in self.params]

    def step(self):
        self.optimizer.step()

    def state_dict(self):
        self.saved = copy.deepcopy(self.optimizer.state_dict())

    def load(self):
        self.optimizer.load_state_dict(copy.deepcopy(self.saved))

    def outcome(self):
        """Each parameter's weight, gradient and state."""
        state, outcome = self.optimizer.state_dict()["state"], []
        for index, (param, grad) in enumerate(zip(self.params, self.values(), strict=True)):
            own = {key: value for key, value in state.get(index, {}).items() if key != "master"}
            outcome.append({"weight": param.detach(), "grad": grad} | own)
        return [{key: value.cpu() for key, value in own.items() if value is not None} for own in outcome]


def _is_alike(found, expected):
    if found.keys() != expected.keys():
        return False
    close = {key: 0.03 if value.dtype == torch.bfloat16 else 1e-4 for key, value in found.items()}
    return all(torch.allclose(found[key].float(), expected[key], close[key] / 3, close[key]) for key in found)


@functools.cache
def _plain_outcome(setup, *calls):
    plain = Run(setup, False)
    plain.play(calls)
    return plain.outcome()


def check_sequel(run, setup, script, place, sequel):
    """Go on after `script[place]` was interrupted in `run`, and compare with plain torch."""
    call = script[place]
    if call == "loop":  # Part of a loop has no divisor, and zerorng says so.
        sequel = ["zero_grad", *sequel]
    elif "loop" in script[:place] and sequel[0] != "zero_grad":  # Nor may other gradients be added to a loop's.
        sequel = [each for each in sequel if each not in ("backward", "no_sync")]
    assert torch.is_grad_enabled()
    played = []
    for calls in (sequel, EPILOGUE):
        run.play(calls)
        played += calls
        found = run.outcome()
        expected = [_plain_outcome(setup, *script[:place], instead, *played) for instead in ("nothing", call)]
        fits = [list(map(_is_alike, found, outcome)) for outcome in expected]
        assert any(map(all, fits)) if call in ("step", "load") else all(map(max, *fits)), fits
        norm = sum(own["grad"].double().square().sum().item() for own in found if "grad" in own) ** 0.5
        assert abs(run.optimizer.last_step.grad_norm - norm) <= 1e-5 * norm
