import itertools
import logging

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import zerorng
from tests.ranks import on_ranks, run_ranks
from tests.twins import Twins, batch, digest, loss_of, mlp, rank


def train_and_hash(**options):
    results = []
    for name, dtype in [("AdamW", torch.float32), ("SGD", torch.bfloat16), ("RMSprop", torch.float32), ("Muon", None)]:
        if not hasattr(torch.optim, name):
            continue
        zerorng.init(seed=7)
        model = nn.Sequential(nn.Linear(7, 131), nn.Dropout(0.3), nn.Linear(131, 13), nn.Linear(13, 13)).to(dtype)
        params = [p for p in model.parameters() if name != "Muon" or p.dim() == 2]
        optimizer = getattr(zerorng.optim, name)(params, lr=0.01, max_grad_norm=0.3, **options)
        for step, count in enumerate([5, 1, 3]):
            loop = zerorng.microbatches(count)
            for index in loop:
                inputs = batch(step, index).to(model[0].weight.dtype)
                loss = (model if index % 2 else model[:3])(inputs).float().square().mean()
                loss.backward()
                loop.record(loss=loss)
            if step == 0:
                nn.utils.clip_grad_norm_(params, 20.0, norm_type=1)
            optimizer.step()
            model.zero_grad()
            results.append((loop.means["loss"], optimizer.last_step.grad_norm, optimizer.last_step.clipped))
        results.append(digest(model.parameters()))
    return results


@pytest.fixture(scope="module")
def one_replica():
    return run_ranks(1, train_and_hash)[0]


@pytest.mark.parametrize(
    ("size", "options", "kernels"),
    [
        (2, {}, ""),
        (2, {"max_chunk_bytes": 64}, ""),
        (2, {"max_chunk_bytes": "2kB"}, "torch"),
        (3, {"max_chunk_bytes": 2000}, ""),
        (3, {"transport": "process_group", "max_chunk_bytes": 1000}, ""),
        (4, {"transport": "process_group"}, ""),
        (3, {"transport": "sockets", "max_chunk_bytes": 1000}, ""),
        (2, {"transport": "sockets"}, ""),
        (4, {}, ""),
    ],
)
def test_the_same_bits_on_any_number_of_replicas(one_replica, size, options, kernels):
    assert any(entry[2] is True for entry in one_replica), "clipping must be at work"
    env = {"ZERORNG_KERNELS": kernels} if kernels else {}
    assert run_ranks(size, train_and_hash, env=env, **options) == [one_replica] * size


@on_ranks(1, 2, 3)
def test_the_gradient_is_the_mean_or_the_weighted_mean():
    twins = Twins()
    for count, weighted in itertools.product([1, 5, 2], [False, True]):
        loop, total = zerorng.microbatches(count), sum(range(2, count + 2)) if weighted else count
        for index in loop:
            loss = loss_of(twins.model, index)
            loss.backward()
            loop.record(loss=loss, index=index)
            if weighted:
                loop.add_weight(torch.tensor(index + 2))
        expected = sum(loss_of(twins.plain_model, index) for index in range(count)) / total
        expected.backward()
        assert loop.means["loss"] == pytest.approx(expected.item(), rel=1e-5)
        assert (loop.sums["index"], loop.weight) == (sum(range(count)), total if weighted else None)
        twins.step()


@on_ranks(2, 3)
def test_no_sync_around_a_loop():
    twins = Twins()
    with twins.optimizer.no_sync():
        for index in zerorng.microbatches(5):
            loss_of(twins.model, index).backward()
    (sum(loss_of(twins.plain_model, index) for index in range(5)) / 5).backward()
    twins.step()


@on_ranks(1, 2, 3)
def test_misuse_raises_on_every_rank_and_changes_nothing():
    twins = Twins()
    model, optimizer = twins.model, twins.optimizer

    def loop(inside=lambda index: None):
        for index in zerorng.microbatches(4):
            loss_of(model, index).backward()
            if inside(index):
                break

    cases = [
        ("in the middle", lambda: loop(lambda index: model.zero_grad() if index == 0 else None)),
        ("inside a microbatches", lambda: loop(lambda index: optimizer.step() if index == 0 else None)),
        ("inside a microbatches", lambda: loop(lambda index: model[0].bias.grad.norm() if index == 0 else None)),
        ("mixes", lambda: (loop(), loss_of(model, 0).backward())),
        ("mixes", lambda: (loss_of(model, 0).backward(), loop())),
        ("mixes", lambda: (loop(), loop())),
        ("before its end", lambda: loop(lambda index: True)),
    ]
    for message, program in cases:
        with pytest.raises(RuntimeError, match=message):
            program()
            optimizer.step()
        optimizer.zero_grad()
        twins.check()
    twins.train(1)


@on_ranks(2)
def test_counts_that_differ_and_bad_arguments():
    twins = Twins()
    with pytest.raises(zerorng.RankMismatchError, match="micro-batches is 2 on rank 0 but 3 on rank 1"):
        list(zerorng.microbatches(2 + rank()))
    for count in (0, 1.5, True):
        with pytest.raises(ValueError, match="at least 1"):
            zerorng.microbatches(count)
    loop = zerorng.microbatches(2)
    for _ in loop:
        with pytest.raises(RuntimeError, match="after the loop"):
            loop.means["loss"]
        with pytest.raises(TypeError, match=r"shape \(2,\)"):
            loop.record(loss=torch.ones(2))
    with pytest.raises(RuntimeError, match="anew"):
        iter(loop)
    twins.train(1)


@on_ranks(2)
def test_an_order_of_addition_that_depends_on_the_replicas_is_reported():
    records = []
    logging.getLogger("zerorng").addFilter(records.append)
    model = mlp()
    optimizer = zerorng.optim.SGD(model.parameters(), lr=0.1)
    for calls in (1, 2, 2):
        for index in zerorng.microbatches(2):
            for _ in range(calls):
                loss_of(model, index).backward()
        optimizer.zero_grad()
        assert len(records) == (calls == 2 and rank() == 0)


@pytest.mark.parametrize("initialized", [False, True])
@on_ranks(2)
def test_optimizers_of_different_tensor_parallel_sizes_need_init(initialized):
    mesh = zerorng.init(0, tensor_parallel=2).mesh["tp"] if initialized else dist.init_device_mesh("cpu", (2,))
    split = nn.Parameter(distribute_tensor(torch.ones(4), mesh, [Shard(0)]))
    optimizers = [zerorng.optim.SGD([p], lr=0.1) for p in (split, nn.Parameter(torch.ones(4)))]
    if not initialized:
        with pytest.raises(RuntimeError, match=r"unclear which ranks are replicas.*init\(tensor_parallel="):
            list(zerorng.microbatches(2))
        optimizers[1].close()
    assert list(zerorng.microbatches(2)) == [0, 1]  # the two ranks are one replica


def gradient_of_a_loop(model, optimizer):
    optimizer.zero_grad()
    for index in zerorng.microbatches(7):
        loss_of(model, index).backward()
    return digest(map(optimizer.full_grad, model.parameters()))


def refuse_as_one_rank_enters_a_loop(model, optimizer):
    with pytest.raises(zerorng.RankMismatchError, match="different calls"):
        optimizer.step() if rank() == 0 else list(zerorng.microbatches(1))


def retry_a_loop_on_one_rank(model, optimizer):
    for _ in zerorng.microbatches(3) if rank() == 0 else ():
        break
    with pytest.raises(zerorng.RankMismatchError, match="the number of loops begun is"):
        gradient_of_a_loop(model, optimizer)


def break_off_a_loop_on_one_rank(model, optimizer):
    for _ in zerorng.microbatches(3) if rank() == 0 else ():
        break
    optimizer.step()


@pytest.mark.parametrize(
    "mishap", [refuse_as_one_rank_enters_a_loop, retry_a_loop_on_one_rank, break_off_a_loop_on_one_rank]
)
@on_ranks(3)
def test_loops_keep_their_bits_after_one_that_only_some_ranks_began(mishap):
    model = mlp()
    optimizer = zerorng.optim.SGD(model.parameters(), lr=0.0)
    before = gradient_of_a_loop(model, optimizer)
    optimizer.zero_grad()
    mishap(model, optimizer)
    assert gradient_of_a_loop(model, optimizer) == before


@pytest.mark.parametrize("is_dropped", [False, True])
@on_ranks(1, 2)
def test_a_loop_follows_zeros_that_a_new_optimizer_took_over(is_dropped):
    model = mlp()
    optimizers = [zerorng.optim.SGD(model.parameters(), lr=0.0)]
    expected = gradient_of_a_loop(model, optimizers[0])
    optimizers[0].zero_grad(set_to_none=False)
    if is_dropped:
        optimizers.clear()
    optimizers.append(zerorng.optim.SGD(model.parameters(), lr=0.0))
    for index in zerorng.microbatches(7):
        loss_of(model, index).backward()
    assert digest(map(optimizers[-1].full_grad, model.parameters())) == expected
