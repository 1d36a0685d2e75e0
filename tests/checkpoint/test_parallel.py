"""Tensor and pipeline parallelism: parts are joined where they say how, and never mixed up."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import zerorng
from tests.checkpoint.support import load_noting, refusal, same
from tests.checkpoint.test_cli import command
from tests.ranks import run_ranks

# Uneven at every size; "few" leaves some ranks with nothing.
SPLITS = {"rows": ((67, 257), 0), "columns": ((211, 101), 1), "middle": ((5, 7, 3), 1), "few": ((1, 4), 0)}
SPLITS |= {"everywhere": ((11,), None)}


def _full(value):
    if isinstance(value, dict):
        return {key: _full(item) for key, item in value.items()}
    return value.full_tensor() if isinstance(value, DTensor) else value


def _dtensors(path, tensor_parallel, swap=False):
    layout, is_saving = zerorng.init(seed=0, tensor_parallel=tensor_parallel), not path.exists()

    def module():
        params = {}
        for key, (shape, dim) in SPLITS.items():
            params[key] = torch.randn(shape).bfloat16() * is_saving
            if tensor_parallel > 1:
                placement = Replicate() if dim is None else Shard(1 - dim if swap else dim)
                params[key] = distribute_tensor(params[key], layout.mesh["tp"], [placement], src_data_rank=None)
        return torch.nn.ParameterDict({key: torch.nn.Parameter(value) for key, value in params.items()})

    model, other = module(), module()
    optimizer, plain = zerorng.optim.AdamW(model.parameters()), torch.optim.AdamW(other.parameters())
    objects = {"model": model, "optimizer": optimizer, "other": other, "plain": plain}
    if is_saving:
        for param in [*model.parameters(), *other.parameters()]:
            (param * param).backward(torch.ones_like(param))
        optimizer.step()
        plain.step()
        zerorng.save(path, **objects)
    else:
        load_noting(path, **objects)
    states = {name: value.state_dict() for name, value in objects.items()}
    return {name: _full(state.get("state", state)) for name, state in states.items()}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("tp") / "checkpoint"
    return path, run_ranks(4, _dtensors, path, 2)[0]


def _several_layouts(path):
    return [_dtensors(path, 3), _dtensors(path, 3, swap=True), _dtensors(path, 1)]


def test_dtensors_load_at_another_tensor_parallel_size(saved):
    path, expected = saved
    assert {state["master"].shape for state in expected["optimizer"].values()} == {s for s, _ in SPLITS.values()}
    for results in run_ranks(3, _several_layouts, path):
        assert all(same(result, expected) for result in results)


def test_export_joins_dtensors(saved, tmp_path):
    path, expected = saved
    assert command("export", path, tmp_path) == 0
    assert same(dict(torch.load(tmp_path / "model.pt")), expected["model"])
    assert same(torch.load(tmp_path / "optimizer.pt")["state"], expected["optimizer"])


def _parts(folder, how):
    """Two parts of a model with the same keys and shapes, each on world / 2 replicas."""
    rank, replicas, options, group = dist.get_rank(), dist.get_world_size() // 2, {}, {}
    part = rank % 2
    if how == "tp":
        zerorng.init(seed=0, tensor_parallel=2)
        group = {"tensor_parallel": "split"}
    elif how == "pp":  # with the replicas side by side, so that a rank's part depends on the world size
        part = zerorng.init(seed=0, mesh=init_device_mesh("cpu", (2, replicas), mesh_dim_names=("pp", "dp"))).pp_rank
    else:
        options["process_group"] = [dist.new_group(list(range(p, 2 * replicas, 2))) for p in (0, 1)][part]
    model = torch.nn.Linear(3, 3, bias=False)
    optimizer = zerorng.optim.SGD([{"params": model.parameters()} | group], lr=1, momentum=0.5, **options)
    if (folder / how).exists():
        load_noting(folder / how, model=model, optimizer=optimizer)
    else:
        torch.nn.init.constant_(model.weight, 10 * (part + 1))
        (model.weight.sum() * (part + 1)).backward()
        optimizer.step()
        zerorng.save(folder / how, model=model, optimizer=optimizer)
    momentum = optimizer.state_dict()["state"][0]["momentum_buffer"]
    return model.weight.unique().tolist() == [9 * (part + 1)] and momentum.unique().tolist() == [part + 1]


HOWS = ("no init", "tp", "pp")


def _all_parts(folder):
    return [_parts(folder, how) for how in HOWS]


@pytest.mark.filterwarnings("ignore:.*is loaded on")
def test_hand_split_weights_and_stages_go_to_their_own_ranks(tmp_path):
    assert run_ranks(2, _all_parts, tmp_path) == [[True] * 3] * 2
    assert run_ranks(4, _all_parts, tmp_path) == [[True] * 3] * 4
    model = torch.nn.Linear(3, 3, bias=False)
    optimizer = zerorng.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    for how in HOWS:
        between = "the ranks of a tensor group" if how == "tp" else "pipeline stages"
        assert f"model['weight'] differed between {between}" in refusal(zerorng.load, tmp_path / how, model=model)
        assert f"differed between {between}" in refusal(zerorng.load, tmp_path / how, optimizer=optimizer)
    assert command("export", tmp_path / "pp", tmp_path / "out", "--only", "model") == 0
    assert [torch.load(tmp_path / "out" / f"model.pp{p}.pt")["weight"][0, 0] for p in (0, 1)] == [9, 18]


def _interleaved(path):
    mesh, rank = zerorng.init(seed=0, tensor_parallel=2).mesh["tp"], dist.get_rank()

    def build(value):
        weight = DTensor.from_local(torch.full((4, 3), value), mesh, [_StridedShard(0, split_factor=2)])
        model = torch.nn.ParameterList([torch.nn.Parameter(weight)])
        return {"model": model, "optimizer": zerorng.optim.Adagrad(model.parameters(), initial_accumulator_value=value)}

    old = build(2.0)
    old["model"][0].detach().to_local().fill_(rank)
    zerorng.save(path, **old)
    zerorng.load(path, **(new := build(7.0)))
    sums = new["optimizer"].state_dict()["state"][0]["sum"]
    return new["model"][0].to_local().unique().tolist(), sums.to_local().unique().tolist()


def test_dtensors_whose_parts_are_not_blocks_count_as_split_by_hand(tmp_path):
    assert run_ranks(2, _interleaved, tmp_path) == [([0], [2]), ([1], [2])]
    whole = torch.nn.ParameterList([torch.zeros(8, 3)])
    assert "the ranks of a tensor group" in refusal(zerorng.load, tmp_path, model=whole)


def _unannounced(path):
    model = torch.nn.Linear(3, 3)
    torch.nn.init.constant_(model.weight, dist.get_rank())
    zerorng.save(path, model=model)
    torch.nn.init.constant_(model.weight, 7)
    zerorng.load(path, model=model)
    return model.weight.unique().tolist()


def test_weights_that_differ_with_no_init_and_no_optimizer_are_kept_apart(tmp_path):
    assert run_ranks(2, _unannounced, tmp_path) == [[0], [1]]
    assert "differed between replicas" in refusal(zerorng.load, tmp_path, model=torch.nn.Linear(3, 3))
