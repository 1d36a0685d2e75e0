"""Stock activation checkpointing must give the gradients of the same program without it, bit for bit."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.rng.support import draw, forked, train_as
from zerorng import rng
from zerorng.rng import _hooks, _tokens

both_modes = pytest.mark.parametrize("reentrant", [False, True])

names = st.sampled_from(["init", "dropout", "tensor", "shared"])
leaves = st.one_of(
    st.just(("draw",)), st.tuples(st.just("switch"), names), st.tuples(st.just("manual_seed"), st.integers(0, 1))
)
programs = st.recursive(
    st.lists(leaves, max_size=2),
    lambda inner: st.lists(
        st.one_of(
            leaves,
            st.tuples(st.just("fork"), names, st.sampled_from([(), (), ("label",)]), inner),
            st.tuples(st.just("checkpoint"), st.booleans(), inner),
            st.tuples(st.just("checkpoint"), st.booleans(), inner),
            st.tuples(st.sampled_from(["seeded", "fork_rng"]), inner),
        ),
        min_size=1,
        max_size=3,
    ),
    max_leaves=12,
)


def noisy(x):
    return (x * (0.5 + torch.rand_like(x))).sin() + x


def interpret(program, checkpointing, microbatch, x):
    for kind, *arguments in program:
        if kind == "switch":
            rng.switch(*arguments)
        elif kind == "manual_seed":
            torch.manual_seed(arguments[0] + 2 * microbatch)
        elif kind == "fork":
            with rng.fork(arguments[0], *arguments[1]):
                x = interpret(arguments[2], checkpointing, microbatch, noisy(x))
        elif kind in ("seeded", "fork_rng"):
            with rng.seeded(3) if kind == "seeded" else torch.random.fork_rng([]):
                x = interpret(arguments[0], checkpointing, microbatch, noisy(x))
        elif kind == "checkpoint":
            region = functools.partial(interpret, arguments[1], checkpointing, microbatch)
            x = checkpoint(region, x, use_reentrant=arguments[0]) if checkpointing else region(x)
        x = noisy(x)
    return noisy(x)


def run(program, checkpointing, backward_at):
    """Two micro-batches and a step. Returns the gradients, and draws made after each backward."""
    train_as()
    waiting, results = [], []

    def backward():
        while waiting:
            x, y = waiting.pop(0)
            y.sum().backward()
            results.extend([x.grad.tolist(), draw(), forked("tensor"), forked("init"), rng.current_stream()])

    _hooks.loop_started()
    for index in range(2):
        _hooks.microbatch_started(index)
        if backward_at == "next microbatch":
            backward()
        x = torch.linspace(0, 1, 4, requires_grad=True)
        waiting.append((x, interpret(program, checkpointing, index, x)))
        if backward_at == "once":
            backward()
        elif backward_at == "inside a fork":
            with rng.fork("data"):
                backward()
    _hooks.loop_finished()
    _hooks.step_finished()
    backward()
    return results


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(programs, st.booleans(), st.sampled_from(["once", "inside a fork", "next microbatch", "next step"]))
def test_any_nesting_of_forks_and_checkpoints(program, reentrant, backward_at):
    program = [("checkpoint", reentrant, program), *program]
    try:
        checkpointed = run(program, True, backward_at)
    except RuntimeError as error:  # allowed only where one manual seed may stand for two states
        assert "can't be replayed" in str(error)
        assert "seeded" in str(program) and str(program).count("manual_seed") > 1
    else:
        assert checkpointed == run(program, False, backward_at)


def region(x):
    with rng.fork("tensor"):
        x = F.dropout(x, 0.5)
    return F.dropout(x, 0.5) * torch.rand(x.shape, generator=rng.generator("fixed")).round()


def forward(reentrant, function=region, **options):
    x = torch.ones(256, requires_grad=True)
    return x, checkpoint(function, x, use_reentrant=reentrant, **options)


def assert_replayed(x, y):
    y.sum().backward()
    assert y.any()
    assert torch.equal(x.grad, y)


@both_modes
def test_the_same_manual_seed_before_every_forward(reentrant):
    train_as()
    for _ in range(3):
        pairs = []
        for _ in range(2):
            torch.manual_seed(0)
            pairs.append(forward(reentrant))
        for pair in pairs:
            assert_replayed(*pair)
        rng.advance()


@both_modes
def test_a_manual_seed_that_hides_the_state_is_refused(reentrant):
    train_as()
    torch.manual_seed(0)
    _, early = forward(reentrant)
    rng.advance()
    torch.manual_seed(0)
    assert_replayed(*forward(reentrant))
    with pytest.raises(RuntimeError, match=r"manual_seed\(0\).*Run backward first"):
        early.sum().backward()


@both_modes
def test_one_manual_seed_inside_and_outside_a_seeded_block_is_refused(reentrant):
    def twice(x):
        with rng.seeded(3):
            torch.manual_seed(0)
            x = region(x)
        torch.manual_seed(0)
        return region(x)

    train_as()
    with pytest.raises(RuntimeError, match="use another seed"):
        forward(reentrant, twice)[1].sum().backward()


@both_modes
def test_a_state_that_is_forgotten_is_refused(reentrant, monkeypatch):
    monkeypatch.setattr(_tokens, "CAPACITY", 8)
    rng.reset()
    train_as()
    _, y = forward(reentrant)
    for _ in range(8):
        forked("data")
    with pytest.raises(RuntimeError, match="Run backward sooner"):
        y.sum().backward()


@both_modes
@pytest.mark.parametrize("seeded_outside", [False, True])
def test_backward_after_a_seeded_block_has_ended(reentrant, seeded_outside):
    if seeded_outside:
        train_as()
    with rng.seeded(9):
        pair = forward(reentrant)
    assert_replayed(*pair)


@both_modes
def test_backward_after_replaying_two_ranks(reentrant):
    records, pairs = [], []
    for tp in range(2):
        train_as(tp=tp)
        records.append(rng.identity())
    for record in records:
        with rng.replay(record):
            pairs.append(forward(reentrant))
    for pair in pairs:
        assert_replayed(*pair)


def test_selective_checkpointing():
    train_as()
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.round.default])
    assert_replayed(*forward(False, context_fn=contexts))


@both_modes
@pytest.mark.parametrize("compiled", ["inside", "around"])
def test_with_the_compiler(reentrant, compiled):
    train_as()
    torch.compiler.reset()
    compile_ = functools.partial(torch.compile, backend="aot_eager")
    call = compile_(forward) if compiled == "around" else functools.partial(forward, function=compile_(region))
    pairs = [call(reentrant) for _ in range(2)]
    assert not torch.equal(pairs[0][1], pairs[1][1])
    for pair in pairs:
        assert_replayed(*pair)


def test_two_backward_passes_through_one_graph():
    train_as()
    x, y = forward(False)
    y.sum().backward(retain_graph=True)
    rng.advance()
    x.grad = None
    assert_replayed(x, y)


@both_modes
def test_a_state_that_is_put_back_after_its_token_is_forgotten_serves_only_later_passes(reentrant, monkeypatch):
    monkeypatch.setattr(_tokens, "CAPACITY", 8)
    rng.reset()
    train_as()
    state = torch.get_rng_state()
    early = forward(reentrant)
    for _ in range(8):
        rng.advance()
    torch.set_rng_state(state)
    assert_replayed(*forward(reentrant))
    with pytest.raises(RuntimeError, match="Run backward sooner"):
        early[1].sum().backward()
