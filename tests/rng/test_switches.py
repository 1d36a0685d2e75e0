import contextlib
import os
import warnings
from types import SimpleNamespace

import pytest
import torch

from tests.ranks import run_ranks
from zerorng import rng
from zerorng._compat.precision import fp32_precisions

VARIABLES = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "NCCL_ALGO": "Ring",
    "HCCL_DETERMINISTIC": "true",
    "FLASH_ATTENTION_DETERMINISTIC": "1",
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0",
}


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    rng.set_deterministic(False)
    for name in (*VARIABLES, "OMP_NUM_THREADS", "NVIDIA_TF32_OVERRIDE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield
    rng.set_deterministic(False)
    rng.set_high_precision(False)


def determinism():
    return {
        "on": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "cudnn": (torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark),
        "onednn": torch.backends.mkldnn.deterministic,
        "threads": torch.get_num_threads(),
        "variables": {name: os.environ.get(name) for name in VARIABLES},
    }


def test_determinism_is_set_and_undone(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    before = determinism()
    rng.set_deterministic()
    on = {"on": True, "warn_only": False, "cudnn": (True, False), "onednn": True, "threads": 1, "variables": VARIABLES}
    assert determinism() == on
    with pytest.raises(RuntimeError, match="deterministic"):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
    rng.set_deterministic(warn_only=True, threads=3)
    assert determinism() == on | {"warn_only": True, "threads": 3}
    rng.set_deterministic(False)
    assert determinism() == before


def test_valid_values_are_kept(monkeypatch):
    chosen = {"CUBLAS_WORKSPACE_CONFIG": ":16:8", "NCCL_ALGO": "ring,CollnetChain", "HCCL_DETERMINISTIC": "strict"}
    for name, value in (chosen | {"OMP_NUM_THREADS": "3"}).items():
        monkeypatch.setenv(name, value)
    rng.set_deterministic()
    assert determinism()["variables"] == VARIABLES | chosen
    assert (torch.get_num_threads(), os.environ["PYTHONHASHSEED"]) == (3, "7")


def test_an_invalid_value_is_replaced_with_a_warning_and_comes_back(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":0:0")
    with pytest.warns(RuntimeWarning, match="CUBLAS_WORKSPACE_CONFIG=':0:0'"):
        rng.set_deterministic()
    assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    rng.set_deterministic(False)
    assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":0:0"


@pytest.mark.parametrize(
    ("switch", "variable"),
    [(rng.set_deterministic, "CUBLAS_WORKSPACE_CONFIG"), (rng.set_high_precision, "NVIDIA_TF32_OVERRIDE")],
)
def test_it_warns_only_when_cuda_started_first(monkeypatch, switch, variable):
    switch()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    switch()
    switch(False)
    with pytest.warns(RuntimeWarning, match=f"started already, so {variable}"):
        switch()


def test_the_hash_seed_reaches_only_children(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED")
    with pytest.warns(RuntimeWarning, match="only child processes"):
        rng.set_deterministic()
    assert os.environ["PYTHONHASHSEED"] == "0"


def test_bad_arguments_change_nothing():
    rng.set_deterministic()
    before = determinism()
    for options in ({"threads": 0}, {"enabled": 1234}, {"enabled": False, "warn_only": True}):
        with pytest.raises((TypeError, ValueError), match=r"Pass|Leave"):
            rng.set_deterministic(**options)
    assert determinism() == before


def precision():
    matmul, old_flags = torch.backends.cuda.matmul, []
    for read in (
        torch.get_float32_matmul_precision,
        lambda: matmul.allow_tf32,
        lambda: torch.backends.cudnn.allow_tf32,
    ):
        with contextlib.suppress(RuntimeError):
            old_flags.append(read())
    reduced = [
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_accumulation,
        torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed(),
    ]
    split_k = getattr(matmul, "allow_bf16_reduced_precision_reduction_split_k", None)
    return old_flags, list(fp32_precisions().values()), reduced, split_k, os.environ.get("NVIDIA_TF32_OVERRIDE")


def toggle_precision():
    """Each rank starts from other settings. torch can't forget that its new flags were used, hence the processes."""
    rank = torch.distributed.get_rank()
    if rank == 1:
        torch.set_float32_matmul_precision("medium")
        torch.backends.cuda.matmul.allow_fp16_accumulation = True
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    elif rank == 2 and fp32_precisions():
        torch.backends.fp32_precision = "tf32"
        torch.backends.cudnn.rnn.fp32_precision = "ieee"
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
    before = precision()
    rng.set_high_precision()
    during = precision()
    rng.set_high_precision(False)
    return before, during, precision()


def test_high_precision_is_set_and_undone_from_old_and_new_flags():
    for before, during, after in run_ranks(3, toggle_precision):
        assert during == (["highest", False, False], ["ieee"] * len(before[1]), [False] * 4, before[3], "0")
        assert after == before


@pytest.mark.parametrize("is_available", [True, False])
def test_an_ascend_npus_switches_are_set_and_undone_on_a_stand_in(monkeypatch, is_available):
    matmul = SimpleNamespace(allow_tf32=True, allow_hf32=True, allow_bf16_reduced_precision_reduction=True)
    conv = SimpleNamespace(allow_hf32=True)
    npu = SimpleNamespace(is_available=lambda: is_available, matmul=matmul, conv=conv)
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    monkeypatch.delenv("CLOSE_MATMUL_K_SHIFT", raising=False)

    def switches():
        return [*vars(matmul).values(), *vars(conv).values()], os.environ.get("CLOSE_MATMUL_K_SHIFT")

    rng.set_high_precision(), rng.set_deterministic()
    assert switches() == (([False] * 4, "1") if is_available else ([True] * 4, None))
    rng.set_high_precision(False), rng.set_deterministic(False)
    assert switches() == ([True] * 4, None)
