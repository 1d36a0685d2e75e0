import pytest

from zerorng import _layout, rng
from zerorng.rng._generators import preserved


@pytest.fixture(autouse=True)
def unseeded():
    """Each test starts in a process that has never been seeded, and leaves it so."""
    rng.reset()
    _layout.install(None)
    with preserved():
        yield
    rng.reset()
    _layout.install(None)
