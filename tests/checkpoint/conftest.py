import pytest

from zerorng._checkpoint import saving


@pytest.fixture(autouse=True)
def unsaved(unseeded):
    """Each test leaves a process that has never saved. A background save ends before the seed is reset."""
    yield
    saving.await_background()
    saving._forget()
