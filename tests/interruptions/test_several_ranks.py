"""An error on some ranks of a job: everyone hears its first cause, and the processes can start again."""

import contextlib
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zerorng
from tests.ranks import on_ranks, run_ranks
from tests.twins import Twins, assert_same_everywhere, digest, loss_of, mlp, rank

each_transport = pytest.mark.parametrize("transport", ["shared_memory", "sockets", "process_group"])
NO_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB"


def no_memory(*_, **__):
    raise torch.OutOfMemoryError(NO_MEMORY)


def fails_midway(model, on):
    """A block in which backward runs out of memory on those ranks, after some gradients have gone out."""
    return model[0].weight.register_hook(no_memory) if rank() in on else contextlib.nullcontext()


@pytest.mark.parametrize("victim", [0, 1])
@on_ranks(2)
def test_a_rank_that_clears_after_running_out_of_memory_is_the_cause_that_all_see(victim):
    twins = Twins(options={"max_chunk_bytes": 600})
    for clear, cause in [(twins.optimizer.zero_grad, NO_MEMORY), (twins.model.zero_grad, r"backward\(\) has raised")]:
        twins.train(1)
        with pytest.raises(zerorng.RankMismatchError, match=rf"^On rank {victim}, .*{cause}.*loop\.record"):
            try:
                with fails_midway(twins.model, [victim]):
                    loss_of(twins.model, rank()).backward()
            except torch.OutOfMemoryError:
                clear()
                loss_of(twins.model, rank()).backward()
            twins.optimizer.step()
    twins.train(2)


@each_transport
@on_ranks(3)
def test_the_manuals_recipe_skips_the_batch_on_all_ranks(transport):
    """Step `s` fails in micro-batch `s // 2`, in backward or in forward. The plain twin never sees those steps."""
    twins, count, skipped = Twins(options={"max_chunk_bytes": 600, "transport": transport}), 7, []
    model, optimizer = twins.model, twins.optimizer
    with mock.patch("zerorng._messages.logger.warning") as warning:
        for step in range(4 * count):
            optimizer.zero_grad()
            loop = zerorng.microbatches(count)
            for index in loop:
                is_doomed = step // 4 == index and step % 2
                try:
                    if is_doomed and step % 4 == 3:
                        no_memory()
                    with fails_midway(model, [rank()] if is_doomed else []):
                        loss_of(model, step, index).backward()
                except torch.OutOfMemoryError:
                    loop.record(failures=1)
            if "failures" in loop.sums:
                skipped.append(step)
                continue
            for index in range(count):
                (loss_of(twins.plain_model, step, index) / count).backward()
            twins.step()
    assert skipped == list(range(1, 4 * count, 2)) and not warning.called


@pytest.mark.parametrize("victim", [0, 1])
@on_ranks(3)
def test_closing_in_finally_keeps_the_ranks_own_error_and_gives_it_to_the_others(victim):
    for moment in ["first", "in backward", "before the step", "before the clear"]:
        twins = Twins(options={"max_chunk_bytes": 600})

        def maybe_fail(now, moment=moment):
            if rank() == victim and now == moment:
                no_memory()

        expected = torch.OutOfMemoryError if rank() == victim else zerorng.PeerError
        with pytest.raises(expected, match=NO_MEMORY) as caught:
            try:
                for _ in range(2):
                    maybe_fail("first")
                    with fails_midway(twins.model, [victim] if moment == "in backward" else []):
                        twins.backward()
                    maybe_fail("before the step")
                    twins.optimizer.step()
                    maybe_fail("before the clear")
                    twins.optimizer.zero_grad()
            finally:
                twins.optimizer.close()
        assert caught.value.__context__ is None or caught.value.__suppress_context__


@on_ranks(2)
def test_closing_in_finally_does_not_wait_for_a_rank_in_the_programs_collective():
    twins = Twins(options={"timeout": 3600})
    twins.train(1)
    if rank() == 1:
        with pytest.raises(torch.OutOfMemoryError):
            try:
                no_memory()
            finally:
                twins.optimizer.close()
    dist.barrier()
    if rank() == 0:
        with pytest.raises(zerorng.PeerError, match=f"Rank 1 .*{NO_MEMORY}"):
            twins.backward()


@on_ranks(2)
def test_ranks_that_all_close_one_optimizer_after_an_error_keep_the_other():
    closed, kept = Twins(), Twins()
    closed.train(1)
    with contextlib.suppress(torch.OutOfMemoryError):
        try:
            no_memory() if rank() else None
        finally:
            closed.optimizer.close()
    kept.train(2)


@on_ranks(2)
def test_a_save_on_one_rank_names_the_call_that_each_is_in(tmp_path):
    twins = Twins()
    with pytest.raises(zerorng.RankMismatchError, match=r"^Ranks are in different calls") as caught:
        for step in range(2):
            twins.optimizer.zero_grad()
            loss_of(twins.model, step).backward()
            twins.optimizer.step()
            if rank() == 0:
                zerorng.save(tmp_path, model=twins.model)
    assert "rank 0 in zerorng.save()" in str(caught.value) and "rank 1 in backward()" in str(caught.value)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        for index in zerorng.microbatches(4):
            loss_of(model, step, index).backward()
        optimizer.step()
    return digest(model.parameters())


# Where memory runs out, and on which ranks.
FAILURES = [
    ("zerorng.optim._updaters.fused.FusedUpdater.prepare", [0, 1, 2]),
    ("zerorng.optim._updaters.fused.FusedUpdater.prepare", [1]),
    ("zerorng._engine.chunk_queue.ChunkQueue._read", [0]),
    ("zerorng._engine.chunk_queue.ChunkQueue._read", [2]),
]


@each_transport
@on_ranks(3)
def test_after_an_error_the_same_processes_resume_from_a_checkpoint(transport, tmp_path):
    zerorng.init(seed=1, timeout=30)
    model = mlp()

    def build():
        return zerorng.optim.AdamW(model.parameters(), lr=0.01, transport=transport, max_chunk_bytes=600)

    optimizer, dead = build(), []
    train(model, optimizer, range(2))
    zerorng.save(tmp_path, model=model, optimizer=optimizer)
    unbroken = train(model, optimizer, range(2, 4))
    for number, (target, victims) in enumerate(FAILURES):
        failing = mock.patch(target, no_memory) if rank() in victims else contextlib.nullcontext()
        with failing, pytest.raises((torch.OutOfMemoryError, zerorng.PeerError), match=NO_MEMORY):
            train(model, optimizer, range(2))
        dead.append(optimizer)  # A notebook or a traceback would keep it, with its hooks.
        if number == 1:
            zerorng.load(tmp_path, model=model)
        elif number == 2:
            zerorng.init(seed=1, timeout=30)
        elif number == 3 and rank() == 1:
            optimizer.close()
        optimizer = build()
        zerorng.load(tmp_path, model=model, optimizer=optimizer)
        assert train(model, optimizer, range(2, 4)) == unbroken
    for each in dead:
        with pytest.raises(RuntimeError, match=f"{NO_MEMORY}|closed"):
            each.step()


@on_ranks(2)
def test_a_batch_size_finder_trains_in_the_end():
    model, tried = mlp(), []
    for size in (8, 4, 2):
        try:
            tried.append(optimizer := zerorng.optim.AdamW(model.parameters(), seed=0))
            optimizer.zero_grad()
            loss_of(model, rank()).backward()
            with mock.patch("zerorng._ops.persistent_zeros", no_memory) if size > 2 else contextlib.nullcontext():
                optimizer.step()
            break
        except RuntimeError as error:
            assert "CUDA out of memory." in error.args[0]  # Accelerate's test
    assert len(tried) == 3
    assert_same_everywhere(digest(model.parameters()))
    optimizer.zero_grad()
    Twins(model).train(2)


def build_again_without(how):
    twins = Twins(options={"timeout": 3600})
    twins.backward()
    with mock.patch("zerorng._ops.persistent_zeros", no_memory), pytest.raises(RuntimeError):
        twins.optimizer.step()
    if rank() == 1:
        return os.kill(os.getpid(), signal.SIGKILL) if how == "dies" else None
    with pytest.raises(zerorng.PeerError, match=NO_MEMORY):
        Twins(options={"timeout": 3600})
    return True


@pytest.mark.parametrize("how", ["dies", "ends"])
def test_building_again_does_not_wait_for_a_rank_that_has_gone(how):
    assert run_ranks(3, build_again_without, how, may_die=[1], limit_s=60)[::2] == [True, True]
