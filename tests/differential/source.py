"""A script's text, as it was written for DDP and as it is ported. `stage.py` has the names that it uses."""

import textwrap

SEED, EPOCHS, STEPS = 7, 2, 3

_SPLITS = {
    "none": "kept = list(range(48))",
    "random_split": "kept = list(random_split(range(64), [48, 16])[0])",
    "own generator": "kept = list(random_split(range(64), [48, 16], generator=torch.Generator().manual_seed(1))[0])",
    "numpy": "kept = np.random.permutation(64)[:48].tolist()",
    "python": "kept = list(range(64))\nrandom.shuffle(kept)\nkept = kept[:48]",
}
# Each is what the set-up, the start of an epoch and a batch do.
_BATCHES = {
    "sampler": (
        "loader = DataLoader(kept, 4, sampler=DistributedSampler(kept, 2, rank))",
        "loader.sampler.set_epoch(epoch)\nbatches = iter(loader)",
        "next(batches)",
    ),
    "sliced permutation": (
        "",
        'batches = iter(drawn("order", torch.randperm(48))[rank::2].split(4))',
        "torch.tensor(kept)[next(batches)]",
    ),
    "random": ("", "", "torch.tensor(kept)[torch.randint(48, (4,))]"),
    "shuffled loader": ("loader = DataLoader(kept, 4, shuffle=True)", "batches = iter(loader)", "next(batches)"),
    "early iterator": (
        "batches = iter(DataLoader(kept, 4, sampler=RandomSampler(kept, num_samples=999)))\nfirst = next(batches)",
        "",
        "next(batches)",
    ),
    "numpy generator": (
        "generator = np.random.default_rng(np.random.randint(2**31))",
        "",
        "torch.tensor(generator.choice(kept, 4))",
    ),
}
_NOISES = {
    "none": "",
    "torch": 'x = x + 0.1 * drawn("noise", torch.randn(4, 8))',
    "numpy": 'x = x + 0.1 * drawn("noise", torch.tensor(np.random.randn(4, 8)).float())',
}
_LOADS = {
    "nobody": "",
    "rank 0": "if rank == 0:\n    load_pretrained(model)",
    "every rank": "load_pretrained(model)",
    "rank 0, and broadcasts": (
        "if rank == 0:\n    load_pretrained(model)\nfor tensor in model.state_dict().values():\n"
        "    dist.broadcast(tensor, 0)"
    ),
}
_TEACHERS = {
    "none": "",
    "a copy": "teacher = copy.deepcopy(model).eval().requires_grad_(False)",
    "pretrained": "teacher = pretrained_teacher()",
}
_RELOAD = "for each in optimizers:\n    each.load_state_dict(copy.deepcopy(each.state_dict()))"
_HEAD, _BODY = "model.head.parameters()", "model.body.parameters()"
_HOLDS = {
    "all": ["model.parameters()"],
    "trainable": ["[p for p in model.parameters() if p.requires_grad]"],
    "groups": [f'[{{"params": {_HEAD}}}, {{"params": {_BODY}, "lr": 0.02}}]'],
    "set": ["in_the_order_of_a_set(model.parameters())"],
    "head": [_HEAD],
    "body, head": [_BODY, _HEAD],
    "head, body": [_HEAD, _BODY],
    "head, then body": [_HEAD],
}
# A large eps keeps Adam from magnifying the rounding of a gradient that is nearly zero.
_HYPERPARAMETERS = {"SGD": "lr=0.1, momentum=0.9", "AdamW": "lr=0.03, eps=1e-2"}
_CLEARS = {"model": "model.zero_grad()", "to zeros": "{}.zero_grad(set_to_none=False)"}
_LOG_NORM = """if rank == 0:
    seen("logged norm", torch.stack([p.grad.norm() for p in model.parameters() if p.grad is not None]).norm())
dist.all_reduce(loss.detach())"""
_AFTER_AN_EPOCH = {
    "evaluates": """if rank == 0:
    model.eval()
    with torch.no_grad():
        seen("evaluation", torch.cat([model(x) for x in DataLoader(X[48:], 8)]))
    model.train()
dist.barrier()""",
    "saves": """if rank == 0:
    seen("checkpoint", saved(model, optimizers))
dist.barrier()""",
}
_VALIDATE = """net.eval()
with torch.no_grad():
    seen("validation", net(X[48:][rank::2]))
net.train()"""


def text(script, *, ported):
    writer = _Port(script) if ported else _Original(script)
    return _lines(*(getattr(writer, stage)() for stage in script.stages), writer.training())


def _lines(*blocks):
    return "\n".join(block for block in blocks if block)


def _under(header, *blocks):
    return f"{header}\n{textwrap.indent(_lines(*blocks), '    ')}"


class _Original:
    """The DDP script: a method for each stage of the set-up, and one for the training."""

    def __init__(self, script):
        self.script = script
        self.names = ["optimizer", "second"][: len(_HOLDS[script.holds])]

    def init(self):
        return "# dist.init_process_group() has been called"

    def seed(self):
        return f"seed_everything({SEED}{' + rank' * (self.script.seeding == 'seed + rank')})"

    def reseed(self):
        return f"seed_everything({SEED} + 1 + rank)" * (self.script.seeding == "one seed, then seed + rank")

    def data(self):
        script = self.script
        return _lines(_SPLITS[script.split], 'kept = drawn("split", kept)', _BATCHES[script.batches][0])

    def model(self):
        script = self.script
        return f"model = net = built(Net({script.buffers!r}, dropout={script.dropout}, branches={script.branches}))"

    def load(self):
        return _LOADS[self.script.loads]

    def freeze(self):
        return "model.body.requires_grad_(False)" * (self.script.frozen != "nothing")

    def wrap(self):
        has_unused = self.script.frozen == "body, at first" or self.script.branches
        return f"net = DDP(model{', find_unused_parameters=True' * has_unused})"

    def teacher(self):
        return _TEACHERS[self.script.teacher]

    def _new_optimizer(self):
        return self.optimizer()

    def optimizer(self):
        built = zip(self.names, _HOLDS[self.script.holds], strict=True)
        return _lines(
            *(f"{name} = {self._constructor(name, params)}" for name, params in built),
            f"optimizers = [{', '.join(self.names)}]",
            "scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)" * self.script.scheduler,
        )

    def _constructor(self, name, params):
        return f"torch.optim.{self.script.kind}({params}, {_HYPERPARAMETERS[self.script.kind]})"

    def _no_sync(self):
        return "net.no_sync()"

    def training(self):
        script = self.script
        second_phase = _lines(
            "model.body.requires_grad_(True)" * (script.frozen == "body, at first"),
            f'optimizer.add_param_group({{"params": {_BODY}}})' * (script.holds == "head, then body"),
            {"no": "", "a new optimizer": self._new_optimizer(), "a reloaded optimizer": _RELOAD}[script.restarts],
        )
        own = " + 10 * rank" * (script.seeding != "one seed")
        averages = script.alone == "averages weights"
        return _lines(
            "average = copy.deepcopy(model) if rank == 0 else None" * averages,
            _under(
                f"for epoch in range({EPOCHS}):",
                f"seed_everything(100 + epoch{own})" * script.reseeds_each_epoch,
                second_phase and _under("if epoch == 1:", second_phase),
                _BATCHES[script.batches][1],
                _under(f"for step in range({STEPS}):", self._step()),
                _AFTER_AN_EPOCH.get(script.alone),
                _VALIDATE * script.validates,
            ),
            'if rank == 0:\n    seen("average", average.state_dict())' * averages,
        )

    def _step(self):
        script = self.script
        backward = _lines(
            f'indices = drawn("batch", {_BATCHES[script.batches][2]})',
            "x = X[indices]",
            _NOISES[script.noise],
            f"loss = F.mse_loss(net(x), Y[indices]{' + teacher(x)[:, :3]' * (script.teacher != 'none')})",
            "loss.backward()",
        )
        earlier = {"no": "", "yes": backward, "no_sync": _under(f"with {self._no_sync()}:", backward)}
        clear = _lines(*dict.fromkeys(_CLEARS.get(script.clears, "{}.zero_grad()").format(n) for n in self.names))
        return _lines(
            clear * (script.clears == "before"),
            earlier[script.accumulates],
            backward,
            "torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)" * script.clips,
            _LOG_NORM * (script.alone == "logs norm"),
            *(f"{name}.step()" for name in self.names),
            _LOG_NORM * (script.alone == "logs norm after step"),
            "scheduler.step()" * script.scheduler,
            clear * (script.clears != "before"),
            "if rank == 0:\n    update_average(average, model)" * (script.alone == "averages weights"),
        )


class _Port(_Original):
    """The same script without DDP. The lines that a port has no reason to touch are inherited."""

    def __init__(self, script):
        super().__init__(script)
        self.ported = self.names if script.ports_both else self.names[:1]

    def init(self):
        script = self.script
        if script.gives_seed == "to init":  # One line stands for both, where the first of them was.
            return self._init() * script.is_before("init", "seed")
        return {"to init too": self._init(), "no": "zerorng.init()"}.get(script.gives_seed, super().init())

    def seed(self):
        script = self.script
        return self._init() * script.is_before("seed", "init") if script.gives_seed == "to init" else super().seed()

    def _init(self):
        draws = self.script.draws
        return f"zerorng.init(seed={SEED}{f', draws={draws!r}' * bool(draws)})"

    def wrap(self):
        return self._shard() * self.script.is_before("optimizer", "wrap")

    def optimizer(self):
        return _lines(super().optimizer(), self._shard() * self.script.is_before("wrap", "optimizer"))

    def _new_optimizer(self):
        return _lines(super().optimizer(), self._shard())

    def _options(self):
        script = self.script
        return ", model=model" * script.gives_model + f", seed={SEED}" * (script.gives_seed == "to the optimizer")

    def _shard(self):
        """These lines take the place of DDP's, or follow the optimizer if that comes later."""
        lines = (f"{name} = zerorng.shard({name}{self._options()})" for name in self.ported)
        return _lines(*lines) * (self.script.way == "shard")

    def _constructor(self, name, params):
        stock = super()._constructor(name, params)
        if self.script.way != "class" or name not in self.ported:
            return stock
        return f"zerorng{stock.removeprefix('torch').removesuffix(')')}{self._options()})"

    def _no_sync(self):
        return "optimizer.no_sync()"
