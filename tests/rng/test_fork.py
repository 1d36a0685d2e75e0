import pytest
import torch
import torch.nn.functional as F

from tests.rng.support import draw, forked, layout, train_as
from zerorng import rng
from zerorng.rng import _hooks


def test_entries_are_fresh_and_labels_repeat():
    train_as()
    assert len({forked("tensor") for _ in range(5)} | {forked("dropout"), draw()}) == 7
    labelled = forked("data", "a")
    forked("data")
    assert labelled == forked("data", "a") != forked("data", "b")
    rng.advance()
    assert forked("data", "a") != labelled


def test_the_outer_stream_survives_nesting_and_exceptions():
    train_as()
    expected = [draw(), draw()]
    with rng.fork("data"):
        expected += [draw(), draw()]
    train_as()
    got = [draw()]
    with rng.fork("data"):
        inner = [draw()]
        with pytest.raises(KeyError), rng.fork("tensor"), rng.fork("init", "x"):
            assert rng.current_stream() == "init"
            draw()
            raise KeyError
        assert rng.current_stream() == "data"
        inner.append(draw())
    assert rng.current_stream() == "dropout"
    assert [*got, draw(), *inner] == expected


def test_entries_are_counted_for_each_stream_and_inside_other_forks():
    train_as()
    expected = [forked("shared") for _ in range(3)]
    train_as(dp=1)
    got = [forked("shared")]
    with rng.fork("expert"):
        got.append(forked("shared"))
    forked("tensor")
    assert [*got, forked("shared")] == expected


def test_a_decorated_function_may_recurse():
    @rng.fork("tensor")
    def descend(depth):
        """Kept."""
        return [draw(), *(descend(depth - 1) if depth else []), draw()]

    train_as()
    assert len(set(descend(2) + descend(2))) == 12
    assert (descend.__doc__, rng.current_stream()) == ("Kept.", "dropout")


def test_what_cannot_be_decorated_is_refused():
    with pytest.raises(TypeError, match="stream's name"):
        rng.fork(draw)
    with pytest.raises(TypeError, match="after the fork has ended"):
        rng.fork("data")(lambda: (yield))


def test_a_labelled_fork_builds_the_same_weights_whatever_came_before():
    def vae():
        with rng.fork("init", "vae"):
            return torch.nn.Linear(3, 3).weight.tolist(), forked("init"), forked("tensor"), forked("tensor")

    rng.seed_all(1)
    first, outside = vae(), forked("tensor")
    rng.seed_all(1)
    torch.nn.Linear(5, 5)
    assert forked("tensor") == outside
    forked("init")
    assert vae() == first
    assert len({outside, *first[1:]}) == 4
    rng.advance()
    assert vae()[:2] == first[:2]


def test_no_entry_repeats_across_the_phases_of_a_run():
    def some(with_init=True):
        return [draw(), forked("tensor"), forked("expert"), *([forked("init")] if with_init else [])]

    _hooks.start(1, layout())
    values = some()
    for _ in range(2):  # a loop before there is an optimizer, and one after
        _hooks.loop_started()
        for index in range(2):
            _hooks.microbatch_started(index)
            values += some(index == 0)  # init is one stream for all replicas, so for all micro-batches
        _hooks.loop_finished()
        values += some()
        _hooks.optimizer_built(None, layout())
        _hooks.step_finished()
        values += some()
    assert len(set(values)) == len(values)


def test_forks_that_build_weights_are_not_repeated_in_the_first_step():
    _hooks.start(1, layout())
    weights = forked("tensor")
    _hooks.optimizer_built(None, layout())
    assert forked("tensor") != weights


def test_steps_inside_a_fork_never_bring_old_numbers_back():
    train_as()
    stale = [draw(), draw()]
    train_as()
    values = [draw()]
    with rng.fork("data"):
        for _ in range(2):
            values += [draw(), forked("tensor")]
            _hooks.step_finished()
            assert rng.current_stream() == "data"
        values += [draw(), forked("tensor")]
    values += [draw(), forked("tensor"), stale[1]]
    assert rng.current_stream() == "dropout"
    assert len(set(values)) == len(values)


def test_an_optimizer_built_inside_a_fork_makes_dropout_current_after_it():
    _hooks.start(1, layout())
    with rng.fork("init", "model"):
        _hooks.optimizer_built(None, layout())
    value = draw()
    train_as()
    assert draw() == value


def test_manual_seed_holds_and_leaves_forks_alone():
    torch.manual_seed(5)
    manual = [draw(), draw()]
    train_as()
    expected = [forked("shared") for _ in range(3)]
    train_as()
    got = [forked("shared")]
    torch.manual_seed(5)
    first = draw()
    got.append(forked("shared"))
    assert [first, draw()] == manual
    assert [*got, forked("shared")] == expected


def test_manual_seed_inside_a_fork_does_not_make_entries_repeat():
    train_as()
    values = []
    for _ in range(3):
        with rng.fork("data"):
            values += [draw(), forked("tensor")]
            torch.manual_seed(0)
    assert len(set(values)) == 6


def test_the_same_manual_seed_in_every_step_still_gives_fresh_forks():
    train_as()
    values = set()
    for _ in range(3):
        torch.manual_seed(0)
        values.add(forked("tensor"))
        rng.advance()
    assert len(values) == 3


def test_switch_lasts_through_steps_but_not_past_a_fork_or_a_microbatch():
    train_as()
    assert rng.switch("shared") == "dropout"
    rng.advance()
    with rng.fork("data"):
        rng.switch("tensor")
    _hooks.loop_started()
    for index in range(2):
        _hooks.microbatch_started(index)
        assert rng.switch("expert") == "shared"
    _hooks.loop_finished()
    assert rng.current_stream() == "shared"


@pytest.mark.parametrize("mode", [lambda: torch.device("meta"), torch.inference_mode, torch.no_grad])
def test_fork_works_in_torchs_modes(mode):
    train_as()
    expected = forked("init", "a")
    with mode(), rng.fork("init", "a"):
        assert tuple(torch.randint(2**62, (2,), device="cpu").tolist()) == expected


@rng.fork("tensor")
def decorated_dropout(x):
    return F.dropout(x * 1.0, 0.5)


def forked_dropout(x):
    with rng.fork("tensor"):
        return F.dropout(x * 1.0, 0.5)


@pytest.mark.parametrize("inner", [forked_dropout, decorated_dropout])
def test_fork_in_a_compiled_model(inner):
    def model(x):
        return F.dropout(x, 0.5), inner(x), F.dropout(x, 0.5)

    def masks(**place):
        train_as(**place)
        found = []
        for _ in range(2):
            x = torch.ones(256, requires_grad=True)
            outputs = compiled(x)
            sum(outputs).sum().backward()
            assert torch.equal(x.grad, sum(outputs))
            found += [tuple(output.tolist()) for output in outputs]
        assert len(set(found)) == 6
        return found

    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager")
    first = masks()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert masks() == first
        assert [a == b for a, b in zip(masks(tp=1), first, strict=True)] == [True, False, True] * 2
        assert not set(masks(dp=1)) & set(first)


def plain_dropout(x):
    return F.dropout(x * 1.0, 0.5)


def calls_in_a_fork(x):
    with rng.fork("tensor"):
        return plain_dropout(x)


@pytest.mark.parametrize("function", [calls_in_a_fork, decorated_dropout])
def test_what_surrounds_a_fork_and_what_it_calls_are_compiled(function):
    operations = []

    def backend(graph, inputs):
        operations.extend(node.target for node in graph.graph.nodes)
        return graph

    train_as()
    torch.compiler.reset()
    torch.compile(lambda x: torch.cos(function(torch.sin(x))), backend=backend)(torch.ones(8))
    assert {torch.sin, F.dropout, torch.cos} <= set(operations)


def test_compiling_keeps_the_fork_around_a_function_that_is_not_to_be_compiled():
    def run(function):
        train_as()
        return function().tolist(), draw()

    noise = rng.fork("tensor")(torch.compiler.disable(lambda: torch.rand(4)))
    assert run(torch.compile(noise, backend="eager")) == run(noise)
