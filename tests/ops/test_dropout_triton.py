"""The Triton dropout has the CPU's masks: in Triton's interpreter, and on a GPU where there is one."""

import importlib.util
import itertools
import re
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import zerorng.nn
from tests.nn.test_dropout import block, gradient_and_next_draw, seeded
from tests.ops.test_dropout import DTYPES, KEY, assert_same, by_the_definition, every_value
from tests.ranks import run_python
from zerorng._ops import backend, tables
from zerorng._ops import dropout as kernels

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

BOXES = [  # shape, starts, full shape
    ((), (), ()),
    ((5001,), (0,), (5001,)),
    ((4, 1024), (0, 0), (4, 1024)),
    ((70, 36), (2, 8), (80, 64)),
    ((70, 35), (2, 7), (80, 63)),
    ((900, 1), (0, 3), (900, 5)),
    ((3, 4, 8), (1, 2, 4), (5, 7, 14)),
    *(((2, 500), (0, start), (2, start + 504)) for start in [2**31 - 76, 2**32 - 77, 2**34 - 76, 2**61 + 1]),
]


def check_against_the_definition(device):
    cases = [(every_value(dtype), KEY, 1 / 3, [0], [2**16]) for dtype in DTYPES]
    keys = itertools.cycle([KEY, [0] * 4, [1, 0, 1, 0], [2**32 - 1] * 4, [2**31, 0, 2**31, 0]])
    for (shape, *place), dtype, p in zip(BOXES * 3, itertools.cycle(DTYPES), itertools.cycle([0.1, 0.5, 0.9, 1.0])):
        cases.append((torch.randn(shape).to(dtype), next(keys), p, *place))
    for x, *arguments in cases:
        assert_same(kernels.dropout(x.to(device), *arguments).cpu(), by_the_definition(x, *arguments))


def interpret():
    from zerorng._ops import triton_dropout

    with mock.patch.object(kernels, "_kernel_for", lambda x: triton_dropout.launch), np.errstate(all="ignore"):
        check_against_the_definition("cpu")


@needs_triton
def test_the_interpreted_kernel_follows_the_definition():
    run_python("-c", f"import {__name__} as tests; tests.interpret()", env={"TRITON_INTERPRET": "1"}, limit_s=280)


@needs_triton
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("code", "aligned"), [(tables.FLOAT32, True), (tables.BFLOAT16, True), (tables.FLOAT16, False)]
)
def test_it_compiles_and_reads_aligned_rows_in_vectors(code, aligned, capability):
    import triton
    from triton.backends.compiler import GPUTarget

    from zerorng._ops.triton_dropout import BLOCKS, dropout_kernel

    constants = {"CODE": code, "ALIGNED": aligned, "BLOCKS": BLOCKS}
    signature = dict.fromkeys(dropout_kernel.arg_names, "i64") | dict.fromkeys(constants, "constexpr")
    signature |= dict.fromkeys(["out", "x"], "*fp32" if code == tables.FLOAT32 else "*i16") | {"scale": "fp32"}
    attributes = {(pointer,): [["tt.divisibility", 16]] for pointer in (0, 1)}
    source = triton.compiler.ASTSource(dropout_kernel, signature, constants, attributes)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options={"enable_fp_fusion": False})
    assert compiled.asm["cubin"]
    assert ".ftz" not in compiled.asm["ptx"]
    assert bool(re.search(r"ld\.global\S*\.v[24]\.", compiled.asm["ptx"])) == aligned


@needs_gpu
def test_on_a_gpu_triton_and_the_reference_follow_the_definition():
    check_against_the_definition("cuda")
    with backend.using("torch"):
        check_against_the_definition("cuda")


@needs_gpu
@pytest.mark.parametrize("reentrant", [False, True])
def test_on_a_gpu_a_checkpoint_replays_the_cpus_masks(reentrant):
    found, draw = gradient_and_next_draw(lambda x: checkpoint(block, x, use_reentrant=reentrant), "cuda")
    torch.testing.assert_close((found.cpu(), draw), gradient_and_next_draw(block))


@needs_gpu
def test_on_a_gpu_the_host_never_waits():
    x = torch.ones(1000, device="cuda", requires_grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = zerorng.nn.dropout(x, 0.5)
        y.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(x.grad, y)


@needs_gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_on_a_gpu_compiled_masks_advance(mode):
    compiled, masks = torch.compile(lambda x: zerorng.nn.dropout(x * 2, 0.5) / 2, mode=mode), set()
    for _ in range(5):
        x = torch.ones(300, device="cuda", requires_grad=True)
        y = compiled(x)
        masks.add(mask := tuple(y.tolist()))
        y.sum().backward()
        assert tuple(x.grad.tolist()) == mask
    assert len(masks) == 5


@needs_gpu
def test_on_a_gpu_capture_in_a_graph_is_refused():
    x = torch.ones(8, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="repeat one mask"):
        zerorng.nn.dropout(x * 2, 0.5)


@needs_gpu
def test_on_a_gpu_a_tensor_of_more_than_2_to_the_32_elements():
    numel = 2**32 + 4099
    if torch.cuda.mem_get_info()[0] < 5 * numel:
        pytest.skip("the GPU has too little free memory")
    y = seeded(zerorng.nn.dropout, torch.ones(numel, dtype=torch.bfloat16, device="cuda"), 0.5)
    end = seeded(zerorng.nn.dropout, torch.ones(9000, dtype=torch.bfloat16), 0.5, shard=(0, numel - 9000, numel))
    assert torch.equal(y[-9000:].cpu(), end)
