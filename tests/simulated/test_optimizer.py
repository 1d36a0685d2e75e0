"""The optimizer on the simulated device: no races, and plain torch's results."""

import contextlib
import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import zerorng
from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated, run_simulated
from tests.simulated.pair import Pair, inputs_for, loss_of, on_stream
from tests.simulated.watch import counting
from tests.twins import digest, mlp, rank, world

HALF_PRECISION = {"rtol": 2**-7, "atol": 1e-4}


@pytest.mark.parametrize("name", ["SGD", "AdamW", "NAdam"])  # NAdam has no fused kernel.
@on_simulated(1, 3)
def test_training_with_unequal_work(name):
    pair = Pair(name, None if name == "SGD" else {"lr": 1e-3}, max_grad_norm=0.1)

    def work(model, who):
        for call in range(1 + who % 2):
            loss_of(model, pair.steps, who, call).backward()

    pair.train(3, work)
    pair.check()
    pair.optimizer.load_state_dict(pair.plain.state_dict())
    pair.train(1, work)
    pair.check()


@on_simulated(2)
def test_even_chunks_go_by_reduce_scatter_and_all_gather():
    torch.manual_seed(0)
    pair = Pair(model=nn.Sequential(nn.Linear(7, 1024, bias=False), nn.Linear(1024, 4, bias=False)))
    with counting() as counts:
        pair.train()
    assert {"reduce_scatter", "all_gather"} <= counts.collectives.keys()
    pair.check()


@on_simulated(2)
def test_gradients_of_many_chunks():
    torch.manual_seed(0)
    pair = Pair(model=nn.Sequential(nn.Linear(7, 64), *[nn.Linear(64, 64) for _ in range(4)]), max_chunk_bytes=2048)
    pair.train(2)
    pair.check()


@pytest.mark.parametrize(
    ("name", "options"), [("Adafactor", {}), ("AdamW", {"partition": "tensors"}), ("AdamW", {"partition": "none"})]
)
@on_simulated(2)
def test_whole_tensors(name, options):
    pair = Pair(name, {"lr": 1e-3}, **options)
    pair.train()
    pair.check()


@on_simulated(2)
def test_bf16_with_masters():
    pair = Pair(model=mlp(torch.bfloat16), max_grad_norm=0.1)
    pair.train()
    pair.check(**HALF_PRECISION)


@on_simulated(2)
def test_a_model_with_buffers_whose_body_has_a_plain_optimizer():
    zerorng.init(7, device=DEVICE)
    plain = mlp()
    model = copy.deepcopy(plain).to(DEVICE)
    model.register_buffer("mark", torch.zeros(3, device=DEVICE))
    optimizers = [zerorng.optim.SGD(model[4].parameters(), lr=0.1, model=model, max_chunk_bytes=4000)]
    optimizers += [torch.optim.SGD(net.parameters(), lr=0.1, foreach=False) for net in (model[:4], plain)]
    for step in range(3):
        model.mark.add_(1 + rank())
        loss_of(model, step, rank()).backward()
        (sum(loss_of(plain, step, who) for who in range(2)) / 2).backward()
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    torch.testing.assert_close([param.detach().cpu() for param in model.parameters()], list(plain.parameters()))
    assert model.mark.tolist() == [3] * 3


@on_simulated(2)
def test_no_sync():
    pair = Pair()
    for _ in range(2):
        with pair.optimizer.no_sync(), counting() as counts:
            for call in range(2):
                pair.backward(lambda model, who, call=call: loss_of(model, pair.steps, who, call).backward())
        assert not counts.collectives
        pair.train(1)
    with pair.optimizer.no_sync():
        pair.backward()
    pair.step()
    pair.check()


@on_simulated(2)
def test_stock_clipping_and_reads_of_the_gradient():
    pair = Pair()
    for _ in range(2):
        pair.backward()
        norm = nn.utils.clip_grad_norm_(pair.model.parameters(), 0.05)
        torch.testing.assert_close(norm.cpu(), nn.utils.clip_grad_norm_(pair.masters, 0.05))
        pair.backward()
        torch.testing.assert_close(pair.optimizer.full_grad(pair.model[0].weight).cpu(), pair.masters[0].grad)
        pair.step()
    pair.check()


@on_simulated(1, 2)
def test_each_phase_on_a_stream_of_the_programs():
    pair = Pair()
    for _ in range(3):
        with on_stream(torch.Stream(DEVICE)):
            pair.backward()
        with on_stream(torch.Stream(DEVICE)):
            pair.step()
    pair.check()


@on_simulated(1, 2)
def test_a_model_on_two_streams():
    pair, second = Pair(), torch.Stream(DEVICE)

    def work(model, who):
        first = torch.accelerator.current_stream()
        hidden = model[:2](inputs_for(model, pair.steps, who))
        hidden.record_stream(second)
        with on_stream(second):
            output = model[2:](hidden)
        output.record_stream(first)
        output.square().mean().backward()

    for _ in range(3):
        with pair.optimizer.no_sync() if pair.steps == 1 else contextlib.nullcontext():
            work(pair.model, rank())
        pair.replay()
        pair.step()
    pair.check()


@on_simulated(1, 2)
def test_a_gradient_that_autograd_writes_to_again():
    zerorng.init(7, device=DEVICE)
    weight = nn.Parameter(torch.zeros(64, device=DEVICE))
    optimizer = zerorng.optim.SGD([weight])
    for _ in range(3):
        hidden = torch.ones_like(weight, requires_grad=True) * 1
        branch = hidden * 5  # Autograd adds its gradient, in place, to the tensor that `weight` was given.
        ((hidden + weight) * torch.full_like(weight, 2.0) + branch).sum().backward()
    assert optimizer.full_grad(weight).tolist() == [6.0] * 64


@on_simulated(2)
def test_a_gradient_whose_maker_writes_to_it_again():
    zerorng.init(7, device=DEVICE)
    weights = [nn.Parameter(torch.zeros(4096, device=DEVICE)) for _ in range(2)]
    workspace = torch.empty(4096, device=DEVICE)
    optimizer = zerorng.optim.SGD(weights, max_chunk_bytes=1024)

    class Layer(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight, gradient):
            context.gradient = gradient
            return x + weight.sum()

        @staticmethod
        def backward(context, gradient):
            return gradient, workspace.fill_(context.gradient), None

    for _ in range(3):
        Layer.apply(Layer.apply(torch.zeros((), device=DEVICE), weights[0], 1), weights[1], 2).backward()
    assert [optimizer.full_grad(weight).unique().tolist() for weight in weights] == [[3], [6]]


@on_simulated(1, 2)
def test_a_gradient_that_another_stream_allocated():
    zerorng.init(7, device=DEVICE)
    weight, other = nn.Parameter(torch.zeros(64, device=DEVICE)), torch.Stream(DEVICE)
    optimizer = zerorng.optim.SGD([weight])

    class Handover(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x.clone()

        @staticmethod
        def backward(_, gradient):
            with on_stream(other):
                return gradient * 2

    for _ in range(3):
        Handover.apply(weight).sum().backward()
        with other:
            torch.zeros_like(weight)  # It may get the gradient's memory.
    assert optimizer.full_grad(weight).tolist() == [6.0] * 64


@on_simulated(2)
def test_buffers_that_are_dropped_with_work_queued():
    first, second, independent = Pair(), Pair(), torch.Stream(DEVICE)
    torch.accelerator.synchronize()
    first.train(1)
    first.optimizer.close()
    first.optimizer = None
    gc.collect()
    with independent:  # Its exchange may get the memory that the first optimizer's gather is still reading.
        second.train(1)
        second.check()


@on_simulated(2)
def test_grad_scaler_with_an_overflow_on_one_rank():
    pair = Pair(model=mlp(torch.float16))
    scalers = {device: torch.amp.GradScaler(device, init_scale=256.0) for device in (DEVICE, "cpu")}

    def work(model, who):
        loss = loss_of(model, pair.steps, who) * (1e9 if (pair.steps, who) == (1, 1) else 1)
        scalers[loss.device.type].scale(loss).backward()

    for _ in range(3):
        pair.backward(work)
        scalers[DEVICE].step(pair.optimizer), pair.model.zero_grad()
        pair.step_plain(lambda: scalers["cpu"].step(pair.plain))
        for scaler in scalers.values():
            scaler.update()
    assert [scaler.get_scale() for scaler in scalers.values()] == [128.0, 128.0]
    pair.check(**HALF_PRECISION)


@on_simulated(2)
def test_a_rank_with_no_work():
    pair = Pair()
    pair.train(2, lambda model, who: who and pair.one_batch(model, who))
    pair.check()


@on_simulated(3)
def test_join():
    pair = Pair()
    with zerorng.join():
        for step in range(2 * rank()):
            loss_of(pair.model, step, rank()).backward()
            pair.optimizer.step(), pair.optimizer.zero_grad()
    for _ in range(2 * (world() - 1)):
        pair.replay(lambda model, who: pair.steps < 2 * who and pair.one_batch(model, who))
        pair.step_plain()
    pair.check()


@on_simulated(2)
def test_state_dict_on_one_rank_alone():
    pair = Pair("AdamW", {"lr": 1e-3})
    for _ in range(2):
        pair.train(1)
        if rank() == 0:
            pair.check_state()
        dist.barrier()  # Over gloo, so that rank 1 waits for nothing on its device until it has been asked.
    pair.check()


@on_simulated(2)
def test_recomputation_replays_forked_streams():
    def gradients(use_reentrant):
        zerorng.init(3, device=DEVICE)
        model = mlp().to(DEVICE)
        optimizer = zerorng.optim.SGD(model.parameters(), max_chunk_bytes=4000)

        def region(x):
            with zerorng.rng.fork("tensor"):
                x = nn.functional.dropout(model[:2](x), 0.5)
            return model[2:](nn.functional.dropout(zerorng.nn.dropout(x, 0.5), 0.5))

        for call in range(2):
            x = inputs_for(model, rank(), call).requires_grad_()
            output = region(x) if use_reentrant is None else checkpoint(region, x, use_reentrant=use_reentrant)
            output.sum().backward()
        found = digest([optimizer.full_grad(param) for param in model.parameters()])
        optimizer.close()
        return found

    assert gradients(None) == gradients(False) == gradients(True)


def train_deterministically():
    zerorng.init(7, device=DEVICE, deterministic=True)
    model = nn.Sequential(nn.Linear(7, 531), nn.Dropout(0.2), nn.Linear(531, 5), zerorng.nn.Dropout(0.1)).to(DEVICE)
    optimizer = zerorng.optim.AdamW(model.parameters(), lr=0.01, max_grad_norm=0.1, max_chunk_bytes=5000 * world())
    for step in range(2):
        for index in zerorng.microbatches(5):
            loss_of(model, step, index).backward()
        optimizer.step(), optimizer.zero_grad()
    return digest(model.parameters())


def test_deterministic_mode_gives_the_same_bits_at_any_size():
    (expected,) = run_simulated(1, train_deterministically)
    for size in (2, 3):
        assert run_simulated(size, train_deterministically) == [expected] * size


@on_simulated(1, 2)
def test_operations_on_the_gradient():
    def edit(grad):
        seen = [grad.abs().max(), grad.isfinite().all(), grad.sum(), grad.norm(), grad.norm(), grad.t()[0] * 2]
        grad.mul_(torch.full_like(grad, 0.5)).nan_to_num_()
        grad.t()[0] = 0
        return [each.cpu() for each in seen]

    pair = Pair()
    for _ in range(2):
        pair.backward()
        weight, master = pair.model[0].weight, pair.masters[0]
        torch.testing.assert_close(edit(weight.grad), edit(master.grad))
        weight.grad, master.grad = weight.grad * 2, master.grad * 2
        pair.step()
    pair.check()
