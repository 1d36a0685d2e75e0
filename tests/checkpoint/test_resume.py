"""Resuming gives the bits of a run that never stopped, at any number of replicas."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open

import zerorng
from tests.checkpoint.support import build, data_files, load_noting, refusal, same, snapshot, train
from tests.ranks import run_ranks
from tests.twins import with_lazy_state
from zerorng._checkpoint import datafile
from zerorng.rng._hooks import local_state

CASES = {
    "fp32": {},
    "bf16": {"dtype": torch.bfloat16},
    "whole tensors": {"optimizer_class": "Adafactor"},
    "scalar state": {"optimizer_class": "NAdam", "dtype": torch.float64},
}


def _unbroken(folder):
    results = {}
    for case, options in CASES.items():
        run = build(**options)
        train(run, 3)
        before = snapshot(run), local_state()
        zerorng.save(folder / case / "step-3", **run, step=3)
        assert same((snapshot(run), local_state()), before)
        train(run, 3)
        results[case] = before[0], snapshot(run)
    return results


def _resumed(folder, options):
    results = {}
    for case in CASES:
        run = build(seed=99, **CASES[case], **options)
        values, notices = load_noting(zerorng.latest_checkpoint(folder / case), **run)
        middle = snapshot(run)
        train(run, 3)
        results[case] = values, notices, (middle, snapshot(run))
    return results


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return folder, run_ranks(2, _unbroken, folder)[0]


@pytest.mark.parametrize(
    ("size", "options"), [(1, {}), (2, {}), (3, {"max_chunk_bytes": 30_000, "transport": "process_group"})]
)
def test_a_resume_at_any_size_ends_on_the_same_bits(saved, size, options):
    folder, expected = saved
    assert "master" in expected["bf16"][0]["optimizer"]["state"][0]
    for rank, results in enumerate(run_ranks(size, _resumed, folder, options)):
        for case, (values, notices, states) in results.items():
            assert values == {"step": 3}
            assert same(states, expected[case]), case
            told = ["replaces the seed=99", *["derived afresh"] * (size != 2)] if rank == 0 else []
            assert all(words in notice for words, notice in zip(told, notices, strict=True))


def test_the_files_are_safetensors_and_hold_everything_once(saved):
    folder, expected = saved
    numel = sum(tensor.numel() for tensor in expected["fp32"][0]["model"].values())
    floats = []
    for file in data_files(folder / "fp32" / "step-3"):
        with safe_open(file, "pt") as opened:
            tensors = map(opened.get_tensor, opened.keys())
            floats.append(sum(tensor.numel() for tensor in tensors if tensor.dtype == torch.float32))
    assert sum(floats) == 3 * numel + 1  # the weights, two moments, and a step count that all parameters share
    assert max(floats) < 0.7 * sum(floats)


def test_a_plain_optimizer_loads_a_sharded_one_and_the_reverse(saved, tmp_path):
    folder, expected = saved
    run = build()
    plain = torch.optim.AdamW(run["model"].parameters())
    zerorng.load_without_rng(folder / "fp32" / "step-3", optimizer=plain)
    assert same(plain.state_dict()["state"], expected["fp32"][0]["optimizer"]["state"])
    zerorng.save(tmp_path, optimizer=plain)
    zerorng.load(tmp_path, optimizer=run["optimizer"])
    assert same(run["optimizer"].state_dict()["state"], plain.state_dict()["state"])


@pytest.mark.parametrize("order", [("model", "optimizer"), ("optimizer", "model")])
def test_masters_keep_their_low_bits_in_either_order(saved, order):
    folder, expected = saved
    run = build(torch.bfloat16)
    for name in order:
        zerorng.load_without_rng(folder / "bf16" / "step-3", **{name: run[name]})
    run["optimizer"].param_groups[0]["lr"] = 0.0
    train(run, 1)
    master = run["optimizer"].state_dict()["state"][0]["master"]
    assert same(master, expected["bf16"][0]["optimizer"]["state"][0]["master"])
    assert not torch.equal(master, master.bfloat16().float())


def test_weights_loaded_alone_win_over_stale_masters(saved):
    folder, expected = saved
    run = build(torch.bfloat16, seed=8)
    train(run, 1)
    zerorng.load_without_rng(folder / "bf16" / "step-3", model=run["model"])
    run["optimizer"].param_groups[0]["lr"] = 0.0
    train(run, 1)
    assert same(run["model"].state_dict(), expected["bf16"][0]["model"])


def _changing_run(library, name, options, path, stop, resume_at=0):
    """Parameters that are empty, 0-dim, unused, thawed, added and frozen along the way. Returns weights and steps."""
    torch.manual_seed(0)
    shapes = {"scalar": (), "empty": (0, 3), "body": (37, 241), "head": (5,), "thawed": (7,), "added": (3,)}
    model = torch.nn.ParameterDict({key: torch.randn(shape) for key, shape in shapes.items()})
    slopes = {key: torch.randint(-8, 9, (7, *shape)) for key, shape in shapes.items()}  # Their mean is exact.
    model["thawed"].requires_grad_(False)
    optimizer = getattr(library, name)([model[key] for key in shapes if key != "added"], lr=0.1, **options)
    with_lazy_state(optimizer)
    for step in range(stop + 1):
        if step == 2:
            model["thawed"].requires_grad_(True)
        if step == 3:
            optimizer.add_param_group({"params": [model["added"]], "lr": 0.05})
        if step == 4:
            model["scalar"].requires_grad_(False)
        if path and step == resume_at and path.exists():
            zerorng.load(path, model=model, optimizer=optimizer)
        if resume_at <= step < stop:
            used = [key for key in shapes if (key != "head" or step >= 5) and (key != "added" or step >= 3)]
            sum((model[key] * slopes[key][step]).sum() for key in used).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1e6)
            optimizer.step()
            optimizer.zero_grad()
    if path and not path.exists():
        zerorng.save(path, model=model, optimizer=optimizer)
    steps = {index: float(state.get("step", -1)) for index, state in optimizer.state_dict()["state"].items()}
    return copy.deepcopy(dict(model.state_dict())), steps


CHANGING = [("AdamW", {"weight_decay": 0.1}, stop) for stop in (0, 3, 5)] + [("SGD", {}, 3), ("Adagrad", {}, 0)]


def _changing_runs(folder, resume):
    results = []
    for name, options, at in CHANGING:
        dist.barrier()
        stop, resume_at = (7, at) if resume else (at, 0)
        results.append(_changing_run(zerorng.optim, name, options, folder / f"{name}-{at}", stop, resume_at))
    return results


def test_lazy_state_empty_shards_and_changing_trainability_resume_as_plain_torch(tmp_path):
    run_ranks(3, _changing_runs, tmp_path, False)
    first, second = run_ranks(2, _changing_runs, tmp_path, True)
    assert same(first, second)
    for (name, options, _), (weights, steps) in zip(CHANGING, first, strict=True):
        expected, expected_steps = _changing_run(torch.optim, name, options, None, 7)
        torch.testing.assert_close(weights, expected)
        assert steps == expected_steps
        assert same(weights, _changing_run(zerorng.optim, name, options, None, 7)[0])
    assert first[0][1] == {0: 4, 1: 7, 2: 7, 3: 2, 4: 5, 5: 4}


def _draws():
    with zerorng.rng.fork("tensor"):
        forked = torch.rand(2).tolist()
    return random.random(), np.random.rand(), torch.rand(2).tolist(), forked


def _generators(path, tensor_parallel, seed):
    layout = zerorng.init(seed, tensor_parallel=tensor_parallel)
    optimizer = zerorng.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1)
    at_start = _draws()
    if path.exists():
        load_noting(path)
        draws = _draws()
        load_noting(path)
        assert _draws() == draws
        return at_start, draws, zerorng.rng.seed_for("x")
    optimizer.step()
    for _ in range(layout.rank):
        _draws()
    zerorng.save(path)
    return at_start, _draws(), zerorng.rng.seed_for("x")


def test_every_generator_continues_at_the_same_layout_and_is_derived_at_another(tmp_path):
    path = tmp_path / "checkpoint"
    saved = run_ranks(4, _generators, path, 2, None)
    assert [result[1:] for result in run_ranks(4, _generators, path, 2, 1)] == [result[1:] for result in saved]
    resharded = run_ranks(3, _generators, path, 1, 1)
    assert {result[2] for result in resharded} == {saved[0][2]}
    for kind in range(4):
        draws = [repr(result[1][kind]) for result in resharded]
        assert len(set(draws)) == 3
        assert not set(draws) & {repr(result[0][kind]) for result in saved}


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 18

    def __getitem__(self, index):
        return torch.full((131,), index / 18) + torch.randn(131) * random.random() + np.random.rand()


@pytest.mark.parametrize("at", [2, 3], ids=["mid-epoch", "at the end of an epoch"])
@pytest.mark.filterwarnings("ignore:.*replaces the seed=1")
def test_shuffled_noisy_data_resumes_exactly(tmp_path, at):
    def go(run, start, stop):
        sampler = zerorng.data.MicrobatchSampler(18, 3, 2, start_step=start, stop_step=stop)
        for number, indices in enumerate(sampler):
            run["model"](torch.stack([Noisy()[index] for index in indices])).square().mean().backward()
            if number % 2:
                for act in (run["optimizer"].step, run["optimizer"].zero_grad, run["scheduler"].step):
                    act()
        return snapshot(run)

    expected, run = go(build(), 0, 6), build()
    go(run, 0, at)
    zerorng.save(tmp_path, **run, step=at)
    run = build(seed=1)
    assert same(go(run, zerorng.load(tmp_path, **run)["step"], 6), expected)


class Position:
    def __init__(self, at):
        self.at = at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def _differing(path):
    layout = zerorng.init(seed=0, device="cpu")
    rank = layout.rank
    model, loader = torch.nn.BatchNorm1d(3), Position(None)
    if not path.exists():
        model(torch.randn(4, 3) + rank)
        zerorng.save(path, model=model, loader=Position(10 + rank), loss=float(rank))
        return model.running_mean
    if layout.world_size == 2:
        return load_noting(path, model=model, loader=loader), model.running_mean, loader.at
    message = refusal(zerorng.load, path, model=model, loader=loader)
    assert not model.running_mean.any()
    return load_noting(path, model=model), model.running_mean, message


def test_what_differs_between_replicas_is_kept_by_rank_and_never_dealt_out_silently(tmp_path):
    path = tmp_path / "checkpoint"
    means = run_ranks(2, _differing, path)
    assert not torch.equal(*means)
    for rank, result in enumerate(run_ranks(2, _differing, path)):
        assert same(result, (({"loss": float(rank)}, []), means[rank], 10 + rank))
    (values, notices), mean, message = _differing(path)
    assert values == {"loss": 0.0}
    assert same(mean, means[0])
    assert "running_mean" in notices[0]
    assert "loss differed between replicas" in notices[1]
    assert "loader differed between replicas" in message


def _bytes_read(path):
    zerorng.init(seed=0)
    param = torch.nn.Parameter(torch.randn(3_000_017))
    optimizer = zerorng.optim.SGD([param], lr=0.1, momentum=0.9)
    if not path.exists():
        param.square().sum().backward()
        optimizer.step()
        zerorng.save(path, optimizer=optimizer, model=torch.nn.ParameterList([param]))
        return optimizer.state_dict()["state"]
    sizes, read_into = [], datafile.Reader._read_into
    datafile.Reader._read_into = lambda self, out, offset: (sizes.append(len(out)), read_into(self, out, offset))
    load_noting(path, optimizer=optimizer)
    return sum(sizes), optimizer.state_dict()["state"]


def test_a_rank_reads_little_more_than_its_slices(tmp_path):
    expected = run_ranks(2, _bytes_read, tmp_path / "checkpoint")[0]
    for size, state in run_ranks(3, _bytes_read, tmp_path / "checkpoint"):
        assert 3_900_000 < size < 4_100_000 + 2 * datafile.BLOCK_BYTES
        assert same(state, expected)
