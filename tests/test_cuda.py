"""The optimizer on CUDA, over NCCL.

With fewer GPUs than ranks, the ranks share one and tell NCCL that they are separate hosts, so that it connects them
over loopback. That exercises NCCL's kernels and streams, but not NVLink.
"""

import os
import signal
import warnings

import pytest
import torch
from torch import nn

import zerorng
from tests.ranks import run_ranks
from tests.twins import Twins, batch, digest, mlp, rank, world
from zerorng.comm._streams import side_stream

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def start(**options):
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    if torch.cuda.device_count() < world():
        os.environ["NCCL_HOSTID"] = f"test-host-{rank()}"
    return zerorng.init(7, device=f"cuda:{rank() % torch.cuda.device_count()}", **options)


def loss_on_gpu(model, *labels):
    return model(batch(*labels).to(next(model.parameters()))).float().square().mean()


def follow_plain_torch():
    device = start().device
    for name, hyper in [("SGD", {"lr": 0.1, "momentum": 0.9}), ("AdamW", {"lr": 1e-3}), ("NAdam", {"lr": 1e-3})]:
        twins = Twins(mlp().to(device), name, options={"max_grad_norm": 0.1, "timeout": 120}, **hyper)
        for param in twins.model.parameters():  # The host runs far ahead, and freed memory is reused at once.
            param.register_hook(lambda _: torch.cuda._sleep(2_000_000))
            param.register_post_accumulate_grad_hook(
                lambda p: [torch.full_like(p, torch.nan) for _ in range(4)] and None
            )

        def work(model, who, scale, twins=twins):
            for call in range(1 + who):
                (loss_on_gpu(model, twins.steps, who, call) * scale).backward()

        with torch.cuda.stream(torch.cuda.Stream() if name == "SGD" else torch.cuda.current_stream()):
            torch.cuda.synchronize()
            twins.train(3, work)
            twins.backward(work)
            torch.testing.assert_close(*twins.both(lambda m, _: nn.utils.clip_grad_norm_(m.parameters(), 0.05)))
            torch.testing.assert_close(
                twins.optimizer.full_grad(twins.model[0].weight), twins.plain_model[0].weight.grad
            )
            twins.step()
            if rank() == 0:
                states = [optimizer.state_dict()["state"] for _, optimizer in twins.sides]
                torch.testing.assert_close(*states, check_device=False)
            twins.optimizer.load_state_dict(twins.plain.state_dict())
            twins.train(1, work)
        twins.optimizer.close()


@pytest.mark.parametrize("size", [1, 2, 3])
def test_training_follows_plain_torch(size):
    run_ranks(size, follow_plain_torch, limit_s=200)


def share_a_gradient_with_an_activation():
    device = start().device
    weight = nn.Parameter(torch.zeros(64, device=device))
    optimizer, twos = zerorng.optim.SGD([weight]), torch.full_like(weight, 2.0)
    for calls in range(1, 5):
        hidden = torch.ones_like(weight, requires_grad=True) * 1
        branch = hidden * 5  # Autograd adds its gradient, in place, to the tensor that `weight` was given.
        loss = ((hidden + weight) * twos + branch).sum()
        with side_stream(device):
            torch.cuda._sleep(500_000_000)
        loss.backward()
        assert torch.equal(optimizer.full_grad(weight), twos * calls)


@pytest.mark.parametrize("size", [1, 2])
def test_a_gradient_is_read_before_autograd_writes_to_it_again(size):
    run_ranks(size, share_a_gradient_with_an_activation, limit_s=200)


def train_deterministically(folder, steps, resume):
    device = start(deterministic=True).device
    model = nn.Sequential(nn.Linear(7, 531), nn.Dropout(0.2), nn.Linear(531, 31), zerorng.nn.Dropout(0.1))
    model.to(device)[0].bfloat16()
    model[0].register_forward_hook(lambda *args: args[-1].float())
    optimizer = zerorng.optim.AdamW(model.parameters(), lr=0.01, max_grad_norm=0.1, max_chunk_bytes=5000 * world())
    if resume:
        zerorng.load(folder, model=model, optimizer=optimizer)
    for step in steps:
        for index in zerorng.microbatches(5):
            loss_on_gpu(model, step, index).backward()
        optimizer.step(), optimizer.zero_grad()
    if folder and not resume:
        zerorng.save(folder, model=model, optimizer=optimizer)
    return digest(model.parameters())


def test_the_same_bits_on_any_number_of_replicas_and_across_a_resume(tmp_path):
    (expected,) = run_ranks(1, train_deterministically, None, range(4), False, limit_s=200)
    run_ranks(3, train_deterministically, tmp_path / "half", range(2), False, limit_s=200)
    assert run_ranks(2, train_deterministically, tmp_path / "half", range(2, 4), True, limit_s=200) == [expected] * 2


def count_host_waits():
    model = mlp().to(start().device)
    optimizer, inputs = zerorng.optim.AdamW(model.parameters(), max_grad_norm=1.0), batch(0).cuda()
    counts = []
    for step in range(4):
        torch.cuda.set_sync_debug_mode("warn" if step > 1 else "default")
        for phase in (lambda: model(inputs).sum().backward(), optimizer.step, optimizer.zero_grad):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                phase()
            counts.append(sum("synchronizing" in str(each.message) for each in caught))
    return counts[-3:]


@pytest.mark.parametrize("size", [1, 2])
def test_the_host_never_waits_in_a_clipped_step(size):
    assert run_ranks(size, count_host_waits, limit_s=200) == [[0, 0, 0]] * size


def scale_with_an_overflow():
    model = mlp(torch.float16).to(start().device)
    optimizer, scaler = zerorng.optim.AdamW(model.parameters()), torch.amp.GradScaler(init_scale=256.0)
    hashes = []
    for step in range(3):
        scaler.scale(loss_on_gpu(model, step, rank()) * (1e9 if (step, rank()) == (1, 1) else 1)).backward()
        scaler.step(optimizer), scaler.update(), model.zero_grad()
        hashes.append(digest(model.parameters()))
    assert hashes[0] == hashes[1] != hashes[2] and scaler.get_scale() == 128.0
    return hashes


def test_grad_scaler_with_an_overflow_on_one_rank():
    first, second = run_ranks(2, scale_with_an_overflow, limit_s=200)
    assert first == second


def lose_a_peer():
    model = mlp().to(start().device)
    optimizer = zerorng.optim.AdamW(model.parameters(), max_chunk_bytes=2048)
    with pytest.raises(zerorng.PeerError, match="rank 1 died"):
        for step in range(3):
            if (step, rank()) == (2, 1):
                model[0].weight.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
            loss_on_gpu(model, step).backward()
            optimizer.step(), optimizer.zero_grad()
    return True


def test_a_survivor_names_a_dead_peer_and_can_exit():
    assert run_ranks(2, lose_a_peer, may_die=[1], limit_s=200)[0] is True
