"""One process of plain torch that plays every rank's part, and knows when zerorng may refuse a program."""

import math

import torch

from tests.programs.model import HALVES, Model
from tests.programs.player import MIXED, NONFINITE, RECIPES, Player, snapshot
from tests.programs.sight import Sight
from tests.twins import with_lazy_state

ROUNDING = 5e-5  # of FP32, after some tens of operations
HALF_ROUNDING = 2e-2  # once a value has passed through 16 bits, as it would in plain torch too
CODE_ROUNDING = 0.25  # once a moment has been kept in 8 bits, of which 3 are its mantissa


class Oracle(Player):
    """`results[i]` is what operation i should return, within `tolerances[i]`."""

    def __init__(self, setup):
        super().__init__(setup, Model(self.layers_of(setup), 0, is_oracle=True))
        self.sight = Sight(setup.size)
        self.sources = {name: set() for name in self.weights}  # "plain", "assigned", or the numbers of loops
        self.length = None  # of the part of the program whose outcome is known
        self.operations, self.results, self.tolerances = [], [], []
        self.tolerance = ROUNDING
        self.spare_is_sure = True  # No clear of a spare layer's gradient has met passes that were still under way.

    def play(self, operation):
        self.sight.now = len(self.operations)
        self.operations.append(operation)
        self.results.append(snapshot(super().play(operation)))
        self.tolerances.append(self.tolerance)

    def build(self, which):
        name, defaults = RECIPES[self.recipes[which].kind]
        return with_lazy_state(getattr(torch.optim, name)(self.param_groups(which), **defaults))

    def with_gradient(self, which=None):
        return {name for name in self.names(which) if self.weights[name].grad is not None}

    def sources_of(self, which=None):
        return set().union(*(self.sources[name] for name in self.with_gradient(which)))

    def taken_over(self, name):
        """A gradient that comes with its parameter counts as assigned, unless it is all zeros."""
        gradient = self.weights[name].grad
        self.sources[name] = {"assigned"} if gradient is not None and gradient.any() else set()

    def is_mixed(self, which):
        return len({"plain" if source == "assigned" else source for source in self.sources_of(which)}) > 1

    def owner(self, name):
        return next(which for which in range(len(self.groups)) if name in self.names(which))

    def _require_unmixed(self, which):
        if self.is_mixed(which):
            # Tensors that are assigned beside a loop's gradient are taken if they are equal on all ranks.
            is_apart = all(len(self.sources[name]) < 2 for name in self.with_gradient(which))
            if is_apart and len(self.sources_of(which)) == 2 and "assigned" in self.sources_of(which):
                self.length = self.length or self.sight.now
            raise RuntimeError(MIXED)

    def _rounds(self, names):
        if set(names) & set(HALVES):
            self.tolerance = max(self.tolerance, HALF_ROUNDING)

    def _accumulate(self, plan, divisor, source, factor=1):
        """Add one pass's share of the mean, and return the layers of optimizers that it reached."""
        before = {name: weight.grad for name, weight in self.weights.items()}
        self.model.zero_grad()
        self.model.run(plan, factor)
        reached = {name for name, weight in self.weights.items() if weight.grad is not None}
        for name, weight in self.weights.items():
            if name not in reached:
                weight.grad = before[name]
                continue
            share = weight.grad.detach()
            share = torch.view_as_complex(torch.view_as_real(share) / divisor) if name == "complex" else share / divisor
            weight.grad = share if before[name] is None else before[name] + share
            self.sources[name] = {source} | (set() if before[name] is None else self.sources[name])
        return reached & set(self.names())

    def backward(self, plans_by_rank, no_sync=()):
        size = self.setup.size
        reached = [[self._accumulate(plan, size, "plain") for plan in plans] for plans in plans_by_rank]
        is_regular = all(plan.style not in ("twice", "raises", "retried") for plans in plans_by_rank for plan in plans)
        if self.setup.knows_model:  # A spare layer's gradient starts an exchange where no optimizer's may.
            pairs = [
                pair for plans, its in zip(plans_by_rank, reached, strict=True) for pair in zip(plans, its, strict=True)
            ]
            is_regular &= not any(set(plan.layers) & set(self.spare()) and (no_sync or not its) for plan, its in pairs)
        self.sight.backward(reached, {name for which in no_sync for name in self.names(which)}, is_regular)

    def loop(self, plans_by_index, tokens=None, no_sync=(), per_exchange=1):
        divisor = (sum(tokens) or 1) if tokens else len(plans_by_index)
        for index, plans in enumerate(plans_by_index):
            for plan in plans:
                self._accumulate(plan, divisor, self.sight.now, tokens[index] if tokens else 1)
        self.loop_ended()
        self.sight.more_to_come()
        self.sight.meet(self.with_gradient())
        return float(sum(range(len(plans_by_index))))

    def join(self, laps_by_rank, zero_first, clip):
        self.sight.meet(self.with_gradient())
        for lap in range(max(laps_by_rank)):
            plans = [[self.joined_pass(rank, lap)] if lap < laps else [] for rank, laps in enumerate(laps_by_rank)]

            def backward(plans=plans):
                self.backward(plans)
                self.sight.shown_to_all(self.with_gradient())  # Ranks that have joined follow the others.

            self.joined_step(lap, backward, zero_first, clip)
        self.sight.meet(self.with_gradient())
        return self.read_weights()

    def step(self, which):
        self.sight.meet(self.with_gradient())
        self._require_unmixed(which)
        options, params = self.recipes[which].options, [p for p in self.params(which) if p.grad is not None]
        norm = math.sqrt(sum(float(p.grad.abs().double().square().sum()) for p in params))
        if math.isfinite(norm):
            kept = [p.grad.clone() for p in params]  # max_grad_norm clips the update, and leaves the gradient.
            torch.nn.utils.clip_grad_norm_(params, options.get("max_grad_norm") or math.inf)
            self.optimizers[which].step()
            self.tolerance = max(
                self.tolerance, {16: HALF_ROUNDING, 8: CODE_ROUNDING}.get(options.get("state_bits"), 0)
            )
            for param, gradient in zip(params, kept, strict=True):
                param.grad = gradient
        elif options.get("nonfinite") == "raise":
            raise RuntimeError(NONFINITE)
        return {"norm": norm, "skipped": not math.isfinite(norm), "weights": self.weights_after_step(which)}

    def scaler_step(self, which):
        self.scale(which, 0.5, "mul_")
        if not all(self.weights[name].grad.isfinite().all() for name in self.with_gradient(which)):
            return {"scale": 1.0, "weights": self.read_weights()}
        self.step(which)
        return {"scale": 2.0, "weights": self.read_weights()}

    def forget_spare_gradients(self):
        super().forget_spare_gradients()
        self.spare_is_sure = True

    def read_spare_gradients(self):
        self._rounds(self.spare())
        return super().read_spare_gradients()

    def zero_grad(self, which, set_to_none):
        self.spare_is_sure &= which is not None or self.sight.is_aligned
        for each in range(len(self.groups)) if which is None else [which]:
            if set_to_none:
                self.sight.clear_all(self.with_gradient(each))
            else:
                self.sight.edit(self.with_gradient(each))
        for name in self.weights if which is None else self.names(which):
            self.sources[name] = set()
        super().zero_grad(which, set_to_none)

    def zero_one(self, name, set_to_none):
        names = self.with_gradient(self.owner(name))
        self.sight.edit(names, clears={name} if set_to_none else set(), surely_acts=name in names)
        self.sources[name] = set()
        super().zero_one(name, set_to_none)

    def clip_norm(self, which, limit, order, foreach):
        self.sight.edit(self.with_gradient(which), reads=True)
        self._rounds(self.with_gradient(which) & {"bfloat16"})  # The norm has the gradient's dtype.
        return super().clip_norm(which, limit, order, foreach)

    def clip_value(self, which, limit, foreach):
        self.sight.edit(self.with_gradient(which) - {"complex"})
        super().clip_value(which, limit, foreach)

    def scale(self, which, factor, how):
        self.sight.edit(self.with_gradient(which))
        super().scale(which, factor, how)

    def assign(self, name, seed, in_place):
        names = self.with_gradient(self.owner(name))
        self.sight.edit(names, clears={name}, surely_acts=name in names)
        self.sight.assign({name})
        self.sources[name] = {"assigned"}
        self._rounds([name])
        super().assign(name, seed, in_place)

    def edit_weight(self, name, how, seed):
        self._rounds([] if how == "swap and back" else [name])
        super().edit_weight(name, how, seed)

    def add_group(self, which, name):
        self.sight.meet(self.with_gradient())
        # A loop's gradient that the model's option has averaged is the same on all ranks, and so stays a mean.
        is_mean = self.setup.knows_model and self.sources[name] == self.sources_of(which) != {"plain"}
        super().add_group(which, name)
        self.saved.pop(which, None)
        if self.weights[name].grad is not None:  # Each rank still has its own part of this gradient.
            self.sight.unseen(name)
            if not is_mean:
                self.taken_over(name)
            self._rounds([name])

    def load(self, which):
        self.sight.meet(self.with_gradient())
        self._rounds(self.names(which))
        super().load(which)

    def replace(self, which, recipe, how):
        self._rounds(self.names(which) if recipe else self.with_gradient(which))
        super().replace(which, recipe, how)
        for name in self.names(which):
            self.taken_over(name)
        self.sight.meet(self.with_gradient())
        self.sight.assign(self.with_gradient(which))

    def read_gradients(self, which, ranks):
        self.sight.read(ranks, self.with_gradient())
        self._require_unmixed(which)
        return {name: self.weights[name].grad for name in self.names(which)}

    def read_norms(self, which, ranks, order):
        self.sight.read(ranks, self.with_gradient())
        self._require_unmixed(which)
        return {name: float(self.weights[name].grad.norm(order)) for name in self.with_gradient(which)}

    def read_one_norm(self, name, ranks):
        self.sight.read(ranks, self.with_gradient(), is_sure_to_ask=False)
        self._rounds({name} & {"bfloat16"})
        return float(self.weights[name].grad.norm())
