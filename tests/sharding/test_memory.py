"""Promise 2, in bytes of live tensors."""

import gc
import weakref

import pytest
import torch
from torch import nn

import zerorng
from tests.ranks import on_ranks
from tests.twins import gathered, loss_of, mlp, world
from zerorng._engine.registry import gather_from_world

WIDTH, LAYERS, CHUNK_BYTES = 96, 20, 16384
LAYER_BYTES = 4 * WIDTH * WIDTH


def live_bytes():
    plain = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in plain}.values())


@pytest.mark.parametrize("order", ["as registered", "reversed", "two optimizers"])
@on_ranks(2, 3)
def test_a_rank_holds_its_share_and_a_few_chunks(order):
    gc.freeze()
    layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))
    before = live_bytes()
    parts = [layers[::2], layers[1::2]] if order == "two optimizers" else [layers]
    options = {"max_chunk_bytes": CHUNK_BYTES, "transport": "process_group"}
    optimizers = [zerorng.optim.AdamW(part.parameters(), **options) for part in parts]
    during, after = [], []
    for layer in layers:
        layer.weight.register_post_accumulate_grad_hook(lambda _: during.append(live_bytes() - before))
    for _ in range(10):
        during.clear()
        nn.Sequential(*(layers[::-1] if order == "reversed" else layers))(torch.ones(1, WIDTH)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        after.append(live_bytes() - before)
    share, buffers = 3 * LAYERS * LAYER_BYTES / world(), len(parts) * (4 * 2 * CHUNK_BYTES + 4096)
    assert share <= min(after) <= max(after) <= share + buffers
    assert max(during) <= share + buffers + LAYER_BYTES


@on_ranks(2)
def test_a_dropped_optimizer_frees_its_memory_and_its_hooks():
    model = mlp()
    optimizer = zerorng.optim.AdamW(model.parameters())
    loss_of(model, 0).backward()
    optimizer.step()
    held = [optimizer.state[model[0].weight]["exp_avg"], optimizer._zerorng.parts().grads.shards.table[0]]
    held = list(map(weakref.ref, held))
    del optimizer
    assert model[0].weight.grad is None
    for _ in range(2):  # The state goes when news comes that every rank has let go.
        gather_from_world(None, "a barrier")
    assert gathered([reference() for reference in held]) == [[None, None]] * 2
    loss_of(model, 0).backward()
    assert type(model[0].weight.grad) is torch.Tensor
