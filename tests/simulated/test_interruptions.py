"""Ctrl-C on an accelerator, where backward runs in a thread that gets no signals."""

import os
import signal
import time
from unittest import mock

import pytest

from tests.interruptions.test_one_process import CALLS, POINTS, sweep
from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated, run_simulated
from tests.simulated.pair import Pair, loss_of
from tests.twins import rank
from zerorng.comm._control.endpoint import Endpoint


def press_while_a_peer_stalls(has_own_handler):
    pair, pause = Pair(timeout=3600), Endpoint.pause
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):  # One that has been dealt with must not end a later wait.
        signal.raise_signal(signal.SIGINT)
    time.sleep(0.5 * rank())
    pair.train(1)
    if rank() == 1:
        time.sleep(3600)
    if has_own_handler:
        signal.signal(signal.SIGINT, lambda *_: None)
    presses = []

    def press_and_pause(*arguments):
        presses.append(os.kill(os.getpid(), signal.SIGINT))
        return pause(*arguments)

    with mock.patch.object(Endpoint, "pause", press_and_pause), pytest.raises(KeyboardInterrupt):
        loss_of(pair.model, 0).backward()
    return len(presses)


@pytest.mark.parametrize("has_own_handler", [False, True])
def test_ctrl_c_ends_a_backward_pass_that_waits_for_a_stalled_peer(has_own_handler):
    presses, _ = run_simulated(2, press_while_a_peer_stalls, has_own_handler, may_die=[1], limit_s=60)
    assert presses == 1 + has_own_handler


@on_simulated(1)
def test_a_signal_at_any_point_of_one_process_leaves_what_torch_would():
    # A device's backward pass runs in autograd's own thread, where Python handles no signal.
    calls = [(script, place) for script, place in CALLS if script[place] != "backward"]
    with mock.patch("zerorng.comm._transports.choice.default_chunk_bytes", return_value=1024):
        sweep("SGD", "signal", device=DEVICE, calls=calls[:9] if POINTS.isdigit() else calls)
