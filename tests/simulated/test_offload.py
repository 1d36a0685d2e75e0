"""`offload=True` on the simulated device: no bit changes, nothing races, and the device holds little but weights."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn

import zerorng
from tests.simulated import device
from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated
from tests.simulated.pair import loss_of, on_stream
from tests.simulated.watch import counting
from tests.twins import digest, rank, world
from zerorng import _ops
from zerorng._ops import reference

CHUNK_BYTES = 8192


@contextlib.contextmanager
def watching_the_host():
    """Tell the device what the CPU's kernel reads and writes, so that it can see a race with a copy."""
    apply = _ops.Update.apply

    def watched(update, pieces):
        for index in pieces[:, 0].tolist():
            device.native.host_uses(update.tables.params[index]._cdata, True)
            device.native.host_uses(update.tables.grads[index]._cdata, False)
        apply(update, pieces)

    with mock.patch.object(_ops.Update, "apply", watched):
        yield


def build(name="AdamW", dtype=torch.bfloat16, **options):
    reference._sqrt = lambda values: values.double().sqrt().to(values)  # Correctly rounded, as on a GPU.
    zerorng.init(7, device=DEVICE)
    model = nn.Sequential(nn.Linear(7, 601), nn.Tanh(), nn.Linear(601, 23), nn.Tanh(), nn.Linear(23, 3))
    model[4].weight.data = model[4].weight.data.t().contiguous().t()
    model.to(DEVICE, dtype)
    options = {"lr": 0.01, "max_chunk_bytes": CHUNK_BYTES, "timeout": 60, "model": model} | options
    return model, getattr(zerorng.optim, name)(model.parameters(), **options)


def all_of(model, optimizer):
    states = optimizer.state_dict()["state"]
    return digest([*model.parameters(), *(own[key] for _, own in sorted(states.items()) for key in sorted(own))])


def plain_steps(model, optimizer, steps=range(3)):
    for step in steps:
        for index in zerorng.microbatches(3, per_exchange=1 + step % 2):
            loss_of(model, step, index).backward()
        optimizer.step(), optimizer.zero_grad()


def with_a_scaler_and_a_schedule(model, optimizer):
    scaler = torch.amp.GradScaler(DEVICE, init_scale=64.0)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5)
    for step in range(3):
        scaler.scale(loss_of(model, step, rank()) * (torch.inf if step == 1 else 1)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        scaler.step(optimizer), scaler.update(), scheduler.step(), optimizer.zero_grad()
    assert scaler.get_scale() == 32


def with_edits_and_reads(model, optimizer):
    seen, weight = [], model[2].weight
    for step in range(2):
        with on_stream(torch.Stream(DEVICE)):
            loss_of(model, step, rank()).backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
        weight.grad.mul_(weight > 0)
        model[0].bias.grad = torch.ones_like(model[0].bias)
        loss_of(model, step, rank(), "again").backward()
        seen += [optimizer.full_grad(weight), weight.grad.abs().max(), weight.grad.norm(3)]
        weight.grad.div_(3)
        seen += [torch.tensor(list(optimizer.grad_norms().values()))] if rank() == 0 else []
        torch.distributed.barrier()
        weight.data[1].fill_(0.25)
        with on_stream(torch.Stream(DEVICE)):
            optimizer.step()
        optimizer.zero_grad(set_to_none=bool(step))
        with optimizer.full_state(weight) as state:
            state["exp_avg"][2] = 0
    return digest(seen)


CASES = {
    "clipped": (plain_steps, {"max_grad_norm": 0.1}),
    "8 bits, overlapped": (plain_steps, {"state_bits": 8, "overlap_gather": True}),
    "SGD": (plain_steps, {"name": "SGD", "momentum": 0.9, "dtype": torch.float32, "state_bits": 16}),
    "scaled": (with_a_scaler_and_a_schedule, {"dtype": torch.float16}),
    "edited": (with_edits_and_reads, {}),
}


@pytest.mark.parametrize("case", CASES)
@on_simulated(1, 3)
def test_no_bit_changes(case):
    program, options = CASES[case]
    model, optimizer = build(**options)
    expected = program(model, optimizer), all_of(model, optimizer)
    model, optimizer = build(offload=True, **options)
    with watching_the_host():
        assert (program(model, optimizer), all_of(model, optimizer)) == expected
    assert all(value.is_cpu for own in optimizer.state.values() for value in own.values())


@on_simulated(2)
def test_training_races_with_nothing():
    with watching_the_host():
        plain_steps(*build(offload=True))


@pytest.mark.parametrize("bits", [32, 8])
@on_simulated(2)
def test_checkpoints_go_both_ways(bits, tmp_path):
    model, optimizer = build(state_bits=bits)
    plain_steps(model, optimizer, range(4))
    expected = all_of(model, optimizer)
    model, optimizer = build(state_bits=bits, offload=True)
    for step, offload in enumerate([False, True, True]):
        plain_steps(model, optimizer, [step])
        saving = zerorng.save_in_background(tmp_path / str(step), model=model, optimizer=optimizer)
        state = copy.deepcopy(optimizer.state_dict())
        plain_steps(model, optimizer, [9])
        saving.wait()
        model, optimizer = build(state_bits=bits, offload=offload)
        zerorng.load(tmp_path / str(step), model=model, optimizer=optimizer)
        if step == 2:
            optimizer.load_state_dict(state)
    plain_steps(model, optimizer, [3])
    assert all_of(model, optimizer) == expected


@on_simulated(1, 2)
def test_the_device_holds_the_weights_and_a_few_chunks_and_backward_never_waits():
    """Each layer's gradient is a chunk's size. The plain-torch kernels' temporaries take several times a chunk's."""
    zerorng.init(7, device=DEVICE)
    with counting() as empty:
        model = nn.Sequential(nn.Linear(7, 128), *(nn.Linear(128, 128, bias=False) for _ in range(60))).to(DEVICE)
    chunk_bytes = model[1].weight.nbytes
    optimizer = zerorng.optim.AdamW(model.parameters(), offload=True, max_chunk_bytes=chunk_bytes, model=[])
    for step in range(3):
        with counting() as backward:
            loss_of(model, step, rank()).backward()
        with counting() as update:
            optimizer.step(), optimizer.zero_grad()
    chunks = [(size - empty.live_bytes) / chunk_bytes for size in (update.live_bytes, update.peak_bytes)]
    assert max(chunks) < (2 if world() == 1 else 10), chunks
    assert (passing := (backward.peak_bytes - update.live_bytes) / chunk_bytes) < 12, passing
    assert not backward.host_waits


@on_simulated(1)
def test_a_parameter_that_the_kernels_do_not_update_is_refused():
    with pytest.raises(ValueError, match=r"can't update group 0's torch\.float64 parameter"):
        build(dtype=torch.float64, offload=True)


@pytest.mark.parametrize("bits", [16, 8])
@on_simulated(2)
def test_compact_state_gives_the_same_bits_whoever_hears_of_a_skipped_step(bits):
    """With offload the host decides at once, and the CPU's kernel runs. Without, the device picks the step's key."""

    def run(offload):
        model, optimizer = build(state_bits=bits, offload=offload)
        for step in range(5):
            (loss_of(model, step, rank()) * (torch.nan if step == 2 else 1)).backward()
            optimizer.step(), optimizer.zero_grad()
        return all_of(model, optimizer)

    with pytest.warns(RuntimeWarning) if rank() == 0 else contextlib.nullcontext():
        assert run(False) == run(True)
