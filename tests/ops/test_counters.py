"""Shared-memory counters, between threads and between processes."""

import ctypes
import mmap
import multiprocessing
import signal
import threading

import pytest

from zerorng._ops import await_counters, counters_available, publish

pytestmark = pytest.mark.skipif(not counters_available(), reason="needs Linux and the extension")
LINE, LONG_S = 64, 60.0


@pytest.fixture
def memory():
    return mmap.mmap(-1, 4096)


@pytest.fixture
def address(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


@pytest.mark.parametrize(("spin_s", "timeout_s"), [(0, 0), (LONG_S, 0.01), (0.001, 0.01)])
def test_a_timeout_names_a_lagging_counter(address, spin_s, timeout_s):
    for index, value in enumerate([5, 9, 4]):
        publish(address + 2 * LINE * index, value)
    waits = [await_counters(address, 2 * LINE, 3, target, spin_s, timeout_s) for target in (4, 5, 6)]
    assert waits == [-1, 2, 0]
    assert await_counters(address, LINE, 0, 7, spin_s, timeout_s) == -1


def test_counters_wrap_around(address):
    publish(address, 2**32 - 1)
    assert [await_counters(address, LINE, 1, target, 0, 0) for target in (2**32 - 1, 2**32, 1)] == [-1, 0, 0]
    publish(address, 2**32 + 1)
    assert [await_counters(address, LINE, 1, target, 0, 0) for target in (2**32 - 1, 1, 2**32 + 2)] == [-1, -1, 0]


def take_turns(memory, address, me, spin_s):
    """Each side adds one to a shared byte in turn. Lost wake-ups would make this outlast the test's time limit."""
    for turn in range(1, 5001):
        assert await_counters(address + LINE * (1 - me), LINE, 1, turn - 1 + me, spin_s, LONG_S) == -1
        assert memory[1000] == (2 * turn - 2 + me) % 256
        memory[1000] = (memory[1000] + 1) % 256
        publish(address + LINE * me, turn)


@pytest.mark.parametrize("spin_s", [0, 2e-5])
@pytest.mark.parametrize("peer_class", [threading.Thread, multiprocessing.get_context("fork").Process])
def test_a_waiter_is_woken_and_sees_the_publishers_writes(memory, address, peer_class, spin_s):
    peer = peer_class(target=take_turns, args=(memory, address, 1, spin_s), daemon=True)
    peer.start()
    take_turns(memory, address, 0, spin_s)
    peer.join()
    assert memory[1000] == 10_000 % 256


@pytest.mark.parametrize("spin_s", [0, LONG_S])
def test_a_signal_ends_the_wait(address, spin_s):
    def interrupt(*_):
        raise InterruptedError

    outer = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with pytest.raises(InterruptedError):
            threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
            await_counters(address, LINE, 1, 1, spin_s, float("inf"))
    finally:
        signal.signal(signal.SIGUSR1, outer)


def test_a_misplaced_counter_is_refused(address):
    with pytest.raises(ValueError, match="multiples of 4"):
        publish(address + 1, 1)
    with pytest.raises(ValueError, match="not 0"):
        await_counters(0, LINE, 1, 1, 0, 0)
