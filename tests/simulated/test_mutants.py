"""Take out each wait in zerorng's stream code, and see that a scenario reports a race.

No wait is redundant: each has a scenario that needs it.
"""

import inspect
import textwrap
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.simulated import test_offload as offloaded
from tests.simulated import test_optimizer as scenarios
from tests.simulated import test_overlap as overlapped
from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated, run_simulated
from tests.simulated.watch import take_races
from zerorng._grads.pending import PendingGrad
from zerorng._ops import fast_paths
from zerorng.comm import _background, _streams
from zerorng.comm._streams import Loan, SideStream, side_stream
from zerorng.optim._updaters import offload


def skipping(owner, name, when=lambda *_: True):
    """A patch under which `owner.name(*args)` does nothing if `when(*args)`."""
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args: None if when(*args) else original(*args))


def within(name, patch, owner=SideStream):
    """A patch under which `patch` holds during calls of a method of `owner`."""
    original = getattr(owner, name)

    def method(*args):
        with patch():
            return original(*args)

    return mock.patch.object(owner, name, method)


def is_for_gradients(stream):
    return stream is side_stream(torch.device(DEVICE, 0))


def is_on_the_device(work, *_):
    """Whether this is no work of gloo's, which has a type."""
    return int(work._get_op_type()) == int(torch._C._distributed_c10d.OpType.UNKNOWN)


def borrow_from_nobody(stream, tensor, borrow=SideStream.borrow):
    return Loan(borrow(stream, tensor).tensor, mock.Mock())


def wait_alone(arrival):
    torch.accelerator.current_stream().wait_event(arrival._event)


def without_line(owner, name, text):
    """A patch under which a method lacks its one line that has `text`."""
    lines = textwrap.dedent(inspect.getsource(getattr(owner, name))).splitlines()
    assert sum(text in line for line in lines) == 1
    scope = dict(vars(inspect.getmodule(owner)))
    exec("\n".join(line for line in lines if text not in line), scope)
    return mock.patch.object(owner, name, scope[name])


def with_no_fast_path(scenario):
    def body():
        with fast_paths.only():
            scenario.body()

    return SimpleNamespace(body=body)


MUTANTS = {
    "the side stream does not wait at the start of a pass": (
        lambda: skipping(SideStream, "wait_for_current", is_for_gradients),
        scenarios.test_a_rank_with_no_work,
    ),
    "the side stream does not wait for a gradient": (
        lambda: within("borrow", lambda: mock.patch.object(_streams, "cast", lambda *_: mock.Mock())),
        scenarios.test_no_sync,
    ),
    "a gradient's stream does not wait until it has been read": (
        lambda: skipping(SideStream, "give_back"),
        with_no_fast_path(scenarios.test_a_gradient_that_autograd_writes_to_again),
    ),
    "a gradient is not kept until it has been read": (
        lambda: skipping(SideStream, "keep"),
        scenarios.test_gradients_of_many_chunks,
    ),
    "a kept gradient's stream does not wait before it is freed": (
        lambda: mock.patch.object(SideStream, "borrow", borrow_from_nobody),
        scenarios.test_gradients_of_many_chunks,
    ),
    "a gradient that its maker may write to is not copied": (
        lambda: mock.patch.object(PendingGrad, "is_shared", False),
        scenarios.test_a_gradient_whose_maker_writes_to_it_again,
    ),
    "a gradient from another stream is not recorded": (
        lambda: within("borrow", lambda: skipping(torch.Tensor, "record_stream")),
        scenarios.test_a_gradient_that_another_stream_allocated,
    ),
    "the current stream does not wait at the end of a pass": (
        lambda: skipping(SideStream, "rejoin"),
        scenarios.test_a_rank_with_no_work,
    ),
    "state is served without waiting for the step": (
        lambda: skipping(SideStream, "wait_for_current", lambda stream: not is_for_gradients(stream)),
        scenarios.test_state_dict_on_one_rank_alone,
    ),
    "a chunk's buffer is not recorded": (
        lambda: skipping(torch.Tensor, "record_stream", lambda tensor, _: tensor.dtype is torch.uint8),
        scenarios.test_buffers_that_are_dropped_with_work_queued,
    ),
    "an overlapped gather does not wait for the update": (
        lambda: within("begin", lambda: skipping(SideStream, "wait_for_current"), _background.Background),
        overlapped.test_two_steps_with_no_forward_pass_between,
    ),
    "a weight's reader does not wait for its gather": (
        lambda: skipping(_background._OnStream, "wait"),
        overlapped.test_two_steps_with_no_forward_pass_between,
    ),
    "a buffer is used while an overlapped gather has it": (
        lambda: skipping(_background._OnStream, "precede_current"),
        overlapped.test_reading_the_gradient_after_the_step,
    ),
    "a stream that has waited for the step is not known as a reader": (
        lambda: skipping(_background.Background, "stream_waits"),
        overlapped.test_a_cuda_stream_that_waited_only_for_the_step_reads_after_the_forward_pass,
    ),
    "only a weight's first reader waits for its gather": (
        lambda: mock.patch.object(_background._OnStream, "wait", wait_alone),
        overlapped.test_readers_on_other_streams,
    ),
    "the host updates weights that have not come down": (
        lambda: without_line(offload.Offload, "_update", "arrival.synchronize"),
        offloaded.test_training_races_with_nothing,
    ),
    "weights are used before they have gone up": (
        lambda: without_line(offload.Offload, "run", "wait_stream"),
        offloaded.test_training_races_with_nothing,
    ),
    "a buffer is filled while it is going up": (
        lambda: without_line(offload.Offload, "_fetch", "wait_event"),
        offloaded.test_training_races_with_nothing,
    ),
    "weights come down before they have been copied to where the host reads them": (
        lambda: mock.patch.object(offload.Offload, "_await_device"),
        offloaded.test_training_races_with_nothing,
    ),
    "no stream waits for a collective": (
        lambda: skipping(dist.Work, "wait", is_on_the_device),
        scenarios.test_no_sync,
    ),
}


def run_mutant(name):
    patch, scenario = MUTANTS[name]
    with patch():
        scenario.body()
    return take_races()


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_is_caught(name):
    assert any(run_simulated(2, run_mutant, name))


@on_simulated(1)
def test_only_a_stream_that_lent_a_tensor_is_held_up():
    side, lender, bystander = SideStream(torch.device(DEVICE, 0)), torch.Stream(DEVICE), torch.Stream(DEVICE)
    with lender:
        loan = side.borrow(gradient := torch.ones(8, device=DEVICE))
    with bystander:
        side.wait_for_current()
    with side:
        total = gradient.sum()
    side.give_back([loan])
    for stream, is_held_up in ((lender, True), (bystander, False)):
        with stream:
            total.clone()
        assert bool(take_races()) != is_held_up
