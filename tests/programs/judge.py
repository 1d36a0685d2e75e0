"""The rule: a program matches plain torch, or all ranks refuse it with the cure, at a place where they may."""

import warnings

import numpy as np

from tests.programs.model import HALVES
from tests.programs.oracle import HALF_ROUNDING, Oracle
from tests.programs.player import TIMEOUT_S, play_on_rank
from tests.ranks import Pool

BLIND_EDIT_CURE = "every rank must clear, clip, scale and assign it alike"
_pools = {size: Pool(size) for size in (2, 3)}


def close_pools():
    for pool in _pools.values():
        pool.close()


def check(setup, operations):
    """Play a fixed program. Returns "matched" or "refused"."""
    oracle = Oracle(setup)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for operation in operations:
            oracle.play(operation)
    return judge(oracle)


def judge(oracle):
    """Play on real ranks what the oracle has played."""
    oracle.operations = oracle.operations[: oracle.length]
    try:
        replies = _pools[oracle.setup.size].run(play_on_rank, oracle.setup, oracle.operations, limit_s=TIMEOUT_S + 40)
        return _judge(oracle, replies)
    except AssertionError as error:
        lines = "".join(f"    {operation!r},\n" for operation in oracle.operations)
        error.args = (f"{error}\nTo play it again:\ncheck({oracle.setup!r}, [\n{lines}])",)
        raise


def _judge(oracle, replies):
    sight, compared = oracle.sight, len(oracle.operations)
    if errors := [error for _, error in replies if error]:
        assert len(errors) == len(replies), f"only some ranks raised:\n{errors[0]}"
        assert all(BLIND_EDIT_CURE in error for error in errors), f"an unexpected refusal:\n{errors[0]}"
        stops = [len(results) for results, _ in replies]
        since = max((meeting for meeting in sight.meetings if meeting < min(stops)), default=0)
        excuses = [edit for edit in sight.blind_edits if since <= edit <= max(stops)]
        assert excuses, f"refused at operations {stops}, though all ranks saw what they edited:\n{errors[0]}"
        compared = min(*stops, excuses[0])
    for number, operation in enumerate(oracle.operations[:compared]):
        ranks = operation[2] if operation[0].startswith("read_") and operation[1:] else range(len(replies))
        if number not in sight.vague_reads:
            first, *others = (replies[rank][0][number] for rank in ranks)
            where = f"operation {number}, {operation[0]}"
            _require_close(first, oracle.results[number], oracle.tolerances[number], where)
            for other in others:
                _require_close(other, first, 0, f"{where}, between replicas")
    return "refused" if errors else "matched"


def _require_close(got, expected, tolerance, where):
    if isinstance(expected, dict) and isinstance(got, dict):
        assert got.keys() == expected.keys(), f"{where}: got {sorted(got)}, expected {sorted(expected)}"
        is_weights = where.endswith(("weights", "join"))
        for key in expected:
            is_rounded = tolerance and is_weights and key in HALVES  # The oracle has their masters.
            _require_close(got[key], expected[key], max(tolerance, HALF_ROUNDING * bool(is_rounded)), f"{where}, {key}")
    elif isinstance(expected, float | np.ndarray) and isinstance(got, float | np.ndarray):
        got, expected = np.asarray(got), np.asarray(expected)
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype), f"{where}: got {got.dtype} {got.shape}"
        if not tolerance:
            assert got.tobytes() == expected.tobytes() or np.isnan(got).any(), f"{where}: the bits differ"
        finite = np.isfinite(expected)
        assert (np.isfinite(got) == finite).all(), f"{where}: inf or NaN in other places"
        error, scale = (np.abs(array).max(initial=0) for array in (got[finite] - expected[finite], expected[finite]))
        assert error <= tolerance * max(scale, 0.5), f"{where}: off by {error:.3g} in {scale:.3g}"
    else:
        assert type(got) is type(expected) and got == expected, f"{where}: got {got!r:.200}, expected {expected!r:.200}"
