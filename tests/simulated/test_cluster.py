"""What a job on NCCL meets besides its steps: errors, other groups, graphs and its own end."""

import logging
import multiprocessing.util
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zerorng
from tests.simulated import device, nccl
from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated, run_simulated
from tests.simulated.pair import loss_of
from tests.twins import gathered, mlp, rank
from zerorng._compat import distributed
from zerorng.comm import BoundedCommunicator, _launch_order
from zerorng.comm._control.registry import world_channel
from zerorng.optim import _access


def build(**options):
    model = mlp().to(DEVICE)
    zerorng.init(7, device=DEVICE)
    return model, zerorng.optim.SGD(model.parameters(), lr=0.1, max_chunk_bytes=2048, **options)


def train(model, optimizer, steps=1):
    for step in range(steps):
        loss_of(model, step).backward()
        optimizer.step(), optimizer.zero_grad()


@pytest.mark.parametrize("call", ["backward", "broadcast"])
@on_simulated(2)
def test_an_error_of_a_collective_keeps_its_cause(call):
    model, optimizer = build()
    communicator = BoundedCommunicator(None, 64)
    assert communicator.device == torch.device(DEVICE, 0)
    if call == "broadcast":
        communicator.broadcast(torch.ones(3, device=DEVICE))
    dist.barrier()
    nccl.backends[-1].shutdown()
    with pytest.raises((dist.DistBackendError, zerorng.PeerError), match="NCCL communicator was aborted"):
        train(model, optimizer) if call == "backward" else communicator.broadcast(torch.ones(3, device=DEVICE))


def end_the_program(folder, destroys):
    """Leaves the order in which this rank's groups were shut down, by their numbers, in a file."""
    model, optimizer = build()
    train(model, optimizer)
    BoundedCommunicator(None, 64).all_reduce(torch.ones(3, device=DEVICE))
    order, shut_down, path = [], dist.ProcessGroup.shutdown, folder / str(rank())

    def record(group):
        backend = group._get_backend(torch.device(DEVICE))
        order.append(nccl.backends.index(backend))
        path.write_text(f"{order} of {len(nccl.backends)}")
        shut_down(group)

    dist.ProcessGroup.shutdown = record
    sys.kept = optimizer
    number = rank()
    if number == 0:
        time.sleep(2.5)  # The others give up waiting quietly after 2 s.
    if number in destroys:
        dist.destroy_process_group()


@pytest.mark.parametrize("destroys", [(), (0,)])
def test_all_ranks_end_the_programs_groups_first_and_then_zerorngs(tmp_path, destroys):
    run_simulated(2, end_the_program, tmp_path, destroys)
    assert [(tmp_path / str(number)).read_text() for number in range(2)] == ["[0, 2, 1] of 3"] * 2


def fail_and_exit():
    model, optimizer = build()
    train(model, optimizer)
    endpoint = world_channel().endpoint
    dist.barrier()
    endpoint.abort("a test", ValueError())
    multiprocessing.util._run_finalizers()
    return [backend.is_shut_down for backend in nccl.backends]


def test_after_a_failure_no_group_waits_for_its_ranks_at_exit():
    assert run_simulated(2, fail_and_exit) == [[False, False]] * 2


@pytest.mark.parametrize("call", ["backward", "step"])
@on_simulated(1)
def test_capturing_a_graph_is_refused(call):
    model, optimizer = build()
    loss = loss_of(model, 0)
    if call == "step":
        loss.backward()
    with (
        mock.patch.object(getattr(torch, DEVICE), "is_current_stream_capturing", lambda: True, create=True),
        pytest.raises(RuntimeError, match="can't be captured in a CUDA graph"),
    ):
        loss.backward() if call == "backward" else optimizer.step()
    optimizer.zero_grad()
    train(model, optimizer)


@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
@on_simulated(2)
def test_what_lightnings_teardown_calls_frees_the_device_and_keeps_the_state(name):
    def live_bytes():
        torch.accelerator.synchronize()
        return device.native.memory_bytes()[0]

    def own_state():
        shards = _access.export_state(optimizer)[1]
        return [{key: value.cpu() for key, value in (shard.sharded | shard.whole).items()} for shard in shards]

    model = torch.nn.Sequential(torch.nn.Linear(7, 1000), torch.nn.Linear(1000, 100)).bfloat16().to(DEVICE)
    zerorng.init(7, device=DEVICE)
    optimizer = getattr(zerorng.optim, name)(model.parameters(), model=model, max_grad_norm=1.0)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.ones(7, dtype=torch.bfloat16, device=DEVICE)).sum().backward()
        optimizer.step()
    saved, before = own_state(), live_bytes()
    _access.leave_device(optimizer, "fit() has ended.")
    for param in model.parameters():
        param.data = param.data.clone()  # as `model.cpu()` does on CUDA; here it would make new parameters
    weight_bytes = sum(param.nbytes for param in model.parameters())
    assert before > 3 * weight_bytes and live_bytes() < 1.05 * weight_bytes
    torch.testing.assert_close(own_state(), saved, rtol=0, atol=0)
    dist.barrier()
    optimizer.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(own_state(), saved, rtol=0, atol=0)


@on_simulated(2)
def test_an_optimizer_that_was_paused_goes_on_with_the_same_bits():
    def weights(name, pause):
        zerorng.init(7, device=DEVICE)
        model = torch.nn.Sequential(torch.nn.Linear(7, 100), torch.nn.Linear(100, 10)).bfloat16().to(DEVICE)
        optimizer = getattr(zerorng.optim, name)(model.parameters(), lr=0.01, model=model, max_grad_norm=1.0)
        for _ in range(3):
            model(torch.full((7,), 1.0 + rank(), dtype=torch.bfloat16, device=DEVICE)).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()
            pause(optimizer)
            _access.resume(optimizer, is_new_run=True)
        return [param.cpu() for param in model.parameters()], optimizer.state_dict()["state"]

    def as_after_fit(optimizer):
        _access.pause(optimizer)
        _access.leave_device(optimizer, "fit() has ended.")

    for name in ("AdamW", "Adafactor"):
        unbroken = weights(name, lambda _: None)
        for pause in (as_after_fit, lambda optimizer: _access.pause(optimizer, frees_gradient=True)):
            torch.testing.assert_close(weights(name, pause), unbroken, rtol=0, atol=0)


def heard():
    messages = []
    logging.getLogger("zerorng").addFilter(lambda record: messages.append(record.getMessage()))
    return messages


@on_simulated(2)
def test_the_programs_collectives_in_one_order_are_no_news_after_the_first_steps():
    (model, optimizer), messages = build(), heard()
    model[-1].weight.register_hook(lambda _: dist.all_reduce(torch.ones(1, device=DEVICE)))
    train(model, optimizer, 4)
    assert list(distributed.accelerator_collectives_started(frozenset([0])).values()) >= [4]
    with mock.patch.object(endpoint := world_channel().endpoint, "tell_others", wraps=endpoint.tell_others) as sent:
        train(model, optimizer, 2)
    assert not messages and "launch_order" not in {call.args[0] for call in sent.call_args_list}


@pytest.mark.parametrize("odd_one", [0, 2])
@on_simulated(3)
def test_a_rank_that_starts_them_in_another_order_is_told(odd_one):
    """The program's collectives are only counted, since the simulated backend would hang in them."""
    started = {"world": 0}
    _launch_order.accelerator_collectives_started = lambda _: dict(started)
    (model, optimizer), messages = build(), heard()

    def start_one(*_):
        started["world"] += 1

    for step in range(6):
        is_late = step == 4 and rank() == odd_one
        loss = loss_of(model, step)
        is_late or start_one()
        loss.backward()
        is_late and start_one()
        optimizer.step(), optimizer.zero_grad()
        assert step >= 4 or not messages
    world_channel().reduce(None, list, "hearing all that was sent before")
    told = [message for own in gathered(messages) for message in own]
    assert told and all("in different orders" in message and f" {odd_one} " in message for message in told)
