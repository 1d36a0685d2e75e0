"""`state_dict()` on one rank, while its peers' programs are before or after an edit that all ranks make."""

import copy
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zerorng
from tests.optim import test_whole_state as idioms
from tests.optim.test_whole_state import ADAM, KINDS, every_kind, moments
from tests.twins import Twins, gathered, loss_of, mlp, rank, world
from zerorng.optim import _state_fetch

SHARDED = [KINDS[0], KINDS[2], KINDS[4]]
LAG_S = 0.1


def through_data(state, param):
    for key in moments(state):
        state[key].data.mul_(0.5)


def rebind_data(state, param):
    for key in moments(state):
        state[key].data = state[key].data * 2


def every_tensor(state, param):
    for value in state.values():
        value.mul_(2).add_(1)


def count_in_place(state, param):
    state["step"].add_(3)


def count_anew(state, param):
    state["step"] = torch.tensor(7.0)


def own_count(state, param):
    state["syncs"] = state.get("syncs", 0) + 1


def drop_a_moment(state, param):
    state["exp_avg"] = None


def clear(state, param):
    state.clear()


def slow_weights(state, param):
    state.setdefault("slow", param.detach().clone()).data.mul_(0.5)


COUNTED = [idioms.zeros, idioms.by_mask, idioms.by_rows, idioms.out_of_place, idioms.by_lists]
COUNTED += [every_tensor, count_in_place, count_anew, own_count, clear]
THROUGH_DATA = [through_data, rebind_data, idioms.everything]  # An owner's ordinary tensors don't count these.


def edit_all(model, optimizer, edit):
    for param in model.parameters():
        edit(optimizer.state[param], param)


def state_of(optimizer):
    return {index: copy.deepcopy(state) for index, state in optimizer.state_dict()["state"].items() if state}


def with_peers_behind(kind, edits):
    for twins in every_kind([kind]):
        for number, edit in enumerate(edits):
            twins.train(1)
            is_asker = rank() == number % world()
            time.sleep(0 if is_asker else LAG_S)
            twins.both(lambda model, optimizer, edit=edit: edit_all(model, optimizer, edit))
            if is_asker:
                torch.testing.assert_close(*twins.both(lambda _, optimizer: state_of(optimizer)))
            dist.barrier()


@pytest.mark.parametrize("kind", SHARDED, ids=str)
def test_a_peer_that_is_behind_is_waited_for(play, kind):
    play(3, with_peers_behind, kind, [slow_weights, *THROUGH_DATA, slow_weights, *COUNTED])


def with_peers_ahead(kind, edits):
    told = []
    for twins in every_kind([kind]):
        for edit in edits:
            twins.train(1)
            if rank() > 0:
                edit_all(twins.model, twins.optimizer, edit)
            dist.barrier()  # It stands for the asker's being slow.
            if rank() == 0:
                with pytest.warns(RuntimeWarning, match=r"Rank 1 has edited .* torch.distributed.barrier\(\)") as heard:
                    twins.optimizer.state_dict()
                told.append(len(heard))
                edit_all(twins.model, twins.optimizer, edit)
            edit_all(twins.plain_model, twins.plain, edit)
    return told


@pytest.mark.parametrize("kind", SHARDED, ids=str)
def test_a_peer_that_is_ahead_is_told(play, kind):
    edits = COUNTED if kind[1] else THROUGH_DATA + COUNTED
    assert play(2, with_peers_ahead, kind, edits)[0] == [1] * len(edits)


def test_a_moment_that_is_set_to_none_counts(play):
    assert play(2, with_peers_ahead, KINDS[0], [drop_a_moment])[0] == [1]


def slow_weights_ahead():
    twins = Twins(name="AdamW", **ADAM)
    twins.train(1)
    twins.both(lambda model, optimizer: edit_all(model, optimizer, slow_weights))
    twins.train(1)
    if rank() == 0:
        edit_all(twins.model, twins.optimizer, lambda state, _: state["slow"].zero_())
    dist.barrier()
    if rank() == 1:
        torch.testing.assert_close(*twins.both(lambda _, optimizer: state_of(optimizer)))


def test_whole_tensors_of_the_programs_are_the_callers_own(play):
    play(2, slow_weights_ahead)


def after_other_changes():
    twins = Twins(name="AdamW", groups=lambda model: model[0].parameters(), **ADAM)
    twins.train(1)
    held = twins.both(lambda _, optimizer: optimizer.state)  # as a wrapper holds it

    def lend():
        with twins.optimizer.full_state(twins.model[0].weight) as state:
            state["exp_avg"].mul_(2)
        twins.plain.state[twins.plain_model[0].weight]["exp_avg"].mul_(2)

    def add():
        twins.both(lambda model, optimizer: optimizer.add_param_group({"params": model[2].parameters()}))

    def reload():
        twins.optimizer.load_state_dict(twins.optimizer.state_dict())

    for change in (lend, add, reload):
        change()
        time.sleep(LAG_S * rank())
        for state in (state for entries in held for state in entries.values()):
            state["exp_avg"].mul_(-3)
        torch.testing.assert_close(*twins.both(lambda _, optimizer: state_of(optimizer)))


def test_edits_count_after_every_kind_of_change(play):
    play(2, after_other_changes)


def in_8_bits():
    model = torch.nn.Sequential(torch.nn.Linear(7, 1031), torch.nn.Linear(1031, 9))
    optimizer = zerorng.optim.AdamW(model.parameters(), state_bits=8)
    for edit in (every_tensor, through_data, idioms.by_mask, idioms.by_lists):
        loss_of(model, rank()).backward()
        optimizer.step(), optimizer.zero_grad()
        time.sleep(LAG_S * rank())
        edit_all(model, optimizer, edit)
        first = state_of(optimizer)
        dist.barrier()
        torch.testing.assert_close(first, state_of(optimizer), rtol=0, atol=0)
    optimizer.close()


def test_8_bit_moments_count_as_others_do(play):
    play(2, in_8_bits)


def edited_by_the_asker_alone(done):
    """The peer goes on into a collective, or stays busy until the file `done` is there."""
    twins = Twins(name="AdamW", **ADAM)
    twins.train(1)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        if rank() == 0:
            edit_all(twins.model, twins.optimizer, every_tensor)
            with mock.patch.object(_state_fetch, "_PATIENCE_S", 0.5 if done else 20):
                twins.optimizer.state_dict()
            if done:
                done.touch()
        while done and not done.exists():
            time.sleep(0.01)
    return gathered([str(each.message) for each in heard])[0]


def test_a_peer_that_makes_no_such_edit_is_not_waited_for_without_end(play, tmp_path):
    for done in (None, tmp_path / "done"):
        (message,), _ = play(2, edited_by_the_asker_alone, done)
        assert "rank 1 has not done so after" in message


def right_scripts(done):
    """The peer is busy, and so can't be seen to have finished."""

    def if_not_empty(state, param):
        if state["exp_avg"].numel():
            state["exp_avg"].mul_(0.5)

    def on_one_rank(state, param):
        if rank() == 0:
            state["last_norm"] = 2.0

    for number, twins in enumerate(every_kind([KINDS[0], KINDS[4]])):
        twins.train(1)
        for edit in (through_data, if_not_empty):
            twins.both(lambda model, optimizer, edit=edit: edit_all(model, optimizer, edit))
        edit_all(twins.model, twins.optimizer, on_one_rank)
        dist.barrier()
        if rank() == 0:
            edit_all(twins.plain_model, twins.plain, on_one_rank)
            with mock.patch.object(_state_fetch, "_UNSEEN_S", 0.1):
                torch.testing.assert_close(*twins.both(lambda _, optimizer: state_of(optimizer)))
            (done / str(number)).touch()
        while not (done / str(number)).exists():
            time.sleep(0.01)


def test_edits_that_ranks_count_differently_are_not_told(play, tmp_path):
    play(2, right_scripts, tmp_path)


def replaced_then_written():
    twins = Twins(name="AdamW", **ADAM)
    twins.train(1)
    for edit in (idioms.out_of_place, every_tensor):
        time.sleep(LAG_S * rank())
        twins.both(lambda model, optimizer, edit=edit: edit_all(model, optimizer, edit))
        torch.testing.assert_close(*twins.both(lambda _, optimizer: state_of(optimizer)))
        dist.barrier()


def test_writes_to_a_new_tensor_count(play):
    play(2, replaced_then_written)


def behind_a_slow_third():
    twins, pair = Twins(name="AdamW", **ADAM), dist.new_group([1, 2])
    twins.train(1)
    if rank() > 0:
        time.sleep(1.5 * (rank() - 1))
        dist.barrier(pair)
        time.sleep(0.3 * (2 - rank()))
    twins.both(lambda model, optimizer: edit_all(model, optimizer, every_tensor))
    if rank() == 0:
        torch.testing.assert_close(*twins.both(lambda _, optimizer: state_of(optimizer)))
    dist.barrier()


def test_a_peer_that_waits_for_another_is_waited_for(play):
    play(3, behind_a_slow_third)


class Restartable(idioms.Momentum):
    def get_lr(self):
        return self.param_groups[0]["lr"]

    def restart(self):
        for state in self.state.values():
            state["velocity"] = torch.zeros_like(state["velocity"])


def with_the_classes_methods(partition, is_seen):
    model = mlp()
    optimizer = zerorng.ShardedOptimizer(model.parameters(), Restartable, partition=partition)
    loss_of(model, rank()).backward()
    optimizer.step(), optimizer.zero_grad()
    assert not is_seen or len(optimizer.state) == 6
    time.sleep(LAG_S * rank())
    optimizer.restart()
    if rank() == 0:
        assert optimizer.get_lr() == 0.1
        assert [bool(state["velocity"].any()) for state in state_of(optimizer).values()] == [False] * 6
    optimizer.close()


@pytest.mark.parametrize("partition", ["elements", "tensors"])
def test_a_method_of_the_class_is_an_edit_only_if_it_writes(play, partition):
    for is_seen in (False, True):
        play(2, with_the_classes_methods, partition, is_seen)
