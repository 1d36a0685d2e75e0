"""A weight that is resized through `.data` between the build and the first step, as when a vocabulary grows."""

import pytest
import torch

import zerorng
from tests.optim.test_foreign import Rule
from tests.optim.test_unsharded import twins_of
from tests.ranks import on_ranks
from tests.twins import Twins, batch, loss_of, rank, world


def widen(model, _=None, width=300):
    model[0].weight.data, model[0].bias.data = batch("in", shape=(width, 7)), batch("bias", shape=(width,))
    model[2].weight.data = batch("out", shape=(13, width)) / 20


@on_ranks(1, 3)
def test_training_follows_plain_torch():
    makers = [Twins, lambda: Twins(name="RMSprop", eps=0.1), lambda: twins_of(Rule)]
    makers += [lambda each=each: Twins(options={"partition": each}) for each in ("tensors", "none")]
    for make in makers:
        twins = make()
        twins.both(widen)
        twins.train(2)
        torch.testing.assert_close(twins.optimizer.state_dict()["state"], twins.plain.state_dict()["state"])


@on_ranks(2)
def test_in_a_loop_with_uneven_work_and_with_two_optimizers():
    twins = Twins()
    twins.both(widen)
    for index in zerorng.microbatches(3):
        loss_of(twins.model, index).backward()
    (sum(loss_of(twins.plain_model, index) for index in range(3)) / 3).backward()
    twins.step()

    twins = Twins()
    twins.model[4].requires_grad_(False), twins.plain_model[4].requires_grad_(False)
    zerorng.shard(twins.optimizer, model=twins.model)
    twins.both(widen)
    twins.train(2, lambda model, who, scale: who and (loss_of(model, 0) * scale).backward())

    twins = Twins(groups=lambda model: model[:3].parameters())
    heads = zerorng.optim.SGD(twins.model[4].parameters()), torch.optim.SGD(twins.plain_model[4].parameters())
    twins.both(widen)
    twins.backward()
    for head in heads:
        head.step()
    twins.step()


@on_ranks(2)
def test_a_resume_resizes_before_it_loads(tmp_path):
    twins = Twins()
    twins.both(widen)
    twins.train(1)
    zerorng.save(tmp_path, model=twins.model, optimizer=twins.optimizer)
    for from_checkpoint in (True, False):
        again = Twins()
        again.both(widen)
        again.both(lambda model, _: model.load_state_dict(twins.model.state_dict()))
        again.plain.load_state_dict(twins.optimizer.state_dict())
        if from_checkpoint:
            zerorng.load(tmp_path, optimizer=again.optimizer)
        else:
            again.optimizer.load_state_dict(twins.optimizer.state_dict())
        again.train(1)


@on_ranks(2)
def test_ranks_that_resize_differently_all_raise():
    twins = Twins()
    widen(twins.model, width=300 + rank() * world())
    with pytest.raises(zerorng.RankMismatchError, match=r"\(300, 7\).*\(302, 7\)"):
        loss_of(twins.model, 0).backward()


@on_ranks(2)
def test_a_resize_is_told_if_the_backward_pass_reaches_an_optimizer_that_has_trained_first():
    for shape in ((300, 7), (7, 131), (3, 7)):
        head, body = torch.nn.Parameter(torch.ones(5)), torch.nn.Parameter(torch.ones(131, 7))
        older = zerorng.optim.SGD([head], lr=0.1)
        head.sum().backward()
        older.step()
        newer = zerorng.optim.SGD([body], lr=0.1)
        body.data = torch.ones(shape)
        with pytest.raises(RuntimeError, match=r"was torch.float32 \(131, 7\).*resize the model first"):
            (body.sum() * head).sum().backward()
        assert body.unique().tolist() == [1]
        older.close(), newer.close()
