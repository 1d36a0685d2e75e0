"""What a step costs on an accelerator, pinned at today's counts. Lower a count when the code gets better."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import zerorng
from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated
from tests.simulated.pair import inputs_for
from tests.simulated.watch import counting
from tests.twins import world
from zerorng._ops import fast_paths
from zerorng.comm._transports import process_group

WIDTH, LAYERS = 64, 10  # 20 parameters


def build(width=WIDTH, name="AdamW", **options):
    zerorng.init(7, device=DEVICE)
    model = nn.Sequential(*[nn.Linear(width, width) for _ in range(LAYERS)]).to(DEVICE)
    return model, getattr(zerorng.optim, name)(model.parameters(), **options)


def loss_of(model):
    return model(inputs_for(model, shape=(2, model[0].in_features))).sum()


def steady(**phases):
    """Each phase's counts in the third step, when the order of chunks has been learned."""
    for _ in range(3):
        counts = {}
        for name, phase in phases.items():
            with counting() as counts[name]:
                phase()
    return counts


def assert_host_waits(counts, **expected):
    waits = {name: each.host_waits for name, each in counts.items()}
    assert {name: each.total() for name, each in waits.items()} == expected, waits


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
@on_simulated(1, 2)
def test_a_step_never_waits(max_grad_norm):
    model, optimizer = build(max_grad_norm=max_grad_norm)
    counts = steady(backward=lambda: loss_of(model).backward(), step=optimizer.step, clear=optimizer.zero_grad)
    assert_host_waits(counts, backward=0, step=0, clear=0)
    expected = [{}, {}, {}] if world() == 1 else [{"reduce_scatter": 1}, {"all_reduce": 1, "all_gather": 1}, {}]
    assert [each.collectives for each in counts.values()] == expected
    assert not counts["clear"].launches
    with counting() as read:
        assert optimizer.last_step.clipped == (max_grad_norm is not None)
    assert 1 <= read.host_waits.total() <= 2  # One for each step since the first, which made the state.


@on_simulated(2)
def test_a_step_that_the_host_must_decide_waits_once():
    for name, options in [("AdamW", {"nonfinite": "raise"}), ("AdamW", {"amsgrad": True}), ("NAdam", {})]:
        model, optimizer = build(name=name, max_grad_norm=1.0, **options)
        counts = steady(
            backward=lambda model=model: loss_of(model).backward(), step=optimizer.step, clear=optimizer.zero_grad
        )
        assert_host_waits(counts, backward=0, step=1, clear=0)
        optimizer.close()


@on_simulated(1)
def test_a_step_waits_for_earlier_ones_only_when_it_is_far_ahead_or_other_parameters_have_gradients():
    model, optimizer = build(max_grad_norm=1.0)

    def waits(part):
        loss_of(part).backward()
        with counting() as counts:
            optimizer.step(), optimizer.zero_grad()
        return counts.host_waits.total()

    assert [waits(model) for _ in range(22)] == [1] + [0] * 19 + [1, 1]
    assert optimizer.last_step.clipped and [waits(model[:2]), waits(model[:2]), waits(model)] == [0, 0, 2]


@on_simulated(1, 2)
def test_stock_clipping_waits_once():
    model, optimizer = build()
    for options in [{}, {"foreach": True}, {"norm_type": 1}, {"norm_type": "inf"}]:
        counts = steady(
            backward=lambda: loss_of(model).backward(),
            clip=partial(nn.utils.clip_grad_norm_, list(model.parameters()), 0.1, **options),
            step=lambda: (optimizer.step(), optimizer.zero_grad()),
        )
        assert_host_waits(counts, backward=0, clip=1, step=0)  # The factor is read, to be compared with the peers'.


@pytest.mark.parametrize("records", [False, True])
@on_simulated(1, 2)
def test_a_microbatches_loop_waits_once_for_each_recorded_tensor(records):
    model, optimizer = build()

    def run_loop():
        loop = zerorng.microbatches(4)
        for _ in loop:
            (loss := loss_of(model)).backward()
            if records:
                loop.record(loss=loss)

    counts = steady(loop=run_loop, step=lambda: (optimizer.step(), optimizer.zero_grad()))
    # With peers it first polls an event, so that a dead one can't hang the reads.
    assert_host_waits(counts, loop=(4 // world() + (world() > 1)) * records, step=0)


@on_simulated(4)
def test_a_rank_holds_the_weights_and_its_share_of_the_rest():
    chunk_bytes = 2**15
    model, optimizer = build(width=128, max_chunk_bytes=chunk_bytes)
    counts = steady(backward=lambda: loss_of(model).backward(), step=lambda: (optimizer.step(), optimizer.zero_grad()))
    weight_bytes = sum(param.nbytes for param in model.parameters())
    sharded = weight_bytes * (1 + 3 / world())  # the gradient and two moments
    buffers = 4 * 2 * chunk_bytes  # Four chunks are in flight, each with an inbox and an outbox.
    assert sharded <= counts["step"].live_bytes <= 1.02 * sharded + buffers
    assert counts["backward"].peak_bytes - counts["step"].live_bytes < weight_bytes / 2, "gradients must be freed early"
    assert counts["backward"].collectives.total() > 10
    assert_host_waits(counts, backward=0, step=0)


def stall_behind_a_large_gradient(paths, passes):
    """How many of the head's 32 chunks each later layer's backward waits for, and how many heads' bytes are held."""
    zerorng.init(7, device=DEVICE)
    layers = [nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(24)]
    model = nn.Sequential(*layers, nn.Linear(WIDTH, 16 * WIDTH, bias=False)).to(DEVICE)
    head_bytes, works, events = model[-1].weight.nbytes, [], []
    with fast_paths.only(*paths):
        optimizer = zerorng.optim.SGD(model.parameters(), max_chunk_bytes=head_bytes // 32)
    for layer in layers:
        layer.weight.register_hook(lambda _: events.append(torch.accelerator.current_stream().record_event()))

    def spy(*args, start=process_group.reduce_scatter_single):
        works.append(start(*args))
        return works[-1]

    with mock.patch.object(process_group, "reduce_scatter_single", spy):
        for _ in range(passes):
            torch.accelerator.synchronize(), works.clear(), events.clear()
            with counting() as counts:
                loss_of(model).backward()
    awaited = []
    for event in events:
        event.synchronize()  # Now the host knows of just those collectives that had to come before it.
        awaited.append(sum(work.is_completed() for work in works[:32]))
    optimizer.close()
    return awaited, (counts.peak_bytes - counts.live_bytes) / head_bytes


@on_simulated(2)
def test_backward_goes_on_past_a_very_large_gradient_until_as_much_again_is_waiting():
    assert stall_behind_a_large_gradient([], passes=2)[0][0] == 28
    for passes in (1, 2):  # A second pass's gradients may be their makers' still, and are copied.
        awaited, held = stall_behind_a_large_gradient(fast_paths.NAMES, passes)
        assert awaited[:17] == [0] * 17 and min(awaited[17:]) >= 28  # 16 layers are as large as the head.
        assert held < 2.25
