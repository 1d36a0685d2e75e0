"""The relay's cached launches, when the allocator gives its copies the same address in every step."""

from unittest import mock

import torch

from tests.ranks import on_ranks
from tests.twins import Twins


@on_ranks(2)
def test_whole_gradients_arrive_at_an_address_that_was_used_before():
    twins, blocks, empty = Twins(options={"transport": "process_group", "partition": "tensors"}), {}, torch.empty

    def reused(numel, **options):
        return blocks.setdefault(numel, empty(numel, **options)).fill_(torch.nan)

    with mock.patch("zerorng.optim._relay.torch", mock.Mock(wraps=torch, empty=reused)):
        twins.train(5)
    assert blocks
