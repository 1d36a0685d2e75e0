"""Classes that zerorng does not know: the choice of their partition, and all that they keep or do beside a step."""

import logging

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import zerorng
from tests.optim.test_unsharded import Everything, twins_of
from tests.ranks import on_ranks
from tests.twins import batch, loss_of, mlp, rank
from zerorng._cli.main import main


class Rule(torch.optim.Optimizer):
    """SGD with momentum, whose direction a subclass may change. It counts its steps in its groups."""

    def __init__(self, params, lr=0.1, decay=0.0):
        super().__init__(params, {"lr": lr, "decay": decay})

    def direction(self, param, moment, group):
        return moment

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for param in filter(lambda param: param.grad is not None, group["params"]):
                moment = self.state[param].setdefault("moment", torch.zeros_like(param)).lerp_(param.grad, 0.5)
                param -= group["lr"] / group["step"] ** 0.1 * self.direction(param, moment, group)


class Attributes(Rule):
    def direction(self, param, moment, group):
        return moment * getattr(param, "speed", 1.0) / (moment.norm() if hasattr(param, "normed") else 1)


class DecaysMatrices(Rule):
    def direction(self, param, moment, group):
        return moment + 0.1 * param * (param.dim() > 1)


class TrustsWithDecay(Rule):
    def direction(self, param, moment, group):
        return moment * (param.norm() / (moment.norm() + 1) if group["decay"] else 1)


class NormsHugeTensors(Rule):
    def direction(self, param, moment, group):
        return moment / (moment.norm() if param.numel() > 10**6 else 1)


class ClipsRarely(Rule):
    def direction(self, param, moment, group):
        return moment * (0.5 if moment.norm() > 1e9 else 1)


class NormsAllLater(Rule):
    def direction(self, param, moment, group):
        others = [each.grad.norm() for each in group["params"] if each.grad is not None]
        return moment / (sum(others) if group["step"] > 5000 else 1)


class SwitchesItsGroup(Rule):
    def direction(self, param, moment, group):
        if torch.allclose(moment, param.grad):
            group["decay"] = 0.5
        return moment + group["decay"] * param


class NeedsEveryGradient(Rule):
    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            param -= 0.1 * param.grad / param.grad.norm()


class DecaysWithoutGradient(Rule):
    @torch.no_grad()
    def step(self):
        super().step()
        for param in self.param_groups[0]["params"]:
            param *= 0.9


class Anchored(Rule):
    """Its constructor makes state from the weights."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, lr)
        for group in self.param_groups:
            for param in group["params"]:
                self.state[param]["anchor"] = param.detach().clone()

    def direction(self, param, moment, group):
        return moment + param - self.state[param]["anchor"]


class Projector:
    def __init__(self, like):
        self.scale = like.norm()


class KeepsObjects(Rule):
    def direction(self, param, moment, group):
        return moment / self.state[param].setdefault("projector", Projector(moment)).scale


class Averages(Rule):
    """It has a method that swaps the weights, under a name of its own."""

    def direction(self, param, moment, group):
        self.state[param].setdefault("mean", param.clone()).lerp_(param, 0.5)
        return moment

    @torch.no_grad()
    def swap(self):
        for param, state in self.state.items():
            state["mean"], param.data = param.data.clone(), state["mean"]


CHOICES = {
    Rule: "elements",
    Attributes: "elements",
    Anchored: "elements",
    TrustsWithDecay: "elements",
    DecaysMatrices: "tensors",
    ClipsRarely: "tensors",
    NeedsEveryGradient: "tensors",
    KeepsObjects: "tensors",
    NormsAllLater: "none",
    SwitchesItsGroup: "none",
    DecaysWithoutGradient: "none",
    Averages: "none",
}


@on_ranks(2)
def test_each_class_gets_its_partition_and_trains_as_in_one_process(tmp_path):
    for kind, partition in CHOICES.items():
        twins = twins_of(kind)
        assert twins.optimizer.partition == partition, kind
        twins.both(lambda model, _: setattr(model[2].weight, "speed", 3.0))
        twins.train(2)
        if kind is KeepsObjects:
            zerorng.save(tmp_path, optimizer=twins.optimizer)
            twins.optimizer.state.clear()
            zerorng.load(tmp_path, optimizer=twins.optimizer)
        twins.optimizer.load_state_dict(twins.optimizer.state_dict())
        twins.train(1)
        twins.optimizer.load_state_dict(twins.plain.state_dict())
        twins.train(1)
        assert twins.optimizer.param_groups[0].get("step") == twins.plain.param_groups[0].get("step")


def test_the_choice_is_logged_with_its_reason(caplog):
    with caplog.at_level(logging.INFO, "zerorng"):
        zerorng.shard(ClipsRarely(mlp().parameters()))
    assert 'ClipsRarely runs with partition="tensors", because it calls linalg_vector_norm on whole' in caplog.text


def test_the_real_shapes_are_tried_without_their_memory():
    # An 8B model's embedding. Its elements all share one address.
    huge = nn.Parameter(torch.zeros(1).expand(128256, 4096))
    assert zerorng.shard(NormsHugeTensors(mlp().parameters())).partition == "elements"
    with pytest.raises(ValueError, match=r'not elementwise.*Pass partition="tensors"'):
        zerorng.ShardedOptimizer([huge], NormsHugeTensors, partition="elements")


@pytest.mark.parametrize(
    ("kind", "partition", "group", "message"),
    [
        (TrustsWithDecay, "elements", {"decay": 1e-4}, r'not elementwise.*Pass partition="tensors"'),
        (DecaysMatrices, "elements", {}, r"treats a tensor of shape \(131, 7\) otherwise"),
        (ClipsRarely, "elements", {}, None),
        (NormsAllLater, "tensors", {}, r'depends on the others.*Pass partition="none"'),
        (Averages, "tensors", {}, None),
    ],
)
def test_a_partition_that_is_asked_for_is_refused_if_it_is_seen_to_be_wrong(kind, partition, group, message):
    groups = [{"params": mlp().parameters(), **group}]
    if message is None:
        assert zerorng.ShardedOptimizer(groups, kind, partition=partition).partition == partition
        return
    with pytest.raises(ValueError, match=message):
        zerorng.ShardedOptimizer(groups, kind, partition=partition)


@on_ranks(2)
def test_a_later_change_that_makes_the_partition_wrong_raises_before_the_step():
    twins = twins_of(TrustsWithDecay)
    twins.train(1)
    with pytest.raises(ValueError, match=r"as they are now.*not elementwise"):
        twins.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(300))], "decay": 0.1})
    twins.optimizer.param_groups[0]["decay"] = 0.1
    twins.backward()
    with pytest.raises(RuntimeError, match=r'not elementwise.*partition="none"'):
        twins.optimizer.step()
    twins.optimizer.param_groups[0]["decay"] = 0.0
    twins.step()

    twins = twins_of(Attributes)
    twins.model[0].weight.normed = True
    twins.backward()
    with pytest.raises(RuntimeError, match="not elementwise"):
        twins.optimizer.step()


@on_ranks(2)
def test_a_class_that_tells_parameters_apart_by_identity():
    class Selective(Rule):
        def __init__(self, params, normed=()):
            super().__init__(params)
            self.normed = {id(param) for param in normed}

        def direction(self, param, moment, group):
            return moment / (moment.norm() if id(param) in self.normed else 1)

    twins = twins_of(Rule)
    twins.sides = [(model, Selective(model.parameters(), [model[0].weight])) for model, _ in twins.sides]
    twins.optimizer = zerorng.shard(twins.sides[0][1])
    twins.train(2)


@on_ranks(2)
def test_state_that_the_constructor_makes_comes_from_the_first_replicas_weights():
    for partition in ("elements", "tensors", "none"):
        model = mlp(torch.bfloat16)
        model[0].weight.data += rank()
        optimizer = zerorng.ShardedOptimizer(model.parameters(), Anchored, partition=partition)
        assert torch.equal(optimizer.state_dict()["state"][0]["anchor"], mlp(torch.bfloat16)[0].weight.float())
        loss_of(model, 0).backward()
        optimizer.step()


@on_ranks(2)
def test_methods_and_attributes():
    twins = twins_of(Averages)
    twins.train(2)
    if rank() == 1:  # One rank may evaluate alone.
        twins.both(lambda _, optimizer: optimizer.swap())
        torch.testing.assert_close(twins.model.state_dict(), twins.plain_model.state_dict())
        twins.both(lambda _, optimizer: optimizer.swap())
    twins.train(1)
    with pytest.raises(AttributeError, match="no attribute 'eval'"):
        twins.optimizer.eval()

    twins = twins_of(Averages, {"partition": "tensors"})
    twins.train(2)
    with pytest.raises(RuntimeError, match=r'Averages.swap\(\) changes the weights.*partition="none"'):
        twins.optimizer.swap()
    twins.check()


def test_a_swap_keeps_a_16_bit_weights_master():
    model = mlp(torch.bfloat16)
    optimizer = zerorng.shard(Averages(model.parameters()))
    for step in range(2):
        loss_of(model, step).backward()
        optimizer.step()
    before = optimizer.state_dict()["state"]
    optimizer.swap()
    assert torch.equal(model[0].weight, before[0]["mean"].bfloat16())
    optimizer.swap()
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)
    optimizer.close()
    loss_of(model.float(), 0).backward()
    assert model[0].weight.grad.dtype is torch.float32


def test_a_state_that_cannot_be_saved_is_told_when_the_optimizer_is_built():
    class KeepsAFunction(Rule):
        def direction(self, param, moment, group):
            return self.state[param].setdefault("function", torch.tanh)(moment)

    with pytest.warns(RuntimeWarning, match="may not be resumable: its state holds a builtin_function"):
        zerorng.shard(KeepsAFunction(mlp().parameters()))


def test_a_checkpoint_builds_no_object_of_another_package():
    optimizer = zerorng.shard(KeepsObjects(mlp().parameters()))
    packed = {"zerorng_packed": "object", "class": "pathlib:PurePosixPath", "attributes": {}}
    with pytest.raises(ValueError, match="no class of this optimizer's"):
        optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: {"projector": packed}}})


def test_the_packed_forms_are_for_ever():
    optimizer, matrix = zerorng.shard(KeepsObjects(mlp().parameters(), decay=0.5)), torch.arange(917.0).view(7, 131)
    scale = {"zerorng_packed": "on_device", "tensor": torch.tensor(2.0)}
    entry = {
        "moment": {"zerorng_packed": "permuted", "order": [1, 0], "tensor": matrix},
        "projector": {"zerorng_packed": "object", "class": f"{__name__}:Projector", "attributes": {"scale": scale}},
        "generator": {"zerorng_packed": "generator", "on_host": True, "state": torch.manual_seed(5).get_state()},
    }
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: entry}})
    loaded = optimizer.state_dict()["state"][0]
    assert torch.equal(loaded["moment"], matrix.T) and loaded["moment"].stride() == (1, 131)
    assert type(loaded["projector"]) is Projector and loaded["projector"].scale == 2
    assert loaded["generator"].initial_seed() == 5


def test_a_plain_optimizer_loads_the_checkpoint_and_its_export(tmp_path):
    twins = twins_of(Everything, noise=0.0)
    twins.train(2)
    zerorng.save(tmp_path / "saved", optimizer=twins.optimizer)
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "out")]) == 0
    first, second = (Everything(twins.plain_model.parameters()) for _ in range(2))
    zerorng.load(tmp_path / "saved", optimizer=first)
    second.load_state_dict(torch.load(tmp_path / "out" / "optimizer.pt"))
    for plain in (first, second):
        torch.testing.assert_close(plain.state_dict(), twins.plain.state_dict())


def test_a_class_that_fails_on_the_sample_is_told():
    class NeedsAGraph(Rule):
        def direction(self, param, moment, group):
            return torch.autograd.grad(param.grad.sum(), param)[0]

    with pytest.warns(RuntimeWarning, match=r'could not be tried.*pass partition="none"'):
        zerorng.shard(NeedsAGraph(mlp().parameters()))


def test_the_probe_leaves_no_trace():
    model, state = mlp(), torch.get_rng_state()
    optimizer = zerorng.shard(
        type("Noisy", (Rule,), {"direction": lambda *its: torch.rand_like(its[1])})(model.parameters())
    )
    assert torch.equal(torch.get_rng_state(), state) and not optimizer.state and "step" not in optimizer.param_groups[0]
    torch.testing.assert_close(model.state_dict(), mlp().state_dict(), rtol=0, atol=0)


@on_ranks(4)
def test_dtensors_keep_their_attributes():
    layout = zerorng.init(1, tensor_parallel=2)
    model, plain_model = (mlp()[2] for _ in range(2))
    parallelize_module(model, layout.mesh["tp"], ColwiseParallel(use_local_output=False))
    for each, optimizer in (
        (model, zerorng.shard(Attributes(model.parameters()))),
        (plain_model, Attributes(plain_model.parameters())),
    ):
        each.weight.speed = 3.0
        for step in range(2):
            output = each(batch(step, shape=(4, 131)))
            (output.full_tensor() if each is model else output).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
    torch.testing.assert_close(model.weight.full_tensor(), plain_model.weight)
