"""One rank reads the gradient while the others go on, into collectives of the program's own."""

import logging
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as funcol

import zerorng
from tests.ranks import on_ranks, run_ranks
from tests.twins import Twins, gathered, loss_of, mlp, rank, world
from zerorng.comm._control import endpoint


def check_reads(twins):
    pairs = list(zip(twins.model.parameters(), twins.plain_model.parameters(), strict=True))
    for order in (2, 1, float("inf")):
        expected = {index: plain.grad.norm(order).item() for index, (_, plain) in enumerate(pairs)}
        torch.testing.assert_close(twins.optimizer.grad_norms(order), expected, rtol=1e-5, atol=0)
    for param, plain in pairs:
        torch.testing.assert_close(param.grad.norm(), plain.grad.norm())
        torch.testing.assert_close(twins.optimizer.full_grad(param), plain.grad)


@pytest.mark.parametrize("transport", ["auto", "process_group"])
@on_ranks(2, 3)
def test_a_read_is_answered_while_the_others_are_in_a_collective(transport):
    twins = Twins(options={"transport": transport, "timeout": 20})
    for readers in ([0], [world() - 1], range(world() - 1)):

        def read_then(collective, readers=readers):
            if rank() in readers:
                check_reads(twins)
            collective()

        twins.backward()
        read_then(lambda: dist.all_reduce(torch.ones(1)))
        twins.both(lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 0.01))
        read_then(dist.barrier)
        twins.both(lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 1e-4))
        twins.step(clear=False)
        read_then(lambda: gathered(None))
        twins.both(lambda _, optimizer: optimizer.zero_grad())
        if rank() in readers:
            assert twins.optimizer.grad_norms() == {} and twins.optimizer.full_grad(twins.model[0].bias) is None
        dist.barrier()


@on_ranks(2)
def test_a_read_is_answered_while_the_others_wait_for_an_asynchronous_collective():
    twins = Twins(options={"timeout": 20})
    twins.backward()
    for start in (lambda x: dist.all_reduce(x, async_op=True), lambda x: funcol.all_reduce(x, "sum", dist.group.WORLD)):
        if rank() == 0:
            check_reads(twins)
        start(torch.ones(1)).wait()
    twins.step()


@on_ranks(2)
def test_a_read_is_answered_while_the_others_wait_to_receive_or_make_a_group():
    twins = Twins(options={"timeout": 20})
    twins.backward()
    for wait in (lambda: (dist.recv if rank() else dist.send)(torch.ones(1), 1 - rank()), dist.new_group):
        if rank() == 0:
            torch.testing.assert_close(twins.model[0].bias.grad.norm(), twins.plain_model[0].bias.grad.norm())
        wait()
    twins.step()


@on_ranks(3)
def test_a_lone_read_under_no_sync_shows_what_ddp_does():
    twins = Twins(options={"timeout": 20})
    ddp = nn.parallel.DistributedDataParallel(mlp())
    for readers in ([0], [1, 2]):  # The second round adds to an averaged gradient.
        with twins.optimizer.no_sync(), ddp.no_sync():
            twins.backward()
            loss_of(ddp, twins.steps, rank()).backward()
        if rank() in readers:
            check_reads(SimpleNamespace(model=twins.model, optimizer=twins.optimizer, plain_model=ddp))
        dist.all_reduce(torch.ones(1))
        twins.backward()
        loss_of(ddp, twins.steps, rank()).backward()
    twins.step()


@on_ranks(3)
def test_a_lone_read_has_the_bits_of_one_that_all_ranks_make():
    twins = Twins()
    for index in zerorng.microbatches(5):
        loss_of(twins.model, index).backward()
    twins.model[0].weight.grad.mul_(1 / 3)

    def read():
        return twins.optimizer.grad_norms(), twins.optimizer.full_grad(twins.model[0].weight).tolist()

    alone = read() if rank() == 1 else None
    assert gathered(alone)[1] == read()


@on_ranks(3)
def test_a_read_still_waits_for_a_peer_with_passes_left():
    """Neither a send, which moves gloo's count on, nor a collective that leaves the reader out, shows it to be past."""
    twins, pair = Twins(), dist.new_group([1, 2])

    def work(model, who, scale):
        for call in range(3 if who else 1):
            if model is twins.model and call:
                if call == 1:
                    dist.send(torch.ones(1), 2) if who == 1 else dist.recv(torch.ones(1), 1)
                time.sleep(0.3 * (who == call))
                dist.all_reduce(torch.ones(1), group=pair)
            (loss_of(model, who, call) * scale).backward()

    twins.backward(work)
    if rank() == 0:
        check_reads(twins)
    twins.step()


@on_ranks(3)
def test_a_reader_whose_count_is_ahead_from_earlier_sends_is_answered():
    twins = Twins()
    dist.monitored_barrier()
    twins.backward()
    if rank() == 0:
        torch.testing.assert_close(*twins.both(lambda model, _: model[0].weight.grad.norm()))
    dist.barrier()


@on_ranks(2)
def test_reads_that_race_with_the_peers_arrival_change_nothing():
    """The peer's collective does not block, so its next request comes about when the reader withdraws."""
    twins = Twins()
    with mock.patch("zerorng._engine.lone_reads.groups_in_a_collective", return_value={dist.group.WORLD.group_name}):
        for step in range(40):
            twins.backward()
            if rank() == step % 2:
                torch.testing.assert_close(*twins.both(lambda model, _: model[0].weight.grad.norm()))
            work = dist.all_reduce(torch.ones(1), async_op=True)
            time.sleep(0.0005 * step)
            twins.step()
            work.wait()


@on_ranks(2)
def test_norms_that_were_fetched_before_another_read_are_not_given_out_after_it():
    twins = Twins()
    twins.backward()
    twins.model[0].weight.grad.norm()
    twins.optimizer.grad_norms()
    twins.backward(lambda model, who, scale: who and (loss_of(model, "more") * scale).backward())
    torch.testing.assert_close(*twins.both(lambda model, _: model[0].bias.grad.norm()))


def read_at_the_end(reader):
    twins = Twins()
    twins.backward()
    twins.step(clear=False)
    if rank() == reader:
        check_reads(twins)
    return True


@pytest.mark.parametrize("reader", [0, 2])
def test_a_read_is_answered_after_the_others_have_ended(reader):
    assert run_ranks(3, read_at_the_end, reader) == [True] * 3


@on_ranks(2)
def test_a_long_wait_is_reported_once_with_each_ranks_line_and_goes_on():
    twins, records = Twins(), []
    logging.getLogger("zerorng").addFilter(records.append)
    with mock.patch.object(endpoint, "PATIENCE_S", 0.2):
        for _ in range(2):
            if rank() == 0:
                time.sleep(2)
            loss_of(twins.model, rank()).backward()
    twins.optimizer.step()
    assert len(records) == (rank() == 0)
    for record in records:
        assert "Rank 1 has been waiting 0.2 s for backward()" in record.getMessage()
        assert f"rank 0 at {__file__}:{line_with('time.sleep(2)')};" in record.getMessage()
        assert (
            f"rank 1 at {__file__}:{line_with('loss_of(twins.model, rank()).backward()')}, in " in record.getMessage()
        )


@on_ranks(2)
def test_a_backward_pass_on_one_rank_beside_a_barrier_is_told_what_to_change():
    twins, records = Twins(), []
    twins.optimizer._zerorng.parts().comms.data.timeout_s = 3
    logging.getLogger("zerorng").addFilter(records.append)
    if rank() == 0:
        with mock.patch.object(endpoint, "PATIENCE_S", 0.5), pytest.raises(zerorng.PeerTimeoutError) as caught:
            loss_of(twins.model).backward()
        (record,) = records
        assert "torch.autograd.grad()" in record.getMessage()
        assert all(f"rank 1 at {__file__}" in str(said) for said in (record.getMessage(), caught.value))
        assert ", in barrier()" in record.getMessage()
    dist.barrier()


def line_with(code):
    with open(__file__) as source:
        return [line.strip() for line in source].index(code) + 1
