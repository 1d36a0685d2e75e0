"""The kernels must follow whatever a program does to `optimizer.state`, also where it lives in one mapping."""

import copy
import io

import pytest
import torch
from torch import nn

import zerorng
from tests.ranks import run_ranks
from tests.twins import Twins


def replace_data(model, optimizer):
    for own in optimizer.state.values():
        for tensor in own.values():
            tensor.data = tensor.data * 2


def share_memory(model, optimizer):
    for own in optimizer.state.values():
        for tensor in own.values():
            tensor.share_memory_().mul_(2)


def add_a_counter(model, optimizer):
    optimizer.state["counter"] = 3


@pytest.mark.parametrize("edit", [replace_data, share_memory, add_a_counter])
@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_an_edit_between_steps(name, edit):
    twins = Twins() if name == "SGD" else Twins(name=name, lr=0.01, eps=1e-3)
    twins.train(2)
    twins.both(edit)
    twins.train(2)


def test_state_that_is_set_aside_keeps_its_count():
    twins = Twins(name="Adam", lr=0.01, eps=1e-3)
    twins.train(3)
    aside = twins.both(lambda _, optimizer: dict(optimizer.state))
    twins.both(lambda _, optimizer: optimizer.state.clear())
    twins.train(1)
    for (_, optimizer), state in zip(twins.sides, aside, strict=True):
        optimizer.state.update(state)
    twins.train(2)


def _large_twins():
    """Each of two ranks has over 2 MiB of gradient slices, and twice that of moments."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 1031), nn.Tanh(), nn.Linear(1031, 1033))
    return Twins(model, "Adam", options={"max_chunk_bytes": 2**21}, lr=1e-3, eps=1e-3)


def _save_and_resume(folder):
    twins = _large_twins()
    twins.train(2)
    assert not twins.optimizer.state[twins.model[2].weight]["exp_avg"].untyped_storage().resizable()
    file = io.BytesIO()
    torch.save(copy.deepcopy(twins.optimizer.state_dict()), file)
    file.seek(0)
    saved = torch.load(file)
    zerorng.save(folder / "saved", model=twins.model, optimizer=twins.optimizer)
    weights, plain = copy.deepcopy((twins.plain_model.state_dict(), twins.plain.state_dict()))
    twins.train(1)
    for from_checkpoint in (False, True):
        twins.plain_model.load_state_dict(weights)
        twins.plain.load_state_dict(copy.deepcopy(plain))
        if from_checkpoint:
            zerorng.load(folder / "saved", model=twins.model, optimizer=twins.optimizer)
        else:
            twins.model.load_state_dict(weights)
            twins.optimizer.load_state_dict(saved)
        twins.train(1)


def test_mapped_state_through_state_dict_and_a_checkpoint(tmp_path):
    run_ranks(2, _save_and_resume, tmp_path)
