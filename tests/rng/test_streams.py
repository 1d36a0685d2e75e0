import itertools
import json
import random

import numpy as np
import pytest
import torch

from tests.ranks import run_python
from tests.rng.support import draw, draw_all, forked, layout, train_as
from zerorng import rng
from zerorng.rng import _hooks

VARIES_OVER = {
    "init": ["pp"],
    "dropout": ["dp", "sp", "pp"],
    "tensor": ["dp", "sp", "pp", "tp"],
    "data": ["dp"],
    "expert": ["rank"],
    "shared": [],
}


@pytest.mark.parametrize("labels", [(), ("a", 1)])
@pytest.mark.parametrize("name", VARIES_OVER)
def test_a_stream_varies_over_its_coordinates_and_no_others(name, labels):
    seen = set()
    for rank, (tp, pp, dp, sp) in enumerate(itertools.product(range(2), repeat=4)):
        place = {"rank": rank, "dp": dp, "sp": sp, "pp": pp, "tp": tp}
        train_as(**place)
        seen.add((tuple(place[axis] for axis in VARIES_OVER[name]), forked(name, *labels), rng.streams()[name]))
    assert all(len(set(column)) == len(seen) for column in zip(*seen, strict=True))


def test_seeds_ranks_and_streams_never_collide():
    first_draws = {}
    for seed, dp, tp in itertools.product(range(4), range(16), range(4)):
        place = {"rank": 4 * dp + tp, "dp": dp, "sp": 0, "pp": 0, "tp": tp}
        train_as(seed, **place)
        first_draws[seed, "current", dp] = draw()
        for name, axes in VARIES_OVER.items():
            first_draws[(seed, name, *(place[axis] for axis in axes))] = forked(name)
    assert len(set(first_draws.values())) == len(first_draws) == 4 * (16 + 1 + 16 + 64 + 16 + 64 + 1)


def test_keys_use_more_than_32_bits():
    rng.seed_all(0)
    by_low_bits, label = {}, 0
    while (other := by_low_bits.setdefault(rng.seed_for(label) % 2**32, label)) == label:
        label += 1
    by_seed = [torch.rand(4, generator=torch.Generator().manual_seed(rng.seed_for(i))) for i in (other, label)]
    assert torch.equal(*by_seed)
    assert not torch.equal(*(torch.rand(4, generator=rng.generator(i)) for i in (other, label)))


def known_answers():
    place = layout(rank=23, dp=2, sp=1, pp=1, tp=3)
    _hooks.start(1234, place)
    answers = {"init": draw_all(), "building": forked("tensor"), "vae": forked("init", "vae")}
    _hooks.optimizer_built(None, place)
    answers["optimizer"] = draw_all()
    _hooks.step_finished()
    answers |= {"step": draw(), "second entry": [forked("data"), forked("data")][1], "expert": forked("expert")}
    _hooks.loop_started()
    _hooks.microbatch_started(5)
    answers |= {"microbatch": draw(), "expert in it": forked("expert"), "shared in it": forked("shared")}
    with rng.fork("tensor", "block", 3):
        answers["nested"] = forked("dropout")
    answers["seed_for"] = rng.seed_for("é", -1, 0.5, b"\0", None, True, (1, "a"))
    answers["generator"] = torch.randint(2**62, (1,), generator=rng.generator("split")).item()
    return json.loads(json.dumps(answers))


KNOWN_ANSWERS = {
    "init": [[2889943905104777175, 2003112510413236134], 0.46224119383470275, 0.024137268256544497],
    "building": [2743042071603650448, 3363708017793026479],
    "vae": [704481509512465848, 1020854918583803340],
    "optimizer": [[46015274976276344, 898877308853288916], 0.8297768313500108, 0.8706855340164563],
    "step": [1896149822168991903, 2030817133747904673],
    "second entry": [2398334844153280687, 1112945072164900853],
    "expert": [780782515083557597, 3038309836238642618],
    "microbatch": [3295381706756629028, 1844880290016979642],
    "expert in it": [207214903930675694, 2350830832613498046],
    "shared in it": [2875568306647717468, 2302545505994035080],
    "nested": [281840879218919656, 1236822007234956309],
    "seed_for": 3392363645954623179,
    "generator": 1455810761790327953,
}


def test_known_answers():
    """Saved runs depend on these. Never update them."""
    assert known_answers() == KNOWN_ANSWERS


def test_known_tokens():
    """Saved generator states hold these, and `torch.initial_seed()` shows them. Never update them."""
    train_as(7, rank=5, dp=1, tp=1)
    record = rng.identity()
    assert torch.initial_seed() == 6712209032412841412
    with rng.fork("tensor"):
        assert torch.initial_seed() == 6713349497782716617
    with rng.replay(record), rng.fork("tensor"):
        assert torch.initial_seed() == 6712716847626369894


def test_another_process_with_another_hash_seed_gets_the_known_answers():
    code = "from tests.rng.test_streams import *; print(json.dumps(known_answers()))"
    output = run_python("-c", code, env={"PYTHONHASHSEED": "77"}).stdout
    assert json.loads(output) == KNOWN_ANSWERS


def test_draws_are_uniform_and_streams_uncorrelated():
    train_as()
    samples = []
    for _, name in itertools.product(range(4), VARIES_OVER):
        with rng.fork(name):
            samples.append(torch.rand(20_000, dtype=torch.float64))
    samples = torch.stack(samples)
    assert (samples.mean(1) - 0.5).abs().max() < 4.5 * (12 * 20_000) ** -0.5
    assert (torch.corrcoef(samples) - torch.eye(24)).abs().max() < 4.5 * 20_000**-0.5


def test_labels_that_look_alike_differ():
    rng.seed_all(1)
    labels = [(), (1,), ("1",), (1.0,), (True,), (b"1",), (1, 0), (10,), ((1, 0),), ("a", "b"), ("ab",), (None,)]
    assert len({rng.seed_for(*label) for label in labels}) == len(labels)
    assert rng.seed_for(np.int32(1)) == rng.seed_for(torch.tensor(1)) == rng.seed_for(1)
    for bad in (object(), {1}, torch.ones(2)):
        with pytest.raises(TypeError, match="Use strings, integers"):
            rng.seed_for(bad)


def test_seed_for_and_generator_depend_on_the_seed_and_labels_alone():
    def values():
        return rng.seed_for("val", 3), torch.rand(3, generator=rng.generator("val", 3)).tolist()

    rng.seed_all(1)
    first = values()
    train_as(1, rank=5, dp=2, tp=1)
    rng.advance()
    before = torch.get_rng_state()
    assert values() == first
    assert torch.equal(torch.get_rng_state(), before)
    rng.seed_all(2)
    assert all(new != old for new, old in zip(values(), first, strict=True))


def test_added_streams():
    def noise(seed, stream_seed=None, **place):
        train_as(seed, **place)
        rng.add_stream("noise", ["tp", "dp"], seed=stream_seed)
        return forked("noise")

    assert noise(1) == noise(1, pp=1, sp=1, rank=3)
    assert len({noise(1), noise(2), noise(1, tp=1), noise(1, dp=1)}) == 4
    assert noise(1, 9) == noise(2, 9) != noise(1, 10)
    assert list(rng.streams()) == [*VARIES_OVER, "noise"]
    before = rng.streams()["noise"]
    with pytest.raises(ValueError, match="overwrite=True"):
        rng.add_stream("noise")
    with pytest.raises(ValueError, match=r"'ep'.*replica, sp, pp, tp, rank"):
        rng.add_stream("noise", "ep", overwrite=True)
    assert rng.streams()["noise"] == before
    rng.add_stream("noise", "replica", overwrite=True)
    assert rng.streams()["noise"] != before


def test_seeding_again_is_a_clean_restart():
    def run():
        rng.seed_all(3)
        rng.add_stream("late")
        values = [draw_all(), forked("tensor"), forked("early"), forked("late"), forked("init")]
        rng.advance()
        rng.switch("data")
        return [*values, draw_all()]

    rng.add_stream("early")
    assert run() == run()


@pytest.mark.parametrize(
    "use",
    [lambda: forked("data"), lambda: rng.switch("data"), rng.streams, rng.seed_for, rng.identity, rng.advance],
)
def test_use_before_seeding_says_how_to_seed(use):
    with pytest.raises(RuntimeError, match=r"zerorng\.init\(seed=\.\.\.\) or zerorng\.rng\.seed_all"):
        use()


@pytest.mark.parametrize(
    "use", [forked, rng.switch, rng.get_stream_state, lambda name: forked(name, 1), lambda n: rng.seed_all(2, stream=n)]
)
def test_an_unknown_stream_lists_the_known_ones(use):
    rng.seed_all(1)
    before = torch.get_rng_state()
    with pytest.raises(ValueError, match=r"'tensr'.*init, dropout, tensor, data, expert, shared"):
        use("tensr")
    assert torch.equal(torch.get_rng_state(), before)


def test_the_seed_range_is_checked():
    for seed in (0, 2**64 - 1, np.uint64(2**63)):
        rng.seed_all(seed)
        assert rng.identity().seed == seed
    for seed, error in [(-1, ValueError), (2**64, ValueError), (1.0, TypeError), (True, TypeError), (None, TypeError)]:
        with pytest.raises(error, match=r"0 <= seed < 2\*\*64"):
            rng.seed_all(seed)


def test_a_streams_state_can_be_set_in_a_later_step():
    train_as()
    forked("tensor")
    state = rng.get_stream_state("tensor")
    expected = [forked("tensor"), forked("tensor")]
    rng.advance()
    with rng.fork("data"):
        rng.set_stream_state("tensor", state)
    assert [forked("tensor"), forked("tensor")] == expected
    with rng.fork("data"):
        rng.set_stream_state("tensor", state)
    assert forked("tensor") == expected[0]
    rng.switch("tensor")
    rng.set_stream_state("tensor", state)
    assert [draw(), forked("tensor")] == expected


def test_the_current_streams_state_holds_its_position():
    train_as()
    draw()
    state = rng.get_stream_state("dropout")
    expected = draw()
    rng.set_stream_state("dropout", state)
    with pytest.raises(ValueError, match="get_stream_state"):
        rng.set_stream_state("dropout", state | {"cpu": state["cpu"][:9]})
    assert draw() == expected


def test_seeded_restores_everything_even_after_an_exception():
    def after(interrupt):
        train_as(dp=1)
        forked("data")
        interrupt()
        return draw_all(), forked("data"), rng.identity()

    inside = []

    def block():
        with pytest.raises(KeyError), rng.seeded(7):
            inside.append((draw_all(), forked("shared")))
            rng.advance()
            raise KeyError

    assert after(block) == after(lambda: None)
    rng.reset()
    block()
    assert inside[0] == inside[1]
    assert not _hooks.is_seeded()


def test_random_seed_is_fresh_and_moves_no_generator():
    rng.seed_all(1)
    first, expected = rng.random_seed(), draw_all()
    rng.seed_all(1)
    assert draw_all() == expected
    rng.seed_all(1)
    assert rng.random_seed() != first


def test_python_and_numpy_do_not_share_their_words():
    rng.seed_all(1)
    assert random.random() != np.random.rand()


def test_seed_all_takes_the_launchers_rank_before_there_is_a_group(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    rng.seed_all(1, stream="dropout")
    values = draw_all()
    train_as(rank=3, dp=3)
    assert draw_all() == values
