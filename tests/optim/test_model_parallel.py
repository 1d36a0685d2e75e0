"""Tensor, pipeline and sequence parallelism, against one process."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import zerorng
from tests.ranks import on_ranks, run_ranks
from tests.twins import assert_same_everywhere, batch, digest, gathered, rank, world


def block():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 90), nn.Tanh(), nn.Linear(90, 6))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


TP_FIRST = pytest.param("tp first", marks=pytest.mark.skipif(torch.__version__ < "2.9", reason="torch refuses that"))


@pytest.mark.parametrize("start", ["init", TP_FIRST, "never init", "never init, with a group"])
@on_ranks(4)
def test_dtensors_follow_one_process(start):
    if start == "init":
        mesh = zerorng.init(1, tensor_parallel=2).mesh
    else:
        mesh = dist.init_device_mesh(
            "cpu", (2, 2), mesh_dim_names=("tp", "dp") if start == "tp first" else ("dp", "tp")
        )
        if start == "tp first":
            zerorng.init(1, mesh=mesh)
    model, plain_model = block(), block()
    parallelize_module(
        model,
        mesh["tp"],
        {"1": SequenceParallel(), "2": ColwiseParallel(input_layouts=Shard(1)), "4": RowwiseParallel()},
    )
    group = {"process_group": mesh["dp"].get_group()} if "group" in start else {}
    optimizer = zerorng.optim.SGD(model.parameters(), lr=0.5, momentum=0.9, max_grad_norm=0.05, **group)
    plain = torch.optim.SGD(plain_model.parameters(), lr=0.5, momentum=0.9)
    for step in range(4):
        for index in zerorng.microbatches(3):
            hidden = DTensor.from_local(model[0](batch(step, index, shape=(2, 4, 6))), mesh["tp"], [Replicate()])
            model[1:](hidden.redistribute(placements=[Shard(1)])).square().mean().backward()
        (sum(plain_model(batch(step, index, shape=(2, 4, 6))).square().mean() for index in range(3)) / 3).backward()
        if step == 1:
            torch.testing.assert_close(*(nn.utils.clip_grad_norm_(m.parameters(), 0.2) for m in (model, plain_model)))
            torch.testing.assert_close(whole(optimizer.full_grad(model[2].weight)), plain_model[2].weight.grad)
        norm = nn.utils.clip_grad_norm_(plain_model.parameters(), 0.05)
        optimizer.step(), plain.step(), model.zero_grad(), plain.zero_grad()
        assert optimizer.last_step.grad_norm == pytest.approx(norm.item(), rel=1e-5)
        saved = optimizer.state_dict()
        torch.testing.assert_close(
            whole(saved["state"][4]["momentum_buffer"]), plain.state_dict()["state"][4]["momentum_buffer"]
        )
        optimizer.load_state_dict(saved if step % 2 else plain.state_dict())
    torch.testing.assert_close([whole(p) for p in model.parameters()], list(plain_model.parameters()))
    assert_same_everywhere(digest(whole(p) for p in model.parameters()))


def hand_split(tp_rank, **options):
    shared, own, partial = (nn.Parameter(torch.full((1,), value)) for value in (1.0, float(tp_rank), 2.0))
    groups = [
        {"params": [shared]},
        {"params": [own], "tensor_parallel": "split"},
        {"params": [partial], "tensor_parallel": "partial"},
    ]
    return shared, own, partial, zerorng.optim.SGD(groups, lr=1.0, **options)


@on_ranks(2, 4)
def test_the_norm_counts_each_element_once_and_inf_anywhere_stops_all():
    layout = zerorng.init(1, tensor_parallel=2)
    shared, own, partial, optimizer = hand_split(layout.tp_rank, max_grad_norm=1.0)
    (12 * shared + (3, 4)[layout.tp_rank] * own).sum().backward()
    optimizer.step(), optimizer.zero_grad()
    assert optimizer.last_step.grad_norm == 13.0
    assert own.item() == pytest.approx(layout.tp_rank - (3, 4)[layout.tp_rank] / 13)
    (12 * shared + (2, 3)[layout.tp_rank] * partial).sum().backward()
    optimizer.step(), optimizer.zero_grad()
    assert optimizer.last_step.grad_norm == 13.0 and partial.item() == pytest.approx(2 - 5 / 13)
    before = digest([shared, own, partial])
    (shared + own * (math.inf if rank() == world() - 1 else 1)).sum().backward()
    optimizer.step()
    assert optimizer.last_step.skipped and digest([shared, own, partial]) == before
    assert optimizer.last_step.nonfinite_parameter == "parameter 0 of group 1"


@on_ranks(4)
def test_without_init_a_slice_is_never_copied_over_another():
    with pytest.raises(ValueError, match=r"zerorng\.init\(tensor_parallel"):
        hand_split(rank() % 2)
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    shared, own, _, optimizer = hand_split(rank() % 2, process_group=groups[rank() % 2])
    assert own.item() == rank() % 2
    (12 * shared + (3, 4)[rank() % 2] * own).sum().backward()
    optimizer.step()
    assert optimizer.last_step.grad_norm == 13.0


@on_ranks(4)
def test_replicated_is_checked():
    layout = zerorng.init(1, tensor_parallel=2)
    unmarked = nn.Parameter(torch.full((3,), float(rank())))
    with pytest.raises(ValueError, match='mark its parameter group "tensor_parallel": "split"'):
        zerorng.optim.SGD([unmarked], lr=0.1)
    assert unmarked.tolist() == [rank()] * 3
    with pytest.raises(ValueError, match="different slices"):
        hand_split(layout.tp_rank, process_group=dist.group.WORLD)
    shared, *_, optimizer = hand_split(layout.tp_rank)
    (shared * (1 + layout.tp_rank)).sum().backward()
    with pytest.raises(zerorng.RankMismatchError, match='"tensor_parallel": "partial"'):
        optimizer.step()
    assert shared.item() == 1.0


@on_ranks(4)
def test_stock_dropout_is_equal_in_a_tensor_group_and_drift_is_warned_of():
    zerorng.init(3, tensor_parallel=2)
    model = nn.Sequential(nn.Linear(7, 300), nn.Dropout(0.5))
    assert_same_everywhere(digest(model.parameters()))
    optimizer = zerorng.optim.SGD(model.parameters(), lr=0.1)
    seen = set()
    for step in range(4):
        if step == 1 and rank() == 2:
            torch.rand(1)
        output = model(batch(step))
        masks = gathered(digest([output == 0]))
        output.square().mean().backward()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            optimizer.step(), optimizer.zero_grad()
        assert ["drifted" in str(w.message) for w in caught] == [True] * (step == 1 and rank() == 0)
        assert masks[0] == masks[1] != masks[2] and (masks[2] == masks[3]) == (step != 1) and not seen & set(masks)
        seen |= set(masks)
        assert_same_everywhere(digest(model.parameters()))


def stages():
    """Each stage's weights and masks depend on its label, so one process can make the same."""
    made = []
    for stage in range(2):
        with zerorng.rng.fork("shared", "weights", stage):
            made.append(nn.Sequential(nn.Linear(7, 50), nn.Tanh(), nn.Linear(50, 7)))
    return made


def run_stage(stage, number, hidden, *labels, shard=None):
    with zerorng.rng.fork("shared", number, *labels):
        return zerorng.nn.dropout(stage(hidden), 0.2, shard=shard)


def train_on_mesh(names):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=names) if names else None
    layout = zerorng.init(5, mesh=mesh)
    own = [(n, stage) for n, stage in enumerate(stages()) if layout.pp_size == 1 or n == layout.pp_rank]
    optimizer = zerorng.optim.SGD([p for _, stage in own for p in stage.parameters()], lr=0.5, max_grad_norm=0.1)
    link = {"group": mesh["pp"].get_group()} if layout.pp_size > 1 else None
    length, history = 6 // layout.sp_size, []
    for step in range(20):
        loop = zerorng.microbatches(3)
        for index in loop:
            hidden = inputs = batch(step, index, shape=(6, 7)).narrow(0, layout.sp_rank * length, length)
            if link and layout.pp_rank == 1:
                dist.recv(inputs, group_src=0, **link)
                inputs.requires_grad_()
            for number, stage in own:
                hidden = run_stage(stage, number, hidden, step, index, shard=(0, layout.sp_rank * length, 6))
            if link and layout.pp_rank == 0:
                dist.send(hidden.detach(), group_dst=1, **link)
                dist.recv(gradient := torch.empty_like(hidden), group_src=1, **link)
                hidden.backward(gradient)
                continue
            loss = (hidden - 1).square().sum() if step % 2 else (hidden - 1).square().mean()
            loss.backward()
            loop.record(loss=loss)
            if step % 2:
                loop.add_weight(hidden.numel())
            if link:
                dist.send(inputs.grad, group_dst=0, **link)
        optimizer.step(), optimizer.zero_grad()
        history += [loop.means["loss"], optimizer.last_step.grad_norm]
    return history


@pytest.mark.parametrize("names", [("dp", "pp"), ("pp", "dp"), ("dp", "sp"), ("sp", "dp")])
def test_a_pipeline_and_a_split_sequence_follow_one_process(names):
    (expected,) = run_ranks(1, train_on_mesh, None)
    histories = run_ranks(4, train_on_mesh, names)
    assert histories == [histories[0]] * 4
    assert histories[0] == pytest.approx(expected, abs=1e-4, rel=0)


@on_ranks(2)
def test_a_forgotten_partial_mark_does_not_hide_behind_a_large_gradient():
    zerorng.init(1, tensor_parallel=2)
    large, small = nn.Parameter(torch.zeros(1000)), nn.Parameter(torch.zeros(2))
    optimizer = zerorng.optim.SGD([("large", large), ("small", small)], lr=1.0)
    (large.sum() + small[rank()] * (1 + 0.3 * rank())).backward()
    with pytest.raises(zerorng.RankMismatchError, match="'small' has different gradients"):
        optimizer.step()
    optimizer.zero_grad()
    (large.sum() + small.sum() * (1 + 2**-20 * rank())).backward()
    optimizer.step()
    assert small.tolist() == [-(1 + 2**-21)] * 2


@on_ranks(2)
def test_a_partial_gradient_is_never_summed_twice():
    zerorng.init(1, tensor_parallel=2)
    _, _, partial, first = hand_split(rank())
    partial.sum().backward()
    second = zerorng.optim.SGD([{"params": [partial], "tensor_parallel": "partial"}], lr=1.0)
    assert second.full_grad(partial).item() == 2 and first.last_step is None
    partial.grad = second.full_grad(partial)
    with pytest.raises(RuntimeError, match="in place"):
        second.step()


@on_ranks(2)
def test_a_tensor_group_must_agree_on_options_and_rates():
    zerorng.init(1)
    with pytest.raises(ValueError, match="made no tensor groups"):
        hand_split(rank(), process_group=[dist.new_group([who]) for who in range(2)][rank()])
    zerorng.init(1, tensor_parallel=2)
    with pytest.raises(ValueError, match=r"max_grad_norm is 1\.0 on rank 0 but 2\.0"):
        hand_split(rank(), max_grad_norm=1 + rank())
    shared, *_, optimizer = hand_split(rank(), check_every=1)
    optimizer.param_groups[0]["lr"] = 1 + rank()
    with pytest.raises(ValueError, match="disagrees on a learning rate"):
        optimizer.step()
    shared.data += rank()
    with pytest.raises(ValueError, match="drifted apart"):
        optimizer.step()
