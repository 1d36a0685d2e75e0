"""What an installed zerorng must do. Run by check-install under torchrun, with "native" or "fallback"."""

import copy
import importlib.metadata
import sys
import warnings

import torch

import zerorng

files = importlib.metadata.files("zerorng") or []
assert {file.parts[0] for file in files} == {"zerorng", f"zerorng-{zerorng.__version__}.dist-info"}
assert "zerorng/py.typed" in map(str, files)
assert zerorng.__file__.startswith(sys.prefix)

is_native = sys.argv[1] == "native"
layout = zerorng.init(seed=0, device="cpu")
model = torch.nn.Linear(40, 30)
plain_model = copy.deepcopy(model)
plain = torch.optim.SGD(plain_model.parameters(), lr=0.1)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    optimizer = zerorng.optim.SGD(model.parameters(), lr=0.1)
    for batches in torch.randn(3, 2, 5, 40, generator=zerorng.rng.generator("data")):
        model(batches[layout.rank]).square().mean().backward()
        plain_model(batches).square().mean().backward()
        for each in (optimizer, plain):
            each.step()
            each.zero_grad()

torch.testing.assert_close(model.state_dict(), plain_model.state_dict())
assert optimizer.transport == ("shared_memory" if is_native and sys.platform == "linux" else "process_group")
assert len(caught) == (layout.is_main and not is_native), [str(each.message) for each in caught]
