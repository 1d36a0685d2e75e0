import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import zerorng.nn
from tests.ranks import run_python
from zerorng.nn import dropout

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def seeded(function, *args, **kwargs):
    torch.manual_seed(7)
    return function(*args, **kwargs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_kept_elements_are_scaled_and_the_gradient_has_the_same_mask(dtype):
    x = (torch.rand(37, 53) + 1).to(dtype).requires_grad_()
    y = seeded(dropout, x, 0.75)
    kept = y != 0
    assert 0.2 < kept.float().mean() < 0.3
    assert torch.equal(y, x * kept * 4)
    upstream = torch.randn_like(y)
    y.backward(upstream)
    assert torch.equal(x.grad, upstream * kept * 4)


def test_each_call_has_a_new_mask_and_a_seed_repeats_them():
    def twice():
        return dropout(torch.ones(256), 0.5), dropout(torch.ones(256), 0.5)

    first, again = seeded(twice), seeded(twice)
    assert not torch.equal(*first)
    assert torch.equal(torch.stack(first), torch.stack(again))


def test_a_call_draws_the_same_amount_whatever_its_shape():
    states = []
    for shape, shard in [((), None), ((0, 3), None), ((5000,), None), ((2, 3), (1, 4, 9)), ((2, 0), (1, 9, 9))]:
        assert seeded(dropout, torch.ones(shape), 0.5, shard=shard).shape == shape
        states.append(torch.get_rng_state())
    assert all(torch.equal(state, states[0]) for state in states)


def test_no_dropout_returns_the_input_and_draws_nothing():
    x, before = torch.ones(3), torch.get_rng_state()
    assert dropout(x, 0.0) is x
    assert dropout(x, 0.5, training=False) is x
    assert zerorng.nn.Dropout(0.5).eval()(x) is x
    assert torch.equal(torch.get_rng_state(), before)


def test_a_dropped_nan_or_infinity_stays_visible_as_in_torch():
    x = torch.tensor([1.0, math.nan, math.inf])
    torch.testing.assert_close(dropout(x, 1), nn.functional.dropout(x, 1.0), equal_nan=True)


def test_only_the_key_is_kept_for_backward():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes), lambda _: None):
        dropout(torch.ones(1000, requires_grad=True), 0.5)
    assert saved == [32]


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -3])
def test_shards_get_their_part_of_the_whole_mask(dim):
    whole = torch.randn(7, 9, 11)
    parts, start = [], 0
    for part in whole.tensor_split([1, 1, 6], dim):
        parts.append(seeded(dropout, part, 0.3, shard=(dim, start, whole.size(dim))))
        start += part.size(dim)
    assert torch.equal(torch.cat(parts, dim), seeded(dropout, whole, 0.3))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.permute(3, 1, 0, 2),
        lambda x: x[:, ::2, 1:, 2],
        lambda x: x[:1].expand(5, -1, -1, -1),
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: torch.complex(x, x).conj().imag,  # negated lazily
        lambda x: torch.complex(x, x)[0, 0, 0, :1].conj().imag,  # and contiguous too
    ],
)
def test_strides_change_neither_the_mask_nor_torchs_output_layout(view):
    x = view(torch.randn(3, 5, 6, 7))
    y = seeded(dropout, x, 0.4)
    assert torch.equal(y, seeded(dropout, torch.tensor(x.tolist()), 0.4))
    assert y.stride() == torch.empty_like(x).stride()


def test_all_derivatives_match_finite_differences():
    x = torch.randn(4, 5, dtype=torch.float64, requires_grad=True)

    def function(x):
        return seeded(dropout, x, 0.4, shard=(1, 2, 9)) ** 2

    assert torch.autograd.gradcheck(function, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, x)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_per_sample_gradients_with_torch_func(randomness):
    def loss(x):
        return dropout(x, 0.5).sum()

    grads, losses = torch.vmap(torch.func.grad_and_value(loss), randomness=randomness)(torch.ones(2, 200))
    assert torch.equal(grads.sum(1), losses)
    assert torch.equal(grads[0], grads[1]) == (randomness == "same")


def block(x):
    return dropout(dropout(x, 0.3).sin(), 0.3).sin()


def gradient_and_next_draw(function, device="cpu"):
    x = torch.linspace(-1, 1, 300, device=device).requires_grad_()
    seeded(function, x).sum().backward()
    return x.grad, torch.rand(4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_replays_the_masks(reentrant):
    found = gradient_and_next_draw(lambda x: block(checkpoint(block, x, use_reentrant=reentrant)))
    torch.testing.assert_close(found, gradient_and_next_draw(lambda x: block(block(x))), rtol=0, atol=0)


def test_meta_tensors_and_a_default_device():
    with torch.device("meta"):
        y = dropout(torch.ones(3, 4), 0.5)
    assert y.is_meta and y.shape == (3, 4)


def test_replacing_keeps_modules_hooks_modes_and_subclasses():
    class Custom(nn.Dropout):
        pass

    shared, calls = nn.Dropout(0.25), []
    shared.register_forward_hook(lambda *_: calls.append(1))
    model = nn.Sequential(shared, nn.Sequential(nn.Dropout(0.5).eval(), shared), Custom(0.0), nn.Dropout2d(0.0).eval())
    assert zerorng.nn.replace_dropout(model) == 2
    assert zerorng.nn.replace_dropout(model) == 0
    assert [type(module) for module in model] == [zerorng.nn.Dropout, nn.Sequential, Custom, nn.Dropout2d]
    x = torch.ones(2, 3, 4, 5)
    assert torch.equal(seeded(copy.deepcopy(model), x), seeded(lambda: dropout(dropout(x, 0.25), 0.25)))
    assert len(calls) == 2


def test_an_inplace_module_changes_its_input():
    leaf = torch.ones(100, requires_grad=True)
    x = leaf * 1
    assert seeded(zerorng.nn.Dropout(0.5, inplace=True), x) is x
    x.sum().backward()
    assert torch.equal(x, seeded(dropout, leaf, 0.5))
    assert torch.equal(leaf.grad, x)


@pytest.mark.parametrize(
    ("x", "p", "shard", "error", "message"),
    [
        (torch.ones(4), 1.5, None, ValueError, "p=1.5"),
        (torch.ones(4), -0.1, None, ValueError, "p=-0.1"),
        (torch.ones(4), math.nan, None, ValueError, "p=nan"),
        (torch.ones(4, dtype=torch.int64), 0.5, None, TypeError, "torch.int64"),
        (torch.ones(4).to_sparse(), 0.5, None, TypeError, "sparse_coo"),
        (torch.ones(4), 0.5, (0, 1), TypeError, "three integers"),
        (torch.ones(4), 0.5, (0, 4.0, 8), TypeError, "three integers"),
        (torch.ones(4), 0.5, (1, 0, 8), ValueError, "dimension 1"),
        (torch.ones(4), 0.5, (0, 5, 8), ValueError, "4 elements from 5 are not within 8"),
        (torch.ones(4), 0.5, (0, -1, 8), ValueError, "from -1"),
        (torch.ones(4, 4), 0.5, (0, 0, 2**61), ValueError, "true full size"),
    ],
)
def test_bad_input_is_refused_before_a_key_is_drawn(x, p, shard, error, message):
    before = torch.get_rng_state()
    with pytest.raises(error, match=message):
        dropout(x, p, shard=shard)
    assert torch.equal(torch.get_rng_state(), before)


def test_importing_and_using_it_loads_neither_the_compiler_nor_dtensor():
    script = (
        "import sys, torch, zerorng.nn; zerorng.nn.dropout(torch.ones(9, requires_grad=True), 0.5).sum().backward();"
        "print([name for name in ('torch._dynamo', 'torch.distributed.tensor', 'triton') if name in sys.modules])"
    )
    assert run_python("-c", script).stdout.strip() == "[]"
