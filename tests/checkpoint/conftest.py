import pytest

from zerorng import _layout, rng
from zerorng._checkpoint import saving
from zerorng.rng._generators import preserved


@pytest.fixture(autouse=True)
def fresh_process():
    """Each test starts in a process that has never been seeded or saved, and leaves it so."""
    rng.reset()
    _layout.install(None)
    with preserved():
        yield
    saving.await_background()
    saving._forget()
    rng.reset()
    _layout.install(None)
