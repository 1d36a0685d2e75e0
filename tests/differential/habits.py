"""The habits of people who write DDP scripts, and of those who port them. A `Script` is one choice of each."""

import dataclasses
import random
from dataclasses import dataclass, field

STAGES = ("init", "seed", "data", "model", "load", "freeze", "wrap", "teacher", "optimizer", "reseed")


def one_of(*choices):
    """A habit. Its first choice is the plainest, and one that is listed twice is twice as likely."""
    return field(default=choices[0], metadata={"choices": choices})


@dataclass(frozen=True)
class Script:
    """A training script that is right under DDP, and the way in which it is ported."""

    # The order in which the author would like to set things up. `stages` bends it to what can work.
    order: tuple[str, ...] = STAGES
    seeding: str = one_of("one seed", "one seed", "seed + rank", "seed + rank", "one seed, then seed + rank")
    split: str = one_of("none", "none", "random_split", "own generator", "numpy", "python")
    batches: str = one_of(
        "sampler", "sampler", "sliced permutation", "random", "shuffled loader", "early iterator", "numpy generator"
    )
    noise: str = one_of("none", "none", "torch", "numpy")
    reseeds_each_epoch: bool = one_of(False, False, False, True)
    dropout: bool = one_of(False, True)
    branches: bool = one_of(False, False, False, True)
    teacher: str = one_of("none", "none", "none", "none", "a copy", "pretrained")
    loads: str = one_of("nobody", "rank 0", "every rank", "rank 0, and broadcasts")
    frozen: str = one_of("nothing", "nothing", "body", "body", "body, at first")
    buffers: str = one_of("none", "none", "batch norm", "constant", "running mean")
    holds: str = one_of("all", "trainable", "groups", "set", "head", "body, head", "head, body", "head, then body")
    restarts: str = one_of("no", "no", "no", "a new optimizer", "a reloaded optimizer")
    kind: str = one_of("SGD", "SGD", "AdamW")
    scheduler: bool = one_of(False, True)
    accumulates: str = one_of("no", "no", "yes", "no_sync")
    clips: bool = one_of(False, True)
    clears: str = one_of("after", "before", "model", "to zeros")
    alone: str = one_of("nothing", "logs norm", "logs norm after step", "evaluates", "saves", "averages weights")
    validates: bool = one_of(False, True)

    # The port.
    way: str = one_of("class", "shard")
    ports_both: bool = one_of(True, False)
    gives_model: bool = one_of(False, True)
    gives_seed: str = one_of("to init", "to init", "to init", "to init too", "to the optimizer", "no", "no init")
    gives_draws: bool = one_of(False, True)

    def __str__(self):
        changed = {name: value for name, value in vars(self).items() if value != getattr(Script, name)}
        return f"Script({', '.join(f'{name}={value!r}' for name, value in changed.items())})"

    @property
    def has_two_optimizers(self):
        return self.holds in ("body, head", "head, body")

    @property
    def draws(self):
        """The `draws` that describes the seeding habit, if the port gives it. A script that has both gives none."""
        return {"one seed": "same", "seed + rank": "different"}.get(self.seeding) if self.gives_draws else None

    @property
    def follows_the_manual(self):
        """Whether the port says all that it can. Then being told is not enough: it must be right."""
        seeds_once = self.gives_seed == "to init" and not self.reseeds_each_epoch
        copies_last = self.teacher != "a copy" or self.is_before(self.shards_at, "teacher")
        loads_first = self.teacher != "a copy" or self.is_before("load", self.shards_at)
        is_in_order = not self.inits_after_the_optimizer and copies_last and loads_first
        return (
            self.way == "shard"
            and self.gives_model
            and self.draws is not None
            and seeds_once
            and is_in_order
            and not self.buffers_lag
        )

    @property
    def buffers_lag(self):
        """Whether a forward pass reads a buffer that DDP would have copied since the last step."""
        return self.buffers == "running mean" and self.accumulates == "yes"

    @property
    def shards_at(self):
        """The stage in which the port's first zerorng optimizer comes to be."""
        return "wrap" if self.way == "shard" and self.is_before("optimizer", "wrap") else "optimizer"

    @property
    def inits_at(self):
        """The stage in which the port calls `zerorng.init`, if it does. With the seed, it stands for two stages."""
        if self.gives_seed == "to init":
            return min("init", "seed", key=self.stages.index)
        return "init" if self.gives_seed in ("to init too", "no") else None

    @property
    def inits_after_the_optimizer(self):
        return self.inits_at is not None and self.is_before(self.shards_at, self.inits_at)

    @property
    def stages(self):
        """`order`, with each stage put off until those that it needs are done."""
        needs = {
            "data": {"seed"},
            "load": {"model", "init"} if self.loads == "rank 0, and broadcasts" else {"model"},
            "freeze": {"model", "wrap"} if self.frozen == "body, at first" else {"model"},
            "wrap": {"init", "model"},
            "teacher": {"wrap", "load"},
            "optimizer": {"model", "freeze"} if self.holds == "trainable" else {"model"},
            "reseed": {"seed", "model", "data"},
        }
        needs["wrap"] |= {"load"} if self.loads == "rank 0" else set()
        needs["wrap"] |= {"freeze"} if self.frozen == "body" else set()
        done = []
        while waiting := [stage for stage in self.order if stage not in done]:
            done.append(next(stage for stage in waiting if needs.get(stage, set()) <= set(done)))
        return done

    def is_before(self, first, second):
        return self.stages.index(first) < self.stages.index(second)

    def makes_sense(self):
        """Whether the habits add up to a script that is right under DDP, and a port that someone would write."""
        equal_in_set_up, equal_in_training = self.seeding != "seed + rank", self.seeding == "one seed"
        needs = [
            (self.split in ("random_split", "numpy", "python"), equal_in_set_up),
            (self.batches == "sliced permutation", equal_in_training and self.alone != "evaluates"),
            (self.batches in ("random", "shuffled loader"), not equal_in_training),
            (self.batches in ("early iterator", "numpy generator"), not equal_in_set_up),
            (self.holds == "head, then body", self.frozen == "body, at first"),
            (self.holds == "trainable", self.frozen != "body, at first"),
            (self.has_two_optimizers, self.frozen != "body"),
            (self.restarts == "a new optimizer", self.holds != "head, then body"),
            (not self.ports_both, self.has_two_optimizers),
            (self.gives_draws, self.draws is not None and self.gives_seed.startswith("to init")),
        ]
        return all(is_met for applies, is_met in needs if applies)


HABITS = {habit.name: habit.metadata["choices"] for habit in dataclasses.fields(Script) if habit.metadata}
_AS_IN_THE_MANUAL = {"way": "shard", "gives_model": True, "gives_seed": "to init", "gives_draws": True}
_AS_IN_THE_MANUAL |= {"reseeds_each_epoch": False}


def generate(number):
    """Script `number`. Every third is ported as the manual says."""
    source = random.Random(number)
    while True:
        order = list(STAGES)
        for _ in range(source.choice([0, 1, 2, 4, 8])):
            order.insert(source.randrange(len(order)), order.pop(source.randrange(len(order))))
        choices = {name: source.choice(choices) for name, choices in HABITS.items()}
        script = Script(tuple(order), **choices | (_AS_IN_THE_MANUAL if number % 3 == 0 else {}))
        if script.makes_sense():
            return script


def simpler(script):
    """The scripts that are one step plainer than `script`."""
    changes = [{"order": STAGES}, *({name: choices[0]} for name, choices in HABITS.items())]
    for place in range(len(STAGES) - 1):
        first, second = script.order[place : place + 2]
        if STAGES.index(first) > STAGES.index(second):
            changes.append({"order": (*script.order[:place], second, first, *script.order[place + 2 :])})
    candidates = (dataclasses.replace(script, **change) for change in changes)
    return [candidate for candidate in candidates if candidate != script and candidate.makes_sense()]
