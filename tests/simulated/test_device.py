"""The simulated device itself, in plain torch: each planted race is reported, and its correct form is not."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated, run_simulated
from tests.simulated.watch import counting, take_races
from tests.twins import batch, mlp, rank


def ones(numel=8):
    return torch.ones(numel, device=DEVICE)


def main_and_side():
    return torch.accelerator.current_stream(), torch.Stream(DEVICE)


def read_after_write(is_correct):
    main, side = main_and_side()
    values = ones()
    if is_correct:
        side.wait_stream(main)
    with side:
        values.sum()
    main.wait_stream(side)


def write_after_read(is_correct):
    (main, side), values = main_and_side(), ones()
    side.wait_stream(main)
    with side:
        values.sum()
    if is_correct:
        main.wait_stream(side)
    values.zero_()
    main.wait_stream(side)


def event_recorded_too_early(is_correct):
    (main, side), values = main_and_side(), ones()
    early = main.record_event()
    values.add_(1)
    side.wait_event(main.record_event() if is_correct else early)
    with side:
        values.sum()
    main.wait_stream(side)


def host_waits_for_the_wrong_stream(is_correct):
    (main, side), values = main_and_side(), ones()
    (main if is_correct else side).synchronize()
    with side:
        values.sum()
    main.wait_stream(side)


def overlapping_slices(is_correct):
    (main, side), values = main_and_side(), ones()
    side.wait_stream(main)
    with side:
        values[:4].zero_()
    values[4 if is_correct else 3 :].zero_()
    main.wait_stream(side)


def missing_record_stream(is_correct):
    (main, side), values = main_and_side(), ones()
    side.wait_stream(main)
    with side:
        values.sum()
    if is_correct:
        values.record_stream(side)
    del values
    ones(3000)  # Of another size: CUDA's allocator splits and merges blocks.


def record_stream_does_not_stop_a_write(is_correct):
    (main, side), values = main_and_side(), ones()
    side.wait_stream(main)
    with side:
        values.sum()
    values.record_stream(side)
    (values.add if is_correct else values.add_)(1)


def new_memory_still_in_use(is_correct):
    main, side = main_and_side()
    ones().sum()
    values = torch.empty(8, device=DEVICE)
    if is_correct:
        side.wait_stream(main)
    with side:
        values.zero_()
    main.wait_stream(side)


def missing_work_wait(is_correct):
    values = ones()
    work = dist.all_reduce(values, async_op=True)
    if is_correct:
        work.wait()
    values.sum()


def work_wait_orders_only_the_current_stream(is_correct):
    (main, side), values = main_and_side(), ones()
    work = dist.all_reduce(values, async_op=True)
    with side if is_correct else main:
        work.wait()
    with side:
        values.sum()
    main.wait_stream(side)


def collective_follows_only_the_current_stream(is_correct):
    (main, side), values = main_and_side(), ones()
    with main if is_correct else side:
        dist.all_reduce(values, async_op=True).wait()
    main.wait_stream(side)


def input_changed_in_flight(is_correct):
    values, everything = ones(), ones(16)
    work = dist.all_gather(list(everything.chunk(2)), values, async_op=True)
    values.sum() if is_correct else values.zero_()
    work.wait()


def backward_on_another_stream(is_correct):
    (main, side), weight = main_and_side(), ones().requires_grad_()
    side.wait_stream(main)
    with side:
        weight.square().sum().backward()
    if is_correct:
        main.wait_stream(side)
    weight.grad.sum()
    main.wait_stream(side)


PLANTED = [
    read_after_write,
    write_after_read,
    event_recorded_too_early,
    host_waits_for_the_wrong_stream,
    overlapping_slices,
    missing_record_stream,
    record_stream_does_not_stop_a_write,
    new_memory_still_in_use,
    missing_work_wait,
    work_wait_orders_only_the_current_stream,
    collective_follows_only_the_current_stream,
    input_changed_in_flight,
    backward_on_another_stream,
]


def run_planted():
    races = {}
    for program in PLANTED:
        for is_correct in (False, True):
            program(is_correct)
            torch.accelerator.synchronize()
            races[program.__name__, is_correct] = take_races()
    return races


@pytest.fixture(scope="module")
def races():
    return run_simulated(2, run_planted)[0]


@pytest.mark.parametrize("name", [program.__name__ for program in PLANTED])
def test_a_planted_race_is_reported_and_its_correct_form_is_not(races, name):
    assert races[name, False] and races[name, True] == []


def test_a_race_fails_its_scenario_and_names_both_lines():
    with pytest.raises(AssertionError, match=r"sum at test_device.py:\d+ .* not ordered after fill_ at test_device.py"):
        run_simulated(1, read_after_write, False)
    assert not hasattr(torch, DEVICE), "the device must stay out of pytest's own process"


@on_simulated(1)
def test_arithmetic_is_the_cpus_and_backward_runs_on_the_devices_thread():
    def gradients(device):
        model, threads = nn.Sequential(nn.Conv1d(5, 5, 3, padding=1), nn.LayerNorm(7), mlp()).to(device), set()
        model[0].weight.register_hook(lambda _: threads.add(threading.get_ident()))
        model(batch(0).to(device))[[0, 2]].square().sum().backward()
        return [param.grad.cpu() for param in model.parameters()], threads

    torch.manual_seed(0)
    found, threads = gradients(DEVICE)
    torch.manual_seed(0)
    torch.testing.assert_close(found, gradients("cpu")[0])
    assert len(threads) == 1 and threading.get_ident() not in threads
    with pytest.raises(RuntimeError, match="same device"):
        ones() + torch.ones(8)


@on_simulated(1)
def test_the_device_draws_from_its_own_generator():
    torch.manual_seed(3)
    cpu_state, state = torch.get_rng_state(), torch.sim.get_rng_state()
    first, second = (nn.functional.dropout(ones(200)) for _ in range(2))
    assert not torch.equal(first, second) and torch.equal(torch.get_rng_state(), cpu_state)
    torch.sim.set_rng_state(state)
    assert torch.equal(nn.functional.dropout(ones(200)), first)
    own = torch.rand(9, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(5))
    torch.manual_seed(5)
    assert torch.equal(own, torch.rand(9, device=DEVICE))


@on_simulated(1)
def test_memory_is_reused_by_its_own_stream_and_record_stream_holds_it_back():
    side = torch.Stream(DEVICE)
    with counting() as counts:
        address = ones(1024).data_ptr()
        with side:
            assert ones(1024).data_ptr() != address
        values = ones(1024)
        assert values.data_ptr() == address
        values.record_stream(side)
        del values
        kept = torch.empty(1024, device=DEVICE), torch.empty(1, device=DEVICE)
        assert kept[0].data_ptr() != address
        ones(1024)
    assert (counts.live_bytes, counts.peak_bytes, counts.held_bytes) == (4096 + 512, 2 * 4096 + 512, 4096)
    side.synchronize()
    assert address in [tensor.data_ptr() for tensor in (ones(1024), ones(1024))]
    assert kept[0].isnan().all()


@on_simulated(2)
def test_what_makes_the_host_wait():
    values, pinned = ones(), torch.empty(8, pin_memory=True)

    def poll():
        event = torch.accelerator.current_stream().record_event()
        while not event.query():
            pass

    def peek_between_launches():
        work = dist.all_reduce(ones(), async_op=True)
        assert not any(work.is_completed() for _ in range(100) if values.sum() is not None)

    waiting = [
        lambda: values[0].item(),
        values.tolist,
        values.cpu,
        values.nonzero,
        lambda: values[values > 0],
        lambda: torch.tensor(1.0, device=DEVICE),
        lambda: torch.empty(8).copy_(values, non_blocking=True),
        torch.accelerator.synchronize,
        lambda: dist.barrier(device_ids=[0]),
        poll,
    ]
    not_waiting = [
        values.sum,
        lambda: torch.ones(8).to(DEVICE, non_blocking=True),
        lambda: pinned.copy_(values, non_blocking=True),
        lambda: torch.accelerator.current_stream().record_event().query(),
        peek_between_launches,
        lambda: dist.all_reduce(values),
        lambda: dist.all_reduce(values, async_op=True).wait(),
    ]
    for call in waiting + not_waiting:
        values.fill_(1)
        with counting() as counts:
            call()
        assert counts.host_waits.total() == (call in waiting), (call, counts)


@on_simulated(2)
def test_launches_and_collectives_are_counted():
    first, second = ones(), ones()
    with counting() as counts:
        first.view(2, 4).t().mul_(rank() + 1)
        torch._foreach_add_([first, second], 1)
        dist.all_reduce(first), dist.broadcast(second.copy_(first), 1)
        dist.send(first, 1) if rank() == 0 else dist.recv(first.zero_(), 0)
    assert counts.launches == {"mul": 1, "_foreach_add_": 1, "copy": 1} | ({"zero_": 1} if rank() else {})
    assert counts.collectives == {"all_reduce": 1, "broadcast": 1, ("send", "recv")[rank()]: 1}
    assert first.tolist() == second.tolist() == [5] * 8
