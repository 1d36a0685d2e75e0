"""The connections that carry chunks between CPU hosts. tests/ops/test_links.py has the bytes on them."""

import socket
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zerorng
from tests.ranks import on_ranks, run_ranks
from tests.twins import Twins, loss_of, mlp, rank, world
from zerorng.comm._control import wire
from zerorng.comm._transports import sockets as socket_transport


@on_ranks(3)
def test_the_process_group_takes_over_if_one_rank_cannot_reach_another():
    first = Twins()  # It opens the control channel.
    dial = wire.Connection.dial

    def refuse(*args):
        if rank() == 2:
            raise ConnectionRefusedError("refused")
        return dial(*args)

    with (
        mock.patch.object(wire.Connection, "dial", refuse),
        mock.patch("zerorng.comm._transports.shared_memory.DIRECTORY", "/no/such"),
    ):
        twins = Twins()
        with pytest.raises(ValueError, match=r'rank 2 can\'t reach rank 0 at 127.0.0.1 .*Use transport="auto"'):
            Twins(options={"transport": "sockets"})
    assert (first.optimizer.transport, twins.optimizer.transport) == ("shared_memory", "process_group")
    twins.train(2)


@on_ranks(2)
def test_a_chosen_gloo_transport_is_not_bypassed():
    first = Twins()
    chosen = {"GLOO_DEVICE_TRANSPORT": "TCP_TLS"} if rank() == 1 else {}
    with mock.patch.dict("os.environ", chosen), pytest.raises(ValueError, match="GLOO_DEVICE_TRANSPORT is TCP_TLS"):
        Twins(options={"transport": "sockets"})
    first.train(1)


@on_ranks(2)
def test_a_caller_without_the_jobs_token_is_not_taken_for_a_rank():
    first, listen, strangers = Twins(), wire.listen, []

    def listen_and_be_called(host):
        listener = listen(host)
        strangers.append(socket.create_connection(listener.getsockname()))
        strangers[-1].sendall(wire.encode(["guess", 1]))
        return listener

    with mock.patch.object(wire, "listen", listen_and_be_called):
        twins = Twins(options={"transport": "sockets"})
    twins.train(2)
    first.train(1)
    strangers[0].close()


@on_ranks(2, 3)
def test_optimizers_share_the_connections_around_a_collective_in_backward():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.Linear(700, 700, bias=False) for _ in range(4)))
    before = [layer.weight.detach().clone() for layer in layers]
    kinds = [("sockets", "8MiB"), ("sockets", 30_000), ("shared_memory", 50_000), ("process_group", "1MiB")]
    optimizers = [
        zerorng.optim.SGD(layer.parameters(), lr=1.0, transport=transport, max_chunk_bytes=size)
        for layer, (transport, size) in zip(layers, kinds, strict=True)
    ]
    for layer in layers:
        layer.weight.register_hook(lambda _: dist.barrier())
    for _ in range(2):
        sum(layer.weight.sum() * (rank() + 1) for layer in layers).backward()
    for optimizer in optimizers:
        optimizer.step()
    assert len(socket_transport._links) == 1
    assert all(torch.equal(layer.weight, old - (world() + 1)) for layer, old in zip(layers, before, strict=True))


def lose_a_connection():
    model, meet, made = mlp(), socket_transport._meet, {}
    with mock.patch.object(socket_transport, "_meet", lambda *args: made.update(meet(*args)) or made):
        optimizer = zerorng.optim.SGD(model.parameters(), transport="sockets", timeout=3600)
    dist.barrier()
    if rank() == 1:
        made[2].shutdown(socket.SHUT_RDWR)
    with pytest.raises(zerorng.PeerError) as caught:
        loss_of(model, 0).backward()
    with pytest.raises(zerorng.PeerError):
        optimizer.step()
    return str(caught.value)


def test_a_broken_connection_between_live_ranks_raises_on_all():
    assert all("broke during a chunk of gradients" in text for text in run_ranks(3, lose_a_connection, limit_s=25))
