"""One agreement, with no threads: examples, and then every combination of proposals."""

import itertools
import json

import pytest

from zerorng import RankMismatchError
from zerorng._protocol.decide import GradientConflict, decide
from zerorng._protocol.edits import Edit, after
from zerorng._protocol.requests import Barrier, Joined, Progress, Proposal, Read, Reduce, Step
from zerorng.comm._control.differences import group_equal

CLEAR, HALVE = Edit("clear", "", 0b11), Edit("multiply", "0.5", 0b11)
REDUCE, READ, STEP, SAVE = Reduce(["1"]), Read("1"), Step({"optimizer": "1"}), Barrier("zerorng.save()")
START, FIRST_LAP, SECOND_LAP = Progress(), Progress(1, False, 0), Progress(1, False, 1)


def propose(request, progress=START, log=(), fault=None):
    return Proposal(request, progress, {"1": list(log)}, fault)


def as_sent(proposals):
    return json.loads(json.dumps(group_equal([each.to_json() for each in proposals], tuple(range(len(proposals))))))


def granted(*proposals):
    return [decide(as_sent(proposals), own).is_granted for own in proposals]


def test_a_step_waits_for_reductions_and_reads():
    assert granted(propose(STEP), propose(REDUCE), propose(READ)) == [False, True, False]
    assert granted(propose(STEP), propose(READ)) == [False, True]


def test_a_read_to_clip_by_waits_for_other_reads():
    assert granted(propose(Read("1", to_edit=True)), propose(READ)) == [False, True]


def test_a_read_before_a_clear_comes_ahead_of_the_reduction_after_it():
    assert granted(propose(READ), propose(REDUCE, log=[CLEAR])) == [True, False]


def test_an_earlier_lap_of_a_loop_goes_first():
    assert granted(propose(REDUCE, SECOND_LAP), propose(REDUCE, FIRST_LAP)) == [False, True]


def test_progress_grows_as_a_program_runs():
    points = [START, FIRST_LAP, SECOND_LAP, Progress(1), Progress(2, False, 0)]
    assert all(earlier < later for earlier, later in itertools.pairwise(points))
    assert [point.in_loop for point in points] == [False, True, True, False, True]
    assert [point.is_beside(FIRST_LAP) for point in points] == [False, True, True, False, False]


def test_a_joined_rank_serves_steps_and_nothing_that_needs_its_program():
    assert granted(propose(Joined(True)), propose(STEP)) == [False, True]
    with pytest.raises(RankMismatchError, match=r"rank 1 in zerorng\.save"):
        granted(propose(Joined(True)), propose(SAVE))


def test_a_reduction_streams_every_optimizer_that_some_rank_expects_and_all_still_have():
    logs = {"1": [], "2": [], "3": []}
    proposals = [Proposal(Reduce(["3", "2"]), START, logs), Proposal(Reduce(["1"]), START, {"1": [], "2": []})]
    decision = decide(as_sent(proposals), proposals[0])
    assert (decision.request, list(decision.logs), decision.is_granted) == (Reduce(["1", "2"]), ["1", "2"], True)


@pytest.mark.parametrize(
    "logs", [([HALVE], []), ([], [CLEAR]), ([HALVE], [HALVE._replace(mask=1)]), ([HALVE], [CLEAR])]
)
def test_a_step_needs_equal_edits(logs):
    with pytest.raises(RankMismatchError, match="treated the gradient differently"):
        granted(*(propose(STEP, log=log) for log in logs))


def test_any_ranks_fault_is_everyones():
    with pytest.raises(GradientConflict, match="a misuse"):
        granted(propose(STEP), propose(Joined(False), fault="a misuse"))


def test_a_log_may_be_consumed_in_the_middle_of_an_entry():
    assert after([HALVE._replace(mask=0b01)], [HALVE, CLEAR]) == [HALVE._replace(mask=0b10), CLEAR]
    assert after([HALVE], [HALVE._replace(mask=0b01), CLEAR]) is None


def test_only_the_order_of_each_parameters_own_edits_counts():
    first, second = HALVE._replace(mask=0b01), HALVE._replace(mask=0b10)
    assert granted(propose(STEP, log=[second, first, CLEAR]), propose(STEP, log=[HALVE, CLEAR])) == [True, True]


def outcome(sent, own):
    try:
        return decide(sent, own)
    except RankMismatchError as error:
        return str(error)


REQUESTS = [REDUCE, READ, Read("1", 0), Read("1", to_edit=True), STEP, SAVE, Joined(True)]


@pytest.mark.parametrize(
    ("size", "points", "logs"),
    [
        (2, [START, FIRST_LAP, SECOND_LAP], [[], [CLEAR], [HALVE], [HALVE, CLEAR]]),
        (3, [START, FIRST_LAP], [[], [HALVE]]),
    ],
)
def test_every_combination_of_proposals_has_one_outcome_that_is_safe_and_moves_on(size, points, logs):
    choices = list(itertools.starmap(propose, itertools.product(REQUESTS, points, logs)))
    for proposals in itertools.product(choices, repeat=size):
        sent = as_sent(proposals)
        outcomes = [outcome(sent, own) for own in proposals]
        assert all(each[:3] == outcomes[0][:3] for each in outcomes), proposals
        active = [own for own in proposals if not isinstance(own.request, Joined)] or proposals
        if isinstance(outcomes[0], str):
            assert len(set(outcomes)) == 1
            is_alike = all(own.logs == proposals[0].logs for own in proposals)
            can_serve = any(isinstance(own.request, Reduce | Read) for own in proposals)
            is_one_call = all(own.request == proposals[0].request for own in proposals)
            assert not (is_alike and (can_serve or is_one_call)), proposals
            continue
        request, _, agreed, _, is_unanimous, joined = outcomes[0]
        assert joined == sum(isinstance(own.request, Joined) for own in proposals)
        assert is_unanimous == all(each.is_granted for each in outcomes), proposals
        assert any(each.is_granted for each in outcomes), proposals
        assert all(after(agreed["1"], own.logs["1"]) is not None for own in active), proposals
        if not isinstance(request, Reduce | Read):  # No rank that is still training is left behind.
            assert all(each.is_granted for each, own in zip(outcomes, proposals, strict=True) if own in active)


def test_a_step_carries_any_ranks_signals_to_all_unless_one_has_joined():
    proposals = [propose(Step(STEP.facts, signals)) for signals in (0, 0b100, 0b1000)]
    assert [decide(as_sent(proposals), own).request for own in proposals] == [Step(STEP.facts, 0b1100)] * 3
    proposals.append(propose(Joined(True)))
    assert [decide(as_sent(proposals), own).request for own in proposals] == [STEP] * 4
