"""16-bit parameters' `grad_dtype`: the program may set it to FP32, and zerorng's own use of it leaves no trace."""

import contextlib
import copy
import gc

import pytest
import torch
from torch import nn

import zerorng
from tests.ranks import on_ranks, run_ranks
from tests.twins import batch, digest, loss_of, rank, world

pytestmark = pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="only a newer torch has grad_dtype")
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def tied(dtype):
    """The two gradients of the tied layer have a sum that 16 bits can't hold."""
    torch.manual_seed(0)
    twice = nn.Linear(67, 67)
    return nn.Sequential(nn.Linear(7, 67), twice, nn.Tanh(), twice, nn.Linear(67, 3)).to(dtype)


def with_fp32_grads(model):
    for param in model.parameters():
        param.grad_dtype = torch.float32
    return model


def mean_gradients(model, labels):
    plain = with_fp32_grads(copy.deepcopy(model))
    for label in labels:
        loss_of(plain, label).backward()
    return [param.grad / world() for param in plain.parameters()]


@each_dtype
@on_ranks(1, 3)
def test_the_gradient_is_that_of_plain_torch(dtype):
    model = with_fp32_grads(tied(dtype))
    params = list(model.parameters())
    optimizer = zerorng.optim.SGD(params[:-1], lr=0.0, model=model, seed=0, max_chunk_bytes=4000)
    for is_syncing in (True, False, True):
        wanted = mean_gradients(model, range(2 * world()))
        assert not torch.equal(wanted[2], wanted[2].to(dtype).float())
        with contextlib.nullcontext() if is_syncing else optimizer.no_sync():
            loss_of(model, rank()).backward()
        loss_of(model, world() + rank()).backward()
        torch.testing.assert_close([param.grad.clone() for param in params], wanted, rtol=1e-6, atol=1e-8)

        norm = nn.utils.clip_grad_norm_(params, 0.01)
        torch.testing.assert_close(norm, nn.utils.get_total_norm(wanted))
        torch.testing.assert_close(optimizer.full_grad(params[2]), wanted[2] * 0.01 / (norm + 1e-6))
        params[2].grad = batch(0, shape=(67, 67))
        torch.testing.assert_close(optimizer.full_grad(params[2]), batch(0, shape=(67, 67)))
        optimizer.step()
        model.zero_grad()
    optimizer.close()
    assert {param.grad_dtype for param in params} == {torch.float32}


@each_dtype
@pytest.mark.parametrize("is_dropped", [False, True])
@on_ranks(2)
def test_the_next_optimizer_gets_the_gradient(dtype, is_dropped):
    model = with_fp32_grads(tied(dtype))
    optimizer, wanted = zerorng.optim.SGD(model.parameters(), seed=0), mean_gradients(model, range(2))
    loss_of(model, rank()).backward()
    if is_dropped:
        optimizer.zero_grad(set_to_none=False)
        wanted = list(map(torch.zeros_like, wanted))
        del optimizer
        gc.collect()
    optimizer = zerorng.optim.SGD(model.parameters(), seed=0)
    torch.testing.assert_close(list(map(optimizer.full_grad, model.parameters())), wanted, rtol=1e-6, atol=1e-8)


class SignSGD(torch.optim.Optimizer):
    """A class that zerorng does not know."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                param.sub_(param.grad.sign(), alpha=group["lr"])


def train(kind, options, per_exchange):
    model = with_fp32_grads(tied(torch.bfloat16))
    matrices = [param for param in model.parameters() if param.dim() == 2]
    before = digest(model.parameters())
    optimizer = zerorng.shard(kind(matrices, lr=0.01), model=model, seed=0, **options)
    for step in range(3):
        for index in zerorng.microbatches(5, per_exchange=per_exchange):
            loss_of(model, step, index).backward()
        optimizer.step()
        model.zero_grad()
    assert digest(model.parameters()) != before
    return digest(model.parameters())


@pytest.mark.parametrize(
    ("kind", "options", "per_exchange"),
    [
        (torch.optim.AdamW, {"max_grad_norm": 0.1}, 1),
        (torch.optim.AdamW, {"state_bits": 8, "overlap_gather": True}, 2),
        (torch.optim.RMSprop, {"transport": "process_group"}, 2),
        (torch.optim.Adafactor, {"transport": "sockets"}, 1),
        (torch.optim.Adam, {"partition": "none"}, 1),
        (SignSGD, {}, 1),
    ],
)
def test_the_bits_are_the_same_on_any_number_of_ranks(kind, options, per_exchange):
    assert run_ranks(3, train, kind, options, per_exchange) == run_ranks(1, train, kind, options, per_exchange) * 3


@pytest.mark.parametrize(("dtype", "grad_dtype"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float64)])
def test_any_other_grad_dtype_is_refused(dtype, grad_dtype):
    weight = nn.Parameter(torch.ones(3, dtype=dtype))
    weight.grad_dtype = grad_dtype
    with pytest.raises(ValueError, match=f"is {dtype} with grad_dtype={grad_dtype}. Set grad_dtype to"):
        zerorng.optim.SGD([weight])


@on_ranks(2)
def test_ranks_with_different_settings_are_refused():
    model = with_fp32_grads(tied(torch.bfloat16)) if rank() else tied(torch.bfloat16)
    with pytest.raises(zerorng.RankMismatchError, match=r"grad_dtype=torch\.float32"):
        zerorng.optim.SGD(model.parameters(), seed=0)


def test_a_setting_after_the_build_is_told():
    model = tied(torch.bfloat16)
    optimizer = zerorng.optim.SGD(model.parameters())
    with pytest.raises(RuntimeError, match="set its grad_dtype before you build"):
        loss_of(with_fp32_grads(model), 0).backward()
    optimizer.zero_grad()
    read_and_step(model).close()


def read_and_step(model):
    optimizer = zerorng.optim.SGD(model.parameters())
    loss_of(model, 0).backward()
    optimizer.step()
    assert all(optimizer.full_grad(param) is not None for param in model.parameters())
    optimizer.zero_grad()
    return optimizer


@each_dtype
def test_gradients_follow_a_model_that_is_converted_afterwards(dtype):
    model = tied(dtype)
    read_and_step(model).close()
    for converted in (torch.float32, torch.bfloat16, torch.float64, dtype):
        loss_of(model.to(converted), 0).backward()
        assert {param.grad.dtype for param in model.parameters()} == {converted}
    assert not any(map(vars, model.parameters()))
    for param in model.parameters():
        param.grad, param.data = None, param.data.float()
    read_and_step(model).close()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_other_kinds_of_module_are_converted_as_before():
    read_and_step(tied(torch.float16)).close()
    for module in (nn.LazyLinear(3), nn.LSTM(3, 3), nn.Linear(3, 3, bias=False), torch.jit.script(nn.Linear(3, 3))):
        assert {param.dtype for param in module.double().parameters()} == {torch.float64}


@each_dtype
@pytest.mark.parametrize("is_closed", [False, True])
def test_an_earlier_optimizer_leaves_the_programs_setting_alone(dtype, is_closed):
    model = tied(dtype)
    earlier = read_and_step(model)
    with_fp32_grads(model)
    if is_closed:
        earlier.close()
    read_and_step(model).close()
    assert {param.grad_dtype for param in model.parameters()} == {torch.float32}


@on_ranks(1, 2)
def test_a_read_changes_no_bit_of_the_next_loop():
    """The product's gradient is FP32 until autograd rounds it to the weight's dtype."""
    weight = nn.Parameter(torch.ones(300, dtype=torch.bfloat16))
    optimizer, found = zerorng.optim.SGD([weight], lr=0.0, seed=0), []
    for _ in range(2):
        for index in zerorng.microbatches(2):
            (weight * batch(index, shape=(300,))).sum().backward()
        optimizer.step()
        found.append(optimizer.full_grad(weight))
        optimizer.zero_grad()
    assert torch.equal(*found)
