import pytest

from tests.programs.judge import close_pools


@pytest.fixture(scope="package", autouse=True)
def _end_the_ranks():
    yield
    close_pools()
