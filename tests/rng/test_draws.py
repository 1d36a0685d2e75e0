"""`draws=`: what replicas share on the host, and what a forward pass keeps apart. One process stands in for each."""

import copy
import json
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import zerorng
from tests.rng.support import draw, draw_all, forked, layout, train_as
from zerorng import rng
from zerorng.rng import _hooks

PLACES = [{}, {"rank": 1, "tp": 1}, {"rank": 2, "dp": 1}]  # a tensor group, and another replica


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def mask(dropout=F.dropout):
    return tuple(dropout(torch.ones(128), 0.5).tolist())


def inside():
    return (draw(), mask(), mask(zerorng.nn.dropout))


def on_each(script, draws="same"):
    found = []
    for place in PLACES:
        train_as(draws=draws, **place)
        found.append(script(place.get("dp", 0)))
    return found


def assert_apart(first, peer, other):
    assert first == peer
    assert all(ours != theirs for ours, theirs in zip(first, other, strict=True))


def test_replicas_draw_alike_outside_a_forward_pass_and_apart_inside():
    def script(replica):
        outside, within = [draw_all()], []
        for _ in range(2):
            within += [*Call(inside)(), *Call(Call(inside))()]
            Call(lambda: [inside() for _ in range(replica * 3)])()  # a longer batch
            outside.append(draw_all())
            _hooks.loop_started()
            _hooks.microbatch_started(replica)
            within += [*inside(), *Call(inside)()]
            _hooks.loop_finished()
            within.append(forked("data"))
            outside.append(draw_all())
            _hooks.step_finished()
            outside.append((*draw_all(), torch.initial_seed()))
        return outside, within

    outside, within = zip(*on_each(script), strict=True)
    assert outside[0] == outside[1] == outside[2] and len(set(outside[0])) == len(outside[0])
    assert_apart(*within)
    assert len(set(within[0])) == len(within[0])


@pytest.mark.parametrize("only", [draw, lambda: mask(zerorng.nn.dropout), lambda: forked("tensor")])
def test_a_pass_that_draws_from_one_generator_gets_new_numbers_the_next_time(only):
    train_as(draws="same")
    assert len({Call(only)() for _ in range(3)}) == 3


def test_a_pass_that_draws_nothing_leaves_no_trace():
    train_as(draws="same")
    before = torch.get_rng_state(), _hooks.fingerprint()
    torch.nn.ReLU()(torch.ones(2))
    assert torch.equal(torch.get_rng_state(), before[0]) and _hooks.fingerprint() == before[1]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_in_one_replicas_pass_leaves_the_draws_equal(error):
    def fail():
        inside()
        raise error

    def script(replica):
        if replica:
            with pytest.raises(error):
                Call(Call(fail))()
        return draw_all(), Call(inside)()

    outside, within = zip(*on_each(script), strict=True)
    assert outside[0] == outside[2]
    assert_apart(*within)


def test_a_step_inside_a_module_leaves_the_draws_equal():
    def training_step():
        inside()
        _hooks.step_finished()
        return Call(inside)()

    within, outside = zip(*on_each(lambda _: (Call(training_step)(), draw_all())), strict=True)
    assert outside[0] == outside[2]
    assert_apart(*within)


def test_a_manual_seed_decides_the_masks_and_replicas_still_differ():
    def script(_):
        found = []
        for seed in (3, 4, 3):
            torch.manual_seed(seed)
            found.append((*Call(inside)(), *Call(inside)()))
            assert draw() == tuple(torch.randint(2**62, (2,), generator=torch.Generator().manual_seed(seed)).tolist())
            _hooks.step_finished()
        assert found[0] == found[2] and len({*found[0], *found[1]}) == 12
        return found[0]

    assert_apart(*on_each(script))


@pytest.mark.parametrize(("set_seed", "number"), [(random.seed, random.random), (np.random.seed, np.random.rand)])
def test_a_seed_repeats_a_transform_for_an_image_and_its_mask(set_seed, number):
    train_as(draws="same")
    transform = Call(lambda: (number(), draw()))
    (image, _), (label, _) = [(set_seed(3), transform())[1] for _ in range(2)]
    assert image == label


def test_a_fork_or_a_switch_decides_for_the_modules_in_it():
    def script(_):
        with rng.fork("shared"):
            shared = Call(draw)()
        rng.switch(rng.switch("data"))
        return (shared, draw()), Call(inside)()

    common, within = zip(*on_each(script), strict=True)
    assert common[0] == common[2]
    assert_apart(*within)


def test_models_are_built_as_without_draws_and_lazy_ones_alike():
    def build(draws, **place):
        _hooks.start(1, layout(**place), draws=draws)
        eager, lazy = torch.nn.Linear(2, 2), torch.nn.Sequential(torch.nn.LazyLinear(2))
        lazy(torch.ones(2))
        return (eager.weight.tolist(), lazy[0].weight.tolist(), draw_all()), Call(draw)()

    released, first, other = build(None), build("same"), build("same", dp=1)
    assert released[0] == first[0] == other[0] and first[1] != other[1]


def test_different_parts_the_replicas_from_the_start():
    def script(place):
        _hooks.start(1, layout(**place), draws="different")
        before = draw_all()
        _hooks.optimizer_built(None, layout(**place))
        return *before, *draw_all()

    found = [script(place) for place in PLACES]
    assert_apart(*found)
    assert len(set(found[0])) == 6


def test_a_microbatch_draws_the_same_whatever_was_declared():
    def script(draws):
        train_as(draws=draws)
        _hooks.loop_started()
        _hooks.microbatch_started(1)
        return Call(inside)()

    assert script(None) == script("same") == script("different")


def test_another_threads_module_leaves_the_generators_alone():
    train_as(draws="same")
    seen = []
    thread = threading.Thread(target=Call(lambda: seen.append(torch.initial_seed())))
    thread.start()
    thread.join(10)
    assert seen == [torch.initial_seed()]


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = torch.nn.Linear(16, 16), torch.nn.Dropout(0.5)

    def forward(self, x):
        with rng.fork("tensor"):
            x = self.dropout(self.linear(x))
        return zerorng.nn.dropout(self.dropout(x).tanh(), 0.2)


def scaled(x):
    return x * np.random.rand()


def reseeded(function):
    return lambda x: (torch.manual_seed(5), function(x))[1]


SHAPES = {
    "inside the model": lambda keep, a, b: Call(lambda x: keep(b)(keep(a)(x))),
    "around the model": lambda keep, a, b: keep(torch.nn.Sequential(a, b)),
    "around two modules": lambda keep, a, b: keep(lambda x: b(F.dropout(a(x), 0.2))),
    "around a NumPy seed": lambda keep, a, b: keep(lambda x: (np.random.seed(1), a(b(Call(scaled)(x))))[1]),
    "nested": lambda keep, a, b: keep(lambda x: keep(a)(Call(keep(b))(x))),
    "after a manual seed": lambda keep, a, b: reseeded(lambda x: keep(b)(keep(a)(x))),
    "after a manual seed in the model": lambda keep, a, b: Call(reseeded(lambda x: keep(b)(keep(a)(x)))),
    "around a manual seed": lambda keep, a, b: Call(keep(reseeded(torch.nn.Sequential(a, b)))),
    "with one seed in and out": lambda keep, a, b: reseeded(Call(lambda x: reseeded(keep(b))(keep(a)(x)))),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_checkpointing_gives_the_plain_gradient(shape, reentrant):
    def run(keep):
        train_as(draws="same", dp=1)
        a, b, x = Block(), Block(), torch.ones(4, 16, requires_grad=True)
        model = SHAPES[shape](keep, a, b)
        losses = [model(x).square().sum() for _ in range(2)]
        draw()
        losses[0].backward()
        later = Call(inside)(), draw()
        _hooks.step_finished()
        losses[1].backward()
        return [leaf.grad.tolist() for leaf in (x, a.linear.weight, b.linear.weight)], later, draw()

    assert run(lambda f: lambda x: checkpoint(f, x, use_reentrant=reentrant)) == run(lambda f: f)


class Plain(torch.nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.dropout, self.checkpointed = torch.nn.Dropout(0.5), checkpointed

    def part(self, x):
        return zerorng.nn.dropout(self.dropout(x), 0.5)

    def forward(self, x):
        return checkpoint(self.part, x, use_reentrant=False) if self.checkpointed else self.part(x)


def in_place(model, **options):
    model.compile(**options)
    return model


def broken(x):
    x = F.dropout(x, 0.5)
    torch._dynamo.graph_break()
    return F.dropout(x, 0.5)


def calling(model):
    return lambda x: model(x) * 1


COMPILED = {
    "the model": lambda **how: torch.compile(Plain(), fullgraph=True, **how),
    "in place": lambda **how: in_place(Plain(), fullgraph=True, **how),
    "a block": lambda **how: torch.nn.Sequential(torch.compile(Plain(), fullgraph=True, **how)),
    "a function": lambda **how: torch.compile(calling(Plain(checkpointed=True)), fullgraph=True, **how),
    "with a break": lambda **how: torch.compile(calling(Call(broken)), **how),
}


@pytest.mark.filterwarnings("error:.*global hooks")
@pytest.mark.parametrize("what", COMPILED)
def test_compiled_code_has_each_replicas_masks_and_their_gradient(what):
    def script(replica):
        masks = []
        for _ in range(2 + replica):
            x = torch.ones(256, requires_grad=True)
            output = model(x)
            output.sum().backward()
            assert torch.equal(x.grad, output)
            masks.append(tuple(output.tolist()))
        assert len(set(masks)) == len(masks)
        return masks[:2], draw_all()

    torch.compiler.reset()
    model = COMPILED[what](backend="aot_eager")
    masks, outside = zip(*on_each(script), strict=True)
    assert_apart(*masks)
    assert outside[0] == outside[2]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_transforms_and_tracers_work():
    train_as(draws="same")
    model, x = torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Dropout(0.0)), torch.ones(2, 3)
    gradients = torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x)
    assert torch.equal(gradients, model[0].weight.expand(2, 3))
    for traced in (
        torch.fx.symbolic_trace(model),
        torch.jit.trace(model, x),
        torch.export.export(model, (x,)).module(),
    ):
        assert torch.equal(traced(x), model(x))


def test_an_identity_replays_the_forward_passes():
    train_as(draws="same", dp=1)
    record, expected = json.dumps(rng.identity().as_dict()), (Call(inside)(), draw())
    rng.reset()
    with rng.replay(json.loads(record)):
        assert (Call(inside)(), draw()) == expected


def saved_in_mid_step(draws, **place):
    train_as(draws=draws, **place)
    _hooks.step_finished()
    Call(inside)(), draw_all()
    return copy.deepcopy(_hooks.local_state()), Call(inside)(), draw_all()


def test_a_saved_state_goes_on_exactly_on_any_layout():
    (state, *first), (_, *other) = saved_in_mid_step("same"), saved_in_mid_step("same", dp=1)
    rng.reset()
    _hooks.load_local_state(state)
    assert [Call(inside)(), draw_all()] == first
    train_as(9, draws="same", dp=1)
    _hooks.load_resharded_state(state)
    assert [Call(inside)(), draw_all()] == other


@pytest.mark.parametrize(("then", "now"), [(None, "same"), ("same", None), ("same", "different")])
def test_the_scripts_draws_outlast_a_load(then, now):
    def resume(**place):
        state, *_ = saved_in_mid_step(then, **place)
        train_as(draws=now, **place)
        with pytest.warns(RuntimeWarning, match=f"saved with draws={then!r}"):
            _hooks.load_local_state(state)
        return draw_all()

    assert [a == b for a, b in zip(resume(), resume(dp=1), strict=True)] == [now == "same"] * 3


def test_declaring_later_keeps_the_seed_and_the_clock():
    def script(_):
        _hooks.step_finished()
        _hooks.set_draws("same")
        return (_hooks.seed_and_clock(), draw_all()), Call(inside)()

    outside, within = zip(*on_each(script, None), strict=True)
    assert outside[0] == outside[2] and outside[0][0] == (1, 1)
    assert_apart(*within)


def test_an_unknown_value_is_refused():
    with pytest.raises(ValueError, match="draws='equal' is unknown"):
        zerorng.init(seed=1, draws="equal")
