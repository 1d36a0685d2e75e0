"""Random programs on real ranks against plain torch.

ZERORNG_PROGRAMS sets how many are played, and ZERORNG_PROGRAMS_SEED picks other ones. Each optimizer draws its
transport, unless ZERORNG_PROGRAMS_TRANSPORT names one for all.
"""

import os

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.programs.machine import FORCED_TRANSPORT, TRANSPORTS, Programs

COUNT = int(os.environ.get("ZERORNG_PROGRAMS", "70"))
SEED = int(os.environ.get("ZERORNG_PROGRAMS_SEED", "0"))
SETTINGS = settings(
    max_examples=COUNT,
    stateful_step_count=14,
    database=None,
    report_multiple_bugs=False,
    deadline=None,
    phases=[Phase.generate],  # A failure prints its program, whose lines can be deleted by hand.
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.timeout(300 + 2 * COUNT)
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_random_programs_match_plain_torch_or_are_refused_by_all_ranks():
    assert FORCED_TRANSPORT in ("", *TRANSPORTS), f"ZERORNG_PROGRAMS_TRANSPORT must be one of {TRANSPORTS}"
    run_state_machine_as_test(seed(SEED)(Programs), settings=SETTINGS)
    outcomes = Programs.outcomes
    print(dict(outcomes), dict(Programs.played))
    assert outcomes.total() >= COUNT
    assert outcomes["refused"] <= 0.15 * outcomes.total()
