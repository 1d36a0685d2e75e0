"""What programs do with `p.grad`, against plain torch on the same averaged gradient."""

import copy
import io
import math
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import zerorng
from tests.ranks import on_ranks, run_ranks
from tests.twins import Twins, assert_same_everywhere, batch, digest, loss_of, mlp, rank, world


def mask_for(g):
    return batch("mask", shape=g.shape) > 0


def saved_and_loaded(g):
    torch.save(g, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


# These gather nothing.
ON_SLICES = [
    lambda p: torch.isfinite(p.grad).all(),
    lambda p: torch.isnan(p.grad).any() or torch.isinf(p.grad).any(),
    lambda p: (~torch.isfinite(p.grad)).sum(),
    lambda p: p.grad.abs().max(),
    lambda p: p.grad.abs().mean().item(),
    lambda p: (p.grad.std(), p.grad.var(unbiased=False), p.grad.mean(), p.grad.min()),
    lambda p: ((p.grad**2).sum(), (p.grad * p.grad).sum(), p.grad.data.double().square().mean()),
    lambda p: (p.grad.flatten().norm(), p.grad.t().norm(1), p.grad.float().norm(math.inf), p.grad.abs().norm(3)),
    lambda p: ((p.grad == 0).float().mean(), p.grad.count_nonzero(), (p.grad > 0.001).sum(), *p.grad.aminmax()),
    lambda p: torch.zeros_like(p.grad) + p.grad.new_ones(1),
    lambda p: p.grad.nan_to_num_(0, 1, -1).sign_().sum(),
    lambda p: p.grad.mul_(mask_for(p)).norm(),
    lambda p: p.grad.data.add_(p.data, alpha=0.01).max(),
    lambda p: p.grad.addcmul_(p.data, p.data, value=-0.1).norm(),
    lambda p: p.grad.masked_fill_(mask_for(p), 0.5).eq(0.5).sum(),
    lambda p: p.grad.fill_(0.1).eq(0.1).all(),
    lambda p: p.grad.__setitem__(1, 0),
    lambda p: p.grad.view(-1)[2:300].mul_(3).is_contiguous(),
    lambda p: p.grad[1:].sub_(p.data[0]).shape,
    lambda p: p.grad.mul_(0.01 / (p.grad.norm() + 1e-6)).norm(),
    lambda p: torch._foreach_add_([p.grad], [p.data], alpha=0.1)[0].norm(),
]
GATHERED = [
    lambda p: (p.grad.clone(), p * p.grad, p.grad * 2, p.grad[0], p.grad.cpu()[-1], p.grad.norm(dim=0)),
    lambda p: (p.grad.histc(4).sum(), torch.cat([p.grad.view(-1), p.grad.view(-1)]), p.grad.flatten().topk(2)[0]),
    lambda p: (p.grad.tolist(), p.grad.numpy(), np.asarray(p.grad.abs()), float(f"{p.grad.flatten()[0]:.2f}")),
    lambda p: (copy.deepcopy(p.grad), saved_and_loaded(p.grad), saved_and_loaded(p.grad.abs())),
    lambda p: p.grad.abs().add_(1)[1:],
    lambda p: p.grad.__setitem__([0, 2], 0),
    lambda p: p.grad.__setitem__(p.grad > 0.001, 0.001),
    lambda p: p.grad.t()[-1].zero_().shape,
    lambda p: p.grad.t()[::2].copy_(torch.tensor(1.0)).shape,
    lambda p: p.grad.detach().unsqueeze_(0)[0, 1].neg_().shape,
    lambda p: p.grad.view(torch.int32).bitwise_and_(-(2**31)).shape,
    lambda p: torch.mul(p.grad, 3, out=p.grad).shape,
    lambda p: p.grad.sub_(p.grad.mean(dim=-1, keepdim=True)).shape,
    lambda p: p.grad.mul_(p.grad.abs()).shape,
    lambda p: p.grad.normal_(generator=torch.Generator().manual_seed(1)).shape,
    lambda p: setattr(p, "grad", p.grad * 0.5),
    lambda p: setattr(p, "grad", p.grad.abs()),
    lambda p: setattr(p, "grad", p.grad.flip(0)),
    lambda p: setattr(p.grad, "data", p.grad.data.clamp(-0.001, 0.001)),
    lambda p: p.grad.data.__imul__(2).shape,
    lambda p: p.grad.detach().copy_(torch.where(p.grad > 0, p.grad, 0.0)).mul_(3).norm(),
    lambda p: [old := p.grad.double(), p.grad.zero_(), old.sum(), old.mul_(2).sum()][2:],
    lambda p: [old := p.grad, setattr(p, "grad", old * 2), old.sum()][2:],
]


def plainly(value):
    if isinstance(value, tuple | list):
        return [plainly(each) for each in value]
    return value.clone() if isinstance(value, torch.Tensor) else 0 if value is None else value


def play(twins, idiom):
    results = twins.both(lambda model, _: [plainly(idiom(param)) for param in model.parameters()])
    torch.testing.assert_close(*results, msg=lambda text: f"line {idiom.__code__.co_firstlineno}: {text}")


def from_the_start(twins):
    for model, _ in twins.sides:
        model.load_state_dict(mlp().state_dict())
    twins.backward()


@on_ranks(1, 2, 3)
def test_everyday_idioms():
    twins = Twins(lr=0.1)
    for idiom in ON_SLICES + GATHERED:
        for passes_after in (0, 1):
            from_the_start(twins)
            play(twins, idiom)
            if passes_after:
                twins.backward()
            twins.step()


def counting_gathers():
    from zerorng._grads import queries

    gathered, real = [], queries._gather
    queries._gather = lambda comms, param, own: gathered.append(param.name) or real(comms, param, own)
    return gathered


@on_ranks(2)
def test_the_common_ones_gather_nothing():
    twins, gathered = Twins(), counting_gathers()
    for idiom in ON_SLICES:
        twins.backward()
        play(twins, idiom)
        twins.step()
        assert not gathered, idiom.__code__.co_firstlineno
    twins.backward()
    assert twins.model[0].weight.grad.clone().shape == (131, 7) and len(gathered) == 1


@on_ranks(2)
def test_under_inference_mode():
    twins = Twins(lr=0.1)
    for idiom in ON_SLICES + GATHERED[:15]:
        from_the_start(twins)
        with torch.inference_mode():
            play(twins, idiom)
        twins.step()


def after_a_loop(dtype):
    digests = []
    for idiom in ON_SLICES + GATHERED[4:10] + GATHERED[11:]:
        model = mlp(dtype)
        optimizer = zerorng.optim.SGD(model.parameters(), lr=0.1, max_chunk_bytes=4000, max_grad_norm=0.1)
        for index in zerorng.microbatches(7):
            loss_of(model, index).backward()
        seen = [repr(plainly(idiom(param))) for param in model.parameters()]
        optimizer.step()
        digests.append((digest(model.parameters()), seen))
        optimizer.close()
    return digests


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_after_a_loop_the_bits_are_equal_on_any_number_of_ranks(dtype):
    alone, *others = (run_ranks(size, after_a_loop, dtype)[-1] for size in (1, 2, 5))
    assert others == [alone, alone]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.complex64])
@on_ranks(3)
def test_other_dtypes(dtype):
    weight = nn.Parameter(torch.zeros(40, 9, dtype=dtype))
    optimizer = zerorng.optim.SGD([weight], lr=1.0)
    for index in zerorng.microbatches(4):
        (weight * (1 + 2**-7 * (index == 0))).sum().real.backward()
    expected = optimizer.full_grad(weight)
    assert expected.real.unique().item() == 1 + 2**-9  # bfloat16 can't hold that.
    for each in (weight.grad, expected):
        each[[3, 5]] = 2
        each[7] = 3
        each.add_(torch.ones(9, dtype=dtype))
        each.conj()[8].mul_(2)
    assert torch.equal(optimizer.full_grad(weight), expected)
    torch.testing.assert_close(weight.grad.abs().sum(), expected.to(weight.grad.dtype).abs().sum())
    if hasattr(weight, "grad_dtype") or dtype.itemsize > 2:
        weight.grad = optimizer.full_grad(weight).mul_(2)
        expected *= 2
    optimizer.step()
    assert torch.equal(weight.detach(), -expected.to(dtype))
    assert getattr(weight, "grad_dtype", dtype) == dtype or dtype == torch.float16


@on_ranks(2, 3)
def test_infinities_are_seen_and_can_be_removed():
    twins = Twins()

    def work(model, who, scale):
        (loss_of(model, who) * scale).backward()
        (model[0].weight[100, :3] * torch.tensor([math.inf, -math.inf, math.nan]) * scale).sum().backward()

    twins.backward(work)
    seen = twins.both(lambda m, _: [f(m[0].weight.grad) for f in (torch.sum, torch.max, torch.min, torch.std)])
    torch.testing.assert_close(*seen, equal_nan=True)
    play(twins, lambda p: (p.grad.isnan().sum(), p.grad.isposinf().sum(), p.grad.isfinite().all()))
    play(twins, lambda p: p.grad.nan_to_num_().max())
    play(twins, lambda p: p.grad.clamp_(-1, 1).sum())
    twins.step()


WRITES_THAT_DIFFER = [
    lambda g: g.add_(rank()),
    lambda g: g.add_(torch.full_like(g, rank())),
    lambda g: g.mul_(torch.eye(131, 7).roll(rank(), 0)),
    lambda g: g.__setitem__(rank(), 0),
    lambda g: g.__setitem__([rank(), 5], 0),
    lambda g: g.normal_(generator=torch.Generator().manual_seed(rank())),
    lambda g: rank() and g.t()[0].zero_(),
    lambda g: rank() or g.abs_(),
]


@on_ranks(2, 3)
def test_writes_that_differ_raise_on_every_rank_and_training_can_go_on():
    twins = Twins(options={"max_chunk_bytes": 2**20})
    for write in WRITES_THAT_DIFFER:
        loss_of(twins.model, rank()).backward()
        write(twins.model[0].weight.grad)
        with pytest.raises(zerorng.RankMismatchError, match=r"treated the gradient differently: .* did \w+_\("):
            twins.optimizer.step()
        twins.train(1)


@on_ranks(2, 3)
def test_one_rank_reads_between_everybodys_writes():
    twins = Twins()
    for barrier in (False, True):
        for write in (ON_SLICES[12], GATHERED[5], GATHERED[15], GATHERED[20]):
            twins.backward()
            for params in zip(twins.model.parameters(), twins.plain_model.parameters(), strict=True):
                list(map(write, params))
                if rank() == 1 and (not barrier or params[0].numel() == 3):
                    torch.testing.assert_close(*[(p.grad.abs().max(), p.grad.clone(), p.grad.norm()) for p in params])
            if barrier:
                torch.distributed.barrier()
            twins.step()


@on_ranks(2, 3)
def test_a_result_keeps_its_value_whatever_happens_to_the_gradient():
    twins = Twins()
    for change in (Twins.backward, Twins.step, lambda twins: (twins.step(), twins.backward())):
        for keeper in (None, 1):
            twins.backward()
            kept = twins.both(lambda model, _: model[0].weight.grad.abs()) if keeper in (None, rank()) else None
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                change(twins)
            if kept is not None and not (keeper and caught):
                torch.testing.assert_close(kept[0].clone(), kept[1])
            twins.step()


@on_ranks(1, 2, 3)
def test_gradients_that_are_kept_past_zero_grad():
    twins, gathered = Twins(), counting_gathers()
    history = []
    for _ in range(3):
        twins.backward()
        history.append(twins.both(lambda model, _: [param.grad.view(-1) for param in model.parameters()]))
        twins.step()
    twins.backward()
    assert not gathered
    for ours, plain in history:
        torch.testing.assert_close(torch.cat(ours), torch.cat(plain))
    for (model, _), old in zip(twins.sides, history[0], strict=True):
        model[0].bias.grad.add_(old[1].mul_(2))
        model[2].bias.grad = old[3]
    twins.step()


@on_ranks(2)
def test_a_gradient_that_one_rank_alone_keeps_is_an_error_there():
    twins = Twins()
    twins.backward()
    kept = twins.model[0].weight.grad if rank() == 0 else None
    twins.step()
    twins.backward()
    if kept is not None:
        with pytest.raises(RuntimeError, match=r"has been cleared.*p\.grad\.clone\(\)"):
            kept.norm()
    twins.step()


@on_ranks(2, 3)
def test_a_list_of_gradients_stays_live_through_copies_into_it():
    twins = Twins()
    twins.backward()
    lists = twins.both(lambda model, _: [param.grad for param in model.parameters()])
    for _ in range(3):
        for grads in lists:
            torch._foreach_copy_(grads, torch._foreach_sign(grads))
            grads[0].mul_(0.01)
        twins.backward()
        torch.testing.assert_close(*[[grad.clone() for grad in grads] for grads in lists])
        twins.step(clear=False)


@on_ranks(2)
def test_gradients_move_between_parameters_and_to_a_stock_optimizer():
    twins = Twins(nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7)).requires_grad_())
    twins.plain_model.load_state_dict(twins.model.state_dict())
    twins.backward()
    copies = []
    for model, _ in twins.sides:
        copies.append(master := nn.Parameter(model[0].weight.detach().double()))
        master.grad = model[0].weight.grad.double()
        torch.optim.AdamW([master], foreach=True).step()
        model[0].weight.grad, model[1].weight.grad = model[1].weight.grad.t(), model[0].weight.grad
    torch.testing.assert_close(*copies, rtol=1e-5, atol=1e-6)
    twins.step()


@on_ranks(2)
def test_what_would_lose_an_edit_raises():
    twins = Twins()
    twins.backward()
    grad = twins.model[0].weight.grad
    with pytest.raises(ValueError, match="read-only"):
        grad.numpy()[0] = 0
    with pytest.raises(BufferError, match="clone"):
        np.from_dlpack(grad)
    with pytest.raises(RuntimeError, match="Leave out the trailing underscore"):
        grad.t_()
    with pytest.raises(RuntimeError, match="must match"):
        grad.add_(torch.ones(5))
    assert "ShardedGradient(shape=(131, 7)" in repr(grad) and str(grad) == str(grad.clone()) == f"{grad}"
    twins.model.to("cpu").float()
    twins.step()


@on_ranks(3)
def test_edits_reach_ranks_that_have_joined():
    twins = Twins()
    for idiom in (ON_SLICES[10], ON_SLICES[12], ON_SLICES[16], GATHERED[5], GATHERED[15]):
        for step in range(world()):
            twins.plain.zero_grad()
            for who in range(step, world()):
                (loss_of(twins.plain_model, step, who) / world()).backward()
            list(map(idiom, twins.plain_model.parameters()))
            twins.plain.step()
        with zerorng.join():
            for step in range(rank() + 1):
                twins.optimizer.zero_grad()
                loss_of(twins.model, step, rank()).backward()
                list(map(idiom, twins.model.parameters()))
                twins.optimizer.step()
        twins.check()
        assert_same_everywhere(digest(twins.model.parameters()))


@on_ranks(2)
def test_a_read_waits_for_a_pass_that_follows_a_clear_which_it_has_not_scanned():
    twins = Twins()
    twins.backward()
    twins.both(lambda model, _: model[4].zero_grad())
    twins.backward(lambda model, who, scale: who and (loss_of(model, 9) * scale).backward())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.testing.assert_close(*twins.both(lambda model, _: model[0].weight.grad.sum()))
        twins.step()


@on_ranks(2)
def test_another_tensor_takes_a_result_as_its_data():
    twins = Twins()
    twins.backward()
    fishers = [torch.zeros(1), nn.Parameter(torch.zeros(1))]
    with pytest.raises(RuntimeError, match=r"Assign p\.grad\.clone\(\)"):
        fishers[0].data = twins.model[0].weight.grad.data
    for fisher in fishers:
        fisher.data = (twins.model[0].weight.grad.data ** 2)[1:]
    expected = twins.plain_model[0].weight.grad[1:] ** 2
    twins.step()
    torch.testing.assert_close([fisher + 0 for fisher in fishers], [expected] * 2)
