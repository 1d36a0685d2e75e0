"""The kernels' threads."""

import os
from unittest import mock

import pytest
import torch

import zerorng


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="Only Linux places threads.")
def test_the_caller_keeps_its_cores():
    cores, param = os.sched_getaffinity(0), torch.nn.Parameter(torch.zeros(2**21))
    optimizer = zerorng.optim.SGD([param], lr=1.0)
    with mock.patch("torch.get_num_threads", return_value=8):
        for _ in range(50):
            param.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            assert os.sched_getaffinity(0) == cores
    assert param.eq(-50).all()
    optimizer.close()
