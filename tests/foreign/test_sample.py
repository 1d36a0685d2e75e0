"""A sample of `make sweep-optimizers`, and the partitions that other packages' optimizers must be refused."""

import importlib.util

import pytest
from torch import nn

import zerorng
from tests.foreign.against_plain import MATCHES
from tests.foreign.catalogue import PACKAGES
from tests.foreign.sweep import sweep

SAMPLE = {
    "pytorch_optimizer.Lion": "elements",
    "pytorch_optimizer.Muon": "tensors",
    "pytorch_optimizer.MADGRAD": "none",
    "pytorch_optimizer.Lookahead": "none",
    "schedulefree.AdamWScheduleFree": "none",
    "prodigyopt.Prodigy": "none",
    "torchao.AdamW8bit": "tensors",
    "bitsandbytes.AdamW8bit": "tensors",
}


def test_the_sample_matches_its_plain_runs():
    names = [name for name in SAMPLE if importlib.util.find_spec(name.partition(".")[0])]
    if not names:
        pytest.skip("none of the packages is installed")
    outcomes = sweep(names, limit_s=140)
    assert {name: outcome[:2] for name, outcome in outcomes.items()} == {
        name: (MATCHES, SAMPLE[name]) for name in names
    }, outcomes


@pytest.mark.parametrize(
    "name",
    [
        *("timm.adafactor", "timm.adamp", "timm.lars", "pytorch_optimizer.AdaFactor", "pytorch_optimizer.AdamP"),
        *("pytorch_optimizer.LARS", "torchao.AdamW8bit", "bitsandbytes.AdamW8bit"),
    ],
)
def test_elements_are_refused_where_they_would_be_wrong(name):
    package, _, own = name.partition(".")
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    with pytest.raises(ValueError, match=r'not elementwise.*Pass partition="tensors"'):
        zerorng.shard(PACKAGES[package]()[own](nn.Linear(256, 256)), partition="elements")
