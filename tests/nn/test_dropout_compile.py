import shutil

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.nn.test_dropout import block, gradient_and_next_draw, seeded
from zerorng.nn import Dropout, dropout

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
backends = pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=needs_compiler)])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("x", [torch.randn(3, 5), torch.randn(5, 3).t().bfloat16(), torch.randn(3, 0)])
def test_opcheck(x):
    arguments = x.requires_grad_(), torch.tensor([1, 2, 3, 4]), 0.3, [0, 2], [3, 9]
    assert set(torch.library.opcheck(torch.ops.zerorng.dropout.default, arguments).values()) == {"SUCCESS"}


@backends
def test_compiled_calls_are_neither_merged_nor_frozen(backend):
    module = Dropout(0.5)

    def twice(x, y):
        return module(x), module(x), module(y, shard=(0, 3, 1000))

    compiled = torch.compile(twice, backend=backend, fullgraph=True)
    x, y = torch.ones(300, requires_grad=True), torch.ones(300, requires_grad=True)
    outputs = [*seeded(compiled, x, y), *compiled(x, y)]
    assert len({tuple(output.tolist()) for output in outputs}) == 6
    reference = compiled if backend == "inductor" else twice  # Inductor draws random numbers in its own way
    assert torch.equal(torch.stack(outputs), torch.stack([*seeded(reference, x, y), *reference(x, y)]))
    outputs[2].sum().backward()
    assert torch.equal(y.grad, outputs[2])


@backends
def test_a_checkpoint_inside_a_compiled_graph_replays_the_masks(backend):
    def masked(x):
        return dropout(dropout(x, 0.5), 0.5)

    def model(x):
        return masked(checkpoint(masked, x, use_reentrant=False))

    x = torch.ones(1000, requires_grad=True)
    y = seeded(torch.compile(model, backend=backend, fullgraph=True), x)
    y.sum().backward()
    assert 40 < y.count_nonzero() < 90  # one in 16 passes four distinct masks
    assert torch.equal(x.grad, y)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_compiled_graph_replays_the_masks(reentrant):
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    found = gradient_and_next_draw(lambda x: checkpoint(compiled, x, use_reentrant=reentrant))
    torch.testing.assert_close(found, gradient_and_next_draw(block))


def test_one_graph_serves_all_sizes_and_shards():
    def function(x, start):
        return dropout(x, 0.5, shard=(1, start, 100))

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(torch.ones(3, 4), 5)
    with torch.compiler.set_stance("fail_on_recompile"):
        for x, start in [(torch.ones(6, 20), 7), (torch.ones(9, 31), 50)]:
            assert torch.equal(seeded(compiled, x, start), seeded(function, x, start))
