import pytest
import torch
import torch.nn.functional as F

import zerorng
from examples.gpt.model import GPT, GPTConfig
from examples.gpt.report import validation_loss


def small(**changes):
    torch.manual_seed(0)
    return GPT(GPTConfig(**{"vocabulary": 11, "context": 8, "layers": 2, "heads": 3, "width": 12} | changes))


def test_attention_with_dropout_is_the_fused_attention_when_nothing_is_dropped():
    tokens = torch.arange(14).view(2, 7) % 11
    torch.testing.assert_close(small(dropout=1e-12)(tokens), small()(tokens))


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_no_position_sees_the_future(dropout):
    first = small(dropout=dropout)(torch.tensor([[1, 2, 3, 4, 5]]))
    second = small(dropout=dropout)(torch.tensor([[1, 2, 3, 9, 9]]))
    assert torch.equal(first[:, :3], second[:, :3])
    assert not torch.equal(first[:, 3], second[:, 3])


def test_the_head_and_the_biases_are_optional():
    def count(model):
        return sum(p.numel() for p in model.parameters())

    assert count(small(tied=False)) - count(small()) == 11 * 12
    assert count(small(bias=True)) - count(small()) == 2 * 11 * 12 + 12


@pytest.mark.parametrize(("context", "length"), [(8, 9), (8, 17), (8, 21), (512, 5000)])
def test_validation_counts_every_token_once(context, length):
    model, tokens = small(context=context).eval(), torch.randint(11, (length,))
    pairs = zip(tokens[:-1].split(context), tokens[1:].split(context), strict=True)
    with torch.no_grad():
        expected = torch.cat([F.cross_entropy(model(x[None])[0], y, reduction="none") for x, y in pairs]).mean()
    assert validation_loss(model, tokens, zerorng.Layout(0, 1, torch.device("cpu"))) == pytest.approx(float(expected))
