"""A job in one process: each rank is a thread with a real engine, and queues stand in for the network."""

import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from zerorng import _ops
from zerorng._engine.engine import Engine
from zerorng._engine.hooks import GradHooks
from zerorng._grads.comms import Comms, Topology, Traffic
from zerorng._grads.lifecycle import Lifecycle
from zerorng._layout import Layout
from zerorng.comm._control.channel import Channel
from zerorng.comm._streams import SideStream
from zerorng.comm._transports.base import Handle
from zerorng.optim._state_format import StateFormat
from zerorng.optim._validation import shard_params

CPU = torch.device("cpu")
LIMIT_S = 30  # For any one wait. Only a deadlock reaches it.


class MemoryEndpoint:
    """What a `Channel` needs of an `Endpoint`. `mail[sender][receiver]` is a queue."""

    default_timeout_s = LIMIT_S

    def __init__(self, mail, group_rank):
        self.ranks, self.group_rank, self._mail = tuple(range(len(mail))), group_rank, mail
        self._others, self._unwanted = self.ranks[1:] if group_rank == 0 else self.ranks[:1], 0

    def submit(self, value):
        for receiver in self._others:
            self._mail[self.group_rank][receiver].put(_through_json(value))

    def receive(self, what, timeout_s, gives_up):
        for _ in range(1 + self._unwanted):
            values = [self._mail[sender][self.group_rank].get(timeout=timeout_s) for sender in self._others]
        self._unwanted = 0
        return values

    def ignore(self):
        self._unwanted += 1

    def _nothing(self, *_):
        """No rank dies here, and one that raises fails the test by itself."""

    check = require_own_process = abort = set_unfinished = _nothing


def _through_json(data):
    return json.loads(json.dumps(data))


class MemoryTransport:
    """Every rank packs a whole chunk, and reads its peers' buffers."""

    name, chunk_bytes = "memory", 2**20

    def __init__(self, buffers, barrier, group_rank):
        self._buffers, self._barrier, self._group_rank = buffers, barrier, group_rank

    def reduce_scatter(self, chunks, source, sums, narrow):
        for chunk in chunks:
            everyone, starts = self._exchange(source, chunk, chunk.pieces, chunk.sum_dtype)
            rows = np.arange(len(self._buffers)) * chunk.numel + starts[self._group_rank]
            sums.add(chunk.pieces_of(self._group_rank), everyone, rows)

    def drain(self):
        pass

    def all_gather(self, chunks, table, update):
        for chunk in chunks:
            everyone, starts = self._exchange(table, chunk, chunk.pieces_of(self._group_rank), chunk.dtype)
            _ops.unpack(table, chunk.pieces, everyone, np.arange(len(self._buffers)) * chunk.numel + starts)
        return Handle(self.drain)

    def _exchange(self, table, chunk, pieces, dtype):
        """All ranks' buffers end to end, and where each segment starts in one."""
        buffer, starts = torch.empty(chunk.numel, dtype=dtype), chunk.widths.cumsum() - chunk.widths
        _ops.pack(table, pieces, buffer, starts)
        self._buffers[self._group_rank] = buffer
        self._barrier.wait(LIMIT_S)
        everyone = torch.cat(self._buffers)
        self._barrier.wait(LIMIT_S)
        return everyone, starts


class Rank:
    """One rank's engine, with an optimizer's hooks on one parameter."""

    def __init__(self, channel, transport, numel):
        self.number, self.engine = channel.group_rank, Engine(channel)
        topology = Topology.of(Layout(self.number, channel.size, CPU, dp_rank=self.number, dp_size=channel.size))
        comms = Comms(topology, channel, None, None, CPU, 2**20, transport, SideStream(CPU), Traffic(self.number))
        self.param = torch.zeros(numel, requires_grad=True)
        self.hooks = GradHooks(self.engine, comms, Lifecycle())
        self.hooks.attach(shard_params([{"params": [self.param]}], 0, (), channel, StateFormat(False, frozenset()), {}))
        self.engine.register(self.hooks.grads)


def run_in_threads(size, numel, program):
    """`program(rank)` on `size` ranks, and its results by rank."""
    mail = [[queue.SimpleQueue() for _ in range(size)] for _ in range(size)]
    shared = [None] * size, threading.Barrier(size)
    ranks = [Rank(Channel(MemoryEndpoint(mail, n)), MemoryTransport(*shared, n), numel) for n in range(size)]
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(program, ranks))
