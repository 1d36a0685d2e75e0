"""Random programs that read, edit, keep, assign and clear gradients, against a plain twin.

ZERORNG_PROGRAMS sets how many each number of ranks runs. A failure shows its seed and the program so far.
"""

import contextlib
import os
import random
import warnings

import torch
import torch.distributed as dist
from torch import nn

import zerorng
from tests.ranks import run_ranks
from tests.twins import batch, rank, world

COUNT = int(os.environ.get("ZERORNG_PROGRAMS", "20"))
SHAPES = [(41, 7), (13,), (), (17, 17), (0, 3), (17, 17), (4, 3, 2, 2)]
SQUARES = (3, 5)

# Lines of Python. `p` is a parameter, `g` its gradient or one that was kept, and `x` a tensor that all ranks have.
READS = [
    *("g.clone()", "g.norm()", "g.norm(1)", "g.sum()", "(g * g).sum()", "g.abs().sum()", "g.isfinite().all()"),
    *("g.flatten()[3:9] * 1", "(g * x).sum()", "torch.tensor(g.tolist(), dtype=g.dtype)"),
]
EDITS = [
    *("g.mul_(0.5)", "g.div_(-2)", "g.zero_()", "g.clamp_(-0.5, 0.5)", "g.clamp_(min=0.25)", "g.add_(0.125)"),
    *("g.add_(x)", "g.data.mul_(x)", "g.sin_()", "g.mul_(1 / (1 + g.norm()))", "g.sub_(g.sum() / 300)"),
    *("g.copy_(x)", "g.copy_(g * 0.5 + x)", "g[x > 0] = 0", "g[...] = 0", "torch.add(g, x, out=g)"),
    *("g.data = g.data * 0.5 + x", "g.dim() and g[1:3].mul_(2)", "g.dim() and g.transpose(0, -1)[::2].add_(1)"),
    "with contextlib.suppress(RuntimeError): g.add_(torch.ones(2, 2, 2, 2, 2))",
]
ASSIGNMENTS = ["None", "x.clone()", "g * 0.5", "g.abs()", "g.detach()", "g.clone()"]
KEPT = ["g", "g.data", "g.abs()", "g**2"]
BETWEEN_TWO = [
    *("p.grad.add_(q.grad)", "p.grad.copy_(q.grad)", "p.grad = p.grad.t(); p.grad.mul_(2)"),
    "p.grad, q.grad = q.grad, p.grad; p.grad.mul_(2)",
    "p.grad.sub_((p.grad * q.grad).sum() / (1 + q.grad.norm() ** 2) * q.grad)",
]


class Program:
    """Each method is one kind of statement, which it runs on the sharded side and on the plain one."""

    def __init__(self, seed):
        self.random, self.lines, self.kept = random.Random(seed), [], []
        self.sides = []
        options = {"max_chunk_bytes": self.random.choice([2048, 2**20]), "timeout": 20}
        cut = self.random.choice([4, len(SHAPES)])
        self.lines.append(f"# {options}, a second optimizer from {cut} on")
        for make, extra in ((zerorng.optim.SGD, options), (torch.optim.SGD, {})):
            params = [nn.Parameter(torch.zeros(shape, dtype=torch.float64)) for shape in SHAPES]
            params[-1].data = params[-1].data.contiguous(memory_format=torch.channels_last)
            optimizers = [make(part, lr=1.0, **extra) for part in (params[:cut], params[cut:]) if part]
            self.sides.append({"params": params, "optimizers": optimizers, **globals()})
        self.has_read_alone = self.is_from_a_loop = False

    def run(self, line, index=0, gradient="p.grad", reader=None):
        """A line may leave a `result`, which is compared."""
        self.lines.append(f"p = params[{index}]; g = {gradient}; {line}" + f"  # rank {reader}" * (reader is not None))
        if reader not in (None, rank()):
            return
        results = []
        for side in self.sides:
            names = side | {"p": side["params"][index], "x": self.values(index, len(self.lines))}
            exec(f"g = {gradient}\n{line}", names)
            results.append(names.get("result", 0))
            names.clear()
        torch.testing.assert_close(*results)

    def values(self, index, *labels):
        return batch(index, *labels, shape=SHAPES[index], dtype=torch.float64)

    def present(self):
        return [index for index, param in enumerate(self.sides[1]["params"]) if param.grad is not None]

    def some(self):
        """One parameter that has a gradient, several, or all, as in a loop."""
        present = self.present()
        return sorted(self.random.sample(present, min(len(present), self.random.choice([1, 1, 3, len(SHAPES)]))))

    def loss(self, side, indices, *labels):
        return sum((side["params"][index] * self.values(index, len(self.lines), *labels)).sum() for index in indices)

    def before_a_pass(self):
        if self.has_read_alone:  # Or else the read may include the pass, as the manual says.
            self.barrier()

    def barrier(self):
        self.lines.append("dist.barrier()")
        dist.barrier()
        self.has_read_alone = False

    def backward(self):
        if self.is_from_a_loop:
            self.zero_grad()
        self.before_a_pass()
        indices = self.random.sample(range(len(SHAPES)), self.random.choice([2, len(SHAPES), len(SHAPES)]))
        is_unsent = self.random.random() < 0.25
        self.lines.append(f"backward({indices}, no_sync={is_unsent})")
        with contextlib.ExitStack() as stack:
            for optimizer in self.sides[0]["optimizers"] if is_unsent else ():
                stack.enter_context(optimizer.no_sync())
            self.loss(self.sides[0], indices, rank()).backward()
        (sum(self.loss(self.sides[1], indices, who) for who in range(world())) / world()).backward()
        if is_unsent:  # Until all ranks have sent it, one that reads alone or keeps it may see its own.
            self.kept.clear()
            self.random.choice([self.backward, self.edit, self.assign, self.clip, self.read, self.zero_grad])()
            self.run("optimizers[0].grad_norms() if isinstance(optimizers[0], zerorng.optim.SGD) else None")

    def loop(self):
        self.zero_grad()
        self.before_a_pass()
        count, indices = self.random.choice([1, 5]), range(len(SHAPES))
        self.lines.append(f"loop({count})")
        for number in zerorng.microbatches(count):
            self.loss(self.sides[0], indices, number).backward()
        (sum(self.loss(self.sides[1], indices, number) for number in range(count)) / count).backward()
        self.is_from_a_loop = True

    def zero_grad(self):
        to_none = self.random.random() < 0.6
        by_hand = f"for p in params: p.grad = {'None' if to_none else 'None if p.grad is None else p.grad.zero_()'}"
        self.run(self.random.choice([f"for each in optimizers: each.zero_grad({to_none})", by_hand]))
        self.is_from_a_loop = False

    def step(self):
        self.run("for each in optimizers: each.step()\nresult = params")
        self.has_read_alone = False

    def clip(self):
        self.run("result = nn.utils.clip_grad_norm_(params, 3.0)")

    def read(self, reader=None):
        line = self.random.choice(READS)
        for index in self.some():
            self.run(f"result = {line}", index, reader=reader)

    def read_alone(self):
        self.read(self.random.randrange(world()))
        self.has_read_alone = True
        if self.random.random() < 0.2:
            self.barrier()

    def edit(self):
        line = self.random.choice(EDITS)
        for index in self.some():
            self.run(line, index)

    def assign(self):
        value = self.random.choice(ASSIGNMENTS)
        for index in self.some():
            self.run(f"p.grad = {value}", index)

    def mix(self):
        one, other = self.random.sample(SQUARES, 2)
        if {one, other} <= set(self.present()):
            self.run(f"q = params[{other}]; {self.random.choice(BETWEEN_TWO)}", one)

    def keep(self):
        for index in self.some()[:1]:
            if self.is_a_placeholder(index):
                self.kept.append((index, name := f"kept{len(self.lines)}"))
                self.lines.append(f"{name} = {(value := self.random.choice(KEPT))}  # of {index}")
                for side in self.sides:
                    side[name] = eval(value, {"g": side["params"][index].grad})

    def is_a_placeholder(self, index):
        """A tensor that the program has assigned stops being the gradient once zerorng has taken its values."""
        self.before_a_pass()
        flags = torch.tensor(type(self.sides[0]["params"][index].grad) is not torch.Tensor)
        dist.all_reduce(flags, dist.ReduceOp.MIN)
        return flags.item()

    def use_kept(self):
        if self.kept:
            index, name = self.random.choice(self.kept)
            line = self.random.choice([f"result = {self.random.choice(READS)}", self.random.choice(EDITS)])
            self.run(line, index, name)

    def play(self):
        weights = {self.backward: 3, self.loop: 1, self.zero_grad: 1, self.step: 2, self.clip: 1, self.read: 3}
        weights |= {self.read_alone: 2, self.edit: 6, self.assign: 2, self.mix: 1, self.keep: 2, self.use_kept: 3}
        for statement in [self.backward, *self.random.choices(list(weights), list(weights.values()), k=16), self.step]:
            statement()
        for optimizer in self.sides[0]["optimizers"]:
            optimizer.close()


def play(seeds):
    warnings.simplefilter("ignore")
    for seed in seeds:
        program = Program(seed)
        try:
            program.play()
        except Exception as error:
            raise AssertionError("\n".join([f"seed {seed}:", *program.lines])) from error


def test_random_programs():
    for size in (2, 3):
        run_ranks(size, play, range(size, 2 * COUNT, 2), limit_s=60 + 2 * COUNT)
