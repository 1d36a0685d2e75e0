import io
import math

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from zerorng.optim._schedules import NoamLR, WarmupConstantLR, WarmupCosineLR, WarmupLinearLR, WarmupStableDecayLR


def sgd(*rates):
    return torch.optim.SGD([{"params": [torch.zeros((), requires_grad=True)], "lr": lr} for lr in rates or [1.0]])


def rates(scheduler, steps, group=0):
    seen = []
    for _ in range(steps):
        seen.append(float(scheduler.optimizer.param_groups[group]["lr"]))
        scheduler.optimizer.step()
        scheduler.step()
    return seen


KNOWN = {
    "constant": (lambda o: WarmupConstantLR(o, 3), [0.25, 0.5, 0.75, 1, 1, 1]),
    "no warm-up": (lambda o: WarmupConstantLR(o, 0), [1, 1, 1, 1]),
    "linear": (lambda o: WarmupLinearLR(o, 1, 5, min_ratio=0.2), [0.5, 1, 0.8, 0.6, 0.4, 0.2, 0.2]),
    "cosine": (lambda o: WarmupCosineLR(o, 1, 4), [0.5, 1, 0.75, 0.25, 0, 0, 0]),
    "all warm-up": (lambda o: WarmupCosineLR(o, 3, 3, min_ratio=0.1), [0.25, 0.5, 0.75, 0.1]),
    "stable": (lambda o: WarmupStableDecayLR(o, 1, 5, decay_steps=2), [0.5, 1, 1, 1, 0.5, 0, 0]),
    "stable, sqrt": (
        lambda o: WarmupStableDecayLR(o, 0, 5, decay_steps=4, decay="sqrt"),
        [1, 1, 0.5, 1 - math.sqrt(0.5), 1 - math.sqrt(0.75), 0],
    ),
    "stable, no decay": (lambda o: WarmupStableDecayLR(o, 1, 3, decay_steps=0), [0.5, 1, 1, 0]),
    "noam": (lambda o: NoamLR(o, 2), [0.5, 1, math.sqrt(2 / 3), math.sqrt(2 / 4)]),
    "noam, original": (
        lambda o: NoamLR(o, 4, model_size=512),
        [512**-0.5 * min(n**-0.5, n * 4**-1.5) for n in range(1, 9)],
    ),
    "numpy arguments": (
        lambda o: WarmupLinearLR(o, np.int64(1), np.int32(3), min_ratio=np.float32(0.5)),
        [0.5, 1, 0.75, 0.5],
    ),
}
known = pytest.mark.parametrize(("build", "expected"), KNOWN.values(), ids=KNOWN)


@known
def test_each_group_follows_the_curve_from_its_own_peak(build, expected):
    assert rates(build(sgd(1.0, 0.01)), len(expected)) == pytest.approx(expected)
    assert rates(build(sgd(1.0, 0.01)), len(expected), group=1) == pytest.approx([0.01 * x for x in expected])


@known
def test_a_tensor_rate_is_updated_in_place(build, expected):
    lr = torch.tensor(1.0)
    optimizer = sgd(lr)
    assert rates(build(optimizer), len(expected)) == pytest.approx(expected)
    assert optimizer.param_groups[0]["lr"] is lr


@known
def test_resuming_from_a_weights_only_file_continues_exactly(build, expected):
    first, file = build(sgd()), io.BytesIO()
    rates(first, 2)
    torch.save([first.optimizer.state_dict(), first.state_dict()], file)
    file.seek(0)
    optimizer_state, scheduler_state = torch.load(file, weights_only=True)
    second = build(sgd())
    second.optimizer.load_state_dict(optimizer_state)
    second.load_state_dict(scheduler_state)
    assert rates(second, len(expected)) == rates(first, len(expected))


def test_last_epoch_starts_in_the_middle():
    optimizer = sgd()
    optimizer.param_groups[0]["initial_lr"] = 1.0
    assert rates(WarmupLinearLR(optimizer, 0, 4, last_epoch=1), 3) == pytest.approx([0.5, 0.25, 0])


def test_cosine_equals_torchs_own_pieces_in_sequence():
    optimizer = sgd(1e-3)
    pieces = [lr_scheduler.LinearLR(optimizer, 1 / 11, 1, 10), lr_scheduler.CosineAnnealingLR(optimizer, 90, 1e-4)]
    expected = rates(lr_scheduler.SequentialLR(optimizer, pieces, [10]), 101)
    assert rates(WarmupCosineLR(sgd(1e-3), 10, 100, min_ratio=0.1), 101) == pytest.approx(expected)


def test_they_can_be_pieces_of_a_sequence():
    optimizer = sgd()
    pieces = [WarmupConstantLR(optimizer, 1), NoamLR(optimizer, 2), WarmupLinearLR(optimizer, 0, 2)]
    sequence = lr_scheduler.SequentialLR(optimizer, pieces, [3, 5])
    assert rates(sequence, 8) == pytest.approx([0.5, 1, 1, 0.5, 1, 1, 0.5, 0])


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda o: WarmupConstantLR(o, -1), ValueError, "warmup_steps=-1"),
        (lambda o: WarmupConstantLR(o, 0.1), TypeError, "warmup_steps=0.1"),
        (lambda o: WarmupConstantLR(o, True), TypeError, "warmup_steps=True"),
        (lambda o: WarmupConstantLR(o, 1, last_epoch=-2), ValueError, "last_epoch=-2"),
        (lambda o: WarmupCosineLR(o, 100, 10), ValueError, "warmup_steps=100 exceeds total_steps=10"),
        (lambda o: WarmupCosineLR(o, 0, 0), ValueError, "total_steps=0"),
        (lambda o: WarmupLinearLR(o, 1, 10, min_ratio=1.5), ValueError, "min_ratio=1.5"),
        (lambda o: WarmupLinearLR(o, 1, 10, min_ratio=math.nan), ValueError, "min_ratio=nan"),
        (lambda o: WarmupLinearLR(o, 1, 10, min_ratio="0.1"), TypeError, "min_ratio='0.1'"),
        (lambda o: WarmupStableDecayLR(o, 4, 10, decay_steps=7), ValueError, "at most 6 steps"),
        (lambda o: WarmupStableDecayLR(o, 4, 10, decay_steps=None), TypeError, "decay_steps=None"),
        (lambda o: WarmupStableDecayLR(o, 4, 10, decay_steps=2, decay="exp"), ValueError, "'linear', 'cosine'"),
        (lambda o: NoamLR(o, 0), ValueError, "warmup_steps=0"),
        (lambda o: NoamLR(o, 4, model_size=0), ValueError, "model_size=0"),
    ],
)
def test_bad_arguments_are_refused_before_the_optimizer_changes(build, error, message):
    optimizer = sgd()
    before = optimizer.state_dict()
    with pytest.raises(error, match=message):
        build(optimizer)
    assert optimizer.state_dict() == before
