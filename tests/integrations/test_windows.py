"""What scripts do in the middle of an accumulation, against DDP, with SGD, which shows a gradient's scale.

Three or five passes a step are scaled (see zerorng/_engine/trainer_passes.py), so each of these must allow for that.
"""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import zerorng
from tests.integrations import support

accelerate = pytest.importorskip("accelerate")
from accelerate.utils import GradientAccumulationPlugin  # noqa: E402

from tests.integrations.test_accelerate import fresh  # noqa: E402
from zerorng.integrations._windows import run_order  # noqa: E402
from zerorng.integrations.accelerate import Accelerator  # noqa: E402

scenarios = support.Scenarios()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return scenarios.run(tmp_path_factory.mktemp("windows"))


class AddAuxiliaryLoss(torch.autograd.Function):
    """As in mixtures of experts: its backward gives another loss the gradient 1, whatever the pass began with."""

    @staticmethod
    def forward(ctx, hidden, loss):
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones(())


def clamped(gradient):
    return gradient.clamp(-0.01, 0.01)


class Net(torch.nn.Module):
    def __init__(self, recomputes, habit=""):
        super().__init__()
        self.body, self.head, self.recomputes = torch.nn.Linear(5, 37), torch.nn.Linear(37, 3), recomputes
        self.habit = habit
        if "weight's hook" in habit:
            self.body.weight.register_hook(clamped)

    def forward(self, inputs):
        hidden = self.body(inputs).tanh()
        if "auxiliary" in self.habit and (not dist.is_initialized() or dist.get_rank() == 0):
            hidden = AddAuxiliaryLoss.apply(hidden, hidden.square().mean())
        if "activation's hook" in self.habit:
            hidden.register_hook(clamped)
        return checkpoint(self.head, hidden, use_reentrant=True) if self.recomputes else self.head(hidden)


@support.with_warnings
def train(kind, habit, per_exchange=1):
    """Two epochs of eight batches a rank, so each ends in a short step. DDP averages after every pass."""
    plugin = GradientAccumulationPlugin(num_steps=3, sync_each_batch=True)
    options = (
        {"zerorng_options": {"per_exchange": per_exchange, "linear_backward": "vouched" in habit}}
        if kind is Accelerator
        else {}
    )
    accelerator = fresh(kind, gradient_accumulation_plugin=plugin, **options)
    if "overflow" in habit:
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10)
    torch.manual_seed(0)
    net, outsider = Net("reentrant" in habit, habit), torch.ones(3, requires_grad=True)
    parts = [[net.body], [net.head]] if "two optimizers" in habit else [[net.head]] if "loose" in habit else [[net]]
    optimizers = [torch.optim.SGD(torch.nn.ModuleList(each).parameters(), lr=0.1) for each in parts]
    loader = DataLoader(support.regression_data(16 * accelerator.num_processes), 2)
    model, loader, *optimizers = accelerator.prepare(net, loader, *optimizers)
    record, is_ours = {"losses": [], "norms": [], "rates": [], "others": []}, kind is Accelerator

    def norm():
        return torch.nn.utils.get_total_norm([param.grad for param in net.parameters()]).item()

    def second_pass():
        model(torch.full((2, 5), 1.0 + accelerator.process_index)).square().mean().backward()

    for epoch in range(2):
        if epoch and "another size" in habit:
            accelerator.gradient_accumulation_steps = 5 if "odd" in habit else 4
        with (
            accelerator.join_uneven_inputs([model])
            if is_ours and epoch and "join" in habit
            else contextlib.nullcontext()
        ):
            for number, (inputs, targets, _) in enumerate(loader):
                if "before" in habit and (number % 3 == 0) and (epoch or "first" in habit):
                    second_pass()
                if "assigned first" in habit and number % 3 == 0:
                    net.head.bias.grad = torch.ones(3)
                with accelerator.accumulate(model):
                    loss = (model(inputs.requires_grad_()) * outsider - targets).square().mean()
                    overflows = "overflow" in habit and (epoch, number, accelerator.process_index) == (1, 1, 0)
                    is_held = is_ours and "no_sync" in habit and not accelerator.sync_gradients
                    with optimizers[0].optimizer.no_sync() if is_held else contextlib.nullcontext():
                        if "bare" in habit and number % 2:
                            (loss / 3).backward()
                        else:
                            accelerator.backward(loss * torch.inf if overflows else loss)
                    if "after" in habit:
                        second_pass()
                    if "alone" in habit and (accelerator.is_last_process or not is_ours):  # DDP needs every rank.
                        (
                            model(torch.ones(5)).square().mean() * (accelerator.num_processes if is_ours else 1)
                        ).backward()
                    if "assigned" in habit:
                        for param in list(net.parameters())[:: 2 if "some" in habit else 1]:
                            param.grad = param.grad.clamp(-0.05, 0.05)
                    if "read" in habit or (accelerator.sync_gradients and "overflow" not in habit):
                        record["norms"].append(norm())
                    if "logged" in habit and per_exchange == 1:
                        record["logged"] = accelerator.is_main_process and norm()
                        accelerator.wait_for_everyone()
                    if "clip" in habit:
                        accelerator.clip_grad_norm_(net.parameters(), 0.3)
                    if "in place" in habit:
                        net.head.weight.grad.add_(net.head.weight.detach(), alpha=0.1)
                    for optimizer in optimizers:
                        optimizer.step()
                    if accelerator.sync_gradients and not ("uncleared" in habit and number > 4):
                        net.zero_grad(set_to_none="zeros" not in habit)
                record["losses"].append(loss.item())
                record["others"] += [] if overflows else [inputs.grad, outsider.grad]
                outsider.grad = None
    return record | {"weights": support.weights_of(net)}


HABITS = {  # and a part of the notice that two ranks get
    "nothing special": "",
    "read": "",
    "zeros": "",
    "reentrant": "the autograd function CheckpointFunction",
    "reentrant, vouched for": "",
    "an auxiliary loss on rank 0": "the autograd function AddAuxiliaryLoss",
    "an auxiliary loss, overflow": "the autograd function AddAuxiliaryLoss",
    "a weight's hook": "a hook on a parameter",
    "an activation's hook": "a hook on an activation",
    "two optimizers": "",
    "overflow": "",
    "another size": "",
    "another size, odd": "",
    "uncleared": "",
    "uncleared, another size, odd": "Clear the gradient before",
    "uncleared, another size": "",
    "a pass before": "several backward passes",
    "a pass before the first": "several backward passes",
    "a pass after, logged by rank 0": "several backward passes",
    "a pass after, reentrant, two optimizers": "several backward passes",
    "a pass alone": "",
    "a bare pass": "divided by 3",
    "clip": "changed between two micro-batches",
    "in place": "changed between two micro-batches",
    "assigned": "changed between two micro-batches",
    "some assigned": "changed between two micro-batches",
    "assigned, read": "changed between two micro-batches",
    "some assigned, read": "changed between two micro-batches",
    "assigned first": "changed between two micro-batches",
    "no_sync, logged by rank 0": '"per_exchange"',
    "loose": "no sharded optimizer holds the trainable parameter 'body",
    "join": "run out of data",
}


def compare():
    ways = [(Accelerator, 1), (Accelerator, 3), (accelerate.Accelerator, 1)]
    return {habit: [train(kind, habit, per_exchange) for kind, per_exchange in ways] for habit in HABITS}


@scenarios.on_two_ranks
def together(folder):
    return compare()


@scenarios.on_one_process
def alone(folder):
    return compare()


@pytest.mark.parametrize("habit", HABITS)
def test_the_gradient_is_ddps(results, habit):
    for found in [*results["together"], results["alone"]]:
        *ours, stock = found[habit]
        for each in ours:
            support.assert_same_run(each, stock)
            torch.testing.assert_close(each["others"], stock["others"])
            assert each["runtime"] == []


@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_is_told_of_only_if_it_breaks_the_equal_bits(results, habit):
    notices = results["together"][0][habit][0]["notices"]
    assert len(set(notices)) == len(notices)
    assert any(HABITS[habit] in notice for notice in notices) if HABITS[habit] else notices == []


@scenarios.on_two_ranks
def by_hand(folder):
    @support.with_warnings
    def run(per_exchange, uses_loop=False, unsynced=10):
        accelerator = fresh(zerorng_options={"per_exchange": per_exchange})
        torch.manual_seed(0)
        net = Net(recomputes=False)
        model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=0.1))
        indices = zerorng.microbatches(12) if uses_loop else range(dist.get_rank(), 12, 2)
        for index in indices:
            with accelerator.no_sync(model) if index < unsynced else contextlib.nullcontext():
                accelerator.backward(model(torch.full((5,), index / 9)).square().sum() / (1 if uses_loop else 6))
        optimizer.step()
        return {"weights": support.weights_of(net), "sent": optimizer.optimizer.last_step.gradient_bytes_sent}

    return [run(1), run(2), run(4), run(6), run(2, uses_loop=True), run(2, unsynced=0)]


def test_per_exchange_holds_the_passes_that_a_script_keeps_from_syncing(results):
    runs = results["by_hand"][0]
    assert [each["sent"] / runs[3]["sent"] for each in runs] == [6, 3, 2, 1, 6, 6]
    torch.testing.assert_close([each["weights"] for each in runs], [runs[0]["weights"]] * 6)


def test_accumulating_by_hand_is_told_unless_zerorng_deals_the_micro_batches(results):
    (notice,), none, (without_no_sync,) = (results["by_hand"][0][number]["notices"] for number in (0, 4, 5))
    assert "accelerator.accumulate(model)" in notice and notice == without_no_sync and none == []


@scenarios.on_one_process
def draws(folder):
    accelerator = fresh(gradient_accumulation_steps=3)
    torch.manual_seed(0)
    net = Net(recomputes=False)
    model, _ = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=0.1))
    found = []
    for _ in range(6):  # With no step, as after an overflow.
        found.append(support.split_and_draws())
        with accelerator.accumulate(model):
            found.append(support.split_and_draws())
            accelerator.backward(model(torch.ones(5)).sum())
            found.append(support.split_and_draws())
    return found


def test_no_draw_repeats_in_or_between_micro_batches(results):
    for draws in zip(*results["draws"], strict=True):
        assert len(set(map(repr, draws))) == 18


@pytest.mark.parametrize(("count", "per_exchange"), [(12, 1), (12, 2), (24, 4), (30, 5), (36, 3)])
def test_runs_have_the_same_batches_on_any_number_of_ranks(count, per_exchange):
    def runs(ranks):
        order = run_order(count // ranks, per_exchange)
        laps = [order[start : start + per_exchange] for start in range(0, len(order), per_exchange)]
        return [[position * ranks + rank for position in lap] for lap in laps for rank in range(ranks)]

    assert runs(1) == runs(2) == runs(3) == runs(6)
    assert sorted(batch for run in runs(3) for batch in run) == list(range(count))


@pytest.mark.parametrize("options", [{"per_exchange": 0}, {"per_exchange": 2.0}, {"same_bits": "no"}])
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Accelerator(zerorng_options=options)


@scenarios.on_two_ranks
def idle_at_first(folder):
    accelerator = fresh(gradient_accumulation_steps=3)
    weight = torch.nn.ParameterList([torch.zeros(300)])
    _, optimizer = accelerator.prepare(weight, torch.optim.SGD(weight.parameters(), lr=1.0))
    for number in range(6):
        with accelerator.accumulate(weight):
            if number >= 3 or accelerator.is_main_process:
                accelerator.backward(weight[0].sum())
            optimizer.step(), optimizer.zero_grad()
    return weight[0].unique().tolist()


def test_a_rank_may_make_no_pass_in_the_first_step(results):
    assert results["idle_at_first"] == [pytest.approx([-1.5])] * 2
