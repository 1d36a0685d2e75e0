"""`overlap_gather=True`: no way of reading a weight sees an old one, and no bit changes.

The gather's thread is held back until something waits for it, so a read that doesn't wait is sure to be stale.
"""

import concurrent.futures
import contextlib
import copy
import gc
import io
import os
import pickle
import signal
import threading
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

import zerorng
from tests.ranks import on_ranks, run_ranks
from tests.twins import assert_same_everywhere, batch, digest, loss_of, mlp, rank
from zerorng._compat import guards
from zerorng.comm import _background
from zerorng.optim._overlap import Overlap

LIMIT = {"max_chunk_bytes": 2048, "timeout": 30}


@contextlib.contextmanager
def held_back():
    """Stages start only once they, or later ones, are waited for. It gives the list of all stages' futures."""
    futures, due, changed = [], [0], threading.Condition()
    submit, result, wait = _background._Worker.submit, concurrent.futures.Future.result, concurrent.futures.wait

    def allow(count):
        with changed:
            due[0] = max(due[0], count)
            changed.notify_all()

    def late_submit(worker, channel, exchange, what):
        def late(number=len(futures)):  # noqa: B008
            with changed:
                assert changed.wait_for(lambda: due[0] > number, 30)
            exchange()

        futures.append(submit(worker, channel, late, what))
        return futures[-1]

    def after_allowing(call):
        def wrapper(*args, **kwargs):
            allow(futures.index(args[0]) + 1 if args[0] in futures else len(futures))
            return call(*args, **kwargs)

        return wrapper

    with (
        mock.patch.object(_background._Worker, "submit", late_submit),
        mock.patch.object(concurrent.futures.Future, "result", after_allowing(result)),
        mock.patch.object(concurrent.futures, "wait", after_allowing(wait)),
    ):
        try:
            yield futures
        finally:
            allow(len(futures))


class Net(nn.Module):
    """A tied weight, one that is used outside its module, one in a list, one that is not contiguous, and buffers."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.borrowed = nn.Linear(7, 131), nn.BatchNorm1d(131), nn.Linear(131, 24)
        self.attention = nn.TransformerEncoderLayer(24, 2, 32, batch_first=True)
        self.listed = nn.ParameterList([torch.randn(131, 24).t(), torch.randn(200, dtype=torch.complex64)])
        self.unused = nn.Linear(40, 40)

    def forward(self, inputs):
        hidden = F.linear(self.norm(self.first(inputs)), self.borrowed.weight)
        hidden = self.attention(hidden[None])[0] @ self.listed[0] * self.listed[1].abs().mean()
        return hidden @ self.first.weight


def saved(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def evaluated(model, mode):
    with mode():
        outputs = model.eval()(batch("evaluation"))
    model.train()
    return [outputs]


def averaged(model, multi):
    options = {"multi_avg_fn": torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)} if multi else {}
    with torch.random.fork_rng():
        average = AveragedModel(Net(), **options)
    average.n_averaged += 1
    for param in average.parameters():
        param.detach().zero_()
    average.update_parameters(model)
    return average.parameters()


def in_a_thread(model):
    found = []
    thread = threading.Thread(target=lambda: found.extend(param.clone() for param in model.parameters()))
    thread.start(), thread.join()
    return found


def in_a_worker(model):
    class Weights(torch.utils.data.Dataset):
        __len__, __getitem__ = lambda _: 1, lambda *_: model.listed[0].detach().clone()

    loader = torch.utils.data.DataLoader(Weights(), num_workers=1, multiprocessing_context="fork", timeout=20)
    with mock.patch.dict(torch.multiprocessing.current_process()._config, daemon=False):
        return list(loader)


def written(model):
    with torch.no_grad():
        model.borrowed.weight.mul_(0.5)
        nn.init.constant_(model.first.bias, 0.1)
    model.attention.linear1.weight.data = model.attention.linear1.weight.data * 0.9
    model.norm.weight.data = torch.ones(131)
    return []


def scripted(model):
    code = "def read(weight, listed: List[Tensor]):\n    return torch.cat([weight.sum(0)] + listed)\n"
    found = torch.jit.CompilationUnit(code).read(model.first.weight, [model.attention.linear1.bias])
    assert found.requires_grad
    return [found]


def lent(model):
    borrower = torch.empty(0)
    borrower.data = model.first.weight
    return [borrower.clone()]


def swapped(model):
    torch.utils.swap_tensors(model.listed[0], other := nn.Parameter(torch.ones(24, 131)))
    found = [other.clone(), model.listed[0].clone()]
    torch.utils.swap_tensors(other, model.listed[0])
    return found


def replayed(model):
    """A graph reads at the addresses that it recorded."""
    with contextlib.suppress(Exception):  # There is no CUDA here.
        torch.cuda.CUDAGraph.replay(None)
    assert not guards.guarded
    return model.parameters()


READS = {
    "nothing": lambda model: [],
    "data": lambda model: [param.data for param in model.parameters()],
    "foreach": lambda model: torch._foreach_mul(list(model.parameters()), 2.0),
    "keyword": lambda model: [torch.add(torch.ones(()), other=model.borrowed.weight)],
    "operator": lambda model: [torch.ops.aten.sum.default(model.listed[0])],
    "list": lambda model: [torch.tensor(model.borrowed.weight.tolist()), torch.tensor(model.listed[0].tolist())],
    "text": lambda model: [torch.tensor(list(repr(model.listed[0]).encode()))],
    "vector": lambda model: [nn.utils.parameters_to_vector(model.attention.parameters())],
    "state_dict": lambda model: saved(model.state_dict()).values(),
    "kept variables": lambda model: saved(model.state_dict(keep_vars=True)).values(),
    "whole model": lambda model: saved(model).parameters(),
    "pickle": lambda model: pickle.loads(pickle.dumps(list(model.parameters()))),
    "deepcopy": lambda model: copy.deepcopy(model).parameters(),
    "to": lambda model: model.to("cpu").parameters(),
    "load": lambda model: model.load_state_dict({k: v * 0.9 for k, v in model.state_dict().items()}).missing_keys,
    "written": written,
    "no_grad": lambda model: evaluated(model, torch.no_grad),
    "inference": lambda model: evaluated(model, torch.inference_mode),
    "average": lambda model: averaged(model, multi=False),
    "ema": lambda model: averaged(model, multi=True),
    "checkpoint": lambda model: [checkpoint(model, batch(0), use_reentrant=False)],
    "func": lambda model: torch.func.grad(
        lambda weights: torch.func.functional_call(model.borrowed, weights, torch.ones(131)).square().sum()
    )(dict(model.borrowed.named_parameters())).values(),
    "traced": lambda model: [model.traced[0](torch.ones(131))],
    "scripted": scripted,
    "lent": lent,
    "swapped": swapped,
    "exported": lambda model: torch.export.export(model.borrowed, (torch.ones(131),), strict=True).parameters(),
    "wrapped": lambda model: [nn.Parameter(model.first.weight), nn.Parameter(model.norm.bias, requires_grad=False)],
    "dlpack": lambda model: [torch.utils.dlpack.from_dlpack(model.first.weight.detach()).clone()],
    "thread": in_a_thread,
    "worker": in_a_worker,
    "graph": replayed,
}


def read_after_each_step(kind, **options):
    zerorng.init(seed=5)
    model, found = Net(), {}
    optimizer = zerorng.ShardedOptimizer(model.parameters(), kind, lr=0.01, model=model, **LIMIT, **options)
    for name, read in READS.items():
        model.traced = [torch.jit.trace(model.borrowed, torch.ones(131))] if name == "traced" else []
        loss_of(model, name, rank()).backward()
        optimizer.step(), optimizer.zero_grad(), model.zero_grad()
        assert len(guards.guarded) == (19 if options["overlap_gather"] else 0), name
        assert (model.first.weight.shape, model.first.weight.dtype) == ((131, 7), torch.float32)
        values = list(read(model))
        assert {type(value) for value in values} <= {torch.Tensor, nn.Parameter}
        found[name] = digest(values)
        del values
    optimizer.close()
    assert {type(param) for param in model.parameters()} == {nn.Parameter}
    return found, digest(model.parameters())


@pytest.mark.parametrize(
    ("transport", "kind"),
    [("shared_memory", torch.optim.AdamW), ("sockets", torch.optim.RMSprop), ("process_group", torch.optim.Adam)],
)
@on_ranks(2)
def test_every_read_sees_the_new_weights(transport, kind):
    expected = read_after_each_step(kind, transport=transport, overlap_gather=False)
    with held_back():
        assert read_after_each_step(kind, transport=transport, overlap_gather=True) == expected


def stack(dtype=torch.float32):
    zerorng.init(seed=5)
    return nn.Sequential(nn.Linear(7, 64), *(nn.Linear(64, 64) for _ in range(4))).to(dtype)


@on_ranks(2)
def test_each_module_waits_for_its_own_weights_only():
    model, done = stack(), []
    optimizer = zerorng.optim.SGD(model.parameters(), lr=0.1, model=model, overlap_gather=True, **LIMIT)
    loss_of(model, rank()).backward()
    with held_back() as stages:
        optimizer.step(), optimizer.zero_grad()
        assert not any(stage.done() for stage in stages)
        for layer in model:
            layer.register_forward_hook(lambda *_: done.append(sum(stage.done() for stage in stages)))
        loss_of(model, rank())
    assert done == sorted(set(done)) and done[0] <= 2 and done[-1] == len(stages)


def train(model, forward=None, steps=4, after_step=lambda optimizer: None, **options):
    optimizer = zerorng.optim.AdamW(model.parameters(), lr=0.01, model=model, **LIMIT | options)
    for step in range(steps):
        (forward or model)(batch(step, rank()).to(next(model.parameters()).dtype)).float().square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
        after_step(optimizer)
    return digest(param.full_tensor() if hasattr(param, "full_tensor") else param for param in model.parameters())


class Borrower(nn.Module):
    def __init__(self, lender):
        super().__init__()
        self.lenders = [lender]

    def forward(self, inputs):
        return inputs @ self.lenders[0].weight


@on_ranks(2)
def test_compiled_code_is_right_and_is_not_compiled_at_every_step():
    def compiled(how, overlap_gather):
        torch.compiler.reset()
        model, graphs, left = stack(), [], []

        def backend(graph, _):
            graphs.append(graph)
            return graph.forward

        forward = model
        if how == "model":
            forward = torch.compile(model, backend=backend, fullgraph=True)
        elif how == "function":
            forward = torch.compile(lambda inputs: model(inputs) @ model[1].weight, backend=backend)
        else:
            if how == "borrowing":
                model.insert(1, Borrower(model[-1]))
            for layer in model:
                layer.register_forward_pre_hook(lambda *_: None)
            model[1] = torch.compile(model[1], backend=backend)
            model[2].compile(backend=backend)
            model[3].register_forward_pre_hook(lambda *_: left.append(len(guards.guarded)))
        return train(model, forward, 6, overlap_gather=overlap_gather), len(graphs), left

    for how in ("model", "function", "layers", "borrowing"):
        expected, graphs, _ = compiled(how, False)
        with held_back():
            found, more_graphs, left = compiled(how, True)
        assert found == expected and more_graphs <= graphs + 2 * (how == "borrowing"), how
        assert how != "layers" or left[1:] == [2] * 5, "compiled layers overlap too"


def moved_to_an_array(param):
    array = param.detach().numpy().copy()
    param.data = torch.from_numpy(array)
    return torch.from_numpy(array)


@on_ranks(2)
def test_a_weight_with_an_alias_is_waited_for_in_the_step_and_told():
    aliases = [lambda p: p.data, lambda p: p[3:], lambda p: torch.from_numpy(p.detach().numpy()), torch.Tensor.detach]
    for alias in [*aliases, moved_to_an_array]:
        model = stack()
        kept = alias(model[2].weight)
        with held_back(), warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            check = lambda _: assert_same_everywhere(digest([kept]))  # noqa: B023, E731
            train(model, after_step=check, overlap_gather=True)
        assert rank() or ["for parameter '2.weight'" in str(each.message) for each in told] == [True]


@pytest.mark.parametrize("partition", ["elements", "tensors", "none"])
@on_ranks(3)
def test_state_and_checkpoints_between_steps(partition, tmp_path):
    def run(overlap_gather):
        model, found, path = stack(torch.bfloat16), [], tmp_path / str(overlap_gather)

        def use(optimizer):
            if len(found) == 0:
                zerorng.save(path, model=model, optimizer=optimizer)
            elif len(found) == 1:
                zerorng.load(path, model=model, optimizer=optimizer)
            states = optimizer.state_dict()["state"].values() if len(found) == 2 and rank() == 1 else []
            found.append(digest(state["master"] for state in states))

        options = {"partition": partition, "transport": "process_group", "check_every": 2}
        return train(model, after_step=use, overlap_gather=overlap_gather, **options), found

    assert run(True) == run(False)


@on_ranks(4)
def test_tensor_parallel_weights():
    layout = zerorng.init(seed=5, tensor_parallel=2)

    def run(overlap_gather):
        zerorng.rng.seed_all(5)
        model, found = nn.Sequential(nn.Linear(7, 128), nn.Linear(128, 64)), []
        parallelize_module(model, layout.mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        reads = iter([lambda p: p.to_local(), lambda p: p._local_tensor * 1, lambda p: (p * 2).full_tensor(), None])

        def use(_):
            assert bool(guards.guarded) == overlap_gather
            found.append(digest(map(read, model.parameters())) if (read := next(reads)) else None)

        forward = lambda _: model(batch(layout.dp_rank))  # noqa: E731
        return train(model, forward, after_step=use, overlap_gather=overlap_gather), found

    expected = run(False)
    with held_back():
        assert run(True) == expected


@pytest.mark.parametrize("transport", ["shared_memory", "process_group"])
@on_ranks(2)
def test_the_last_gather_outlives_the_optimizer_and_the_process_group(transport):
    expected, model = train(stack(), steps=1), stack()
    optimizer = zerorng.optim.AdamW(model.parameters(), 0.01, model=model, overlap_gather=True, transport=transport)
    loss_of(model, 0, rank()).backward()
    with held_back():
        optimizer.step()
        del optimizer
        gc.collect()
        dist.destroy_process_group()
        assert digest(model.parameters()) == expected


@on_ranks(2)
def test_a_dropped_model_is_freed_without_any_further_call():
    model, finished, finish = stack(), threading.Event(), Overlap.finish
    optimizer = zerorng.optim.SGD(model.parameters(), lr=0.1, model=model, overlap_gather=True)
    loss_of(model, rank()).backward()
    optimizer.step()
    weight = weakref.ref(model[0].weight)
    with mock.patch.object(Overlap, "finish", lambda self: (finish(self), finished.set())):
        del model, optimizer
        gc.collect()
        assert finished.wait(30) and not guards.guarded
    zerorng.optim.SGD(mlp().parameters(), lr=0.1).close()  # The state stays until all ranks have let go.
    gc.collect()
    assert weight() is None


def lose_a_peer(transport):
    model = stack()
    optimizer = zerorng.optim.SGD(model.parameters(), lr=0.1, model=model, overlap_gather=True, transport=transport)
    loss_of(model, rank()).backward()
    with held_back():
        optimizer.step()
        dist.barrier()
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(zerorng.PeerError, match="rank 1"):
            model.state_dict()
    assert not guards.guarded
    with pytest.raises(zerorng.PeerError, match="rank 1"):
        optimizer.step()


@pytest.mark.parametrize("transport", ["shared_memory", "sockets"])
def test_a_gather_that_fails_raises_at_the_first_read(transport):
    run_ranks(2, lose_a_peer, transport, may_die=[1])


def test_it_needs_a_model_and_does_nothing_on_one_replica():
    with pytest.raises(ValueError, match="Pass model= too"):
        zerorng.optim.SGD(mlp().parameters(), overlap_gather=True)
    with pytest.raises(ValueError, match="overlap_gather='yes' must be True or False"):
        zerorng.optim.SGD(mlp().parameters(), model=[], overlap_gather="yes")
    assert train(stack(), overlap_gather=True) == train(stack())
