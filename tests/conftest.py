from pathlib import Path

import pytest

from zerorng import _layout, rng
from zerorng.comm._control.registry import set_default_timeout
from zerorng.rng._generators import preserved

TESTS = Path(__file__).parent

# What `make quick` runs, in under two minutes on two cores: folders, files, tests or single cases, from tests/.
QUICK = [
    "released/test_digests.py::test_weights_have_the_released_bits[1-auto]",
    "released/test_digests.py::test_weights_have_the_released_bits[2-process_group]",
    "released/test_digests.py::test_weights_have_the_released_bits[2-sockets]",
    "released/test_digests.py::test_weights_have_the_released_bits[3-shared_memory]",
    "released/test_round_trips.py",
    "released/test_surface.py",
    "optim/test_bad_input.py",
    "optim/test_model_parallel.py::test_the_norm_counts_each_element_once_and_inf_anywhere_stops_all",
    "optim/test_optimizers.py",
    "optim/test_schedules.py",
    "optim/test_state_dict.py::test_it_goes_to_plain_torch_and_back",
    "gradient/test_idioms.py::test_everyday_idioms[2]",
    "protocol/test_decide.py",
    "protocol/test_engines.py::test_a_joined_rank_serves_every_request_and_takes_on_the_edits",
    "test_structure.py",
    "simulated/test_mutants.py",
    "sharding/test_microbatches.py::test_misuse_raises_on_every_rank_and_changes_nothing",
    "sharding/test_microbatches.py::test_the_gradient_is_the_mean_or_the_weighted_mean",
    "sharding/test_plan.py",
    "sharding/test_stock_tools.py",
    "sharding/test_uneven_work.py",
    "programs/test_regressions.py",
    "comm/test_bounded.py::test_collectives_are_exact_and_within_the_limit",
    "comm/test_failures.py::test_an_update_that_fails_on_one_rank_stops_all",
    "comm/test_transports.py",
    "checkpoint/test_format_1.py",
    "checkpoint/test_format_2.py",
    "checkpoint/test_resume.py::test_a_resume_at_any_size_ends_on_the_same_bits",
    "checkpoint/test_values.py",
    "rng/test_fork.py",
    "rng/test_ranks.py",
    "rng/test_streams.py",
    "nn/test_dropout.py",
    "data/test_sampler.py",
    "ops/test_meaning.py",
    "ops/test_native.py::test_native_equals_reference",
    "ops/test_philox.py",
]


@pytest.hookimpl(tryfirst=True)  # Before -m and -k deselect anything.
def pytest_collection_modifyitems(session, config, items):
    """Mark what QUICK names, and refuse an entry that a renamed or deleted test has left behind."""
    unmatched = set(QUICK)
    for item in items:
        if entries := _names_of(item).intersection(QUICK):
            item.add_marker(pytest.mark.quick)
            unmatched -= entries
    if unmatched and _collects_everything(config) and not session.testsfailed:
        raise pytest.UsageError(f"QUICK in tests/conftest.py names no test with {sorted(unmatched)}. Update the list.")


def _names_of(item):
    """Every entry that would select this test."""
    name = item.nodeid.removeprefix("tests/")
    path = Path(name.partition("::")[0])
    return {name, name.partition("[")[0], *(part.as_posix() for part in (path, *path.parents))}


def _collects_everything(config):
    if any(config.getoption(option, None) for option in ("ignore", "ignore_glob", "lf")):
        return False
    return any(TESTS.resolve().is_relative_to((config.invocation_params.dir / path).resolve()) for path in config.args)


@pytest.fixture(autouse=True)
def unseeded():
    """Each test starts in a process that has never been seeded, and leaves it so."""
    rng.reset()
    _layout.install(None)
    set_default_timeout(None)
    with preserved():
        yield
    rng.reset()
    _layout.install(None)
    set_default_timeout(None)
