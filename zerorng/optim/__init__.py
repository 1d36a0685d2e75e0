"""Sharded optimizers, and the learning-rate schedules that torch lacks."""

from zerorng.optim._named import (
    ASGD,
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Muon,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
)
from zerorng.optim._report import StepReport
from zerorng.optim._schedules import NoamLR, WarmupConstantLR, WarmupCosineLR, WarmupLinearLR, WarmupStableDecayLR

__all__ = [
    "ASGD",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Muon",
    "NAdam",
    "NoamLR",
    "RAdam",
    "RMSprop",
    "Rprop",
    "StepReport",
    "WarmupConstantLR",
    "WarmupCosineLR",
    "WarmupLinearLR",
    "WarmupStableDecayLR",
]


def __getattr__(name: str) -> object:
    from zerorng.optim._classes import REFUSED

    reasons = {refused.__name__: reason for refused, reason in REFUSED.items()}
    raise AttributeError(reasons.get(name, f"module 'zerorng.optim' has no attribute {name!r}"))
