"""Hosts on which Triton can't run, or knows other options. None of this needs a GPU."""

import warnings
from unittest import mock

import pytest
import torch

from zerorng._ops import ADAM, backend, kernels, reference
from zerorng._ops.tables import BFLOAT16, FLOAT32, INT8, UINT8

CUDA = torch.device("cuda", 0)
pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def undecided():
    backend.triton_available.cache_clear()
    yield
    backend.triton_available.cache_clear()


def assert_falls_back_with_one_notice(cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [kernels._launcher(CUDA) for _ in range(2)] == [reference] * 2
    (notice,) = caught
    assert cause in str(notice.message) and cause in backend.describe(CUDA)


def test_without_a_c_compiler_torchs_kernels_run(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_falls_back_with_one_notice("no C compiler")


def test_with_a_driver_that_fails_to_build_torchs_kernels_run(monkeypatch):
    driver = mock.Mock()
    driver.active.get_current_target.side_effect = OSError("Python.h is missing")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("triton.runtime.driver", driver)
    assert_falls_back_with_one_notice("Python.h is missing")


@pytest.mark.parametrize(("hip", "target"), [(None, ("cuda", 90, 32)), ("6.4", ("hip", "gfx942", 64))])
def test_each_vendors_compiler_knows_the_options_and_rocms_builds_the_update(monkeypatch, hip, target):
    import triton
    from triton.backends.compiler import GPUTarget

    from zerorng._ops import triton_kernels

    monkeypatch.setattr(torch.version, "hip", hip)
    options = backend.triton_options()
    parsed = triton.compiler.make_backend(GPUTarget(*target)).parse_options(options)
    assert "enable_fp_fusion" in options and all(getattr(parsed, name) is False for name in options)
    constants = {"STEP": triton_kernels.adam_step, "PARAM": BFLOAT16, "CODE": FLOAT32, "TILE": 1024}
    constants |= {"KEY": ADAM.row_length - 1, "MASTER": INT8, "STATE": UINT8}
    signature = {"jobs": "*i64", "count": "i32", "verdict": "*fp64", "coefficients": "*fp64", "set_length": "i32"}
    signature |= dict.fromkeys(constants, "constexpr")
    if hip and triton.__version__.startswith("3.4."):
        pytest.skip("this Triton needs ROCm's own linker")
    source = triton.compiler.ASTSource(triton_kernels.update, signature, constants)
    assert not hip or triton.compile(source, target=GPUTarget(*target), options=options).asm["hsaco"]
