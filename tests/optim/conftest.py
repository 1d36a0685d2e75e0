import gc
import warnings

import pytest

from tests.ranks import Pool
from zerorng import _layout, rng


@pytest.fixture(scope="package")
def pools():
    by_size = {size: Pool(size) for size in (1, 2, 3, 4)}
    yield by_size
    for pool in by_size.values():
        pool.close()


@pytest.fixture
def play(pools):
    """`play(size, function, *args)` on ranks that outlive the test. Any warning that it does not expect fails it."""
    return lambda size, function, *args: pools[size].run(afresh, function, *args)


def afresh(function, *args):
    rng.reset()
    _layout.install(None)
    gc.collect()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        result = function(*args)
    told = [str(each.message) for each in caught if each.category is RuntimeWarning]
    assert [message for message in told if "equal random states" not in message] == [], told
    return result
