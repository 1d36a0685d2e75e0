"""Native links between threads, against plain torch."""

import contextlib
import mmap
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.ops.scenarios import UNSCALED, row_for
from zerorng import _ops as ops
from zerorng._ops import backend
from zerorng._plan.chunks import plan_chunks, sum_dtype
from zerorng._plan.partition import assign

pytestmark = pytest.mark.skipif(not ops.links_available(), reason="needs Linux and the extension")
each_kind = pytest.mark.parametrize("kind", ["shm", "spinning shm", "sockets"])
CPU, LONG_S = torch.device("cpu"), 30.0
NUMELS = [70_001, 1, 128, 0, 4099, *[3] * 600, 129, 33_333]
DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.float16]


@contextlib.contextmanager
def linked(kind, ranks, chunk_bytes):
    """Sockets have the smallest buffers, so that nearly every call moves only a part."""
    with contextlib.ExitStack() as stack:
        if kind == "sockets":
            descriptors = np.full((ranks, ranks), -1)
            for low, high in zip(*np.triu_indices(ranks, 1), strict=True):
                for end, place in zip(socket.socketpair(), [(low, high), (high, low)], strict=True):
                    stack.enter_context(end).setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
                    descriptors[place] = end.fileno()
            links = [ops.Link.sockets(rank, row.tolist()) for rank, row in enumerate(descriptors)]
        else:
            memory = mmap.mmap(-1, ops.shm_bytes(ranks, chunk_bytes))
            spin_s = 2e-5 * (kind == "spinning shm")
            links = [ops.Link.shm(rank, ranks, memory, chunk_bytes, spin_s) for rank in range(ranks)]
        for link in links:
            thread = threading.Thread(target=link.serve)
            thread.start()
            stack.callback(thread.join)
            stack.callback(link.close)
        yield links


def on_each(links, function):
    with ThreadPoolExecutor(len(links)) as pool:
        return list(pool.map(function, range(len(links)), links))


def table_of(tensors, origins=None):
    table = ops.TensorTable(len(tensors), CPU)
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            table.put(index, tensor, origins[index] if origins else 0)
    return table


class Model:
    def __init__(self, ranks, chunk_bytes, numels=NUMELS, dtypes=DTYPES, whole=False):
        self.partitions = assign([(numel, 0) for numel in numels], ranks, whole_tensors=whole)
        self.dtypes = [dtypes[index % len(dtypes)] for index in range(len(numels))]
        self.chunks = plan_chunks(zip(range(len(numels)), self.partitions, self.dtypes, strict=True), chunk_bytes)
        self.scattered = [(chunk.pieces, chunk.sum_dtype) for chunk in self.chunks]
        self.gathered = [(chunk.pieces, chunk.dtype) for chunk in self.chunks]

    def draw(self, seed):
        generator = torch.Generator().manual_seed(seed)
        return [
            torch.randn(s.numel, generator=generator).to(d) for s, d in zip(self.partitions, self.dtypes, strict=True)
        ]

    def slices(self, rank, tensors):
        bounds = [partition.bounds(rank) for partition in self.partitions]
        cut = [
            whole[low:high].to(sum_dtype(whole.dtype), copy=True)
            for whole, (low, high) in zip(tensors, bounds, strict=True)
        ]
        return table_of(cut, [low for low, _ in bounds])

    def sums(self, rank, squares=None):
        return ops.Sums(self.slices(rank, self.draw(99)), np.ones(len(self.partitions), dtype=bool), squares)


def assert_equal(tensors, expected):
    assert [index for index, pair in enumerate(zip(tensors, expected, strict=True)) if not torch.equal(*pair)] == []


@each_kind
@pytest.mark.parametrize(("ranks", "chunk_bytes", "whole"), [(2, 2**15, False), (3, 6400, False), (5, 2**16, True)])
def test_gradients_are_added_in_rank_order_though_they_are_overwritten_at_once(kind, ranks, chunk_bytes, whole):
    model = Model(ranks, chunk_bytes, whole=whole)

    def gradients(rank):
        return [None if index % 7 == rank else each for index, each in enumerate(model.draw(rank))]

    def send(rank, link):
        chance, squares, left = random.Random(rank), ops.Squares(1, CPU), list(model.scattered)
        sums, kept = model.sums(rank, squares), gradients(rank)
        while left:  # Each rank cuts the chunks into other runs, and is late at other times.
            count = chance.randint(1, 9)
            run, left = left[:count], left[count:]
            needed = {index for pieces, _ in run for index in pieces[:, 0].tolist()}
            lent = [each.clone() if each is not None and index in needed else None for index, each in enumerate(kept)]
            link.queue_scatter(run, table_of(lent), sums)
            assert link.advance(drain=False, seconds=LONG_S) == 0
            for each in lent:
                each is None or each.fill_(torch.nan)
            time.sleep(chance.choice([0, 0, 0.004]))
        assert link.advance(drain=True, seconds=LONG_S) == 0
        return sums.shards.tensors, squares.totals()[0]

    with linked(kind, ranks, chunk_bytes) as links:
        results = on_each(links, send)
    by_index = zip(*map(gradients, range(ranks)), strict=True)
    expected = [sum(each.to(sum_dtype(each.dtype)) for each in row if each is not None) for row in by_index]
    for rank, (shards, _) in enumerate(results):
        assert_equal(shards, model.slices(rank, expected).tensors)
    norm = torch.cat([each.double() for each in expected]).norm().item()
    assert ops.sqrt_total(sum(total for _, total in results)) == pytest.approx(norm, rel=1e-12)


@each_kind
@pytest.mark.parametrize(("ranks", "chunk_bytes", "whole"), [(2, 2**17, False), (3, 6400, False), (5, 2**16, True)])
def test_every_rank_gets_every_owners_update(kind, ranks, chunk_bytes, whole):
    model = Model(ranks, chunk_bytes, whole=whole)
    weights, gradients = model.draw(0), model.draw(1)
    rows = np.array([row_for(torch.optim.SGD, lr=0.5)])
    row_of = np.array([-(index % 5 == 4) for index in range(len(weights))])  # Some are only copied.

    def step(rank, link):
        own = [torch.full_like(each, torch.nan) for each in weights]
        for mine, each, partition in zip(own, weights, model.partitions, strict=True):
            mine[slice(*partition.bounds(rank))] = each[slice(*partition.bounds(rank))]
        params, nothing = table_of(own), ops.TensorTable(len(own), CPU)
        tables = ops.UpdateTables(params, model.slices(rank, gradients), model.slices(rank, weights), (nothing,))
        link.queue_gather(model.gathered, params, ops.Update(ops.SGD, tables, rows, row_of, UNSCALED))
        assert link.advance(drain=True, seconds=LONG_S) == 0
        return own

    with linked(kind, ranks, chunk_bytes) as links:
        results = on_each(links, step)
    expected = [
        weight
        if number < 0
        else (weight.to(sum_dtype(weight.dtype)) - 0.5 * gradient.to(sum_dtype(weight.dtype))).to(weight.dtype)
        for weight, gradient, number in zip(weights, gradients, row_of, strict=True)
    ]
    for own in results:
        assert_equal(own, expected)


@pytest.mark.parametrize("kind", ["shm", "sockets"])
@pytest.mark.parametrize(("ranks", "numel", "threads"), [(18, 300_001, 1), (2, 1_100_001, 2)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_sums_keep_every_bit_with_many_ranks_or_threads(kind, ranks, numel, threads, dtype, monkeypatch):
    """Rows are added 16 at a time, and a second thread starts only for a segment of 2**19 elements."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    chunk_bytes = 2**24 if threads > 1 else 2**21
    model = Model(ranks, chunk_bytes, [numel, 5], [dtype])
    gradients = [[model.draw(rank)[0].index_fill_(0, torch.arange(0, numel, 9), -0.0), None] for rank in range(ranks)]
    gradients[1][0] = None

    def send(rank, link):
        fresh = model.sums(rank)
        for sums in (fresh, ops.Sums(fresh.shards, ~fresh.fresh, None)):
            link.queue_scatter(model.scattered, table_of(gradients[rank]), sums)
            assert link.advance(drain=True, seconds=LONG_S) == 0
        return fresh.shards.tensors

    with linked(kind, ranks, chunk_bytes) as links:
        results = on_each(links, send)
    expected = [torch.full((partition.numel,), -0.0, dtype=sum_dtype(dtype)) for partition in model.partitions]
    for row in 2 * [first for first, _ in gradients if first is not None]:
        expected[0] += row
    got = [torch.cat(shards).view(torch.int32) for shards in zip(*results, strict=True)]
    assert_equal(got, [each.view(torch.int32) for each in expected])


def small_model(ranks=2, chunks=10):
    return Model(ranks, 2**15, [chunks * 2**13], [torch.float32])


@each_kind
def test_a_rank_runs_ahead_by_four_chunks_and_no_more(kind):
    model = small_model()
    with linked(kind, 2, 2**15) as (link, _):
        link.queue_scatter(model.scattered[:4], table_of(model.draw(0)), model.sums(0))
        assert link.advance(drain=False, seconds=LONG_S) == 0
        link.queue_scatter(model.scattered[4:], table_of(model.draw(0)), model.sums(0))
        assert [link.advance(drain=drain, seconds=0.01) for drain in (False, True)] == [6, 2 * 6 + 4]


@each_kind
def test_a_rank_that_has_started_its_chunks_holds_up_nobody(kind):
    """It may be waiting for its peer in a collective of the program's, as under SyncBatchNorm."""
    model = small_model()
    barrier = threading.Barrier(2, timeout=LONG_S)

    def send(rank, link):
        sums = model.sums(rank)
        time.sleep(0.05 * rank)
        link.queue_scatter(model.scattered, table_of(model.draw(rank)), sums)
        assert link.advance(drain=False, seconds=LONG_S) == 0
        if rank == 0:
            barrier.wait()
        assert link.advance(drain=True, seconds=LONG_S) == 0
        if rank == 1:
            barrier.wait()
        return sums.shards.tensors[0]

    with linked(kind, 2, 2**15) as links:
        assert torch.equal(torch.cat(on_each(links, send)), model.draw(0)[0] + model.draw(1)[0])


@each_kind
def test_no_wake_up_is_lost(kind):
    model = Model(2, 64, [20_000], [torch.float32])

    def gather(rank, link):
        values = model.draw(rank)
        for chunk in model.gathered:
            link.queue_gather([chunk], table_of(values), None)
            assert link.advance(drain=True, seconds=LONG_S) == 0
        return values[0]

    with linked(kind, 2, 64) as links:
        assert torch.equal(*on_each(links, gather))


@each_kind
def test_a_signal_ends_a_wait(kind):
    def interrupt(*_):
        raise InterruptedError

    model, outer = small_model(), signal.signal(signal.SIGUSR1, interrupt)
    try:
        with linked(kind, 2, 2**15) as (link, _), pytest.raises(InterruptedError):
            link.queue_gather(model.gathered, table_of(model.draw(0)), None)
            threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
            link.advance(drain=True, seconds=3600)
    finally:
        signal.signal(signal.SIGUSR1, outer)


def test_a_closed_socket_names_the_peer():
    model, (ours, theirs) = small_model(), socket.socketpair()
    with ours, pytest.raises(ops.BrokenLinkError) as caught:
        link = ops.Link.sockets(0, [-1, ours.fileno()])
        theirs.close()
        link.queue_gather(model.gathered, table_of(model.draw(0)), None)
        link.advance(drain=True, seconds=LONG_S)
    assert caught.value.args[0] == 1


def test_sockets_refuse_parameters_where_gradients_are_due():
    model = small_model(chunks=1)

    def mix_up(rank, link):
        if rank == 0:
            link.queue_gather(model.gathered, table_of(model.draw(0)), None)
        else:
            link.queue_scatter(model.scattered, table_of(model.draw(0)), model.sums(1))
        with pytest.raises(ops.BrokenLinkError, match="another chunk"):
            link.advance(drain=True, seconds=LONG_S)

    with linked("sockets", 2, 2**15) as links:
        on_each(links, mix_up)


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ([(0, 0, 8, 2, 0)], "Group rank 2 is not one of 2"),
        ([(0, 0, 8, 1, 4)], "does not continue its segment"),
        ([(0, 0, 8, 1, 0), (0, 8, 8, 1, 0)], "does not continue its segment"),
        ([(0, 95, 8, 1, 0)], "lies outside table"),
        ([(0, 0, 9, 0, 0), (0, 9, 8, 1, 0)], "68 bytes exceeds 64"),
    ],
)
def test_a_chunk_that_does_not_fit_is_refused_and_not_queued(pieces, message):
    with linked("shm", 2, 64) as (link, _):
        with pytest.raises(ValueError, match=message):
            link.queue_gather([(np.array(pieces), torch.float32)], table_of([torch.zeros(100)]), None)
        assert link.advance(drain=True, seconds=0) == 0


def test_too_little_memory_and_a_closed_link_are_refused():
    with pytest.raises(ValueError, match="don't hold aligned slots of 128"):
        ops.Link.shm(0, 2, mmap.mmap(-1, ops.shm_bytes(2, 128) - 1), 128, 0)
    with linked("shm", 2, 64) as (link, _):
        link.close()
        with pytest.raises(ValueError, match="closed"):
            link.advance(drain=True, seconds=0)


def test_the_extension_does_not_use_the_wait_that_an_older_libstdcxx_lacks():
    """With GLIBCXX_3.4.30's std::condition_variable::wait, it would not load in Anaconda's Python."""
    library = Path(backend.extension().__file__).read_bytes()
    names = [b"_ZNSt18condition_variable4waitE", b"GLIBCXX_3.4.30"]  # Debugging information alone has the first.
    assert not all(name in library for name in names)
