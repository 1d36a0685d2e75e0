"""Small fixed programs: the faults that the machine has found, and proof that its judge can fail."""

import pytest

from tests.programs.judge import check, judge
from tests.programs.model import Pass
from tests.programs.oracle import Oracle
from tests.programs.player import Recipe, Setup

SETUP = Setup(2, ((Recipe(), ("matrix", "vector", "float64")),))
ALL, OTHER = Pass(("matrix", "vector", "float64")), Pass(("vector", "float64", "matrix"), seed=1)
BACKWARD, STEP = ("backward", [[ALL], [OTHER]]), ("step", 0)
ASSIGN = ("assign", "vector", 1, False)


@pytest.mark.parametrize(
    "edit",
    [("clip_value", 0, 0.03125, False), ("clip_value", 0, 0.03125, True), ("scale", 0, 0.5, "foreach")],
    ids=str,
)
def test_an_edit_of_a_list_of_gradients_reaches_one_that_was_assigned(edit):
    assert check(SETUP, [BACKWARD, ASSIGN, edit, STEP]) == "matched"


def test_a_scaler_unscales_an_assigned_gradient_of_another_dtype():
    assert check(SETUP, [BACKWARD, ("assign", "float64", 1, False), ("scaler_step", 0)]) == "matched"


@pytest.mark.parametrize("limit", [0.25, 1000.0])
def test_a_rank_without_a_backward_pass_does_not_clip_by_an_old_norm(limit):
    first, second = ("clip_norm", 0, 1000.0, "2", None), ("clip_norm", 0, limit, "2", None)
    assert check(SETUP, [BACKWARD, first, ("backward", [[], [ALL]]), second, STEP]) == "matched"


@pytest.mark.parametrize("read", [("read_gradients", 0, (0,)), ("read_one_norm", "matrix", (0,))], ids=str)
def test_ranks_that_are_closing_answer_a_read(read):
    assert check(SETUP, [BACKWARD, read, ("replace", 0, Recipe(), "close"), BACKWARD, STEP]) == "matched"


def test_an_assigned_gradient_that_was_zeroed_does_not_mix_with_a_loop():
    loop = ("loop", [[ALL], [OTHER], [ALL]])
    assert check(SETUP, [ASSIGN, ("zero_grad", None, False), loop, STEP]) == "matched"


@pytest.mark.parametrize("then", [("clip_norm", 0, 0.25, "2", None), ("scaler_step", 0)], ids=str)
def test_a_norm_that_one_rank_logs_is_not_paired_with_a_later_read_by_the_others(then):
    overflow = ("backward", [[ALL._replace(poison="inf" if then[0] == "scaler_step" else None)], [OTHER]])
    assert check(SETUP, [BACKWARD, ("read_one_norm", "matrix", (0,)), overflow, then, STEP]) == "matched"


@pytest.mark.parametrize("unsent", [ASSIGN, (*BACKWARD, (0,))], ids=["assigned", "no_sync"])
def test_a_rank_that_joins_at_once_does_not_send_a_gradient_that_the_others_cleared(unsent):
    assert check(SETUP, [unsent, ("join", [2, 0], True, False)]) == "matched"


def test_closing_one_optimizer_does_not_discard_the_gradient_of_another_in_silence():
    setup = Setup(2, ((Recipe(), ("matrix",)), (Recipe(), ("vector", "float64"))))
    program = [("backward", [[], [ALL]]), ("replace", 0, Recipe(), "close"), ("step", 1)]
    assert check(setup, program) == "refused"


def test_the_gradient_that_a_new_group_brings_is_averaged_before_it_is_clipped():
    setup = Setup(2, ((Recipe(), ("matrix", "float64")),), spare=("vector",))
    assert check(setup, [BACKWARD, ("add_group", 0, "vector"), ("clip_value", 0, 0.03125, False), STEP]) == "matched"


def test_edits_are_logged_in_one_order_whether_or_not_a_rank_has_read_between_them():
    edits = [("zero_one", "matrix", False), ("read_norms", 0, (0,), 2.0), ("zero_one", "matrix", True)]
    assert check(SETUP, [BACKWARD, *edits, ("zero_one", "vector", False), STEP]) == "matched"


def test_adagrad_state_of_one_element_reaches_the_other_ranks():
    setup = Setup(2, ((Recipe("adagrad"), ("scalar", "matrix")),))
    backward = ("backward", [[Pass(("scalar", "matrix"))]] * 2)
    assert check(setup, [backward, STEP, ("read_state", 0, (0, 1))]) == "matched"


def test_stock_clipping_on_a_rank_that_sees_no_gradient_is_refused_by_all():
    assert check(SETUP, [("backward", [[], [ALL]]), ("clip_norm", 0, 0.25, "2", None), STEP]) == "refused"


def test_the_judge_notices_a_gradient_that_is_a_thousandth_too_large():
    oracle = Oracle(SETUP)
    oracle.play(BACKWARD)
    oracle.weights["vector"].grad *= 1.001
    oracle.play(STEP)
    with pytest.raises(AssertionError, match="off by"):
        judge(oracle)


def test_the_judge_does_not_accept_a_refusal_without_a_reason():
    oracle = Oracle(SETUP)
    for operation in [("backward", [[], [ALL]]), ("scale", 0, 0.5, "mul_"), STEP]:
        oracle.play(operation)
    oracle.sight.blind_edits.clear()
    with pytest.raises(AssertionError, match="though all ranks saw what they edited"):
        judge(oracle)
