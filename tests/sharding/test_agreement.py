import pytest

from zerorng import RankMismatchError
from zerorng._sharding.agreement import JOINED, READ, ROUND, STEP, Wish, decide, takes_part
from zerorng._sharding.edits import Edit, after
from zerorng.comm._differences import group_equal

CLEAR, HALVE = Edit("clear", "", 0b11), Edit("multiply", "0.5", 0b11)


def wish(call, args=None, position=(0, 0), log=()):
    return Wish(call, args, position, {"1": list(log)})


def granted(*wishes):
    turn = decide(group_equal([each.to_json() for each in wishes], tuple(range(len(wishes)))))
    return [takes_part(each, turn) for each in wishes]


def test_a_step_waits_for_rounds_and_reads():
    assert granted(wish(STEP), wish(ROUND, ["1"]), wish(READ, ["1", "norms", 2, False])) == [False, True, False]
    assert granted(wish(STEP), wish(READ, ["1", "norms", 2, False])) == [False, True]


def test_a_read_before_a_clear_comes_ahead_of_the_round_after_it():
    assert granted(wish(READ, ["1", "norms", 2, False]), wish(ROUND, ["1"], log=[CLEAR])) == [True, False]


def test_an_earlier_lap_of_a_loop_goes_first():
    assert granted(wish(ROUND, ["1"], (1, 1)), wish(ROUND, ["1"], (1, 0))) == [False, True]


def test_a_joined_rank_serves_steps_and_nothing_that_needs_its_program():
    assert granted(wish(JOINED, True), wish(STEP)) == [False, True]
    with pytest.raises(RankMismatchError, match=r"rank 1 in zerorng\.save"):
        granted(wish(JOINED, True), wish("zerorng.save()"))


@pytest.mark.parametrize(
    "logs", [([HALVE], []), ([], [CLEAR]), ([HALVE], [HALVE._replace(mask=1)]), ([HALVE], [CLEAR])]
)
def test_a_step_needs_equal_edits(logs):
    with pytest.raises(RankMismatchError, match="treated the gradient differently"):
        granted(*(wish(STEP, log=log) for log in logs))


def test_a_log_may_be_consumed_in_the_middle_of_an_entry():
    assert after([HALVE._replace(mask=0b01)], [HALVE, CLEAR]) == [HALVE._replace(mask=0b10), CLEAR]
    assert after([HALVE], [HALVE._replace(mask=0b01), CLEAR]) is None


def test_only_the_order_of_each_parameters_own_edits_counts():
    first, second = HALVE._replace(mask=0b01), HALVE._replace(mask=0b10)
    assert granted(wish(STEP, log=[second, first, CLEAR]), wish(STEP, log=[HALVE, CLEAR])) == [True, True]
