"""These fail when torch changes something that the tracker relies on."""

import hashlib

import numpy as np
import pytest
import torch

from zerorng._compat import autograd, compiler, cpu_generator, precision


def test_the_cpu_state_is_a_mersenne_twister_filled_from_the_key():
    reference = np.random.MT19937()
    words = np.frombuffer(hashlib.shake_128(b"key").digest(2496), "<u4")
    reference.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": 624}}
    generator = torch.Generator().set_state(cpu_generator.cpu_state("key", 5))
    assert generator.get_state().numel() == cpu_generator.CPU_STATE_BYTES
    assert torch.randint(2**16, (2000,), generator=generator).tolist() == (reference.random_raw(2000) % 2**16).tolist()
    assert generator.initial_seed() == 5


def test_the_initial_seed_does_not_affect_draws():
    first = torch.Generator().manual_seed(1)
    torch.randn(1, generator=first)  # leaves a cached normal sample
    second = torch.Generator().set_state(cpu_generator.with_initial_seed(first.get_state(), 2**62))
    assert (first.initial_seed(), second.initial_seed()) == (1, 2**62)
    assert cpu_generator.position(first.get_state()) == cpu_generator.position(second.get_state())
    assert torch.equal(torch.randn(3, generator=first), torch.randn(3, generator=second))


def test_backward_and_its_node_can_be_seen():
    seen, number = [], autograd.next_node_number()
    y = torch.ones((), requires_grad=True) * 2
    y.grad_fn.register_prehook(lambda _: seen.append((autograd.in_backward(), autograd.running_node_number())))
    y.backward()
    assert seen == [(True, number)]
    assert (autograd.in_backward(), autograd.next_node_number()) == (False, number + 1)


def test_functions_outside_the_compiler_are_not_traced():
    seen = []
    note = compiler.outside_compiler(lambda: seen.append(torch.compiler.is_compiling()))
    torch.compile(lambda x: (x + 1, note()), backend="eager")(torch.ones(1))
    assert seen == [False]


@pytest.mark.skipif(not precision.fp32_precisions(), reason="torch 2.8 has only the older flags")
def test_precisions_are_the_public_flags():
    before = precision.fp32_precisions()
    precision.set_fp32_precisions({("mkldnn", "conv"): "bf16"})
    try:
        assert torch.backends.mkldnn.conv.fp32_precision == "bf16"
    finally:
        precision.set_fp32_precisions(before)
    assert precision.fp32_precisions() == before
