"""Steps that the device decides, against the same steps decided by the host: equal bits, reports and warnings."""

import math
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import zerorng
from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated
from tests.simulated.watch import counting
from tests.twins import digest, rank, world
from zerorng._ops import fast_paths, reference
from zerorng._ops.verdict import CLIP

SIZES = (300, 5, 131)
FLAWS = {0: (1, math.nan), 3: (2, math.inf), 4: (0, math.nan), 6: (1, -math.inf)}  # by step: a parameter, and a value


def build(paths, name="AdamW", dtype=torch.float32, **options):
    values = torch.Generator().manual_seed(0)
    params = nn.ParameterList(torch.randn(size, generator=values).to(DEVICE, dtype) for size in SIZES)
    with fast_paths.only(*paths):
        return params, getattr(zerorng.optim, name)(params.named_parameters(), lr=0.1, max_grad_norm=9.0, **options)


def backward(params, step, flaw=None, unused=None):
    """Only the last rank's gradient has the `flaw`."""
    values = torch.Generator().manual_seed(step * 100 + rank())
    grads = [torch.randn(param.shape, generator=values) * (0.1 if step % 3 == 2 else 1) for param in params]
    if flaw and rank() == world() - 1:
        grads[flaw[0]][-1] = flaw[1]
    used = [index for index in range(len(params)) if index != unused]
    sent = [grads[index].to(DEVICE, params[index].dtype, non_blocking=True) for index in used]
    torch.autograd.backward([params[index] for index in used], sent)


def state_of(optimizer):
    saved = optimizer.state_dict()
    states = {index: {key: digest([value]) for key, value in own.items()} for index, own in saved["state"].items()}
    return states, saved["param_groups"]


def report_of(optimizer):
    report = optimizer.last_step
    return repr(report.grad_norm), report.clipped, report.skipped, report.nonfinite_parameter


def train(paths, looks_at, mesh=None, unused_at=(), **options):
    """All that a program sees of nine steps, if it looks only after some."""
    zerorng.init(7, device=DEVICE, mesh=mesh)
    (params, optimizer), seen = build(paths, **options), []
    scheduler = zerorng.optim.WarmupCosineLR(optimizer, 2, 9)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(9):
            backward(params, step, FLAWS.get(step), unused=1 if step in unused_at else None)
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
            if step in looks_at:
                seen += [state_of(optimizer), report_of(optimizer), digest(params)]
        optimizer.close()
    return seen, report_of(optimizer), digest(params), [str(warning.message) for warning in caught]


@on_simulated(1, 2)
def test_skips_leave_the_hosts_bits_however_late_they_are_heard_of():
    for options in [
        {"looks_at": [8]},
        {"looks_at": [0, 4, 6], "dtype": torch.bfloat16},
        {"looks_at": [8], "unused_at": [1, 4, 5]},
        {"looks_at": [0, 8], "name": "SGD", "momentum": 0.9, "dampening": 0.5, "max_chunk_bytes": 400},
        {"looks_at": [4], "amsgrad": True},
        {"looks_at": [0, 4], "name": "NAdam"},
    ]:
        expected = train([], **options)
        assert len(expected[-1]) == (len(FLAWS) if rank() == 0 else 0), expected[-1]
        assert train(fast_paths.NAMES, **options) == expected, options


@on_simulated(2, 4)
def test_pipeline_stages_share_the_norm_and_the_skip_with_no_wait():
    options = {"looks_at": [3, 8], "mesh": init_device_mesh(DEVICE, (2, world() // 2), mesh_dim_names=("pp", "dp"))}
    assert train(fast_paths.NAMES, **options) == train([], **options)
    params, optimizer = build(fast_paths.NAMES)
    for step in range(3):
        backward(params, step)
        with counting() as counts:
            optimizer.step(), optimizer.zero_grad()
    assert not counts.host_waits


@on_simulated(2)
def test_a_skip_that_nobody_has_heard_of_is_missing_from_all_that_is_saved(tmp_path):
    zerorng.init(7, device=DEVICE)
    params, optimizer = build(fast_paths.NAMES)

    def step_and_skip():
        for step, flaw in enumerate([None, (0, math.nan)]):
            backward(params, step, flaw)
            optimizer.step(), optimizer.zero_grad()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Step .* has a non-finite gradient")
        step_and_skip()
        if rank() == 0:  # The other rank's thread answers, and must hear of the skip first.
            assert [own["step"] for own in optimizer.state_dict()["state"].values()] == [1] * 3
        step_and_skip()
        assert {float(own["step"]) for own in optimizer.state.values()} == {2}
        step_and_skip()
        zerorng.save(tmp_path, model=params, optimizer=optimizer)
        step_and_skip()
        zerorng.load(tmp_path, model=params, optimizer=optimizer)
        step_and_skip()
        assert [own["step"] for own in optimizer.state_dict()["state"].values()] == [4] * 3


@on_simulated(1, 2)
def test_all_ranks_raise_at_the_twentieth_skip_whenever_each_hears_of_the_others():
    zerorng.init(7, device=DEVICE)
    params, optimizer = build(fast_paths.NAMES, "SGD")
    with warnings.catch_warnings(), pytest.raises(zerorng.NonFiniteGradientError, match=r"Step 23 .* 20 skipped steps"):
        warnings.filterwarnings("ignore", "Step .* has a non-finite gradient")
        for step in range(30):
            backward(params, step, (0, math.inf) if step >= 3 else None)
            optimizer.step(), optimizer.zero_grad()
            assert rank() == 0 or optimizer.last_step.skipped == (step >= 3)
    assert step == 22


@on_simulated(1, 3)
def test_stock_clipping_gives_the_hosts_bits():
    def clip(paths, order, flaw):
        zerorng.init(7, device=DEVICE)
        params, optimizer = build(paths, "SGD")
        backward(params, 0, flaw)
        norm = nn.utils.clip_grad_norm_(params, 0.5, order)
        found = repr(norm.item()), digest([optimizer.full_grad(param).nan_to_num() for param in params])
        optimizer.close()
        return found

    for order in (2, 1, 3.5, math.inf):
        for flaw in (None, (1, -math.nan)):
            assert clip(fast_paths.NAMES, order, flaw) == clip([], order, flaw), (order, flaw)


@on_simulated(1)
def test_a_factor_that_changes_between_gradients_is_read_each_time():
    zerorng.init(7, device=DEVICE)
    params, optimizer = build(fast_paths.NAMES, "SGD")
    sum(param.sum() for param in params).backward()
    factor = torch.ones((), device=DEVICE)
    for param in params:
        factor.data.mul_(2)
        param.grad.mul_(factor)
    assert [optimizer.full_grad(param)[0].item() for param in params] == [2, 4, 8]


@on_simulated(1)
def test_the_host_checks_the_devices_verdict():
    zerorng.init(7, device=DEVICE)
    (params, optimizer), decide = build(fast_paths.NAMES, "SGD"), reference.decide
    backward(params, 0)
    with mock.patch.object(reference, "decide", lambda *args: (decide(*args), args[-1][CLIP].mul_(2))):
        optimizer.step()
    with pytest.raises(RuntimeError, match="ZERORNG_FAST_PATHS_OFF=device_norm"):
        _ = optimizer.last_step
