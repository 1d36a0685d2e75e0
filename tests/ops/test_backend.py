"""Building without a compiler, falling back, and choosing kernels."""

import os
import shutil
import sys
import warnings
import zipfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.ops import scenarios
from tests.ops.scenarios import CPU, Case, assert_same_bits
from tests.ranks import run_python, run_ranks
from zerorng import _ops as ops
from zerorng._ops import backend

ROOT = Path(__file__).parents[2]
CASE = Case(seed=1, sizes=(300, 7, 129), dtype=torch.bfloat16)


def test_with_no_compiler_the_wheel_builds_and_imports_silently(tmp_path):
    for name in ("kernels", "zerorng"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    build = "import sys; sys.modules['torch'] = None; from setuptools import build_meta; build_meta.build_wheel('out')"
    no_compiler = dict.fromkeys(["CC", "CXX"], str(tmp_path / "missing"))
    run_python("-c", build, cwd=tmp_path, env=no_compiler)
    (wheel,) = (tmp_path / "out").glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "zerorng/_ops/reference.py" in names and not [name for name in names if name.endswith(".so")]

    # An editable install would lend this copy its extension, so rule that out.
    use = "import sys; sys.modules['zerorng._native'] = None; from zerorng import _ops; print(_ops.native_available())"
    assert run_python("-W", "error::RuntimeWarning", "-c", use, cwd=tmp_path).stdout.split() == ["False"]


def run_without_extension():
    os.environ.pop("ZERORNG_KERNELS", None)
    expected = [scenario(CASE) for scenario in scenarios.SCENARIOS]
    sys.modules["zerorng._native"] = None
    backend.extension.cache_clear()
    backend.native.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert "not built" in ops.describe(CPU) and not ops.links_available() and not caught
        for scenario, results in zip(scenarios.SCENARIOS, expected, strict=True):
            assert_same_bits(scenario(CASE), results)
    return [str(warning.message) for warning in caught]


def test_a_missing_extension_warns_once_a_job_and_changes_no_result():
    (message,), others = run_ranks(2, run_without_extension)
    assert "Install a C++17 compiler" in message and not others


@pytest.mark.skipif(not backend.extension(), reason="the extension is not built")
def test_a_stale_extension_is_refused(monkeypatch):
    version, rules = backend.extension().built_for()
    for stale in [{}, {"built_for": lambda: (version - 1, rules)}, {"built_for": lambda: (version, rules[:-1])}]:
        monkeypatch.setitem(sys.modules, "zerorng._native", SimpleNamespace(__file__="old.so", **stale))
        with pytest.raises(ImportError, match=r"old\.so, does not match its Python code\. Rebuild the extension"):
            backend.extension.__wrapped__()


@pytest.mark.parametrize("name", backend.choices())
def test_the_environment_chooses_the_kernels(name, monkeypatch):
    monkeypatch.setenv("ZERORNG_KERNELS", name)
    assert ops.describe(CPU).endswith(f"{name} (set by ZERORNG_KERNELS)")
    assert ops.native_available() == (name != "torch")


def test_an_impossible_choice_is_refused(monkeypatch):
    monkeypatch.setenv("ZERORNG_KERNELS", "sse9")
    with pytest.raises(ValueError, match="ZERORNG_KERNELS=sse9 cannot run here: unset it, or choose from torch"):
        ops.describe(CPU)


def norm_on_threads():
    real, torch.get_num_threads = torch.get_num_threads, lambda: 4
    squares, values = ops.Squares(1, CPU), torch.frombuffer(bytearray(b"\x00\x3c" * 2**22), dtype=torch.float16)
    ops.sum_squares(scenarios.table_of(values), scenarios.whole_pieces(len(values)), squares)
    torch.get_num_threads = real
    return ops.sqrt_total(squares.totals()[0])


@pytest.mark.skipif(not ops.native_available(), reason="the extension is not in use")
def test_threads_do_not_linger_or_break_a_fork():
    before = psutil.Process().num_threads()
    assert [norm_on_threads() for _ in range(5)] == [2**11] * 5
    assert psutil.Process().num_threads() < before + 3  # A joined thread can take a moment to leave the count.
    assert run_ranks(2, norm_on_threads) == [2**11] * 2
