"""The masks follow zerorng's streams."""

import itertools

import pytest
import scipy.stats
import torch
from torch.utils.checkpoint import checkpoint

import zerorng
from tests.ranks import run_ranks

NUMEL = 1 << 16


def mask():
    return (zerorng.nn.dropout(torch.ones(NUMEL), 0.5) != 0).numpy().tobytes()


def masks_by_stream():
    zerorng.init(5, tensor_parallel=2, device="cpu")
    optimizer = zerorng.optim.SGD([torch.zeros(3, requires_grad=True)], lr=0.1)
    found = {"dropout": mask(), "dropout, again": mask()}
    for name in ("tensor", "shared", "expert"):
        with zerorng.rng.fork(name):
            found[name] = mask()
    optimizer.step()
    return found | {"dropout, next step": mask()}


def test_ranks_share_masks_as_their_streams_say_and_all_others_are_independent():
    by_rank = run_ranks(4, masks_by_stream)
    for name in by_rank[0]:
        masks = [found[name] for found in by_rank]
        expected = [0, 0, 2, 2] if name.startswith("dropout") else [0, 0, 0, 0] if name == "shared" else [0, 1, 2, 3]
        assert [masks.index(one) for one in masks] == expected, name
    distinct = sorted({one for found in by_rank for one in found.values()})
    assert len(distinct) == 3 * 2 + 1 + 2 * 4
    pairs = list(itertools.combinations([torch.frombuffer(bytearray(one), dtype=torch.bool) for one in distinct], 2))
    for first, second in pairs:
        assert scipy.stats.binomtest(int((first == second).sum()), NUMEL).pvalue > 1e-3 / len(pairs)


def checkpointed_forks(reentrant):
    def forked(x):
        with zerorng.rng.fork("tensor"):
            x = zerorng.nn.dropout(x, 0.5)
        return zerorng.nn.dropout(x, 0.5)

    zerorng.init(5, device="cpu")
    x = torch.ones(1000, requires_grad=True)
    y = checkpoint(forked, checkpoint(forked, x, use_reentrant=reentrant), use_reentrant=reentrant)
    y.sum().backward()
    return x.grad.tolist(), y.tolist()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_replays_a_forked_mask(reentrant):
    ((gradient, output),) = run_ranks(1, checkpointed_forks, reentrant)
    assert gradient == output
    assert 40 < output.count(16.0) < 90  # one in 16 passes four distinct masks
