"""The order that the side stream puts work in, on stand-ins for an accelerator's streams."""

from unittest.mock import Mock

import torch

from zerorng.comm._streams import SideStream


class Stream:
    """`after` is all the work that is sure to end before the next that is queued here."""

    def __init__(self):
        self.after = set()

    def wait_stream(self, other):
        self.after |= other.after

    def __enter__(self):
        pass

    def __exit__(self, *_):
        pass


def test_only_streams_that_lent_a_tensor_wait_for_its_reading(monkeypatch):
    side, first, second, bystander = (Stream() for _ in range(4))
    monkeypatch.setattr(torch, "Stream", lambda _: side)
    monkeypatch.setattr(torch.accelerator, "current_stream", Mock(side_effect=[first, second, bystander]))
    stream, gradients = SideStream(torch.device("cuda", 0)), [Mock(), Mock()]
    first.after.add("backward")
    for gradient in [*gradients, None]:
        stream.follow(gradient)
    for chunk in ("first chunk", "last chunk"):
        with stream:
            side.after.add(chunk)
        assert chunk in first.after & second.after
    assert "backward" in side.after and not bystander.after
    gradients[0].record_stream.assert_called_once_with(first)
