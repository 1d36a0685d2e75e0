"""Real engines in one process, over every order of requests that a few ranks can make before a step.

A rank's program is a word: B is a backward pass, R reads the gradient, H halves it, and Z zeroes it. Each pass sets
elements that no other does, so a value shows exactly which passes are in it, and which edits came after each.
"""

import itertools

import pytest
import torch

from tests.protocol.in_memory import run_in_threads
from zerorng._protocol.decide import GradientConflict
from zerorng._protocol.requests import Barrier, Read, Step

NUMEL, SLOTS = 389, 16  # Three ranks each own a part of every pass.
STEP = Step({"optimizer": "1"})

pytestmark = pytest.mark.filterwarnings("ignore:This rank read the gradient between two backward passes")


def slot(rank, place):
    """The first of the elements that a pass sets. Place -1 is a pass that every rank makes before its word."""
    return 4 * rank + place + 1


def backward(rank, place):
    rank.param[slot(rank.number, place) :: SLOTS].sum().backward()


def read(rank, size):
    """Each pass's weight in the sum."""
    values = rank.engine.read(rank.hooks.grads, Read("1", 0)) * size
    assert torch.equal(values[SLOTS:], values[:-SLOTS])
    return [round(value, 5) for value in values[:SLOTS].tolist()]


def play(rank, word, size):
    """What the word's reads saw, by place."""
    seen = {}
    for place, letter in enumerate(word):
        if letter == "B":
            backward(rank, place)
        elif letter == "R":
            seen[place] = read(rank, size)
        else:
            rank.param.grad.mul_(0.5) if letter == "H" else rank.param.grad.zero_()
    return seen


def edits_of(word):
    return [letter for letter in word if letter in "HZ"]


def weights(words, edits):
    """Each pass's weight once these first edits are made, for the passes that come before the next edit."""
    found = [0.0] * SLOTS
    for rank, word in enumerate(words):
        for place, letter in enumerate("B" + word, -1):
            if letter == "B" and (before := len(edits_of(word[: max(place, 0)]))) <= len(edits):
                found[slot(rank, place)] = 0.0 if "Z" in edits[before:] else 0.5 ** len(edits[before:])
    return found


def all_jobs(size, letters, longest):
    words = ["".join(word) for length in range(longest + 1) for word in itertools.product(letters, repeat=length)]
    return list(itertools.product(words, repeat=size))


def check_read(words, rank, place, seen):
    """A read has all of this rank's earlier passes and edits, none of its later ones, and nothing half added."""
    edits = edits_of(words[rank][:place])
    most = weights([word[:place] if number == rank else word for number, word in enumerate(words)], edits)
    for number, word in enumerate(words):
        # A peer's passes are certain to be in it up to the first read that the peer makes after the same edits.
        stops = (n for n, letter in enumerate(word) if letter == "R" and edits_of(word[:n]) == edits)
        certain = place if number == rank else next(stops, len(word))
        for n in range(-1, 3):
            expected = most[slot(number, n)]
            assert seen[slot(number, n)] in ([expected] if n < certain else [expected, 0.0]), (words, rank, place)


@pytest.mark.parametrize(("size", "letters", "longest"), [(2, "BRH", 3), (2, "BRHZ", 2), (3, "BRH", 2)])
def test_a_step_gets_the_right_gradient_or_every_rank_raises(size, letters, longest):
    jobs = all_jobs(size, letters, longest)

    def program(rank):
        outcomes = []
        for words in jobs:
            rank.param.grad = None
            backward(rank, -1)
            try:
                seen = play(rank, words[rank.number], size)
                rank.engine.barrier(STEP)
                outcomes.append((seen, read(rank, size)))
            except GradientConflict:
                outcomes.append(rank.param.grad)
        return outcomes

    for words, outcomes in zip(jobs, zip(*run_in_threads(size, NUMEL, program), strict=True), strict=True):
        if any(edits_of(word) != edits_of(words[0]) for word in words):
            assert outcomes == (None,) * size, words  # The gradient was discarded.
            continue
        for rank, (seen, at_step) in enumerate(outcomes):
            assert at_step == weights(words, edits_of(words[0])), words
            for place, values in seen.items():
                check_read(words, rank, place, values)


@pytest.mark.parametrize(("size", "longest"), [(2, 3), (3, 1)])
def test_a_joined_rank_serves_every_request_and_takes_on_the_edits(size, longest):
    jobs = [words for words in all_jobs(size - 1, "BRHZ", longest) if len({str(edits_of(w)) for w in words}) == 1]

    def program(rank):
        outcomes = []
        for words in jobs:
            rank.param.grad = None
            backward(rank, -1)
            if rank.number < len(words):
                play(rank, words[rank.number], size)
                rank.engine.barrier(STEP)
            steps = [request for request in rank.engine.shadow() if isinstance(request, Step)]
            outcomes.append((steps, read(rank, size)))
        return outcomes

    for words, outcomes in zip(jobs, zip(*run_in_threads(size, NUMEL, program), strict=True), strict=True):
        expected = weights([*words, ""], edits_of(words[0]))
        assert outcomes == (*[([], expected)] * len(words), ([STEP], expected)), words


@pytest.mark.parametrize("size", [2, 3])
def test_a_loops_passes_are_added_lap_by_lap_whichever_laps_a_rank_skips(size):
    """In FP32, (2**24 + 1) - 2**24 is 0, and any other order of the three gives 1."""
    values = [2.0**24, 1.0, -(2.0**24)]
    jobs = list(itertools.combinations(range(3 * size), len(values)))

    def program(rank):
        coordinator, sums = rank.engine.coordinator, []
        for busy in jobs:
            rank.param.grad = None
            coordinator.enter_loop()
            for lap, index in enumerate(range(rank.number, 3 * size, size)):
                coordinator.start_lap(lap)
                if index in busy:
                    (rank.param * values[busy.index(index)]).sum().backward()
            coordinator.start_lap(3 * size)
            rank.engine.barrier(Barrier("the end"))
            rank.hooks.grads.shards.close_loop(coordinator.progress.loop_id, 1.0)
            coordinator.leave_loop()
            sums.append(rank.engine.read(rank.hooks.grads, Read("1", 0)).unique().tolist())
        return sums

    assert run_in_threads(size, NUMEL, program) == [[[0.0]] * len(jobs)] * size
