"""Ranks that stay alive from one program to the next, and are replaced after any failure."""

import datetime
import logging
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
import warnings

import torch
import torch.distributed as dist

from tests.programs.player import TIMEOUT_S, play_on_rank

_context = multiprocessing.get_context("forkserver")


def _serve(rank, size, folder, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("zerorng").setLevel(logging.ERROR)
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=60), size, rank)
    while True:
        setup, operations = connection.recv()
        try:
            connection.send(play_on_rank(rank, setup, operations))
        except Exception:
            connection.send(traceback.format_exc())
            return


class Pool:
    def __init__(self, size):
        self.size, self._ranks = size, {}

    def play(self, setup, operations):
        """Each rank's results. An error other than a refusal by all ranks, or a hang, fails the test."""
        if not self._ranks:
            self._start()
        replies, deadline = {}, time.monotonic() + TIMEOUT_S + 40
        try:
            for connection in self._ranks:
                connection.send((setup, operations))
            while len(replies) < self.size:
                waiting = [connection for connection in self._ranks if connection not in replies]
                ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
                assert ready, f"{len(waiting)} of {self.size} ranks hang"
                for connection in ready:
                    reply = replies[connection] = connection.recv()
                    assert not isinstance(reply, str), f"rank {list(self._ranks).index(connection)} raised:\n{reply}"
        except BaseException:
            self.close()
            raise
        return [replies[connection] for connection in self._ranks]

    def close(self):
        for process in self._ranks.values():
            process.kill()
        for connection, process in self._ranks.items():
            process.join()
            connection.close()
        if self._ranks:
            self._folder.cleanup()
        self._ranks = {}

    def _start(self):
        _context.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.tensor", "numpy", "pytest"])
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve, args=(rank, self.size, self._folder.name, theirs), daemon=True)
            process.start()
            theirs.close()
            self._ranks[ours] = process
