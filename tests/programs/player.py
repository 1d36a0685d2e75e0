"""The operations of a program, as one rank plays them. The oracle inherits those that need no other rank.

A program is a `Setup` and a list of `(method name, *arguments)`. What a method returns is compared with the oracle's.
"""

import contextlib
import copy
import logging
import os
import traceback
import warnings
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch

import zerorng
from tests.programs.model import Model, Pass
from zerorng import _ops
from zerorng.optim import _build
from zerorng.optim._updaters import offload

RECIPES = {  # A large eps keeps the gradient's scale visible, and its rounding harmless.
    "sgd": ("SGD", {"lr": 0.25}),
    "momentum": ("SGD", {"lr": 0.125, "momentum": 0.5, "dampening": 0.25, "weight_decay": 0.05}),
    "nesterov": ("SGD", {"lr": 0.125, "momentum": 0.5, "nesterov": True}),
    "adamw": ("AdamW", {"lr": 0.125, "eps": 0.25}),
    "adagrad": ("Adagrad", {"lr": 0.125, "eps": 0.25}),
    "rmsprop": ("RMSprop", {"lr": 0.05, "eps": 0.25, "momentum": 0.5}),
}
# Refusals that the oracle predicts exactly, and after which the program goes on.
MIXED = "Call optimizer.zero_grad() before each loop"
NONFINITE = "Nothing was changed. Lower the learning rate"
TIMEOUT_S = float(os.environ.get("ZERORNG_PROGRAMS_TIMEOUT", "20"))


def takes_fp32(param):
    """False for a float16 parameter on torch 2.8, which can't be assigned a gradient of another dtype."""
    return param.dtype != torch.float16 or hasattr(param, "grad_dtype")


class Recipe(NamedTuple):
    """How to build an optimizer. `options` are zerorng's own keywords."""

    kind: str = "sgd"
    options: dict = {}  # noqa: RUF012
    is_foreign: bool = False  # The class is then a subclass of torch's, which zerorng does not know.


class Setup(NamedTuple):
    size: int
    optimizers: tuple  # of (Recipe, layer names)
    spare: tuple = ()  # layers that no optimizer holds at first
    frozen: tuple = ()
    knows_model: bool = False  # Every optimizer gets `model=`, so the spare layers' gradients are averaged too.


class Player:
    """What is written alike for plain torch and for zerorng."""

    def __init__(self, setup, model):
        self.setup, self.model, self.weights = setup, model, model.weights
        for name in setup.frozen:
            self.weights[name].requires_grad_(False)
        self.groups = [[list(names)] for _, names in setup.optimizers]
        self.recipes = [recipe for recipe, _ in setup.optimizers]
        self.optimizers = [self.build(which) for which in range(len(self.groups))]
        self.saved = {}

    @staticmethod
    def layers_of(setup):
        return [name for _, names in setup.optimizers for name in names] + list(setup.spare)

    def names(self, which=None):
        """The layers of one optimizer, or of all."""
        chosen = self.groups if which is None else [self.groups[which]]
        return [name for groups in chosen for group in groups for name in group]

    def params(self, which, but=()):
        return [self.weights[name] for name in self.names(which) if name not in but]

    def param_groups(self, which):
        return [{"params": [self.weights[name] for name in group]} for group in self.groups[which]]

    def play(self, operation):
        try:
            return getattr(self, operation[0])(*operation[1:])
        except RuntimeError as error:
            for cure in (MIXED, NONFINITE):
                if cure in str(error):
                    return cure
            raise

    def zero_grad(self, which, set_to_none):
        """Through one optimizer, or with `which=None` through the model."""
        (self.model if which is None else self.optimizers[which]).zero_grad(set_to_none=set_to_none)

    def zero_one(self, name, set_to_none):
        if set_to_none:
            self.weights[name].grad = None
        elif self.weights[name].grad is not None:
            self.weights[name].grad.data.zero_()

    def clip_norm(self, which, limit, order, foreach):
        params = self.params(which, but=["empty"] if order == "inf" else [])  # Torch has no maximum of nothing.
        return float(torch.nn.utils.clip_grad_norm_(params, limit, float(order), foreach=foreach))

    def clip_value(self, which, limit, foreach):
        if params := [p for p in self.params(which, but=["complex"]) if p.grad is not None]:
            torch.nn.utils.clip_grad_value_(params, limit, foreach=foreach)

    def scale(self, which, factor, how):
        params = [p for p in self.params(which) if p.grad is not None]
        if how == "foreach" and params:
            torch._foreach_mul_([p.grad for p in params], factor)
        for param in params[:1] if how == "first" else params:
            if how in ("mul_", "first"):
                param.grad.mul_(factor)
            elif how == "data":
                param.grad.data.div_(1 / factor)
            elif how == "operator" and takes_fp32(param):
                param.grad *= factor
            elif how == "operator":
                param.grad.mul_(factor)

    def assign(self, name, seed, in_place):
        """Every rank gives the same gradient."""
        weight, gradient = self.weights[name], self.model.values(name, seed)
        if in_place and weight.grad is not None:
            weight.grad.copy_(gradient)
        else:
            dtype = torch.float32 if takes_fp32(weight) else weight.dtype
            weight.grad = gradient.to(dtype) if name == "float16" else gradient

    def set_hyperparameter(self, which, key, value):
        group = self.optimizers[which].param_groups[-1]
        if key in group:
            group[key] = value

    def freeze(self, name, is_frozen):
        self.weights[name].requires_grad_(not is_frozen)

    def edit_weight(self, name, how, seed):
        weight, fresh = self.weights[name], self.model.values(name, seed)
        if how == "copy_":
            with torch.no_grad():
                weight.copy_(fresh)
        elif how == "data.mul_":
            weight.data.mul_(0.5)
        elif how == "data=":
            weight.data = fresh
        elif how == "swap and back":
            kept, weight.data = weight.data.clone(), fresh
            weight.data = kept

    def add_group(self, which, name):
        if self.weights[name].grad is not None:  # Torch's own tools can't clip a sparse gradient.
            self.weights[name].grad = self.weights[name].grad.to_dense()
        self.optimizers[which].add_param_group({"params": [self.weights[name]], "lr": 0.0625})
        self.groups[which].append([name])

    def save(self, which):
        self.saved[which] = copy.deepcopy(self.optimizers[which].state_dict())

    def load(self, which):
        self.optimizers[which].load_state_dict(copy.deepcopy(self.saved[which]))

    def replace(self, which, recipe, how):
        """A new optimizer on the same parameters. With `recipe=None` it is of the same kind, and gets the state."""
        state = None if recipe else self.optimizers[which].state_dict()
        if how != "take over":
            self.zero_grad(which, True)
            if how == "close" and hasattr(self.optimizers[which], "close"):
                self.optimizers[which].close()
            self.optimizers[which] = None
        self.recipes[which] = recipe or self.recipes[which]
        self.optimizers[which] = self.build(which)
        if state is None:
            self.saved.pop(which, None)
        else:
            self.optimizers[which].load_state_dict(state)

    def scaler_step(self, which):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
        scaler.scale(torch.ones(()))
        scaler.step(self.optimizers[which])
        scaler.update()
        return {"scale": scaler.get_scale(), "weights": self.read_weights()}

    def read_weights(self):
        return {name: self.weights[name] for name in self.names()}

    def weights_after_step(self, which):
        """An overlapped gather is left for the next operation to meet."""
        return {} if self.recipes[which].options.get("overlap_gather") else self.read_weights()

    def read_state(self, which, ranks):
        saved = self.optimizers[which].state_dict()
        names = self.names(which)
        ours = ("master", "step") if RECIPES[self.recipes[which].kind][0] == "SGD" else ("master",)
        states = {names[i]: {k: v for k, v in state.items() if k not in ours} for i, state in saved["state"].items()}
        stepped = {name: state for name, state in states.items() if state and state.get("step", 1)}
        return stepped | {"lr": {number: group["lr"] for number, group in enumerate(saved["param_groups"])}}

    def spare(self):
        return sorted(self.weights.keys() - self.names())

    def forget_spare_gradients(self):
        for name in self.spare():
            self.weights[name].grad = None

    def read_spare_gradients(self):
        gradients = {name: self.weights[name].grad for name in self.spare()}
        return {name: gradient.to_dense() for name, gradient in gradients.items() if gradient is not None}

    def loop_ended(self):
        """Without `model=`, a loop's divisor does not apply to layers that no optimizer holds."""
        if not self.setup.knows_model:
            self.forget_spare_gradients()

    def joined_step(self, lap, backward, zero_first, clip):
        if zero_first:
            self.zero_every_optimizer()
        backward()
        for which, optimizer in enumerate(self.optimizers):
            if clip:
                self.clip_norm(which, 1.0, "2", None)
            self.step(which)
            optimizer.param_groups[0]["lr"] = 0.25 / (lap + 2)
        if not zero_first:
            self.zero_every_optimizer()

    def zero_every_optimizer(self):
        for which in range(len(self.optimizers)):
            self.zero_grad(which, True)

    def joined_pass(self, rank, lap):
        return Pass(tuple(self.names()), seed=10 * rank + lap)


class Rank(Player):
    def __init__(self, setup, rank):
        self.rank = rank
        # Ranks start from different weights, except for those that no optimizer will copy right away.
        model = Model(self.layers_of(setup), rank, is_oracle=False)
        for name in () if setup.knows_model else setup.spare:
            model.weights[name].data = model.values(name, 0)
        super().__init__(setup, model)

    def build(self, which):
        name, defaults = RECIPES[self.recipes[which].kind]
        options = self.recipes[which].options | ({"model": self.model} if self.setup.knows_model else {})
        if options.get("overlap_gather"):
            options.setdefault("model", [])
        if self.recipes[which].is_foreign:
            kind = type(name, (getattr(torch.optim, name),), {"__module__": __name__})
            return zerorng.ShardedOptimizer(self.param_groups(which), kind, **defaults, **options, timeout=TIMEOUT_S)
        return getattr(zerorng.optim, name)(self.param_groups(which), **defaults, **options, timeout=TIMEOUT_S)

    def backward(self, plans_by_rank, no_sync=()):
        with contextlib.ExitStack() as stack:
            for which in no_sync:
                stack.enter_context(self.optimizers[which].no_sync())
            for plan in plans_by_rank[self.rank]:
                self.model.run(plan)

    def loop(self, plans_by_index, tokens=None, no_sync=(), per_exchange=1):
        loop = zerorng.microbatches(len(plans_by_index), per_exchange=per_exchange)
        with contextlib.ExitStack() as stack:
            for which in no_sync:
                stack.enter_context(self.optimizers[which].no_sync())
            for index in loop:
                for plan in plans_by_index[index]:
                    self.model.run(plan, tokens[index] if tokens else 1)
                loop.record(index=index)
                if tokens:
                    loop.add_weight(tokens[index])
        self.loop_ended()
        return loop.sums["index"]

    def join(self, laps_by_rank, zero_first, clip):
        with zerorng.join():
            for lap in range(laps_by_rank[self.rank]):
                plan = self.joined_pass(self.rank, lap)
                self.joined_step(lap, lambda plan=plan: self.model.run(plan), zero_first, clip)
        return self.read_weights()

    def step(self, which):
        self.optimizers[which].step()
        report = self.optimizers[which].last_step
        return {"norm": report.grad_norm, "skipped": report.skipped, "weights": self.weights_after_step(which)}

    def read_gradients(self, which, ranks):
        if self.rank in ranks:
            return {name: self.optimizers[which].full_grad(self.weights[name]) for name in self.names(which)}

    def read_norms(self, which, ranks, order):
        if self.rank in ranks:
            return {self.names(which)[i]: norm for i, norm in self.optimizers[which].grad_norms(order).items()}

    def read_one_norm(self, name, ranks):
        if self.rank in ranks:
            return float(self.weights[name].grad.norm())

    def read_state(self, which, ranks):
        if self.rank in ranks:
            return super().read_state(which, ranks)


def snapshot(value):
    """A copy that later operations can't change, with arrays for tensors. Widening to FP32 keeps all bits."""
    if isinstance(value, dict):
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        return value.detach().to(torch.promote_types(value.dtype, torch.float32), copy=True).numpy()
    return value


def host_as_its_own_device():
    """A stretch in which `offload=True` takes its real way through CPU tensors, with streams that do nothing."""
    stack, streamless = contextlib.ExitStack(), mock.MagicMock(float32=torch.float32, uint8=torch.uint8)
    stack.enter_context(mock.patch.object(_build, "require_accelerator"))
    stack.enter_context(mock.patch.object(offload, "torch", streamless))
    stack.enter_context(
        mock.patch.object(_ops, "pinned_empty", partial(_ops.persistent_zeros, device=torch.device("cpu")))
    )
    return stack


@mock.patch("zerorng._grads.params.LEAST_COMPACT_NUMEL", 200)
def play_on_rank(setup, operations):
    with host_as_its_own_device():
        return _play_on_rank(setup, operations)


def _play_on_rank(setup, operations):
    """What each operation returned, and the error that ended the program early, if any."""
    warnings.simplefilter("ignore")
    logging.getLogger("zerorng").setLevel(logging.ERROR)
    player, results, error = Rank(setup, torch.distributed.get_rank()), [], None
    try:
        for operation in operations:
            results.append(snapshot(player.play(operation)))
    except zerorng.RankMismatchError:
        error = traceback.format_exc()
    if error:
        player.model.zero_grad()
    if error or len(operations) % 2:  # Otherwise they are just dropped.
        for optimizer in filter(None, player.optimizers):
            optimizer.close()
    return results, error
