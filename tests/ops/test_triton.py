"""The Triton kernels: against the reference in Triton's interpreter, and compiled for GPUs that need not be here."""

import importlib.util
import re
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given

from tests.ops import scenarios, verdicts
from tests.ops.scenarios import FLOATS, SCENARIOS, Case, assert_same_bits, cases, seeded
from tests.ranks import run_python
from zerorng._ops import backend, kernels
from zerorng._ops.rules import RULES
from zerorng._ops.tables import BFLOAT16, EMPTY, FLOAT16, FLOAT32, FLOAT64, INT8, INT16, UINT8

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")

VARIANTS = [
    ("copy", {"TO": FLOAT32, "FROM": BFLOAT16}),
    ("copy", {"TO": FLOAT16, "FROM": EMPTY}),
    ("sum_squares", {"CODE": FLOAT32}),
    ("ordered_sum", {"CODE": FLOAT32, "ROW": FLOAT32, "OWN": FLOAT16}),
    ("ordered_sum", {"CODE": FLOAT32, "ROW": BFLOAT16, "OWN": EMPTY}),
    *[
        (
            "update",
            {"STEP": f"{rule.name}_step", "KEY": rule.row_length - 1, "PARAM": param, "MASTER": master}
            | {"STATE": state, "CODE": max(param, FLOAT32)},
        )
        for rule in RULES
        for param, master, state in [
            *((param, max(param, FLOAT32), max(param, FLOAT32)) for param in (BFLOAT16, FLOAT32, FLOAT64)),
            *([(BFLOAT16, INT8, UINT8)] if rule.name == "adam" else [(FLOAT16, INT16, BFLOAT16)]),
        ]
    ],
]


def interpret():
    from zerorng._ops import triton_launch

    interpreted = mock.patch.object(kernels, "_launcher", lambda device: triton_launch)

    @seeded(10)
    @given(case=cases)
    @example(case=Case(1, (9000, 3, 4500), FLOATS[1], "wide"))
    @example(case=Case(2, (4096, 8200), FLOATS[2]))
    def compare(case):
        for scenario in SCENARIOS:
            expected = scenario(case)
            with interpreted:
                assert_same_bits(scenario(case), expected)

    with backend.using("torch"), np.errstate(all="ignore"):
        compare()
        with interpreted:
            verdicts.check_norms(60)
            for rule in RULES:
                verdicts.check_steps(rule, FLOATS[1])
        with interpreted, mock.patch.dict(triton_launch.SHAPES, copy=(2**16, 4), update=(2**16, 4)):
            for dtype in FLOATS[:2]:
                scenarios.check_conversions(dtype)


def test_interpreted_kernels_equal_the_reference():
    run_python("-c", f"import {__name__} as tests; tests.interpret()", env={"TRITON_INTERPRET": "1"}, limit_s=280)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("name", "constants"), VARIANTS)
def test_compiles_to_vector_accesses_and_exact_arithmetic(name, constants, capability):
    import triton
    from triton.backends.compiler import GPUTarget

    from zerorng._ops import triton_kernels, triton_launch

    tile, warps = triton_launch.SHAPES[name]
    constants = constants | {"TILE": tile}
    if "STEP" in constants:
        constants["STEP"] = getattr(triton_kernels, constants["STEP"])
    signature = {"jobs": "*i64", "count": "i32"}
    if name == "update":
        signature |= {"verdict": "*fp64", "coefficients": "*fp64", "set_length": "i32"}
    signature |= dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(getattr(triton_kernels, name), signature, constants)
    options = triton_launch.OPTIONS | {"num_warps": warps}
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    assert compiled.asm["cubin"]
    assert re.search(r"(ld|st)\.global\S*\.v[24]\.", compiled.asm["ptx"])
    inexact = set(re.findall(r"\bfma\.\S+|\S+\.(?:ftz|approx|full)\.\S+", compiled.asm["ptx"]))
    # Triton 3.4 can't be told to keep subnormals in these two.
    assert inexact <= (set() if "enable_reflect_ftz" in options else {"div.rn.ftz.f32", "sqrt.rn.ftz.f32"})


@pytest.mark.parametrize("name", ["norms", "decide"])
def test_the_norms_root_compiles_to_exact_arithmetic(name):
    import triton
    from triton.backends.compiler import GPUTarget

    from zerorng._ops import triton_kernels, triton_launch

    kernel = getattr(triton_kernels, name)
    source = triton.compiler.ASTSource(kernel, dict.fromkeys(kernel.arg_names, "*fp64") | {"words": "*i64"})
    options = triton_launch.OPTIONS | {"num_warps": 1}
    ptx = triton.compile(source, target=GPUTarget("cuda", 80, 32), options=options).asm["ptx"]
    assert "sqrt.rn.f64" in ptx and "div.rn.f64" in ptx
    assert not re.findall(r"\bfma\.\S+|\S+\.(?:ftz|approx|full)\.\S+", ptx)


def test_cpu_tensors_do_not_import_triton():
    run_python(
        "-c",
        "import sys; from tests.ops.scenarios import *\n"
        "for scenario in SCENARIOS: scenario(Case(0, (300,), torch.float32))\n"
        "assert 'triton' not in sys.modules",
    )
