"""Being a torch optimizer, and saying what happens."""

import copy
import dataclasses
import math
import os
import pickle
import threading
import time
import warnings

import psutil
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import zerorng
from tests.ranks import on_ranks
from tests.twins import Twins, digest, loss_of, mlp, rank


@on_ranks(2)
def test_hooks_fire_once_and_custom_keys_are_kept():
    twins = Twins(name="RMSprop", groups=lambda m: [{"params": m.parameters(), "tag": "body"}], lr=0.001)
    optimizer, calls = twins.optimizer, []
    for event in (
        "step_pre",
        "step_post",
        "state_dict_pre",
        "state_dict_post",
        "load_state_dict_pre",
        "load_state_dict_post",
    ):
        getattr(optimizer, f"register_{event}_hook")(lambda *_, event=event: calls.append(event))
    register_optimizer_step_post_hook(
        lambda stepped, *_: calls.append("global") if stepped is not twins.plain else None
    )
    twins.train(1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == [
        "step_pre",
        "step_post",
        "global",
        "state_dict_pre",
        "state_dict_post",
        "load_state_dict_pre",
        "load_state_dict_post",
    ]
    assert optimizer.param_groups[0]["tag"] == "body" and isinstance(optimizer, torch.optim.Optimizer)
    twins.both(lambda _, optimizer: optimizer.param_groups[0].update(alpha=0.5, eps=1e-3))
    twins.train(1)


@on_ranks(2)
def test_state_that_the_program_resets_is_followed():
    twins = Twins(name="AdamW", lr=0.001)
    for reset in (
        lambda _, optimizer: optimizer.state.clear(),
        lambda _, optimizer: [state["exp_avg"].zero_() for state in optimizer.state.values()],
        lambda _, optimizer: [state.update(step=torch.tensor(9.0)) for state in optimizer.state.values()],
    ):
        twins.train(2)
        twins.both(reset)
    twins.train(1)


def test_copying_says_why_not():
    optimizer = zerorng.optim.AdamW(mlp().parameters())
    for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match=r"Save optimizer\.state_dict"):
            duplicate(optimizer)


@on_ranks(2, 3)
def test_a_second_optimizer_takes_over_with_the_gradient():
    twins = Twins()
    twins.train(1)
    twins.backward()
    old = twins.optimizer
    twins.optimizer = zerorng.optim.SGD(twins.model.parameters(), lr=0.3)
    twins.plain = torch.optim.SGD(twins.plain_model.parameters(), lr=0.3)
    twins.sides = [(twins.model, twins.optimizer), (twins.plain_model, twins.plain)]
    twins.train(2)
    assert len(old.state_dict()["state"]) == 6
    with pytest.raises(RuntimeError, match="taken over"):
        old.step()


@pytest.mark.parametrize("transport", ["shared_memory", "sockets", "process_group"])
@on_ranks(2)
def test_close_releases_threads_descriptors_and_memory(transport):
    def open_files():
        return {(entry.name, os.path.realpath(entry)) for entry in os.scandir("/proc/self/fd")}

    def resources():
        """A rank also has descriptors that last only a moment, even with no optimizer. They don't count."""
        shared = [each.path for each in psutil.Process().memory_maps() if each.path.startswith("/dev/shm")]
        threads, files = threading.enumerate(), open_files()
        time.sleep(0.1)
        lasting = {(number, path) for number, path in files & open_files() if not path.endswith("/fd")}
        return {*threads, *shared, *lasting}

    before, model = resources(), mlp()
    for _ in range(3):
        optimizer = zerorng.optim.AdamW(model.parameters(), transport=transport)
        loss_of(model, rank()).backward()
        optimizer.step()
        assert optimizer.transport == transport and resources() - before
        if rank() == 0:
            assert len(optimizer.state_dict()["state"]) == 6
        optimizer.close(), optimizer.close()
        assert not (left := resources() - before), left
        assert model[0].weight.grad is None
    with pytest.raises(RuntimeError, match="closed"):
        optimizer.step()


@pytest.mark.parametrize("clip", [None, 0.1])
@on_ranks(2, 3)
def test_a_non_finite_gradient_on_one_rank_stops_all(clip):
    for policy in ("skip", "raise"):
        options = {"max_grad_norm": clip, "nonfinite": policy, "seed": 0}
        twins = Twins(name="AdamW", groups=lambda m: m.named_parameters(), options=options, lr=0.001)
        for bad in (math.inf, math.nan):
            twins.train(1)
            poison = torch.zeros(13, 131).index_put((torch.tensor(12), torch.tensor(99)), torch.tensor(bad))
            (
                loss_of(twins.model, 0) + (twins.model[2].weight * poison).sum()
                if rank() == 1
                else loss_of(twins.model, 0)
            ).backward()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                if policy == "raise":
                    with pytest.raises(zerorng.NonFiniteGradientError, match=r"'2\.weight'"):
                        twins.optimizer.step()
                else:
                    twins.optimizer.step()
            assert ["'2.weight'" in str(w.message) for w in caught] == [True] * (policy == "skip" and rank() == 0)
            assert twins.optimizer.last_step.skipped and not math.isfinite(twins.optimizer.last_step.grad_norm)
            twins.optimizer.zero_grad()
            twins.check()
        twins.train(1)
        assert not twins.optimizer.last_step.skipped


def test_a_long_row_of_skips_raises():
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = zerorng.optim.SGD([weight], lr=0.1)
    (weight * math.nan).sum().backward()
    with pytest.warns(RuntimeWarning, match="skipped"):
        for _ in range(19):
            optimizer.step()
    with pytest.raises(zerorng.NonFiniteGradientError, match="20 skipped steps in a row"):
        optimizer.step()
    with pytest.raises(dataclasses.FrozenInstanceError):
        optimizer.last_step.skipped = False


@on_ranks(3)
def test_the_drift_check_names_the_parameter_and_rank():
    twins = Twins(groups=lambda m: m.named_parameters(), options={"check_every": 2})
    twins.train(3)
    if rank() == 2:
        twins.model[2].bias.data[5] += 1e-6
    with pytest.raises(zerorng.RankMismatchError, match=r"'2\.bias' on rank 2 differs"):
        twins.optimizer.step()
    zerorng.broadcast_module(twins.model)
    twins.train(1)


@on_ranks(2)
def test_phases_show_in_the_profiler():
    twins = Twins()
    with torch.profiler.profile() as profile:
        twins.train(1)
    phases = {"zerorng.agree", "zerorng.reduce_scatter", "zerorng.norm", "zerorng.update_and_gather"}
    assert phases <= {event.name for event in profile.events()}


@on_ranks(2)
def test_equal_generators_are_warned_of_once_and_left_alone():
    models = [mlp(), mlp()]
    before = digest([torch.get_rng_state()])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for model in models:
            zerorng.optim.SGD(model.parameters(), lr=0.1).step()
    assert ["dropout masks" in str(w.message) for w in caught] == [True] * (rank() == 0)
    assert digest([torch.get_rng_state()]) == before
