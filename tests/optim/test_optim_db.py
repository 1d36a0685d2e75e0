"""Torch's own list of optimizer configurations, run on real ranks against plain torch on the averaged gradients."""

import copy
import traceback
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

import zerorng
from tests.ranks import run_ranks

# Cuts fall on multiples of 128 elements. The first is cut on any number of ranks, and the last is never cut.
SHAPES = [(23, 19), (131,), ()]
MATRICES = [(23, 19), (5, 31), (3, 2)]  # for Muon


class Configuration(NamedTuple):
    name: str
    options: dict
    dtypes: tuple

    @property
    def is_refused(self):
        return any(self.options.get(flag) for flag in ("capturable", "differentiable"))


def list_configurations():
    """Importing the list freezes `torch.backends`, so this runs in a process of its own."""
    from torch.testing._internal.common_optimizers import optim_db

    found = []
    for info in optim_db:
        name = info.optim_cls.__name__
        if name in ("LBFGS", "SparseAdam"):
            continue
        flags = [flag for flag in info.supported_impls if flag != "fused" or "cpu" in info.supports_fused_on]
        # The list for CUDA is the one for the CPU, and the capturable configurations.
        for given in info.optim_inputs_func(device="cuda", dtype=torch.float32):
            for flag in [None] if given.kwargs.get("capturable") else [None, *flags]:
                takes_complex = info.supports_complex and flag != "fused"
                dtypes = (torch.float32, torch.float64, *([torch.complex64] if takes_complex else []))
                found.append(Configuration(name, given.kwargs | ({flag: True} if flag else {}), dtypes))
    return found


@pytest.fixture(scope="module")
def configurations():
    return run_ranks(1, list_configurations)[0]


class Pair:
    """A sharded optimizer and a plain one. Each dtype has a group, so that one pair tests them all."""

    def __init__(self, configuration):
        self.generator = torch.Generator().manual_seed(0)
        shapes = MATRICES if configuration.name == "Muon" else SHAPES
        starts = [
            [torch.randn(shape, dtype=dtype, generator=self.generator) for shape in shapes]
            for dtype in configuration.dtypes
        ]

        def build(module, **more):
            groups = [{"params": [start.clone().requires_grad_() for start in group]} for group in starts]
            return getattr(module, configuration.name)(groups, **copy.deepcopy(configuration.options), **more)

        self.sharded = build(zerorng.optim, timeout=30)
        self.plain = build(torch.optim)

    def draw(self, shape, dtype):
        """Multiples of 3/64, whose mean over two or three ranks is exact: Muon and Rprop magnify any rounding."""
        parts = torch.randint(-64, 65, (2, *shape), generator=self.generator) * (3 / 64)
        return (torch.complex(*parts) if dtype.is_complex else parts[0]).to(dtype)

    def params(self):
        lists = ([p for group in o.param_groups for p in group["params"]] for o in (self.sharded, self.plain))
        return list(zip(*lists, strict=True))

    def step(self):
        gradients = []
        for _, plain in self.params():
            by_rank = self.draw((dist.get_world_size(), *plain.shape), plain.dtype)
            plain.grad = by_rank.sum(0) / len(by_rank)
            gradients.append(by_rank[dist.get_rank()])
        torch.autograd.backward([sharded for sharded, _ in self.params()], gradients)
        for optimizer in (self.sharded, self.plain):
            optimizer.step()
            optimizer.zero_grad()

    def exchange_states(self):
        """Check the two states against each other. Then each optimizer goes on with the other's."""
        ours, theirs = self.sharded.state_dict(), copy.deepcopy(self.plain.state_dict())
        assert {i: set(state) for i, state in ours["state"].items()} == {i: set(s) for i, s in theirs["state"].items()}
        for key in set().union(*theirs["state"].values()):
            require_close(*([s[key] for s in saved["state"].values() if key in s] for saved in (ours, theirs)))
        assert ours["param_groups"] == theirs["param_groups"]
        self.sharded.load_state_dict(theirs)
        self.plain.load_state_dict(ours)
        for state in self.plain.state.values():  # Torch's own load casts these, which its own step keeps in FP32.
            state.update({key: state[key].float() for key in state.keys() & {"mu_product", "eta", "mu"}})

    def check_weights(self):
        require_close(*([param.detach() for param in params] for params in zip(*self.params(), strict=True)))
        return hash(tuple(torch.cat([p.detach().reshape(-1).view(torch.uint8) for p, _ in self.params()]).tolist()))


def require_close(got, expected):
    """Lists of tensors, equal to a few roundings of the largest element in any of them."""
    scale = max(float(tensor.abs().max()) for tensor in expected)
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert float((ours - theirs).abs().max()) <= 4 * torch.finfo(theirs.dtype).eps * scale


def train_each(configurations):
    """For each configuration, a digest of the final weights. A failure names its configuration."""
    digests = []
    for configuration in configurations:
        try:
            pair = Pair(configuration)
            pair.step()
            pair.step()
            pair.exchange_states()
            pair.step()
            digests.append(pair.check_weights())
        except Exception:
            raise AssertionError(f"{configuration}\n{traceback.format_exc()}") from None
    return digests


def refuse_each(configurations):
    for name, options, _ in configurations:
        with pytest.raises(ValueError, match=r"(capturable|differentiable)=True .* Leave it out"):
            getattr(zerorng.optim, name)([torch.ones(20, 20, requires_grad=True)], **options)
    for name in ("LBFGS", "SparseAdam"):
        with pytest.raises(ValueError, match=f"{name} can't be sharded.* (Use|Give) "):
            zerorng.ShardedOptimizer([torch.ones(3, requires_grad=True)], getattr(torch.optim, name))


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the docs give the count in torch 2.13")
def test_the_count_of_configurations(configurations):
    refused = sum(configuration.is_refused for configuration in configurations)
    assert len({configuration.name for configuration in configurations}) == 13
    assert (len(configurations) - refused, refused) == (183, 106)


@pytest.mark.parametrize("size", [2, 3])
def test_every_configuration_matches_plain_torch(configurations, size):
    supported = [configuration for configuration in configurations if not configuration.is_refused]
    first, *others = run_ranks(size, train_each, supported, limit_s=280)
    assert len(first) == len(supported)
    assert all(digests == first for digests in others)


def test_capturable_and_differentiable_configurations_are_refused(configurations):
    run_ranks(2, refuse_each, [configuration for configuration in configurations if configuration.is_refused])
