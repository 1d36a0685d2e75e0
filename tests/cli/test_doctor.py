"""`doctor` tells the truth about healthy ranks, and notices sick ones."""

import contextlib
import io
import math
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.ranks import run_python, run_ranks
from zerorng import _ops
from zerorng._cli import doctor
from zerorng._cli.main import main
from zerorng._grads.shards import GradShards


def examine(*arguments):
    """The exit status, and what was printed, with runs of spaces closed up."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = main(["doctor", "--device", "cpu", *arguments])
    return status, [" ".join(line.split()) for line in out.getvalue().splitlines()]


def test_alone():
    ran = run_python("-m", "zerorng", "doctor")
    assert torch.__version__ in ran.stdout and "none, because there is one replica" in ran.stdout
    assert ran.stdout.count(" ok ") == 2 and ran.stdout.count("GB/s") == 3


def test_two_replicas_of_two_tensor_ranks():
    (status, lines), *others = run_ranks(4, examine, "--tensor-parallel", "2", "--transport", "process_group")
    assert status == 0 and others == [(0, [])] * 3
    assert {
        "ranks 4: 2 data-parallel x 2 tensor-parallel",
        "in use process_group, because it was asked for",
        "ranks' weights are equal bit for bit ok",
        "launch_cache gives the plain bits ok",
        "relay gives the plain bits ok",
        "init [0 1 2 3]",
        "dropout [0 1] [2 3]",
        "tensor [0] [1] [2] [3]",
        "data [0 1] [2 3]",
        "expert [0] [1] [2] [3]",
        "shared [0 1 2 3]",
    } <= set(lines)


def with_other_kernels_on_rank_1():
    if dist.get_rank() == 1:
        os.environ["ZERORNG_KERNELS"] = "torch"
    return examine()


def test_ranks_that_differ_are_named():
    if os.environ.get("ZERORNG_KERNELS") == "torch":
        pytest.skip("all ranks run the plain-torch kernels")
    (status, lines), _ = run_ranks(2, with_other_kernels_on_rank_1)
    assert status == 0
    assert "kernels plain torch (set by ZERORNG_KERNELS) <- rank 1" in lines


def with_a_fault(kind):
    if kind == "undivided":
        fault = mock.patch.object(GradShards, "common_divisor", return_value=1.0)
    else:
        prepare, is_faulty = _ops.prepare_moves, dist.get_rank() == 1

        def without_unpacking(unpacks, packs):
            return prepare([], packs) if packs else lambda: None

        fault = mock.patch.object(_ops, "prepare_moves", without_unpacking if is_faulty else prepare)
    with fault:
        return examine("--transport", "process_group")  # The others unpack in native code.


@pytest.mark.parametrize(
    "kind, line", [("undivided", "SGD matches plain torch FAILED"), ("not gathered", "bit FAILED [0] [1]")]
)
def test_a_fault_fails_the_self_test_on_all_ranks(kind, line):
    (status, lines), (other_status, _) = run_ranks(2, with_a_fault, kind)
    assert status == other_status == 1
    assert line in "\n".join(lines)


def test_nan_on_any_rank_fails():
    results = [{"SGD": {"error": error, "weights": ""}} for error in (0.0, math.nan)]
    assert not doctor._verdicts(results)[0][1]


def test_a_large_jobs_streams_fit_on_a_line():
    rows = doctor._streams([{"shared": [0], "data": [rank // 2]} for rank in range(1024)])
    assert rows[0] == ["shared", "[0 1 ... 1023]"]
    assert rows[1][1].endswith("[14 15] and 504 more")
