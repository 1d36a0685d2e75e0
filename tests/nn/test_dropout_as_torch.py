"""zerorng's dropout can be called and traced as torch's is."""

import copy
import pickle

import pytest
import torch
from torch import fx, nn

import zerorng.nn
from tests.nn.test_dropout import seeded
from zerorng.nn import dropout


def test_it_takes_the_arguments_of_torchs():
    x = torch.ones(200)
    expected = seeded(dropout, x, 0.5)
    assert set(expected.tolist()) == {0, 2}
    for arguments, keywords in [((x,), {}), ((), {"input": x}), ((), {"x": x, "p": 0.5}), ((x, 0.5, True, False), {})]:
        assert torch.equal(seeded(dropout, *arguments, **keywords), expected)
    assert dropout(input=x, training=False, inplace=True) is x and bool((x == 1).all())


@pytest.mark.parametrize("keywords", [{}, {"x": torch.ones(1), "input": torch.ones(1)}])
def test_it_needs_exactly_one_tensor(keywords):
    with pytest.raises(TypeError, match="takes one tensor"):
        dropout(**keywords)


def test_in_place_it_changes_its_input_and_keeps_the_gradient():
    leaf = torch.ones(200, requires_grad=True)
    x = leaf * 1
    assert seeded(dropout, x, inplace=True) is x
    x.sum().backward()
    assert torch.equal(x, seeded(dropout, leaf)) and torch.equal(leaf.grad, x)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        dropout(leaf, inplace=True)


class Functional(nn.Module):
    def forward(self, x):
        return dropout(x, 0.25, shard=(1, 0, 100))


@pytest.mark.parametrize("mode", [True, False], ids=["traced in training", "traced in evaluation"])
def test_a_traced_model_draws_the_same_masks_and_follows_its_mode(mode):
    model = nn.Sequential(nn.Linear(50, 50), nn.Sequential(nn.Dropout(0.5, inplace=True)), Functional())
    assert zerorng.nn.replace_dropout(model) == 1
    traced, x = fx.symbolic_trace(copy.deepcopy(model).train(mode)), torch.ones(4, 50)
    for module in (traced, pickle.loads(pickle.dumps(traced))):
        outputs = [seeded(module.train(training), x) for training in (True, False)]
        assert torch.equal(outputs[0], seeded(model.train(), x)) and torch.equal(outputs[1], seeded(model.eval(), x))
        assert not torch.equal(*outputs)
        assert not torch.equal(module(x), module(x))


def test_the_module_can_be_traced_alone():
    x = torch.ones(200)
    assert torch.equal(seeded(fx.symbolic_trace(zerorng.nn.Dropout(0.3)), x), seeded(dropout, x, 0.3))
