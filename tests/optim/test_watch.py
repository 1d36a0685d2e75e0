"""Without `model=`, what would make replicas part is put right or told once, and a correct script hears nothing."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zerorng
from tests.twins import assert_same_everywhere, batch, digest, loss_of, rank, world
from zerorng.comm._control.channel import Channel


def square(seed):
    """All weights have one shape, and so have all biases, which start equal."""
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(7, 7) for _ in range(3)))
    for layer in model:
        nn.init.zeros_(layer.bias)
    return model


def shuffled(items):
    """An order that differs by rank, as that of a set does."""
    items = list(items)
    return items[rank() + 1 :] + items[: rank() + 1]


def train(model, *optimizers, steps=3, after_backward=lambda: None):
    for step in range(steps):
        loss_of(model, step, rank()).backward()
        after_backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()


def assert_trains_as_one_process(model, optimizer, plain):
    reference = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.5)
    train(model, optimizer)
    for step in range(3):
        (sum(loss_of(plain, step, who) for who in range(world())) / world()).backward()
        reference.step(), reference.zero_grad()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert_same_everywhere(digest(model.parameters()))


def from_a_set(way):
    model, hyper = square(rank()), {"lr": 0.1, "momentum": 0.5}
    if way == "named, in other shapes":
        optimizer = zerorng.optim.SGD(shuffled(model.named_parameters()), **hyper)
        names = dict(model.named_parameters())
        (group,) = optimizer.param_groups
        assert list(map(id, group["params"])) == [id(names[name]) for name in group["param_names"]]
    elif way == "added":
        optimizer = zerorng.optim.SGD([layer.bias for layer in model], **hyper)
        optimizer.add_param_group({"params": shuffled(layer.weight for layer in model)})
    else:
        groups = [{"params": shuffled(getattr(layer, kind) for layer in model)} for kind in ("weight", "bias")]
        optimizer = zerorng.shard(torch.optim.SGD(groups, **hyper), model=model if way == "with the model" else None)
        assert list(map(id, optimizer.param_groups[0]["params"])) == [id(layer.weight) for layer in model]
    assert_trains_as_one_process(model, optimizer, square(0))


@pytest.mark.parametrize("way", ["with the model", "without", "named, in other shapes", "added"])
def test_groups_from_a_set_are_put_in_one_order(play, way):
    play(2, from_a_set, way)


def state_follows_its_parameter():
    model = square(0)
    optimizer = torch.optim.SGD(shuffled(model.parameters()), lr=0.1, momentum=0.5)
    loss_of(model, "alike").backward()
    optimizer.step()
    before = [optimizer.state[param]["momentum_buffer"].clone() for param in model.parameters()]
    state = zerorng.shard(optimizer).state_dict()["state"]
    torch.testing.assert_close([entry["momentum_buffer"] for entry in state.values()], before)


def test_state_follows_its_parameter_into_the_new_order(play):
    play(2, state_follows_its_parameter)


def outside_any_module():
    def bare(values):
        return [nn.Parameter(torch.full((3,), value)) for value in values]

    (group,) = zerorng.optim.SGD(params := bare([1.0, 2.0, 3.0])[::-1]).param_groups
    assert list(map(id, group["params"])) == list(map(id, params))
    params = bare([1.0, 2.0, 3.0])
    optimizer = zerorng.optim.SGD(shuffled(params))
    assert [param[0].item() for param in params] == [1, 2, 3]
    optimizer.close()
    with pytest.raises(zerorng.RankMismatchError, match=r"from a set, and some can't be told apart.*model="):
        zerorng.optim.SGD(shuffled(bare([1.0, 1.0, 3.0])))
    model = square(rank())
    with pytest.raises(zerorng.RankMismatchError, match="from a set, and not only within each group"):
        zerorng.optim.SGD([{"params": param} for param in shuffled(model.parameters())])


def test_parameters_outside_any_module_are_matched_by_value_or_refused(play):
    play(2, outside_any_module)


def frozen_weights(options):
    model = square(rank())
    model[0].requires_grad_(False)
    train(model, *(zerorng.optim.SGD(layer.parameters(), **options) for layer in model[1:]), steps=5)


def one_new_row(options):
    model = nn.Sequential(square(0), nn.Linear(7, 20_000).requires_grad_(False))
    model[1].weight.data[1, 0] += rank()  # No sample has this element.
    train(model, zerorng.optim.SGD(model[0].parameters(), **options))


def constant_buffer(options):
    model = nn.Sequential(square(0), nn.BatchNorm1d(7).eval())
    model[1].running_var.fill_(1 + rank())
    train(model, zerorng.optim.SGD(model.parameters(), **options), steps=5)


def running_centre(options):
    model = square(0)
    model.register_buffer("centre", torch.zeros(7))
    model.register_forward_hook(lambda net, _, out: out - net.centre.lerp_(out.detach().mean(0), 0.1).clone())
    train(model, zerorng.optim.SGD(model.parameters(), **options), steps=5)


def plain_optimizer(options):
    model = square(0)
    train(model, zerorng.optim.SGD(model[2].parameters(), **options), torch.optim.SGD(model[:2].parameters()), steps=9)


def plain_optimizer_on_another_module(options):
    first, second = square(0), square(0)
    optimizers = zerorng.optim.SGD(first.parameters(), **options), torch.optim.SGD(second.parameters())
    for step in range(5):
        second(first(batch(step, rank()))).sum().backward()
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()


def plain_optimizer_that_starts_late(options):
    critic, generator = square(0), square(0)
    optimizer, plain = zerorng.optim.SGD(critic.parameters(), **options), torch.optim.SGD(generator.parameters())
    for _ in range(4):
        train(critic, optimizer, steps=5)
        train(generator, plain, steps=1)


def plain_optimizer_whose_weights_thaw(options):
    model = square(0)
    optimizers = zerorng.optim.SGD(model[2].parameters(), **options), torch.optim.SGD(model[:2].parameters())
    for is_thawed in (False, True):
        model[:2].requires_grad_(is_thawed)
        train(model, *optimizers, steps=20)


def norm_of_more_than_the_optimizer_holds(options):
    model = square(0)
    optimizer = zerorng.optim.SGD(model[2].parameters(), **options)
    train(model, optimizer, after_backward=lambda: [float(p.grad.norm()) for p in model.parameters()])


def module_that_model_leaves_out(options):
    first, second = square(0), square(0)
    optimizers = (
        zerorng.optim.SGD(first.parameters(), **{"model": first} | options),
        torch.optim.SGD(second.parameters()),
    )
    for _ in range(4):
        train(first, optimizers[0], steps=1), train(second, optimizers[1], steps=1)


def by_hand_now_and_then(options):
    model = square(0)
    optimizer = zerorng.optim.SGD(model[2].parameters(), **options)
    for _ in range(2):
        train(model, optimizer, steps=5)
        loss_of(model, rank()).backward()
        model[0].weight.data -= model[0].weight.grad


def heard(script, *args):
    zerorng.init(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        script(*args)
    return [str(each.message) for each in caught if each.category is RuntimeWarning]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (frozen_weights, "frozen parameters that no zerorng optimizer holds: Sequential.0.weight."),
        (one_new_row, "frozen parameters that no zerorng optimizer holds: Sequential.1.weight."),
        (constant_buffer, "buffers that training does not change: Sequential.1.running_var."),
        (running_centre, "buffers that training changes: Sequential.centre."),
        (plain_optimizer, "trainable parameters that no zerorng optimizer holds: Sequential.0.weight, "),
        (
            plain_optimizer_on_another_module,
            "trainable parameters that no zerorng optimizer holds: Sequential.0.weight",
        ),
        (plain_optimizer_that_starts_late, "trainable parameters that no zerorng optimizer holds: Sequential.0."),
        (plain_optimizer_whose_weights_thaw, "trainable parameters that no zerorng optimizer holds: Sequential.0."),
        (norm_of_more_than_the_optimizer_holds, "nothing averages those of parameters that no zerorng optimizer holds"),
        (module_that_model_leaves_out, "trainable parameters that no zerorng optimizer holds: Sequential.0."),
        (by_hand_now_and_then, "trainable parameters that no zerorng optimizer holds: Sequential.0.weight."),
    ],
)
def test_replicas_that_part_are_told_once_unless_that_is_meant(play, script, words):
    (message,), others = play(2, heard, script, {})
    assert words in message and "model=" in message and others == []
    assert play(2, heard, script, {"model": []}) == [[], []]


def loaded_late(knows_model):
    model = square(0)
    held = model[1:] if knows_model else model
    optimizer = zerorng.optim.SGD(held.parameters(), lr=0.0, model=model if knows_model else None)
    if rank() == 0:
        model.load_state_dict(square(5).state_dict())
    train(model, optimizer)
    assert digest(model.parameters()) == digest(square(5).parameters())


@pytest.mark.parametrize("knows_model", [True, False])
def test_weights_that_rank_0_loads_after_the_build_are_kept_and_told_of(play, knows_model):
    (message,), others = play(2, heard, loaded_late, knows_model)
    assert "Load weights before building the optimizer" in message and others == []


def copied_early(then):
    model = square(rank())
    teacher = copy.deepcopy(model).train(then == "kept as it is")
    optimizer = zerorng.optim.SGD(model.parameters(), model=[model, teacher] if then == "listed" else model)
    if then == "loaded":
        teacher.load_state_dict(model.state_dict())
    if then == "meant":
        zerorng.shard(optimizer, model=[])
    for _ in range(3):
        train(model, optimizer, steps=1)
        teacher[0].weight.data.lerp_(model[0].weight.data, 0.1)


def test_a_copy_from_before_the_weights_were_shared_is_told_of(play):
    first, (message,) = play(2, heard, copied_early, "nothing")
    assert "A copy of the model, with a Linear in it" in message and first == []
    for then in ("listed", "loaded", "meant", "kept as it is"):
        assert play(2, heard, copied_early, then) == [[], []]


def second_phase(is_closed):
    model = square(0)
    optimizer = zerorng.optim.SGD(model[2].parameters(), model=model)
    train(model, optimizer)
    if is_closed:
        optimizer.close()
    optimizer = torch.optim.SGD(model.parameters())
    train(model, optimizer)


def test_a_plain_optimizer_that_follows_a_dropped_one_is_told_of(play):
    (message,), others = play(2, heard, second_phase, False)
    assert "has been dropped, so gradients are no longer averaged" in message and others == []
    assert play(2, heard, second_phase, True) == [[], []]


def clipped():
    model = square(0)
    optimizer = zerorng.optim.SGD(model[2].parameters())
    with pytest.raises(zerorng.RankMismatchError, match=r"clipped by different factors.*Sequential\.0\.weight.*model="):
        train(model, optimizer, after_backward=lambda: nn.utils.clip_grad_norm_(model.parameters(), 1e-3))


def test_clipping_more_than_the_optimizer_holds_names_its_cause(play):
    play(2, clipped)


def gan():
    both = nn.Sequential(square(rank()), nn.Sequential(square(rank()), nn.BatchNorm1d(7)))
    train(both, *(zerorng.optim.SGD(part.parameters()) for part in both), steps=5)


def teacher_and_average():
    model, teacher = square(0), square(rank()).requires_grad_(False)
    optimizer, average = zerorng.optim.SGD(model.parameters()), copy.deepcopy(model)
    for step in range(5):
        (model(batch(step, rank())) - teacher(batch(step))).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
        if rank() == 0:
            average[0].weight.data.lerp_(model[0].weight.data, 0.1)


def experts():
    model, alone = square(rank()), [dist.new_group([who]) for who in range(world())][rank()]
    shared = zerorng.optim.SGD(model[1:].parameters())
    train(model, shared, zerorng.optim.SGD(model[0].parameters(), process_group=alone), steps=5)


def statistics_that_differ():
    model = nn.Sequential(square(0), nn.BatchNorm1d(7))
    model(batch(rank()))
    train(model, zerorng.optim.SGD(model.parameters()), steps=5)


def heads_in_turn():
    heads = nn.ModuleList(nn.BatchNorm1d(7) for _ in range(2))
    optimizer = zerorng.optim.SGD(heads.parameters())
    for head in heads:
        train(head, optimizer, steps=1)


def experts_beside_the_given_model():
    model = square(0)
    train(model, zerorng.optim.SGD(model[1:].parameters(), model=model[1:]), torch.optim.SGD(model[0].parameters()))


def trained_inputs():
    model, inputs = square(0), nn.Parameter(batch(rank()))
    optimizers = zerorng.optim.SGD(model.parameters()), torch.optim.SGD([inputs])
    for _ in range(5):
        model(inputs).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()


def averaged_by_hand():
    model = square(0)

    def average():
        for param in model[0].parameters():
            dist.all_reduce(param.grad)

    optimizers = zerorng.optim.SGD(model[2].parameters()), torch.optim.SGD(model[0].parameters())
    train(model, *optimizers, steps=5, after_backward=average)


def probe_on_one_rank():
    model, probe = square(0), nn.Linear(7, 1)
    plain = [torch.optim.SGD(probe.parameters())] * (rank() == 0)
    train(model, zerorng.optim.SGD(model.parameters()), *plain, after_backward=lambda: probe.bias.sum().backward())


@pytest.mark.parametrize(
    "script",
    [
        gan,
        teacher_and_average,
        heads_in_turn,
        experts_beside_the_given_model,
        experts,
        statistics_that_differ,
        trained_inputs,
        averaged_by_hand,
        probe_on_one_rank,
    ],
)
def test_a_correct_script_hears_nothing(play, script):
    assert play(2, heard, script) == [[], []]


def round_trips(is_frozen):
    model = nn.Sequential(square(0), nn.BatchNorm1d(7))
    model[0].requires_grad_(not is_frozen)
    optimizer = zerorng.optim.SGD(model[1].parameters())
    train(model, optimizer, steps=2 if is_frozen else 16)
    with mock.patch.object(Channel, "reduce", autospec=True, side_effect=Channel.reduce) as reduce:
        train(model, optimizer, steps=20)
    return reduce.call_count


@pytest.mark.parametrize("is_frozen", [True, False])
def test_steady_steps_make_no_comparison(play, is_frozen):
    assert play(2, round_trips, is_frozen) == [2 * 20] * 2
