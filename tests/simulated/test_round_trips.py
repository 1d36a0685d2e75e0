"""A step on an accelerator waits for the control channel as often as one on the CPU."""

from tests.released.test_round_trips import EXPECTED, count_all
from tests.simulated.device import DEVICE
from tests.simulated.launch import run_simulated


def test_a_steady_step_makes_the_same_round_trips_on_a_device():
    assert run_simulated(2, count_all, "auto", DEVICE) == [EXPECTED] * 2
