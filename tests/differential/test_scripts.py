"""Generated training scripts, run on two ranks under DDP with torch.optim and as ported to zerorng.

A port must match DDP, or be told why not, and must hear nothing false. One that follows the manual must match.
ZERORNG_SCRIPTS sets how many scripts are run, and ZERORNG_SCRIPTS_START the number of the first.
"""

import collections
import itertools
import os

import pytest

from tests.differential.gaps import GAPS
from tests.differential.habits import HABITS, Script, generate
from tests.differential.judge import Judge

COUNT = int(os.environ.get("ZERORNG_SCRIPTS", "30"))
START = int(os.environ.get("ZERORNG_SCRIPTS_START", "0"))


@pytest.fixture(scope="module")
def judge():
    judge = Judge()
    yield judge
    judge.close()


def scripts(start, count, left_out):
    """`count` scripts that are in no known gap. Those that are get counted in `left_out`."""

    def is_kept(script):
        left_out.update(gaps := [gap.name for gap in GAPS if gap.is_in(script)][:1])
        return not gaps

    return list(itertools.islice(filter(is_kept, map(generate, itertools.count(start))), count))


@pytest.mark.timeout(300 + 3 * COUNT)
def test_ports_match_ddp_or_are_told(judge):
    left_out, outcomes = collections.Counter(), collections.Counter()
    for script in scripts(START, COUNT, left_out):
        verdict = judge.judge(script)
        assert not verdict.faults, f"{verdict}\n\nThe plainest script with this fault: {judge.shrink(verdict)}"
        outcomes[verdict.outcome] += 1
    print(f"{dict(outcomes)}; left out: {dict(left_out)}")
    assert outcomes["matched"] >= COUNT // 3


def test_the_gaps_leave_no_habit_out_of_a_sweep():
    sample = scripts(0, 200, collections.Counter())
    seen = {(name, getattr(script, name)) for script in sample for name in HABITS}
    assert {(name, choice) for name, choices in HABITS.items() for choice in choices} - seen == set()


@pytest.mark.parametrize("gap", GAPS, ids=lambda gap: gap.name)
def test_a_known_gap(judge, gap):
    assert gap.is_in(gap.example)
    assert gap.fault in judge.judge(gap.example).faults, "This gap has closed. Delete it, so that the sweep covers it."
    pytest.xfail(gap.name)


@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        (Script(batches="sliced permutation"), "told"),
        (Script(loads="rank 0", teacher="a copy", way="shard", gives_model=True, gives_draws=True), "told"),
        (Script(buffers="running mean", accumulates="yes", gives_model=True), "told"),
        (Script(buffers="running mean", accumulates="no_sync", gives_model=True), "matched"),
        (Script(holds="head", alone="logs norm"), "told"),
        (Script(frozen="body, at first", holds="head, body", ports_both=False), "told"),
        (
            Script(
                batches="sliced permutation",
                branches=True,
                restarts="a new optimizer",
                kind="AdamW",
                clears="to zeros",
                way="shard",
                gives_draws=True,
            ),
            "matched",
        ),
    ],
    ids=str,
)
def test_a_rare_script(judge, script, outcome):
    assert (verdict := judge.judge(script)).outcome == outcome, str(verdict)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("lr=0.1,", "lr=0.1001,", "silent: weights"),
        ("optimizer.step()", "optimizer.step(); model.head.bias.data += 1e-7 * rank", "silent: replicas"),
        ("range(48)", "range(rank, 48 + rank)", "silent: split"),
        ("kept, 2, rank", "kept, 2, 0", "silent: batch"),
        ("x = X", "torch.manual_seed(rank); x = X", "silent: repeated mask"),
        ("kept = drawn", "import warnings; warnings.warn('Use model='); kept = drawn", "false message: Use model="),
    ],
)
def test_the_judge_notices_a_spoilt_port(judge, old, new, fault):
    assert fault in judge.judge(Script(seeding="seed + rank", dropout=True), lambda port: port.replace(old, new)).faults
