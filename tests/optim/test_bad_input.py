"""Bad input raises on every rank, with the value and the cure, before any weight changes."""

import math
from unittest import mock

import pytest
import torch
from torch import nn

import zerorng
from tests.ranks import on_ranks
from tests.twins import Twins, digest, rank

BAD_OPTIONS = [
    ({"max_chunk_bytes": 8}, "max_chunk_bytes=8 is too small: 3 ranks need at least 12 bytes for one float32 each"),
    ({"max_chunk_bytes": "big"}, "max_chunk_bytes='big' is not a size"),
    ({"max_grad_norm": -1.0}, "max_grad_norm=-1.0 must be a number above 0"),
    ({"max_grad_norm": math.nan}, "max_grad_norm=nan"),
    ({"lr": -0.1}, "lr=-0.1 .* 0 or above"),
    ({"lr": math.nan}, "lr=nan"),
    ({"seed": -1}, "-1"),
    ({"seed": 2**64}, str(2**64)),
    ({"nonfinite": "ignore"}, "nonfinite='ignore' is unknown. Use one of 'skip', 'raise'"),
    ({"transport": "tcp"}, "transport='tcp'"),
    ({"partition": "rows"}, "partition='rows'"),
    ({"check_every": 0}, "check_every=0"),
    ({"timeout": -1}, "timeout=-1 is not a duration"),
    ({"momentum": -1}, "momentum"),
    ({"differentiable": True}, "differentiable=True"),
]
DIFFERENCES = [
    ({"max_chunk_bytes": 1000}, "max_chunk_bytes is None on ranks 0, 2 but 1000 on rank 1"),
    ({"max_grad_norm": 2}, "max_grad_norm is None on ranks 0, 2 but 2.0 on rank 1"),
    ({"lr": 0.5}, "group 0, lr is 0.001 on ranks 0, 2 but 0.5 on rank 1"),
    ({"seed": 3}, "seed is None"),
]


def own_model(width=3):
    torch.manual_seed(rank())
    return nn.Linear(4, width)


@on_ranks(3)
def test_bad_options_on_all_ranks_or_on_one():
    model = own_model()
    before = digest(model.parameters())
    for options, message in BAD_OPTIONS + DIFFERENCES:
        for culprits in [{1}] + [{0, 1, 2}] * ((options, message) in BAD_OPTIONS):
            with pytest.raises(ValueError, match=message):
                zerorng.optim.SGD(model.parameters(), **(options if rank() in culprits else {}))
    assert digest(model.parameters()) == before
    Twins().train(1)


@on_ranks(2)
def test_models_that_differ():
    cases = [
        (lambda: own_model(3 + rank()).parameters(), r"float32 \(3, 4\).* on rank 0 but .*\(4, 4\).* on rank 1"),
        (lambda: own_model().to([torch.float32, torch.bfloat16][rank()]).parameters(), "bfloat16"),
        (lambda: own_model().requires_grad_(rank() == 0).parameters(), "frozen"),
        (lambda: list(own_model().parameters())[rank() :], "the number of parameters is 2 on rank 0 but 1"),
        (lambda: list(own_model().parameters())[2 * rank() :], "empty parameter list"),
    ]
    for params, message in cases:
        with pytest.raises(ValueError, match=message):
            zerorng.optim.SGD(params(), lr=0.1)
    with pytest.raises(ValueError, match="the class is SGD on rank 0 but Adam"):
        [zerorng.optim.SGD, zerorng.optim.Adam][rank()](own_model().parameters())


@on_ranks(2)
def test_a_learning_rate_that_goes_wrong_in_mid_run_loses_nothing():
    twins = Twins(groups=lambda model: model[:3].parameters())
    twins.model[4].requires_grad_(False), twins.plain_model[4].requires_grad_(False)
    twins.backward()
    for lr, message in ((0.2, "lr is 0.1 on rank 0 but 0.2 on rank 1"), (math.nan, "lr=nan"), (-1, "lr=-1")):
        twins.optimizer.param_groups[0]["lr"] = lr if rank() else 0.1
        with pytest.raises(ValueError, match=message):
            twins.optimizer.step()
    twins.optimizer.param_groups[0]["lr"] = 0.1
    with pytest.raises(ValueError, match="lr=-1"):
        twins.optimizer.add_param_group({"params": twins.model[4].parameters(), "lr": -rank()})
    assert len(twins.optimizer.param_groups) == 1
    twins.step()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (lambda: nn.Linear(2, 2, device="meta").parameters(), "no values yet"),
        (lambda: nn.LazyLinear(2).parameters(), "no values yet"),
        (lambda: [nn.Parameter(data) for data in [torch.ones(4)] * 2], "share memory"),
        (lambda: [{"params": own_model().parameters(), "tensor_parallel": "column"}], "'column' is unknown"),
        (lambda: [{"params": own_model().parameters(), "max_grad_norm": 1.0}], "would have no effect"),
        (lambda: [{"params": []}], "no parameters"),
    ],
)
def test_parameters_that_cant_be_trained(params, message):
    with pytest.raises(ValueError, match=message):
        zerorng.optim.AdamW(params())


def test_a_build_that_is_interrupted_at_its_end_leaves_the_parameters_to_torch():
    weight = torch.ones(3, requires_grad=True)
    with mock.patch("zerorng.rng._hooks.optimizer_built", side_effect=KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt) as caught:  # Its traceback keeps the half-built optimizer alive.
            zerorng.optim.SGD([weight])
        weight.sum().backward()
    assert caught.type is KeyboardInterrupt and weight.grad.tolist() == [1.0] * 3
