"""Parameters of every kind, and changes to them in mid-run."""

import pytest
import torch
from torch import nn

import zerorng
from tests.ranks import on_ranks
from tests.twins import Twins, assert_same_everywhere, batch, digest, loss_of, mlp, rank


def oddities():
    return nn.ParameterList(
        [
            batch(0, shape=()),
            batch(1, shape=(0, 3)),
            batch(2, shape=(2,)),
            batch(3, shape=(17, 19)).t(),
            batch(4, shape=(5, 7, 3, 3)).to(memory_format=torch.channels_last),
            batch(5, shape=(401,), dtype=torch.float64),
            batch(6, shape=(13, 17), dtype=torch.complex64),
            batch(7, shape=(3,), dtype=torch.complex128),
            batch(8, shape=(30, 20))[:, ::2],
        ]
    )


def use_all(model, who, scale):
    terms = [(p * batch(i, who, shape=p.shape, dtype=p.dtype)).sin().abs().sum() for i, p in enumerate(model)]
    (sum(terms) * scale / 100).backward()


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adagrad"])
@on_ranks(2, 3)
def test_scalars_empty_tensors_strides_and_dtypes(name):
    model = oddities()
    layouts = [(p.dtype, p.stride(), p.data_ptr()) for p in model]
    twins = Twins(model, name, options={"max_grad_norm": 0.1, "max_chunk_bytes": 1000}, lr=0.01)
    twins.train(2, use_all)
    torch.testing.assert_close(
        twins.optimizer.state_dict()["state"], twins.plain.state_dict()["state"], rtol=1e-4, atol=1e-7
    )
    twins.optimizer.load_state_dict(twins.optimizer.state_dict())
    twins.train(1, use_all)
    assert [(p.dtype, p.stride(), p.data_ptr()) for p in model] == layouts


@pytest.mark.parametrize("name", ["AdamW", "RMSprop"])
@on_ranks(2, 3)
def test_16_bit_parameters_follow_an_fp32_master(name):
    for dtype in (torch.bfloat16, torch.float16):
        weight = nn.Parameter(batch(0, shape=(401,)).to(dtype))
        exact = nn.Parameter(torch.full((5,), 1 + 2**-20))
        master = nn.Parameter(weight.detach().float())
        optimizer = getattr(zerorng.optim, name)([weight, exact], lr=1e-4, weight_decay=0)
        plain = getattr(torch.optim, name)([master], lr=1e-4, weight_decay=0)
        for step in range(5):
            gradient = batch(step, shape=(401,)).to(dtype)
            torch.autograd.backward([weight, exact], [gradient, torch.zeros(5)])
            master.grad = gradient.float()
            optimizer.step(), plain.step(), optimizer.zero_grad()
        kept = optimizer.state_dict()["state"][0]["master"]
        torch.testing.assert_close(kept, master.detach())
        assert torch.equal(weight, kept.to(dtype)) and not torch.equal(weight.float(), kept)
        assert exact.tolist() == [1 + 2**-20] * 5


@pytest.mark.parametrize("name", ["SGD", "Adamax"])
@on_ranks(2, 3)
def test_a_stale_master_never_undoes_a_write(name):
    model = mlp(torch.bfloat16)
    optimizer = getattr(zerorng.optim, name)(model.parameters(), lr=0.01)

    def step(lr):
        optimizer.param_groups[0]["lr"] = lr
        loss_of(model, rank()).backward()
        optimizer.step(), optimizer.zero_grad()

    def replace_data():
        model[0].weight.data = torch.full_like(model[0].weight, 3)

    step(0.01)
    masters, weights = optimizer.state_dict()["state"][0]["master"], model[0].weight.data
    model[0].weight.data = torch.zeros_like(weights)  # An EMA, swapped in and out again.
    model[0].weight.data = weights
    step(0)
    assert torch.equal(optimizer.state_dict()["state"][0]["master"], masters)
    for write in (
        lambda: model[0].weight.data.clamp_(-0.1, 0.1),
        replace_data,
        lambda: model.load_state_dict({key: torch.full_like(value, 5) for key, value in model.state_dict().items()}),
    ):
        write()
        written = digest(model.parameters())
        step(0)
        assert digest(model.parameters()) == written


@on_ranks(2, 3)
def test_sparse_gradients_and_tied_weights():
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Embedding(41, 9, sparse=True), nn.Embedding(41, 9), nn.Linear(9, 41)])
    model[2].weight = model[1].weight

    def work(model, who, scale):
        for _ in range(2):
            tokens = torch.tensor([who, who, 7, 40 - who])
            (model[2](model[0](tokens) + model[1](tokens)).square().mean() * scale / 10).backward()

    Twins(model, lr=0.1).train(3, work)


@on_ranks(2, 3)
def test_frozen_and_empty_groups_unfreezing_and_new_groups():
    model = mlp()
    model[0].requires_grad_(False)

    def groups(model):
        return [{"params": model[4].parameters()}, {"params": model[0].parameters()}, {"params": []}]

    twins = Twins(model, "AdamW", groups, lr=0.001, weight_decay=0.1)
    twins.model[2].requires_grad_(False), twins.plain_model[2].requires_grad_(False)
    twins.train(2)
    assert list(twins.optimizer.state_dict()["state"]) == [0, 1]
    twins.both(lambda model, _: model[0].requires_grad_())
    twins.train(2)
    twins.both(lambda model, optimizer: optimizer.add_param_group({"params": model[2].requires_grad_().parameters()}))
    twins.train(2)
    twins.both(lambda model, _: model[4].requires_grad_(False))
    twins.train(20)
    torch.testing.assert_close(twins.optimizer.state_dict()["state"], twins.plain.state_dict()["state"])
    assert twins.optimizer.state_dict()["param_groups"] == twins.plain.state_dict()["param_groups"]


@on_ranks(2)
def test_lora_sends_and_keeps_nothing_for_the_frozen_base():
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Linear(7, 500).requires_grad_(False), nn.Linear(7, 2, False), nn.Linear(2, 500, False)])
    twins = Twins(model, "AdamW", lr=0.001)
    twins.train(
        2, lambda m, who, scale: ((m[0](batch(who)) + m[2](m[1](batch(who)))).square().mean() * scale).backward()
    )
    assert twins.optimizer.last_step.gradient_bytes_sent < 4 * 1014
    assert twins.optimizer._zerorng.parts().grads.shards.table.tensors[:2] == [None, None]


@on_ranks(3)
def test_building_copies_the_first_replicas_weights_integers_too():
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(40, 100), nn.BatchNorm1d(100), nn.Linear(3, 3))
        model[0].codes = nn.Parameter(torch.randint(-9, 9, (11,), dtype=torch.int16), requires_grad=False)
        model[:2](torch.randn(4, 40))
        return model

    model, first = make(rank()), make(0)
    optimizer = zerorng.optim.SGD(model[0].parameters(), lr=0.1, max_chunk_bytes=160)
    assert digest(model[0].parameters()) == digest(first[0].parameters())
    optimizer.add_param_group({"params": model[2].weight})
    assert torch.equal(model[2].weight, first[2].weight)
    zerorng.broadcast_module(model, buffers_only=True)
    assert digest(model.buffers()) == digest(first.buffers())
    assert torch.equal(model[2].bias, first[2].bias) == (rank() == 0)
    zerorng.broadcast_module(model, max_chunk_bytes=1000)
    assert_same_everywhere(digest(model.state_dict().values()))


@on_ranks(2)
def test_changes_that_cant_be_followed_raise():
    model = mlp()
    optimizer = zerorng.optim.SGD(model.parameters(), lr=0.1)
    removed = optimizer.param_groups[0]["params"].pop()
    with pytest.raises(ValueError, match="add_param_group"):
        optimizer.step()
    optimizer.param_groups[0]["params"].append(removed)
    model.double()
    with pytest.raises(ValueError, match=r"now torch\.float64"):
        optimizer.step()
    with pytest.raises(RuntimeError, match=r"now torch\.float64"):
        loss_of(model, 0).backward()
