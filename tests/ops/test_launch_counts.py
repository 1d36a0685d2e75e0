"""What a step of Llama-3-8B hands to a GPU, counted on shapes alone."""

import pytest

pytest.importorskip("triton")

from benchmarks.shapes import llama_3_8b
from benchmarks.step_on_shapes import measure

# The norm is two sums, a kernel and its numbers; the update is a kernel and its coefficients.
HANDFUL = {"torch sum": 2, "kernel decide": 1, "kernel update": 1, "torch _to_copy": 2, "copy to the host": 1}


def test_one_rank_takes_a_handful_of_launches():
    assert measure(llama_3_8b(), 1, steps=0)[0] == HANDFUL


def test_eight_ranks_take_one_more_for_each_collective_and_send_no_table():
    counts, _ = measure(llama_3_8b(), 8, steps=0)
    assert counts == HANDFUL | {"collective": 545, "kernel copy": 545}
