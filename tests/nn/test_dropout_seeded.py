"""On a seeded tracker, eager masks are counted and compiled ones drawn. Backward has the forward's mask, or raises."""

import contextlib
import copy
import io

import pytest
import torch
import torch._functorch.config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.data import DataLoader

from tests.nn.test_dropout_compile import backends, fresh_compiler  # noqa: F401
from tests.rng.support import draw, forked, train_as
from zerorng import rng
from zerorng.nn import _keys, dropout
from zerorng.rng import _hooks, _tokens
from zerorng.rng._recent import RecentKeys

both_modes = pytest.mark.parametrize("reentrant", [False, True])
REFUSAL = "no recent forward pass"


@pytest.fixture(autouse=True)
def training(unseeded, monkeypatch):
    monkeypatch.setattr(_keys, "_forward_keys", RecentKeys(_keys.CAPACITY))  # earlier tests had this seed's keys
    train_as()


def mask():
    return tuple(dropout(torch.ones(128), 0.5).tolist())


def block(x):
    """Two masks. The product saves the second, so a recomputed output reaches the gradient as well as a key."""
    return dropout(x, 0.5) * dropout(torch.ones_like(x), 0.5)


def forking_block(x):
    with rng.fork("tensor"):
        x = dropout(x, 0.5)
    return dropout(x, 0.5)


def forward(function):
    x = torch.ones(2000, requires_grad=True)
    return x, function(x)


def assert_gradient_is_the_mask(x, y, masks):
    y.sum().backward()
    assert torch.equal(x.grad, y)
    assert 0.7 < y.count_nonzero() / y.numel() * 2**masks < 1.3  # so no two masks are one


def test_other_draws_and_forks_leave_the_masks_alone_and_masks_leave_them_alone():
    masks = [mask(), mask(), mask()]
    assert len(set(masks)) == 3
    train_as()
    others = draw(), forked("dropout"), draw()
    train_as()
    assert (mask(), draw(), mask(), forked("dropout"), draw()) == (masks[0], others[0], masks[1], *others[1:])
    iter(DataLoader([0]))
    with rng.fork("dropout"):
        assert mask() not in masks
    assert mask() == masks[2]


def test_the_key_is_pinned_for_saved_runs():
    assert _keys.next_key().tolist() == [2641499738, 1864292597, 4146585738, 3969504166]


def test_unequal_numbers_of_masks_are_drift():
    before = _hooks.fingerprint()
    mask()
    assert _hooks.fingerprint() != before


def test_labelled_forks_repeat_their_masks():
    def labelled(label):
        with rng.fork("dropout", label):
            return mask(), mask()

    first = labelled("a")
    outside = mask()
    assert labelled("a") == first
    assert len({*first, *labelled("b"), outside}) == 5


def test_a_microbatch_has_its_masks_on_any_replica_and_in_a_replay():
    def run(dp, indices):
        train_as(dp=dp, rank=dp)
        _hooks.loop_started()
        for i in indices:
            _hooks.microbatch_started(i)
            record, found = rng.identity(), (mask(), mask())
        return record, found

    record, found = run(0, [0, 1])
    assert run(1, [1])[1] == found != run(0, [0])[1]
    rng.reset()
    with rng.replay(record):
        assert (mask(), mask()) == found


def test_a_manual_seed_decides_the_masks_until_the_next_step_even_past_a_fork():
    def after(seed):
        torch.manual_seed(seed)
        first = mask()
        forked("data")
        return first, mask()

    assert after(3) == after(3)
    assert len({*after(3), *after(4)}) == 4
    rng.advance()
    found = mask()
    train_as()
    rng.advance()
    draw()
    assert mask() == found


@pytest.mark.parametrize("manual_seed", [False, True])
def test_a_resume_in_mid_step_goes_on_with_the_next_mask(manual_seed):
    if manual_seed:
        torch.manual_seed(3)
    first, file = mask(), io.BytesIO()
    torch.save(_hooks.local_state(), file)
    expected = mask()
    rng.reset()
    _hooks.load_local_state(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert mask() == expected != first


@pytest.mark.parametrize("masks", [3, {}, {"key": 1, "made": 0}, {"key": "", "made": -1}])
def test_a_damaged_count_is_refused(masks):
    state = copy.deepcopy(_hooks.local_state())
    state["tracker"]["frame"]["masks"] = masks
    with pytest.raises(ValueError, match="damaged"):
        _hooks.load_local_state(state)
    with pytest.raises(ValueError, match="not a stream's state"):
        rng.set_stream_state("dropout", rng.get_stream_state("dropout") | {"masks": masks})


def test_restoring_the_stream_or_the_generator_rewinds_the_masks():
    mask()
    stream, generator = rng.get_stream_state("dropout"), torch.get_rng_state()
    expected = mask()
    torch.set_rng_state(generator)
    assert mask() == expected
    rng.advance()
    rng.set_stream_state("dropout", stream)
    assert mask() == expected


@pytest.mark.filterwarnings("ignore:None of the inputs")  # the inner checkpoint, in the outer one's first pass
@both_modes
@pytest.mark.parametrize("inner", [block, forking_block])
@pytest.mark.parametrize("before", [mask, rng.reset, lambda: torch.manual_seed(3)])
def test_checkpoints_change_neither_masks_nor_gradients(reentrant, inner, before):
    def results(wrap):
        train_as()
        before()
        with rng.seeded(2) if before is rng.reset and inner is forking_block else contextlib.nullcontext():
            x, y = forward(lambda x: wrap(lambda x: wrap(inner, inner(x)), x))
        between = mask()
        assert_gradient_is_the_mask(x, y, 4)
        return y.tolist(), between, mask()

    assert results(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)) == results(lambda f, x: f(x))


@both_modes
def test_backward_in_a_later_step(reentrant):
    x, y = forward(lambda x: checkpoint(block, x, use_reentrant=reentrant))
    rng.advance()
    mask()
    assert_gradient_is_the_mask(x, y, 2)


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_RECOMPUTE])
def test_selective_checkpoints(policy):
    def contexts():
        return create_selective_checkpoint_contexts(lambda *_, **__: policy)

    assert_gradient_is_the_mask(*forward(lambda x: checkpoint(block, x, use_reentrant=False, context_fn=contexts)), 2)


@backends
def test_compiled_alone_and_inside_checkpoints_between_eager_masks(backend):
    compiled = torch.compile(block, backend=backend, fullgraph=True)

    def region(x):
        return dropout(compiled(dropout(x, 0.5)), 0.5)

    outputs = set()
    for reentrant in (None, None, False, True):
        x, y = forward(region if reentrant is None else lambda x, r=reentrant: checkpoint(region, x, use_reentrant=r))
        assert_gradient_is_the_mask(x, y, 4)
        outputs.add(tuple(y.tolist()))
    assert len(outputs) == 4


@backends
def test_a_checkpoint_inside_a_compiled_graph(backend):
    def model(x):
        return block(checkpoint(block, x, use_reentrant=False))

    assert_gradient_is_the_mask(*forward(torch.compile(model, backend=backend, fullgraph=True)), 4)


def test_compiled_masks_follow_the_stream_and_a_fork_shields_them_from_drift():
    compiled = rng.fork("dropout")(torch.compile(block, backend="aot_eager", fullgraph=True))

    def masks(drift=False, **place):
        train_as(**place)
        if drift:
            iter(DataLoader([0]))
        return forward(compiled)[1].tolist()

    assert masks(drift=True) == masks(tp=1, rank=1) != masks(dp=1, rank=2)


def test_a_traced_mask_is_not_frozen():
    traced = make_fx(block)(torch.ones(200))
    assert not torch.equal(traced(torch.ones(200)), traced(torch.ones(200)))


@backends
@pytest.mark.parametrize("setting", [{"activation_memory_budget": 0.0}, {"aggressive_recomputation": True}])
def test_a_compiler_that_draws_again_in_backward_is_refused(backend, setting):
    with torch._functorch.config.patch(setting):
        _, y = forward(torch.compile(block, backend=backend, fullgraph=True))
        with pytest.raises(RuntimeError, match=REFUSAL):
            y.sum().backward()


@both_modes
@pytest.mark.parametrize("compiled_first", [False, True])
def test_a_region_that_is_compiled_in_one_pass_only_is_refused(reentrant, compiled_first):
    passes = [block, torch.compile(block, backend="aot_eager")][:: 1 if compiled_first else -1]
    _, y = forward(lambda x: checkpoint(lambda x: passes.pop()(x), x, use_reentrant=reentrant))
    with pytest.raises(RuntimeError, match=REFUSAL):
        y.sum().backward()


@both_modes
@pytest.mark.parametrize("loss", ["not preserved", "reset", "crowded out"])
def test_a_recomputation_that_has_lost_its_state_is_refused(reentrant, loss, monkeypatch):
    monkeypatch.setattr(_tokens, "CAPACITY", 8)
    rng.reset()
    train_as()
    preserve = loss != "not preserved"
    _, y = forward(lambda x: checkpoint(block, x, use_reentrant=reentrant, preserve_rng_state=preserve))
    if loss == "reset":
        rng.reset()
    for _ in range(8 * (loss == "crowded out")):
        mask()
    with pytest.raises(RuntimeError, match=REFUSAL):
        y.sum().backward()


def test_a_saved_state_with_no_count_draws_its_masks():
    state = _hooks.local_state()
    del state["tracker"]["frame"]["masks"]
    _hooks.load_local_state(state)
    key = _keys.next_key()
    _hooks.load_local_state(state)
    assert torch.equal(key, torch.randint(2**32, (4,)))
