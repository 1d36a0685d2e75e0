"""The life of the private NCCL group, on a stand-in for it."""

import time
from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

import zerorng
from tests.ranks import on_ranks
from tests.twins import rank
from zerorng.comm import _groups
from zerorng.comm._control.registry import world_channel
from zerorng.comm._groups import finish, private_group

CUDA = torch.device("cuda", 0)


def stand_in():
    _groups.unlisted_group = Mock(return_value=Mock(spec=dist.ProcessGroup))
    return world_channel()


@on_ranks(2)
def test_the_watchdog_comes_just_after_the_longest_timeout():
    channel = stand_in()
    for timeout_s in (100, 7200, 5):
        group = private_group(world_channel(timeout_s), CUDA)
    setter = group.set_timeout if hasattr(group, "set_timeout") else group._get_backend(CUDA)._set_default_timeout
    setter.assert_called_with(timedelta(seconds=7230))
    channel.endpoint.close()
    group.shutdown.assert_called_once()


@on_ranks(2)
def test_nccl_is_not_entered_without_every_rank():
    stand_in()
    if rank() == 0:
        with pytest.raises(zerorng.PeerTimeoutError, match="the first use of NCCL"):
            private_group(world_channel(0.2), CUDA)
        _groups.unlisted_group.assert_not_called()
    dist.barrier()


@on_ranks(2)
def test_a_failure_is_named_and_its_abort_ends_before_the_exit():
    channel, aborted = stand_in(), []
    group = private_group(world_channel(30), CUDA)
    group.abort.side_effect = lambda: aborted.append(time.sleep(0.5))
    dist.barrier()

    def wait():
        dist.barrier()
        if rank() == 1:
            channel.endpoint.abort("a test", ValueError())
        raise dist.DistBackendError("The communicator was aborted.")

    with pytest.raises(zerorng.PeerError, match="Rank 1 stopped"):
        finish(Mock(wait=wait), CUDA, channel, "a chunk")
    with pytest.raises(zerorng.PeerError, match="Rank 1 stopped"):
        private_group(world_channel(30), CUDA)
    channel.endpoint.close()
    assert aborted and not group.shutdown.called
