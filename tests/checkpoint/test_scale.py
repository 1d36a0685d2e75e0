"""What a checkpoint costs as the ranks grow in number, and the ids that keep their tensors apart."""

import itertools
import json
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zerorng
from tests.checkpoint.support import same, snapshot, watching_bytes
from tests.ranks import on_ranks, run_ranks
from zerorng._checkpoint import content, datafile
from zerorng._checkpoint.stripes import Run, runs_between, stripes_of
from zerorng._checkpoint.writer import deal, tensor_table
from zerorng._plan.partition import assign

LAYER = [4096 * 4096] * 2 + [1024 * 4096] * 2 + [14336 * 4096] * 3 + [4096] * 2
LLAMA_8B = [128256 * 4096] * 2 + LAYER * 32 + [4096]


def _table_bytes(ranks):
    """Of the bf16 weights and one moment of each, from their shapes alone."""
    reports = {rank: {"runs": [], "tensors": {}} for rank in range(ranks)}
    shares = deal([{f"weight {index}": [numel, 2] for index, numel in enumerate(LLAMA_8B)}] * ranks, [0] * ranks)
    for index, partition in enumerate(assign([(numel, 0) for numel in LLAMA_8B], ranks, whole_tensors=False)):
        cuts = itertools.pairwise([0, *partition.lengths().cumsum().tolist()])
        shares[f"moment {index}"] = [(rank, start, stop) for rank, (start, stop) in enumerate(cuts) if stop > start]
    for key, runs in shares.items():
        reports[runs[0][0]]["tensors"][key] = {"dtype": "float32", "shape": [runs[-1][2]]}
        for rank, start, stop in runs:
            reports[rank]["runs"].append([key, start, stop])
    return len(json.dumps(tensor_table(reports), separators=(",", ":")))


def test_the_table_of_tensors_is_as_small_on_a_thousand_ranks_as_on_eight():
    few = _table_bytes(8)
    assert few < 70_000 and _table_bytes(1024) < 1.1 * few and _table_bytes(1000) < 1.3 * few


def _save_with_tensors_of_its_own(path, layers):
    """Each rank has its own buffers and its own expert, and shares the rest. It returns the annexes that it read."""
    zerorng.init(1, device="cpu")
    model = torch.nn.Sequential(*[torch.nn.BatchNorm1d(512) for _ in range(layers)])
    expert = torch.nn.ParameterList([torch.randn(5) + dist.get_rank() for _ in range(layers)])
    alone = [dist.new_group([rank]) for rank in range(dist.get_world_size())][dist.get_rank()]
    run = {"model": model, "optimizer": zerorng.optim.AdamW(model.parameters(), model=[]), "expert": expert}
    run["expert_optimizer"] = zerorng.optim.AdamW(expert.parameters(), process_group=alone)

    def step():
        (model(torch.randn(4, 512)).sin().sum() + sum(weight.square().sum() for weight in expert)).backward()
        for name in ("optimizer", "expert_optimizer"):
            run[name].step(), run[name].zero_grad()

    step()
    saved = snapshot(run)
    zerorng.save(path, **run)
    step()
    with mock.patch.object(datafile.manifest, "parse_annex", wraps=datafile.manifest.parse_annex) as parse:
        zerorng.load(path, **run)
    assert same(snapshot(run), saved)
    return parse.call_count


def test_a_rank_adds_a_few_bytes_to_the_manifest_however_many_tensors_are_its_own(tmp_path):
    for size in (2, 4):
        assert run_ranks(size, _save_with_tensors_of_its_own, tmp_path / str(size), 40) == [0] + [1] * (size - 1)
    two, four = ((tmp_path / str(size) / "manifest.json").stat().st_size for size in (2, 4))
    assert four - two < 2 * 300


def test_stripes_give_back_any_runs():
    chance = random.Random(0)
    for _ in range(300):
        cuts = list(itertools.accumulate(chance.choices([1, 2], k=chance.randint(1, 9)), initial=0))
        runs = [Run(chance.randrange(3), start, stop) for start, stop in itertools.pairwise(cuts)]
        start, stop = sorted(chance.sample(range(cuts[-1] + 1), 2))
        expected = [run for run in runs if run.start < stop and run.stop > start]
        assert list(runs_between(stripes_of(runs), start, stop)) == expected


@on_ranks(4)
def test_a_background_save_copies_only_this_ranks_share(tmp_path):
    zerorng.init(1, device="cpu")
    model = torch.nn.Sequential(*[torch.nn.Linear(257, 257) for _ in range(16)])
    optimizer = zerorng.optim.AdamW(model.parameters())
    model(torch.ones(257)).sum().backward()
    optimizer.step()
    with watching_bytes() as seen:
        pending = zerorng.save_in_background(tmp_path, model=model, optimizer=optimizer)
    pending.wait()
    assert seen["copied"] == pytest.approx(3 * sum(param.nbytes for param in model.parameters()) / 4, rel=0.1)


def test_an_accelerators_sums_tell_apart_what_plain_sums_would_not(monkeypatch):
    monkeypatch.setattr(content, "_BATCH_BYTES", 1 << 17)
    noise, eye = torch.randn(100_000, dtype=torch.float64, generator=torch.Generator().manual_seed(0)), torch.eye(300)
    tensors = [noise, -noise, noise.roll(1), noise.roll(content._ROW_WORDS // 2), eye, eye.flip(0), eye * 0, -(eye * 0)]
    for place in (0, 8191, 8192, 16_384, 99_999):
        for bit in (0, 31, 32, 62):
            tensors.append(noise.clone())
            tensors[-1].view(torch.int64)[place] ^= 1 << bit
    sums = [tuple(content.ContentIds().sums(tensor.flatten()).tolist()) for tensor in tensors]
    assert len(set(sums)) == len(sums)
    odd = noise.view(torch.uint8)[1:]
    assert torch.equal(content.ContentIds().sums(odd), content.ContentIds().sums(odd.clone()))
