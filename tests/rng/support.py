"""Stand in for any rank in one process: keys depend on coordinates alone."""

import contextlib
import random
import warnings

import numpy as np
import torch

from zerorng import rng
from zerorng._layout import Layout
from zerorng.rng import _hooks


def layout(rank=0, dp=0, sp=0, pp=0, tp=0, dp_size=1):
    return Layout(rank, 64, torch.device("cpu"), dp_rank=dp, dp_size=dp_size, sp_rank=sp, pp_rank=pp, tp_rank=tp)


def train_as(seed=1, draws=None, **place):
    """Seed, and get to where a script is once it has built its optimizer."""
    _hooks.start(seed, layout(**place), draws=draws)
    _hooks.optimizer_built(None, layout(**place))


def draw():
    return tuple(torch.randint(2**62, (2,)).tolist())


def forked(name, *labels):
    with rng.fork(name, *labels):
        return draw()


def draw_all():
    return draw(), random.random(), float(np.random.rand())


@contextlib.contextmanager
def heard():
    """A list that has the block's notices once it has ended."""
    notices = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield notices
    notices += [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
