"""The state machine that writes random programs.

The oracle plays each operation as it is drawn. The ranks get the whole program at the end and play it at their own
pace, since stopping them after each operation would hide the faults of ranks that are out of step.
"""

import collections
import os
import sys
from random import Random

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from tests.programs.judge import judge
from tests.programs.model import LAYERS, STYLES, Pass
from tests.programs.oracle import Oracle
from tests.programs.player import RECIPES, Recipe, Setup

TRANSPORTS = ("shared_memory", "sockets", "process_group")
FORCED_TRANSPORT = os.environ.get("ZERORNG_PROGRAMS_TRANSPORT", "")


class Programs(RuleBasedStateMachine):
    """Hypothesis picks the rules, and `random` fills in their details.

    Hypothesis reuses what it has drawn in many programs, so `random` is also seeded by how many have passed.
    """

    outcomes = collections.Counter()  # noqa: RUF012
    played = collections.Counter()  # noqa: RUF012
    oracle = None

    @initialize(seed=st.integers(0, 2**32))
    def build(self, seed):
        random = Random(f"{seed} {self.outcomes.total()}")
        self.random, self.pick = random, lambda *choices: random.choice(choices)
        self.size = self.pick(2, 3)
        self.everyone = tuple(range(self.size))
        names = random.sample(list(LAYERS), random.randint(2, 6))
        self.has_wide_layers = bool({"float64", "complex"} & set(names))
        knows_model = self.sometimes(0.4)
        spare = (names.pop(),) if self.sometimes(0.8 if knows_model else 0.4) else ()
        cut = random.randint(1, len(names) - 1) if len(names) > 1 and self.sometimes(0.35) else len(names)
        optimizers = tuple((self.recipe(), tuple(part)) for part in (names[:cut], names[cut:]) if part)
        frozen = tuple(name for name in names[1:] if self.sometimes(0.1))
        self.oracle = Oracle(Setup(self.size, optimizers, spare, frozen, knows_model))

    def teardown(self):
        if self.oracle is None or sys.exc_info()[0] is not None:
            return
        self.need_gradient()
        for which in range(len(self.oracle.groups)):
            self.play("step", which)
            if self.sometimes(0.3):
                self.play("read_gradients", which, self.everyone)
            if self.oracle.recipes[which].kind != "sgd":
                self.play("read_state", which, self.some_ranks())
        self.play("read_weights")
        if self.oracle.setup.knows_model and self.oracle.spare_is_sure:
            self.play("read_spare_gradients")
        self.outcomes[judge(self.oracle)] += 1
        self.played.update(operation[0] for operation in self.oracle.operations)

    # Details.

    def play(self, *operation):
        self.oracle.play(operation)

    def sometimes(self, chance):
        return self.random.random() < chance

    def recipe(self):
        transport = self.pick(*TRANSPORTS)  # Drawn even if one is forced, so that a seed gives the same programs.
        options = {
            "transport": FORCED_TRANSPORT or transport,
            "max_chunk_bytes": self.pick(None, None, None, 4099, 4099, 1999, 1999, 1000, 517),
            "max_grad_norm": self.pick(None, None, 0.75),
            "nonfinite": self.pick(None, None, None, "raise"),
            "partition": self.pick(None, None, None, None, "tensors", "none"),
            "check_every": self.pick(None, None, None, 2),
            "overlap_gather": self.sometimes(0.3),
        }
        kind = self.pick("sgd", "sgd", "momentum", *RECIPES)
        is_foreign, bits, offloads = self.sometimes(0.12), self.pick(*[None] * 8, 16, 8), self.sometimes(0.5)
        if not is_foreign and RECIPES[kind][0] in ("SGD", "AdamW"):
            options["state_bits"] = bits if (options["max_chunk_bytes"] or 2000) > 1536 else bits and 16
            can_offload = options["transport"] == "process_group" and not options["partition"]
            options["offload"] = offloads and can_offload and not self.has_wide_layers
        return Recipe(kind, {k: v for k, v in options.items() if v}, is_foreign)

    def which(self):
        return self.random.randrange(len(self.oracle.groups))

    def name(self):
        return self.pick(*self.oracle.names())

    def some_ranks(self):
        return tuple(sorted(self.random.sample(self.everyone, self.random.randint(1, self.size))))

    def some_optimizers(self):
        return self.pick((self.which(),), tuple(range(len(self.oracle.groups))))

    def a_pass(self, styles=STYLES):
        names = list(self.oracle.weights)
        subset = self.random.choices(names, k=self.random.randint(1, 4))
        layers = self.pick(names, self.random.sample(names, len(names)), subset, subset)
        return Pass(tuple(layers), self.pick("plain", self.pick(*styles)), self.random.randrange(100))

    def passes(self, counts, styles=STYLES):
        return [[self.a_pass(styles) for _ in range(count)] for count in counts]

    def need_gradient(self):
        if not self.oracle.with_gradient():
            self.backward()

    def before_edit(self, which):
        """Mostly let all ranks hear of every gradient first, so that few programs end in a refusal."""
        oracle = self.oracle
        if not oracle.sight.all_see(oracle.with_gradient(which)) and self.sometimes(0.85):
            self.play("step", self.which())

    def before_backward(self):
        """Mostly clear a loop's gradient first, for the same reason."""
        if self.oracle.sources_of() - {"plain"} and self.sometimes(0.9):
            self.clear_everything()

    def clear_everything(self):
        self.before_edit(None)
        self.play("zero_grad", None, self.sometimes(0.7))

    # Making gradients.

    @rule()
    def backward(self):
        self.before_backward()
        self.play("backward", self.passes([self.pick(1, 1, 2)] * self.size))

    @rule()
    def backward_with_unequal_counts(self):
        self.before_backward()
        self.play("backward", self.passes([self.pick(0, 1, 1, 2, 3) for _ in self.everyone]))

    @rule()
    def backward_without_sync(self):
        self.before_backward()
        counts = self.pick([1] * self.size, [self.pick(0, 1, 2) for _ in self.everyone])
        self.play("backward", self.passes(counts), self.some_optimizers())

    @rule()
    def backward_that_raises(self):
        self.before_backward()
        plans = self.passes([1] * self.size)
        for rank in self.some_ranks():
            plans[rank] = [plans[rank][0]._replace(style="raises")]
        self.play("backward", plans)
        if self.sometimes(0.5):
            self.play("zero_grad", None, self.sometimes(0.8))
            self.backward()

    @rule()
    def backward_with_inf_or_nan(self):
        self.before_backward()
        plans, rank = self.passes([1] * self.size), self.pick(*self.everyone)
        plans[rank] = [plans[rank][0]._replace(poison=self.pick("inf", "nan"))]
        self.play("backward", plans)
        if self.sometimes(0.7):
            self.pick(self.step, self.step_with_a_scaler)()
        if self.sometimes(0.8):
            self.clear_everything()

    @rule()
    def microbatches(self):
        if self.oracle.sources_of() and self.sometimes(0.9):
            self.clear_everything()
        plans = self.passes([self.pick(1, 1, 1, 1, 0, 2) for _ in range(self.random.randint(1, 5))])
        tokens = [self.pick(0, 1, 2, 3) for _ in plans] if self.sometimes(0.4) else None
        self.play("loop", plans, tokens, self.some_optimizers() if self.sometimes(0.2) else (), self.pick(1, 1, 2, 3))

    @rule()
    def join(self):
        oracle = self.oracle
        if any(recipe.options.get("nonfinite") for recipe in oracle.recipes) or oracle.sources_of() - {"plain"}:
            self.play("step", 0)  # An error in a step would end the block.
            self.play("zero_grad", None, True)
        self.play("join", [self.pick(0, 1, 2, 3) for _ in self.everyone], self.sometimes(0.5), self.sometimes(0.4))

    # Editing them.

    @rule()
    def zero_grad(self):
        which = self.pick(None, self.which())
        if self.sometimes(0.6):
            self.before_edit(which)
        self.play("zero_grad", which, self.sometimes(0.6))

    @rule()
    def zero_one_gradient(self):
        self.need_gradient()
        name = self.name()
        self.before_edit(self.oracle.owner(name))
        self.play("zero_one", name, self.sometimes(0.6))

    @rule()
    def clip_by_norm(self):
        self.need_gradient()
        self.before_edit(which := self.which())
        if not self.oracle.is_mixed(which):
            order, foreach = self.pick("2", "2", "1", "3", "inf"), self.pick(None, True, False)
            self.play("clip_norm", which, self.pick(0.25, 1.0, 1000.0), order, foreach)

    @rule()
    def clip_by_value(self):
        self.need_gradient()
        self.before_edit(which := self.which())
        if not self.oracle.is_mixed(which):
            self.play("clip_value", which, self.pick(0.03125, 0.25), self.pick(None, True, False))

    @rule()
    def scale(self):
        self.need_gradient()
        self.before_edit(which := self.which())
        self.play("scale", which, self.pick(0.5, 0.5, -2.0), self.pick("mul_", "data", "operator", "foreach", "first"))

    @rule()
    def assign(self):
        name = self.name()
        self.before_edit(self.oracle.owner(name))
        self.play("assign", name, self.random.randrange(100), self.sometimes(0.3))

    # Reading them.

    @rule()
    def read(self):
        self.need_gradient()
        which, ranks = self.which(), self.some_ranks()
        if self.oracle.with_gradient(which):
            self.play(*self.pick(("read_gradients", which, ranks), ("read_norms", which, ranks, self.pick(1.0, 2.0))))

    @rule()
    def log_a_norm_on_one_rank(self):
        self.need_gradient()
        oracle, name, rank = self.oracle, self.name(), self.pick(*self.everyone)
        if oracle.sight.sees(rank, {name}) and not oracle.is_mixed(oracle.owner(name)):
            self.play("read_one_norm", name, (rank,))

    # Stepping.

    @rule()
    def step(self):
        self.need_gradient()
        self.play("step", self.which())

    @rule()
    def step_and_clear(self):
        self.need_gradient()
        for which in self.some_optimizers():
            self.play("step", which)
            self.play("zero_grad", self.pick(which, which, None), self.sometimes(0.8))

    @rule()
    def step_with_a_scaler(self):
        self.need_gradient()
        oracle, which = self.oracle, self.which()
        names = oracle.with_gradient(which)
        # A scaler itself raises on complex gradients, on plain float16 ones, and on a rank that sees none.
        refused = {"complex"} | ({"float16"} & oracle.sight.assigned)
        if names and not names & refused and oracle.sight.all_see(names) and not oracle.is_mixed(which):
            self.play("scaler_step", which)

    # Everything else.

    @rule()
    def edit_a_hyperparameter(self):
        edits = [("lr", 0.0), ("lr", 0.2), ("weight_decay", 0.125), ("maximize", True), ("betas", (0.5, 0.75))]
        which = self.which()
        if self.oracle.recipes[which].kind != "rmsprop":
            edits += [("momentum", 0.75), ("momentum", 0.25)]
        self.play("set_hyperparameter", which, *self.pick(*edits))

    @rule()
    def freeze_or_unfreeze(self):
        frozen = [name for name, weight in self.oracle.weights.items() if not weight.requires_grad]
        name = self.pick(*frozen, self.name())
        self.play("freeze", name, name not in frozen)

    @rule()
    def edit_a_weight(self):
        how = self.pick("copy_", "data.mul_", "data=", "swap and back")
        self.play("edit_weight", self.name(), how, self.random.randrange(100))

    @rule()
    def add_param_group(self):
        for name in self.oracle.spare():
            if self.oracle.setup.knows_model and not self.oracle.spare_is_sure:
                self.play("step", self.which())
                self.play("forget_spare_gradients")
            self.play("add_group", self.which(), name)

    @rule()
    def read_the_state(self):
        self.play("read_state", self.which(), self.some_ranks())

    @rule()
    def save_or_load(self):
        which = self.which()
        if which not in self.oracle.saved or self.sometimes(0.3):
            self.play("save", which)
        if self.sometimes(0.7):
            self.play("load", which)

    @rule()
    def replace_an_optimizer(self):
        which = self.which()
        ways = ["close"] if self.oracle.is_mixed(which) else ["take over", "take over", "close"]
        # An optimizer that is dropped can't serve a rank that is behind, which then raises alone.
        how = self.pick(*ways, *(["drop"] if self.oracle.sight.is_aligned else []))
        self.play("replace", which, self.pick(None, self.recipe()), how)
