"""zerorng's Accelerator against Accelerate's own, which uses DDP."""

import itertools
import operator
import os
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import zerorng
from tests.integrations import support
from tests.integrations.support import Net, refusal, regression_data

accelerate = pytest.importorskip("accelerate")
from accelerate.state import AcceleratorState, GradientState  # noqa: E402
from accelerate.utils import DataLoaderConfiguration, DistributedDataParallelKwargs, set_seed  # noqa: E402

from zerorng.integrations.accelerate import Accelerator  # noqa: E402

scenarios = support.Scenarios()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return scenarios.run(tmp_path_factory.mktemp("accelerate"))


def fresh(kind=Accelerator, **arguments):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    return kind(**{"cpu": True} | arguments)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def adamw(model):
    groups = [
        {"params": model.head.parameters(), "lr": 0.02},
        {"params": [model.body.weight, *model.norm.parameters()]},
    ]
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)


@support.with_warnings
def train(
    kind,
    build=sgd,
    *,
    clip=1e9,
    dropout=0.0,
    apart=False,
    unprepared=False,
    scaler=False,
    sampler=None,
    seed=3,
    stop=None,
    **arguments,
):
    """The loop of Accelerate's manual, for two epochs. `save` and `resume` are (folder, epoch, batches done).

    With a `stop`, rank 1 gets a signal in its third batch, and the loop then saves to the folder of `save` and ends.
    """
    save, resume = arguments.pop("save", None), arguments.pop("resume", None)
    accelerator = fresh(kind, **arguments)
    if scaler:  # Accelerate makes one only on a GPU.
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10)
    set_seed(seed, device_specific=True)  # Unequal weights, which the ranks must make equal.
    model = bare = Net(dropout)
    optimizer = build(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.8)
    loader = DataLoader(regression_data(), batch_size=4, shuffle=sampler is None, sampler=sampler)
    if apart:  # The scheduler is not prepared at all.
        model, loader, optimizer = (accelerator.prepare(item) for item in (model, loader, optimizer))
    elif unprepared:
        model, loader = accelerator.prepare(model, loader)
    else:
        optimizer, model, loader, scheduler = accelerator.prepare(optimizer, model, loader, scheduler)
    if stop:
        support.signal_in_forward(bare, rank=1, number=3)
    first_epoch, skipped = resume[1:] if resume else (0, 0)
    if resume:
        accelerator.load_state(resume[0])
    record = {"losses": [], "norms": [], "rates": [], "seen": [], "skips": []}
    for epoch in range(first_epoch, 2):
        loader.set_epoch(epoch)
        batches = accelerator.skip_first_batches(loader, skipped) if skipped else loader
        for done, (inputs, targets, numbers) in enumerate(batches, skipped + 1):
            with accelerator.accumulate(model):
                loss = (model(inputs) - targets).square().mean()
                overflows = scaler and (epoch, done, accelerator.process_index) == (1, 6, 1)
                accelerator.backward(loss * torch.inf if overflows else loss)
                if accelerator.sync_gradients and not scaler:
                    record["norms"].append(float(accelerator.clip_grad_norm_(model.parameters(), clip)))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            record["losses"].append(loss.item())
            record["rates"].append(optimizer.param_groups[0]["lr"])
            record["skips"].append(accelerator.optimizer_step_was_skipped)
            record["seen"] += numbers.tolist()
            if save and save[1:] == (epoch, done):
                accelerator.save_state(save[0])
            if stop and stop.requested:
                accelerator.save_state(save[0])
                return {"stopped": (epoch, done)}
        skipped = 0
    return record | {
        "weights": support.weights_of(bare),
        "masks": bare.masks,
        "state": support.state_numel(optimizer),
        "is_wrapped": model is not bare,
    }


COMPARED = {
    "sgd": {},
    "adamw, clipped and accumulated": {"build": adamw, "clip": 0.5, "gradient_accumulation_steps": 4},
    "prepared one by one": {"apart": True},
    "an optimizer that is not prepared": {"unprepared": True, "clip": 0.5},
    "a layer that no optimizer holds": {"build": lambda net: sgd(net.head), "clip": 0.5},
    "buffers left alone": {"kwargs_handlers": [DistributedDataParallelKwargs(broadcast_buffers=False)]},
    "bf16": {"mixed_precision": "bf16"},
    "a scaler that meets an overflow": {"scaler": True},
    "adagrad, whose constructor makes state": {
        "build": lambda net: torch.optim.Adagrad(net.parameters(), 0.1, 0, 0, 2)
    },
}


@scenarios.on_two_ranks
def compared(folder):
    return {name: (train(Accelerator, **way), train(accelerate.Accelerator, **way)) for name, way in COMPARED.items()}


@pytest.mark.parametrize("name", COMPARED)
def test_it_trains_as_ddp_does(results, name):
    (ours, stock), (other, other_stock) = (by_name[name] for by_name in results["compared"])
    assert stock["is_wrapped"] and not ours["is_wrapped"]
    assert set(ours["warnings"]) <= set(stock["warnings"])
    assert ours["skips"] == stock["skips"] == other["skips"]
    support.assert_same_run(ours, stock)
    # DDP leaves rank 1's buffers as they are until the next forward pass.
    support.assert_same_run(other | {"weights": {}}, other_stock | {"weights": {}})
    if name not in ("buffers left alone", "a scaler that meets an overflow"):
        support.assert_equal_weights(ours, other)


def test_the_settings_under_test_take_effect(results):
    runs = {name: ours for name, (ours, _) in results["compared"][1].items()}
    assert max(runs["adamw, clipped and accumulated"]["norms"]) > 0.5
    assert sum(runs["a scaler that meets an overflow"]["skips"]) == 1
    assert runs["prepared one by one"]["rates"][-1] < 0.1
    assert runs["bf16"]["losses"] != runs["sgd"]["losses"] != runs["buffers left alone"]["losses"]


def test_the_state_is_split_over_the_ranks(results):
    (ours, stock), (other, _) = (by_name["sgd"] for by_name in results["compared"])
    assert ours["state"] + other["state"] == stock["state"]
    assert min(ours["state"], other["state"]) > 0


@scenarios.on_two_ranks
def resumed(folder):
    way = {"build": adamw, "clip": 0.5, "dropout": 0.5, "gradient_accumulation_steps": 2}
    way["dataloader_config"] = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=1)
    unbroken = train(Accelerator, **way, save=(folder / "a", 0, 4))
    train(accelerate.Accelerator, adamw, save=(folder / "stock", 0, 6), sampler=range(48))
    dist.barrier()
    crossed = [train(kind, adamw, resume=(folder / "stock", 1, 0), sampler=range(48)) for kind in KINDS]
    again = train(Accelerator, **way, resume=(folder / "a", 0, 4), seed=99)
    with zerorng.StopOnSignal() as stop:
        stopped = train(Accelerator, **way, stop=stop, save=(folder / "signalled",))["stopped"]
    dist.barrier()
    signalled = stopped, train(Accelerator, **way, resume=(folder / "signalled", *stopped))
    return {"unbroken": unbroken, "again": again, "crossed": crossed, "signalled": signalled}


KINDS = (Accelerator, accelerate.Accelerator)


def test_a_resume_in_mid_epoch_matches_with_dropout_on(results):
    for runs in results["resumed"]:
        support.assert_continues(runs["again"], runs["unbroken"])


def test_a_signal_to_one_rank_stops_all_when_the_accumulation_is_over(results):
    for runs in results["resumed"]:
        stopped, again = runs["signalled"]
        assert stopped == (0, 4)
        support.assert_continues(again, runs["unbroken"])


def test_it_resumes_from_a_stock_checkpoint(results):
    support.assert_same_run(*results["resumed"][0]["crossed"])


@scenarios.on_two_ranks
def seeded(folder):
    def masks(seed=None, **arguments):
        accelerator = fresh(**arguments)
        if seed is not None:
            set_seed(seed)
        model = Net(0.5)
        model, _ = accelerator.prepare(model, sgd(model))
        model(torch.randn(4, 5, generator=torch.Generator().manual_seed(0)))
        return model.masks[0]

    found = {"1": masks(1), "2": masks(2), "1 again": masks(1), "option": masks(2, zerorng_options={"seed": 1})}
    zerorng.init(1)
    return found | {"init": masks()}


def test_replicas_get_distinct_dropout_from_one_seed(results):
    first, second = results["seeded"]
    assert len({first["1"], second["1"], first["2"], second["2"]}) == 4
    assert first["1"] == first["1 again"] == first["option"] == first["init"]
    support.assert_distinct_masks([runs["unbroken"] for runs in results["resumed"]])


@scenarios.on_two_ranks
def shuffled(folder):
    return train(Accelerator, sampler=support.GlobalShuffle(48))


def test_a_sampler_on_the_global_generator_still_covers_each_epoch(results):
    support.assert_epochs_cover(results["shuffled"], 48)


def prepared(*others, seed=lambda: set_seed(0), **arguments):
    """A function that takes one step, and the `others`, prepared."""
    accelerator = fresh(**arguments)
    seed()
    model = Net(0.5)
    model, optimizer, *others = accelerator.prepare(model, sgd(model), *others)

    def step():
        accelerator.backward(model(torch.ones(2 + accelerator.process_index, 5)).sum())
        optimizer.step(), optimizer.zero_grad()

    return step, *others


HABITS = {
    "one seed": ({}, [True] * 4),
    "a seed for each rank": ({"seed": lambda: set_seed(0, device_specific=True)}, [False] * 4),
    "NumPy's for each rank": ({"seed": lambda: (set_seed(0), np.random.seed(dist.get_rank()))}, [True] * 3 + [False]),
    "torch's for each rank": (
        {"seed": lambda: (set_seed(0), torch.manual_seed(dist.get_rank()))},
        [False] * 2 + [True] * 2,
    ),
    "draws=None": ({"zerorng_options": {"draws": None}}, [False] * 4),
    "init's draws": ({"seed": lambda: (zerorng.init(0, draws="different"), set_seed(0))}, [False] * 4),
}


@scenarios.on_two_ranks
def habits(folder):
    found = {}
    for name, (way, _) in HABITS.items():
        zerorng.rng.reset()
        (step,) = prepared(**way)
        found[name] = [support.split_and_draws()]
        step()
        found[name].append(support.split_and_draws())
    return found


@pytest.mark.parametrize("name", HABITS)
def test_draws_after_prepare_are_equal_where_the_script_seeded_ranks_alike(results, name):
    for first, second in zip(*(found[name] for found in results["habits"]), strict=True):
        assert list(map(operator.eq, first, second)) == HABITS[name][1]


@scenarios.on_two_ranks
def loaders(folder):
    def read(step, loader, count=None):
        return [int(number) for batch in itertools.islice(loader, count) if not step() for number in batch]

    undispatched = DataLoaderConfiguration(dispatch_batches=False)
    step, loader = prepared(DataLoader(support.SelfShuffling(), batch_size=4), dataloader_config=undispatched)
    found = {"self-shuffling": {"seen": read(step, loader) + read(step, loader)}}
    step, loader = prepared(DataLoader(range(48), batch_size=4, sampler=support.GlobalShuffle(48)))
    if dist.get_rank() == 0:
        next(iter(loader))
    found["cut short"] = [read(step, loader, count) for count in (1, 1, 5, 5)]
    found["cut short"] += [read(lambda: None, loader, 5) for _ in range(2)]
    return found | {"zerorng's": read(*prepared(zerorng.data.loader(range(64), 4, 4, stop_step=4)))}


def test_a_data_set_that_shuffles_itself_covers_each_epoch(results):
    support.assert_epochs_cover([found["self-shuffling"] for found in results["loaders"]], 48)


def test_each_epoch_that_is_cut_short_has_a_new_order_that_the_ranks_share(results):
    epochs = list(map(operator.add, *(found["cut short"] for found in results["loaders"])))
    assert len({tuple(epoch[:4]) for epoch in epochs}) == 6
    assert [len(set(epoch)) for epoch in epochs] == [8, 8, 40, 40, 40, 40]


def test_a_loader_of_zerorngs_is_not_split_again(results):
    first, second = (found["zerorng's"] for found in results["loaders"])
    assert sorted(first + second) == list(range(64))


@scenarios.on_two_ranks
def uneven(folder):
    accelerator = fresh()
    set_seed(0)
    model = Net()
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    loader = DataLoader(regression_data(20), batch_size=4)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    seen = []
    with accelerator.join_uneven_inputs([model], even_batches=False):
        for inputs, targets, numbers in loader:
            accelerator.backward((model(inputs) - targets).square().mean())
            accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            seen += numbers.tolist()
    return {"weights": support.weights_of(model), "seen": seen, "after": (len(loader), scheduler.get_last_lr())}


def test_ranks_may_have_unequal_numbers_of_batches(results):
    first, second = results["uneven"]
    assert sorted(first["seen"] + second["seen"]) == list(range(20))
    assert first["after"] == second["after"] == (3, [pytest.approx(0.1 * 0.9**6)])
    support.assert_equal_weights(first, second)


@scenarios.on_two_ranks
def refused(folder):
    def prepare_sharded(**options):
        model = Net()
        fresh(zerorng_options=options).prepare(model, zerorng.optim.SGD(model.parameters(), max_chunk_bytes=1024))

    def in_tensor_group():
        zerorng.init(0, tensor_parallel=2)
        fresh().prepare(sgd(Net()))

    hook = DistributedDataParallelKwargs(comm_hook=accelerate.utils.DDPCommunicationHookType.FP16)
    with mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true"):
        found = {"ACCELERATE_USE_FSDP is set": refusal(fresh)}
    with mock.patch.dict(os.environ, WORLD_SIZE="1", LOCAL_RANK="-1"):
        found["pass cpu=True"] = refusal(fresh)
    found |= {
        "DeepSpeed, and can't run with it. Leave out deepspeed_plugin": refusal(fresh, deepspeed_plugin=object()),
        "comm_hook": refusal(fresh, kwargs_handlers=[hook]),
        "takes its place: remove it": refusal(fresh().prepare, torch.nn.parallel.DistributedDataParallel(Net())),
        "LBFGS can't be sharded": refusal(fresh().prepare, torch.optim.LBFGS(Net().parameters())),
        "is sharded already, with 1024": refusal(prepare_sharded, max_chunk_bytes="1MiB"),
        "nothing was raised": refusal(prepare_sharded, max_chunk_bytes="1KiB"),
        "Leave out tensor_parallel=": refusal(in_tensor_group),
    }
    zerorng._layout.install(None)
    return found


def test_what_cannot_work_is_refused_on_all_ranks_with_the_cure(results):
    for wanted, message in itertools.chain(*(found.items() for found in results["refused"])):
        assert wanted in message


@scenarios.on_one_process
def alone(folder):
    way = {"build": adamw, "clip": 0.5, "gradient_accumulation_steps": 2, "sampler": range(48)}
    return {
        "compared": [train(kind, **way) for kind in KINDS],
        "crossed": [train(kind, **way, resume=(folder / "a", 1, 0)) for kind in KINDS],
    }


def test_one_process_trains_as_without_zerorng(results):
    support.assert_same_run(*results["alone"]["compared"])


def test_a_checkpoint_of_two_ranks_resumes_on_one_with_or_without_zerorng(results):
    support.assert_same_run(*results["alone"]["crossed"])


def test_each_run_of_one_accelerator_follows_its_own_seed():
    accelerator, outputs = fresh(), []
    for seed in (1, 2, 1):
        set_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Dropout(0.5))
        model, optimizer = accelerator.prepare(model, sgd(model))
        for _ in range(2):
            accelerator.backward((output := model(torch.ones(4))).sum())
            optimizer.step(), optimizer.zero_grad()
        outputs.append((output.ne(0).tolist(), np.random.rand()))
    assert outputs[0] == outputs[2] and all(map(operator.ne, *outputs[:2]))
