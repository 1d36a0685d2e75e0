"""Two hosts with a rank each, started by torchrun as two nodes."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import select
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks import network, paired
from benchmarks.contenders import PEERS, SHARDED_PEERS
from benchmarks.race import race
from benchmarks.rank import Entry
from benchmarks.report import Report
from benchmarks.settings import Settings
from benchmarks.suites.peers import ahead, table

DELAY_MS = 2
_ports = itertools.count(29500)  # Nothing else lives in the namespaces.


def hosts(settings: Settings, report: Report) -> None:
    """Two network namespaces, with and without 2 ms of delay, and with a limited rate. It takes root."""
    for delay_ms in (0, DELAY_MS):
        _compare(settings, report, delay_ms)
    slow_link(settings, report)


def slow_link(settings: Settings, report: Report) -> None:
    """The last part of `hosts`: a link on which exchanging takes as long as computing."""
    report.say("### With a limited rate")
    if obstacle := network.obstacle():
        report.say(f"Skipped, because {obstacle}.")
        return
    names = settings.chosen(("alone", "ddp", "zero-redundancy", "zerorng", "zerorng-overlap"), report)
    (alone,) = race([Entry("alone", settings.workload())], rounds=1, steps=1 if settings.small else 7)
    rate = 4 * alone.parameters / (alone.median_ms / 1000)
    report.say(f"Each host sends at most {8 * rate / 1e9:.2f} Gbit/s, so DDP's bytes take {alone.median_ms:.0f} ms.")
    with network.two_hosts() as pair:
        pair.limit(rate)
        entries = [Entry(name, settings.workload(), lead_in=name == "zerorng-overlap") for name in names]
        results = dict(zip(names, settings.race(entries, report, 16, 1, partial(_torchrun, pair)), strict=True))
    table(results, report)
    if {"ddp", "zerorng", "zerorng-overlap"} <= results.keys():
        ratio = paired.ratio(results["zerorng-overlap"], results["ddp"])
        report.target("at most 0.8 of DDP's step, with `overlap_gather`", f"{ratio:.2f}", ratio.value <= 0.8)
        saved = paired.overhead_ms(results["zerorng"], results["zerorng-overlap"])
        hidden = paired.Estimate(*(ms / (alone.median_ms / 2) for ms in dataclasses.astuple(saved)))
        report.target("80% of the gather's time on the link is hidden", f"{hidden:.0%}", hidden.value >= 0.8)


def traffic(settings: Settings, report: Report) -> None:
    """Bytes between two hosts against DDP's, with one exchange a step, in FP32 and bf16. It takes root."""
    if obstacle := network.obstacle():
        report.say(f"Skipped, because {obstacle}.")
        return
    rows = []
    for passes, dtype in itertools.product((1, 4), ("float32", "bfloat16")):
        most = 1.5 if (passes, dtype) == (4, "bfloat16") else 1.01  # A run is added up, and so sent, in FP32.
        workload = settings.workload(dtype=dtype, microbatches=passes, tokens=2)
        with network.two_hosts() as pair:
            entries = [Entry(name, workload) for name in ("ddp", "zerorng-per-exchange")]
            ddp, ours = settings.race(entries, report, 1, 2, partial(_torchrun, pair))
        ratio = ours.wire_bytes() / ddp.wire_bytes()
        rows.append([dtype, passes, *(f"{each.wire_bytes() / each.parameters:.3f}" for each in (ddp, ours))])
        report.target(f"at most {most} of DDP's, for {passes} in {dtype}", f"{ratio:.3f}", round(ratio, 2) <= most)
    report.table(["weights", "passes a rank", "DDP, bytes a parameter", "zerorng"], rows)


def _compare(settings: Settings, report: Report, delay_ms: float) -> None:
    where = f"{delay_ms} ms of delay each way" if delay_ms else "no delay"
    report.say(f"### With {where}")
    if obstacle := network.obstacle(delayed=bool(delay_ms)):
        report.say(f"Skipped, because {obstacle}.")
        return
    names = settings.chosen((*PEERS, "zerorng"), report)
    with network.two_hosts(delay_ms) as pair:
        entries = [Entry(name, settings.workload()) for name in names]
        results = dict(zip(names, settings.race(entries, report, 16, 1, partial(_torchrun, pair)), strict=True))
    # Each of two ranks must send half of the FP32 gradients, and half of the FP32 parameters.
    ratios = {
        name: [result.wire_bytes(header) / (4 * result.parameters) for header in (0, network.HEADER_BYTES)]
        for name, result in results.items()
    }
    cells = {name: f"{whole:.3f} ({payload:.3f})" for name, (whole, payload) in ratios.items()}
    table(results, report, **{"bytes sent / ring minimum (less headers)": cells})
    report.say(
        "Bytes are the interface's own count, with control messages and resent packets. Ethernet, IP and TCP headers "
        "weigh little, because packets reach 64 kB."
    )
    if "zerorng" in results:
        whole, payload = ratios["zerorng"]
        measured = f"{payload:.3f} times, or {whole:.3f} with headers, over {results['zerorng'].turns[0][0].transport}"
        report.target(f"payload within 5% of the ring minimum, with {where}", measured, payload <= 1.05)
    ahead(results, "zerorng", ("ddp",), "DDP", report, f", with {where}")
    ahead(results, "zerorng", SHARDED_PEERS, "every sharded peer", report, f", with {where}")


@contextlib.contextmanager
def _torchrun(pair: network.Hosts, entry: Entry) -> Iterator[list[Connection]]:
    """The ranks call back on Unix sockets, which have paths and so work across namespaces."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": network.INTERFACE, "OMP_NUM_THREADS": "1"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={entry.ranks}", "--nproc-per-node=1"]
    torchrun += [f"--master-addr={network.ADDRESSES[0]}", f"--master-port={next(_ports)}"]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log, listeners, agents = stack.enter_context((folder / "log").open("w")), [], []
        for node, name in enumerate(pair.names):
            listeners.append(stack.enter_context(socket.create_server(str(folder / str(node)), family=socket.AF_UNIX)))
            command = [*torchrun, f"--node-rank={node}", "-m", "benchmarks.rank", str(folder / str(node))]
            started = network.running(name, command, env=environment, stdout=log, stderr=subprocess.STDOUT)
            agents.append(stack.enter_context(started))

        def all_have_called() -> bool:
            if any(agent.poll() is not None for agent in agents):
                raise RuntimeError(f"torchrun ended early:\n{(folder / 'log').read_text()}")
            return len(select.select(listeners, [], [], 0)[0]) == len(listeners)

        network.await_true(all_have_called, "torchrun to start its ranks", 300)
        yield [stack.enter_context(Connection(listener.accept()[0].detach())) for listener in listeners]
