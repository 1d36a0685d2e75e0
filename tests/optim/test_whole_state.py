"""Programs that read and edit optimizer state as they would under DDP, against plain torch."""

import copy
import io
import logging
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import zerorng
from tests.ranks import on_ranks, run_ranks
from tests.twins import Twins, assert_same_everywhere, batch, digest, loss_of, mlp, rank, world

ADAM = {"lr": 0.01, "eps": 1e-3}
# The fused kernels, torch's own classes on slices, and whole tensors on one owner.
KINDS = [
    ("AdamW", {}, ADAM),
    ("SGD", {}, {"lr": 0.1, "momentum": 0.5}),
    ("NAdam", {}, ADAM),
    ("Adagrad", {}, ADAM),
    ("AdamW", {"partition": "tensors"}, ADAM),
    ("AdamW", {"partition": "none"}, ADAM),
    ("Adafactor", {}, {"lr": 0.01}),
]


def every_kind(kinds=KINDS):
    for name, options, hyper in kinds:
        torch.manual_seed(0)  # One tensor that is cut, and one that falls to a single rank.
        twins = Twins(
            nn.Sequential(nn.Linear(7, 61), nn.Tanh(), nn.Linear(61, 1, bias=False)), name, options=options, **hyper
        )
        yield twins
        twins.optimizer.close()


def pairs(twins):
    return zip(twins.model.parameters(), twins.plain_model.parameters(), strict=True)


def assert_same_state(twins, first=None):
    """In `state_dict()`, and in the `full_state` of all parameters or of the `first` few."""
    for param, plain_param in list(pairs(twins))[:first]:
        with twins.optimizer.full_state(param) as state:
            torch.testing.assert_close(state, twins.plain.state.get(plain_param, {}))
    theirs = {index: state for index, state in twins.plain.state_dict()["state"].items() if state}
    torch.testing.assert_close(twins.optimizer.state_dict()["state"], theirs)
    assert_same_everywhere(None)  # No rank edits its state while another is still asking for it.


def edit_both(twins, edit):
    for param, plain_param in pairs(twins):
        with twins.optimizer.full_state(param) as state:
            edit(state, param)
        edit(twins.plain.state[plain_param], plain_param)


def moments(state):
    return [key for key, value in state.items() if isinstance(value, torch.Tensor) and value.dim()]


def reset_rows(state, param):
    for key in moments(state):
        state[key].data[::2] *= 0.25


def rebind(state, param):
    state.update({key: state[key].abs().flip(0) for key in moments(state)})
    if "step" in state:
        state["step"] = state["step"] + 5


def add_a_key(state, param):
    state["mask"], state["note"] = param.detach() > 0, 3


def drop_a_key(state, param):
    del state["mask"]


@on_ranks(1, 3)
def test_full_state_is_torchs_and_keeps_what_was_written():
    for twins in every_kind():
        assert_same_state(twins, first=1)
        twins.train(2)
        for edit in (reset_rows, rebind, add_a_key, drop_a_key):
            edit_both(twins, edit)
            twins.train(1)
        assert_same_state(twins)
        if "Adagrad" not in type(twins.plain).__name__:  # It makes its state when it is built.
            edit_both(twins, lambda state, _: state.clear())
            assert len(twins.optimizer.state) == 0
            twins.train(2)


@on_ranks(1, 3)
def test_state_can_be_given_before_the_first_step():
    def fill(state, param):
        state.update(step=torch.tensor(4.0), exp_avg=param.detach() / 9, exp_avg_sq=param.detach().square())

    for twins in every_kind([KINDS[0], KINDS[4]]):
        edit_both(twins, fill)
        assert_same_state(twins)
        twins.train(2)
        assert_same_state(twins)


@on_ranks(3)
def test_a_block_that_goes_wrong_raises_on_all_and_keeps_nothing():
    twins = Twins(name="AdamW", **ADAM)
    twins.train(1)
    optimizer, weight, bias = twins.optimizer, twins.model[0].weight, twins.model[0].bias

    def fail(state):
        raise ZeroDivisionError("the program's own")

    on_one = [
        (lambda state: state["exp_avg"][0, 0].add_(1), r"state\['exp_avg'\] .* on rank 2"),  # in rank 0's slice
        (lambda state: state["step"].add_(1), r"state\['step'\] .* on rank 2"),
        (lambda state: state.pop("exp_avg"), "deleted on rank 2"),
        (lambda state: state.update(exp_avg=torch.zeros(7, 131)), r"shape \(7, 131\), but .* \(131, 7\)"),
        (lambda state: state.update(master=weight.detach()), "'master' is taken"),
        (fail, "the program's own"),
    ]
    for edit, message in on_one:
        kinds = ZeroDivisionError if edit is fail and rank() == 2 else ValueError
        with pytest.raises(kinds, match=message), optimizer.full_state(weight) as state:
            state["exp_avg_sq"].zero_()
            if rank() == 2:
                edit(state)
    for other, message in ((bias, "the parameter is"), (torch.ones(2), "does not hold that Tensor")):
        with pytest.raises(ValueError, match=message), optimizer.full_state(other if rank() == 1 else weight):
            pass
    with pytest.raises(ValueError, match="stepped inside full_state"), optimizer.full_state(weight) as state:
        twins.train(1)
        state["exp_avg"].zero_()
    with optimizer.full_state(weight), optimizer.full_state(bias):  # Blocks that only read undo nothing.
        twins.train(1)
    assert_same_state(twins)


def _edit_bf16():
    model = mlp(torch.bfloat16)
    optimizer = zerorng.optim.NAdam(model.parameters(), **ADAM)
    for step in range(4):
        for index in zerorng.microbatches(2):
            loss_of(model, step, index).backward()
        optimizer.step(), optimizer.zero_grad()
        before = optimizer.state_dict()["state"][0]
        with optimizer.full_state(model[0].weight) as state:
            assert "master" not in state and state["exp_avg"].dtype == torch.float32
            state["exp_avg"] = torch.ones_like(model[0].weight)
        optimizer.state[model[2].weight]["exp_avg"] = torch.ones_like(model[2].weight)
        torch.testing.assert_close(optimizer.state_dict()["state"][0], before | {"exp_avg": torch.ones(131, 7)})
    return digest(model.parameters())


def test_edits_leave_masters_alone_and_give_the_same_bits_at_any_size():
    assert run_ranks(2, _edit_bf16) == run_ranks(1, _edit_bf16) * 2


@on_ranks(2)
def test_odd_parameters():
    torch.manual_seed(0)
    values = [torch.randn(()), torch.randn(0, 3), torch.randn(9, 31, dtype=torch.complex64), torch.randn(31, 9).t()]

    def work(model, who, scale):
        (sum((param - who).abs().square().sum() for param in model) * scale).backward()

    def halve(state, param):
        state["exp_avg"] *= 0.5

    for partition in ("elements", "tensors"):
        twins = Twins(nn.ParameterList(copy.deepcopy(values)), "Adam", options={"partition": partition}, **ADAM)
        twins.train(1, work)
        edit_both(twins, halve)
        twins.train(1, work)
        twins.both(lambda model, optimizer: [optimizer.state[p].update(exp_avg=p.detach() / 7) for p in model])
        assert_same_state(twins)
        twins.train(1, work)


@on_ranks(3)
def test_every_rank_counts_the_steps_of_every_parameter():
    def assert_counts(twins, state):
        for param, plain_param in pairs(twins):
            ours, theirs = state.get(param, {}), twins.plain.state.get(plain_param, {})
            assert (ours.get("step"), moments(ours)) == (theirs.get("step"), moments(theirs))

    def body_only(model, who, scale):
        (model[0](batch(who)).square().mean() * scale).backward()

    for twins in every_kind():
        twins.train(2, body_only), twins.train(2)
        kept = twins.optimizer.state  # as a wrapper keeps it
        assert_counts(twins, kept)
        twins.train(1, body_only)
        assert_counts(twins, kept)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            (loss_of(twins.model) * torch.inf).backward(), twins.optimizer.step(), twins.optimizer.zero_grad()
        assert_counts(twins, kept)
        twins.both(lambda _, optimizer: [own["step"].zero_() for own in optimizer.state.values() if "step" in own])
        twins.train(1)
        assert_counts(twins, kept)
        saved = twins.optimizer.state_dict()
        kept = None if "Adagrad" in type(twins.plain).__name__ else kept
        twins.optimizer.load_state_dict(saved)
        assert_counts(twins, twins.optimizer.state)
        if kept is not None:
            twins.both(lambda _, optimizer: optimizer.state.clear())
            twins.train(2)
            assert_counts(twins, kept)


def zeros(state, param):
    state.update({key: torch.zeros_like(param) for key in moments(state)})


def by_mask(state, param):
    for key in moments(state):
        state[key].mul_(param > 0)
        state[key][param.abs() > 0.3] = 0


def by_rows(state, param):
    scales = torch.linspace(0, 1, len(param)).view(-1, *[1] * (param.dim() - 1))
    for key in moments(state):
        state[key] *= scales


def out_of_place(state, param):
    state.update({key: torch.where(param > 0, state[key], 0) * param.detach().abs() for key in moments(state)})


def by_lists(state, param):
    keys = moments(state)
    torch._foreach_lerp_([state[key] for key in keys], [param.detach().abs()] * len(keys), 0.25)
    state.update(zip(keys, torch._foreach_mul([state[key] for key in keys], 0.5), strict=True))


def everything(state, param):
    for key in moments(state):
        state[key][:] = param.detach().square()
        state[key].data[state[key] > 0.01] = 0.01


@on_ranks(1, 3)
def test_whole_tensors_in_the_live_state_give_torchs_result():
    warnings.filterwarnings("error", ".*full_state")
    for twins in every_kind(KINDS[:-1]):
        twins.train(2)
        for edit in (zeros, by_mask, by_rows, out_of_place, by_lists, everything):
            twins.both(lambda model, optimizer, edit=edit: [edit(optimizer.state[p], p) for p in model.parameters()])
            assert_same_state(twins, first=1)
            twins.train(1)
        held = sum(state[key].numel() for state in twins.optimizer.state.values() for key in moments(state)[:1])
        total = torch.tensor(held)
        torch.distributed.all_reduce(total)
        copies = world() if twins.options.get("partition") == "none" else 1
        assert total == copies * sum(param.numel() for param in twins.model.parameters())


def look_ahead(model, optimizer):
    """Slow weights and a count of their own, in the inner optimizer's state. `mean` follows a slice's shape."""
    for param in model.parameters():
        state = optimizer.state[param]
        if "slow" not in state:
            state.update(slow=param.detach().clone(), syncs=0, mean=torch.zeros_like(state["exp_avg"]))
        state["syncs"] += 1
        state["mean"].lerp_(state["exp_avg"], 0.5)
        state["exp_avg"].add_(state["mean"], alpha=0.1)
        param.data.copy_(state["slow"].lerp_(param.detach(), 1 / (1 + state["syncs"])))


def _with_slow_weights(partition, steps, folder, source=None):
    model = mlp()
    is_plain = partition is None
    options = {} if is_plain else {"partition": partition}
    optimizer = (torch.optim if is_plain else zerorng.optim).AdamW(model.parameters(), **ADAM, **options)
    if source == "checkpoint":
        zerorng.load(folder / "checkpoint", model=model, optimizer=optimizer)
    elif source is not None:
        for target, state in zip((model, optimizer), torch.load(folder / source), strict=True):
            target.load_state_dict(state)
    for step in steps:
        loss_of(model, step).backward()
        optimizer.step(), optimizer.zero_grad()
        look_ahead(model, optimizer)
    result = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    if source is None and not is_plain:
        zerorng.save(folder / "checkpoint", model=model, optimizer=optimizer)
        if rank() == world() - 1:
            torch.save(result, folder / "file")
    return result[0], result[1]["state"]


def _resume_from_both(partition, folder):
    return [_with_slow_weights(partition, range(2, 4), folder, source) for source in ("checkpoint", "file")]


@pytest.mark.parametrize(("before", "after"), [("elements", "tensors"), ("tensors", "none"), ("none", "elements")])
def test_a_wrappers_state_is_saved_and_resumes_at_another_size(tmp_path, before, after):
    expected = _with_slow_weights(None, range(4), tmp_path)
    run_ranks(2, _with_slow_weights, before, range(2), tmp_path)
    for results in [*run_ranks(3, _resume_from_both, after, tmp_path), _resume_from_both(None, tmp_path)]:
        torch.testing.assert_close(results, [expected] * 2)


@on_ranks(2)
def test_a_plain_optimizers_wrapper_state_stays_whole():
    twins = Twins(name="AdamW", **ADAM)
    twins.train(1)
    twins.both(lambda model, optimizer: [add_a_key(optimizer.state[p], p) for p in model.parameters()])
    twins.optimizer.load_state_dict(twins.plain.state_dict())
    twins.train(1)
    for param, plain_param in pairs(twins):
        assert torch.equal(twins.optimizer.state[param]["mask"], twins.plain.state[plain_param]["mask"])


@on_ranks(1, 2)
def test_a_slice_that_is_taken_for_the_whole_is_told():
    uses = [
        lambda moment: moment.__setitem__([0, 2], 0),
        lambda moment: moment.data[3].zero_(),
        lambda moment: moment.index_fill_(0, torch.tensor([1]), 0),
        lambda moment: moment.detach().sqrt().cpu()[:2],
    ]
    for use in uses:
        twins = Twins(name="AdamW", **ADAM)
        twins.train(1)
        moment = twins.optimizer.state[twins.model[0].weight]["exp_avg"]
        with pytest.warns(RuntimeWarning, match=r"shape is \(131, 7\).*full_state\(p\)") as caught:
            use(moment), use(moment)
        assert len(caught) == 1
    with pytest.raises(IndexError, match="full_state"):
        moment[:, 0] = 0
    with pytest.raises(ValueError, match="full_state"):
        twins.model[0].weight.data.add_(moment)


class Lines(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.lines = []
        logging.getLogger("zerorng").addHandler(self)

    def emit(self, record):
        self.lines.append(record.getMessage())


@on_ranks(2)
def test_programs_that_read_slices_get_no_warning():
    warnings.filterwarnings("error", ".*full_state")
    twins, log = Twins(name="AdamW", **ADAM), Lines()
    twins.train(2)
    slices = [state["exp_avg"] for state in twins.optimizer.state.values()]
    wholes = torch.cat([state["exp_avg"].flatten() for state in twins.plain.state.values()])
    squares = sum(each.as_subclass(torch.Tensor).norm().square() for each in slices)
    assert log.lines == []
    largest = max(each.abs().max() for each in slices)
    assert len(log.lines) == 1 and "full_state" in log.lines[0]
    torch.distributed.all_reduce(squares), torch.distributed.all_reduce(largest, torch.distributed.ReduceOp.MAX)
    torch.testing.assert_close([squares, largest], [wholes.square().sum(), wholes.abs().max()])
    file = io.BytesIO()
    torch.save(slices, file)
    assert len(log.lines) == 2 and "only that is being saved" in log.lines[1]
    for copies in (copy.deepcopy(slices), torch.load(io.BytesIO(file.getvalue()), weights_only=True)):
        assert {type(each) for each in copies} == {torch.Tensor}
        torch.testing.assert_close(copies, slices)
    assert repr(slices[0]).startswith("tensor([") and len(slices[0].numpy()) == len(slices[0].tolist())
    twins.train(2)
    torch.testing.assert_close(slices, [state["exp_avg"] for state in twins.optimizer.state.values()], rtol=0, atol=0)


def test_an_edit_of_the_state_dict_is_noted_unless_it_is_loaded(caplog):
    twins = Twins(name="AdamW", **ADAM)
    twins.train(1)
    for _, optimizer in twins.sides:
        saved = optimizer.state_dict()
        saved["state"][0]["exp_avg"][:2] = 0
        optimizer.load_state_dict(saved)
    twins.train(1)
    assert caplog.messages == []
    for _ in range(2):
        twins.optimizer.state_dict()["state"][2]["exp_avg"].zero_()
        twins.train(1)
    assert len(caplog.messages) == 1 and "'exp_avg' of parameter 2" in caplog.text and "full_state" in caplog.text


class Averaging(torch.optim.Optimizer):
    """A wrapper with a `state` of its own, which pulls the weights towards their running mean."""

    def __init__(self, optimizer):
        self.optimizer, self.param_groups, self.state = optimizer, optimizer.param_groups, {}

    def pull(self):
        for param in self.param_groups[0]["params"]:
            mean = self.state.setdefault(param, {}).setdefault("mean", param.detach().clone())
            param.data.lerp_(mean.lerp_(param.detach(), 0.3), 0.5)


class Sharing(Averaging):
    """The same, but in the inner optimizer's state, and with that optimizer under another name."""

    def __init__(self, optimizer):
        self.base, self.param_groups, self.state = optimizer, optimizer.param_groups, optimizer.state


def _with_wrappers(steps, folder=None):
    return [_with_a_wrapper(kind, steps, folder and folder / kind.__name__) for kind in (Averaging, Sharing)]


def _with_a_wrapper(kind, steps, path):
    model = mlp()
    wrapper = kind(optimizer := zerorng.optim.SGD(model.parameters(), lr=0.1, momentum=0.5))
    if steps[0]:
        zerorng.load(path, model=model, optimizer=wrapper)
    for step in steps:
        for index in zerorng.microbatches(3):
            loss_of(model, step, index).backward()
        optimizer.step(), optimizer.zero_grad(), wrapper.pull()
    if path and not steps[0]:
        zerorng.save(path, model=model, optimizer=wrapper)
    return digest(model.parameters())


def test_a_checkpoint_has_the_wrappers_own_state_too(tmp_path):
    expected = run_ranks(1, _with_wrappers, range(4))
    run_ranks(2, _with_wrappers, range(2), tmp_path / "saved")
    assert run_ranks(3, _with_wrappers, range(2, 4), tmp_path / "saved") == expected * 3


def _with_dtensors(path, tensor_parallel):
    layout = zerorng.init(seed=0, tensor_parallel=tensor_parallel)
    values, placements = [torch.randn(37, 19), torch.randn(11)], [Shard(1), Replicate()]
    if tensor_parallel > 1:
        values = [distribute_tensor(v, layout.mesh["tp"], [p]) for v, p in zip(values, placements, strict=True)]
    model, plain_model = (nn.ParameterList(value.clone() for value in values) for _ in range(2))
    optimizer, plain = zerorng.optim.AdamW(model.parameters(), **ADAM), torch.optim.AdamW(plain_model, **ADAM)

    def step():
        for params, each in ((model, optimizer), (plain_model, plain)):
            for param in params:
                (param * param).backward(torch.ones_like(param))
            each.step(), each.zero_grad()

    def edit(state, param):
        state["exp_avg"].mul_(param.detach())
        state["slow"] = param.detach() * 2

    def local(state):
        return {key: value.to_local() if isinstance(value, DTensor) else value for key, value in state.items()}

    step()
    for param, plain_param in zip(model, plain_model, strict=True):
        with optimizer.full_state(param) as state:
            assert type(state["exp_avg"]) is type(plain.state[plain_param]["exp_avg"])
            edit(state, param), edit(plain.state[plain_param], plain_param)
        optimizer.state[param]["exp_avg_sq"], plain.state[plain_param]["exp_avg_sq"] = map(torch.ones_like, [param] * 2)
    if path.exists():
        optimizer.state.clear()
    (zerorng.load if path.exists() else zerorng.save)(path, optimizer=optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    step()
    for param, plain_param in zip(model, plain_model, strict=True):
        assert type(optimizer.state[param]["slow"]) is type(param.detach())
        with optimizer.full_state(param) as state:
            torch.testing.assert_close(local(state), local(plain.state[plain_param]))
    if tensor_parallel > 1:  # The tensor group shares a replicated parameter's state, and one replica a split one's.
        for param, who in ((model[1], (0, 2)), (model[0], (3,))):
            with (
                pytest.raises(zerorng.RankMismatchError, match="Nothing was kept"),
                optimizer.full_state(param) as state,
            ):
                state["exp_avg"].to_local().add_(rank() in who)


def test_dtensors(tmp_path):
    run_ranks(4, _with_dtensors, tmp_path / "saved", 2)
    run_ranks(2, _with_dtensors, tmp_path / "saved", 1)


class Momentum(torch.optim.Optimizer):
    """A class that is not torch's, with a Python number for a count."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                state = self.state[param]
                if "step" not in state:
                    state.update(step=0, velocity=torch.zeros_like(param))
                state["step"] += 1
                param.sub_(state["velocity"].lerp_(param.grad, 0.5), alpha=group["lr"] / state["step"])


def _edit_a_foreign_class(folder):
    found = []
    for partition in ("elements", "tensors", "none"):
        model = mlp(torch.bfloat16)
        optimizer = zerorng.ShardedOptimizer(model.parameters(), Momentum, partition=partition)
        for param in model.parameters():
            optimizer.state[param].update(step=3, velocity=param.detach().float() / 3, slow=param.detach().clone())
        for step in range(3):
            for index in zerorng.microbatches(2):
                loss_of(model, step, index).backward()
            optimizer.step(), optimizer.zero_grad()
            for param in model.parameters():
                with optimizer.full_state(param) as state:
                    state["velocity"][::2] = 0
                state = optimizer.state[param]
                assert state["step"] == 4 + step and state["slow"].dtype == torch.bfloat16
                param.data.copy_(state["slow"].add_(param.detach()).div_(2))
            if step == 0:
                saved = optimizer.state_dict()
                optimizer.load_state_dict(saved)
            else:
                zerorng.save(folder / f"{world()}{partition}{step}", optimizer=optimizer)
                zerorng.load(folder / f"{world()}{partition}{step}", optimizer=optimizer)
        found.append(digest(model.parameters()))
    return found


def test_a_class_that_is_not_torchs_under_every_partition(tmp_path):
    results = [*run_ranks(1, _edit_a_foreign_class, tmp_path), *run_ranks(2, _edit_a_foreign_class, tmp_path)]
    assert len({each for found in results for each in found}) == 1
