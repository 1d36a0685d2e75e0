import pytest

from zerorng._ops import backend


@pytest.fixture(params=sorted({"torch", backend.choices()[-1]}))
def each_backend(request):
    """Run a test on the reference kernels, and on the best native code."""
    with backend.using(request.param):
        yield
