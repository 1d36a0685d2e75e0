"""What a step costs on an accelerator, pinned at today's counts. Lower a count when the code gets better."""

import pytest
from torch import nn

import zerorng
from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated
from tests.simulated.pair import inputs_for
from tests.simulated.watch import counting
from tests.twins import world

WIDTH, LAYERS = 64, 10  # 20 parameters


def build(width=WIDTH, **options):
    zerorng.init(7, device=DEVICE)
    model = nn.Sequential(*[nn.Linear(width, width) for _ in range(LAYERS)]).to(DEVICE)
    return model, zerorng.optim.AdamW(model.parameters(), **options)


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


def for_a_read():
    """The host reads a sum of squares. With peers it first polls an event, so that a dead one can't hang the read."""
    return 1 if world() == 1 else 2


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
@on_simulated(1, 2)
def test_a_step_waits_only_to_read_the_norm(max_grad_norm):
    model, optimizer = build(max_grad_norm=max_grad_norm)
    counts = steady(backward=lambda: loss_of(model).backward(), step=optimizer.step, clear=optimizer.zero_grad)
    assert_host_waits(counts, backward=0, step=for_a_read(), clear=0)
    expected = [{}, {}, {}] if world() == 1 else [{"reduce_scatter": 1}, {"all_gather": 1}, {}]
    assert [each.collectives for each in counts.values()] == expected
    assert not counts["clear"].launches


@on_simulated(1, 2)
def test_stock_clipping_waits_twice_for_each_parameter():
    model, optimizer = build()
    counts = steady(
        backward=lambda: loss_of(model).backward(),
        clip=lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
        step=lambda: (optimizer.step(), optimizer.zero_grad()),
    )
    # Each norm goes to the device by a blocking copy, and the factor is read back for each gradient.
    assert_host_waits(counts, backward=0, clip=for_a_read() + 2 * 2 * LAYERS, step=for_a_read())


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
    # Once the records have been read the queue is empty, so the step has no event to poll.
    assert_host_waits(counts, loop=4 // world() * records, step=1 if records else for_a_read())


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
    assert_host_waits(counts, backward=0, step=for_a_read())
