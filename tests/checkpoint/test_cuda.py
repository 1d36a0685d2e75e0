"""Saving from a GPU, and loading onto one."""

import pytest
import torch

import zerorng
from tests.checkpoint.support import same, snapshot

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("save", [zerorng.save, zerorng.save_in_background])
def test_a_run_on_a_gpu_resumes_exactly(tmp_path, save):
    def build(seed):
        device = zerorng.init(seed=seed).device
        model = torch.nn.Linear(4099, 4099, device=device, dtype=torch.bfloat16)  # above one transfer
        return {"model": model, "optimizer": zerorng.optim.AdamW(model.parameters())}

    def train(model, optimizer):
        model(torch.randn(2, 4099, device="cuda", dtype=torch.bfloat16)).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    old = build(1)
    train(**old)
    save(tmp_path, **old)
    train(**old)
    expected, new = snapshot(old), build(2)
    zerorng.load(tmp_path, **new)
    train(**new)
    assert same(snapshot(new), expected)
