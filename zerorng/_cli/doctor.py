"""`doctor`: what this installation runs on these ranks, how fast, and whether it gets the right answer."""

from __future__ import annotations

import argparse
import platform
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch

import zerorng
from zerorng._cli import checks, fast_paths, text
from zerorng._engine.registry import gather_from_world
from zerorng._messages import name_ranks
from zerorng._ops import backend
from zerorng._ops.fast_paths import VARIABLE
from zerorng.comm._transports.choice import TRANSPORTS

_GROUPS_SHOWN = 8


def add_commands(subparsers: Any) -> None:
    summary = "versions, kernels, transport, bandwidth, a self-test, and the random streams"
    parser = subparsers.add_parser(
        "doctor", help=summary, description=f"Print {summary}. Run it alone or under torchrun."
    )
    parser.add_argument("--tensor-parallel", type=text.count, default=1, metavar="RANKS", help="as for zerorng.init")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: as zerorng.init chooses")
    parser.add_argument("--transport", choices=TRANSPORTS, default="auto", help="as for the optimizer")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"--device cuda can't be used: torch {torch.__version__} finds no GPU. Use --device cpu.")
    layout = zerorng.init(seed=0, tensor_parallel=args.tensor_parallel, device=args.device)

    def gather(value: Any) -> list[Any]:
        return gather_from_world(value, "zerorng doctor")

    def show(title: str, rows: list[list[str]]) -> None:
        # Section by section, so that a job that stalls shows how far it got.
        if layout.is_main:
            print(f"{title}\n{text.table([[f'  {first}', *rest] for first, *rest in rows])}\n", flush=True)

    ranks = [["ranks", f"{layout.world_size}: {layout.dp_size} data-parallel x {layout.tp_size} tensor-parallel"]]
    show("Installation", ranks + _by_value(gather(_installation(layout.device))))
    probes = gather(checks.probe_transport(layout.device, args.transport))
    show("Transport", _by_value([_transport(probe) for probe in probes]))
    show(f"Bandwidth of the slowest rank, on {text.size(probes[0]['probe_bytes'])} of parameters", _bandwidth(probes))
    verdicts = _verdicts(gather(checks.self_test(layout, args.transport)))
    verdicts += _fast_path_verdicts(gather(fast_paths.compare(layout, probes[0]["transport"])))
    show("Self-test", [[what, "ok" if passed else "FAILED", detail] for what, passed, detail in verdicts])
    show("Random streams; ranks in one bracket draw the same numbers", _streams(gather(checks.draws(layout.device))))
    gather(None)  # Or torchrun might stop rank 0, for another's failure, before it has printed.
    return 0 if all(passed for _, passed, _ in verdicts) else 1


def _installation(device: torch.device) -> dict[str, str]:
    return {
        "zerorng": zerorng.__version__,
        "torch": torch.__version__,
        "NumPy": np.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "device": f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}"
        if device.type == "cuda"
        else device.type,
        "threads": str(torch.get_num_threads()),
        "kernels": backend.describe(device),
    }


def _transport(probe: dict[str, Any]) -> dict[str, str]:
    return {
        "in use": f"{probe['transport']}, because {probe['reason']}",
        "max_chunk_bytes": text.size(probe["chunk_bytes"]),
    }


def _bandwidth(probes: list[dict[str, Any]]) -> list[list[str]]:
    copy, backward, step = (min(probe["rates"][name] for probe in probes) for name in ("copy", "backward", "step"))
    rates = {"a plain copy": copy, "backward: exchange and sum": backward, "step: SGD and gather": step}
    if sent_bytes := probes[0]["sent_bytes"]:
        rates["sent to peers, over both"] = sent_bytes / probes[0]["probe_bytes"] / (1 / backward + 1 / step)
    return [[name, f"{rate / 1e9:.2f} GB/s"] for name, rate in rates.items()]


def _verdicts(results: list[dict[str, Any]]) -> list[tuple[str, bool, str]]:
    verdicts = []
    for name in results[0]:
        error = float(np.max([result[name]["error"] for result in results]))  # Unlike max(), it keeps a NaN.
        verdicts.append((f"{name} matches plain torch", error <= checks.TOLERANCE, f"relative error {error:.0e}"))
    if len(results) > 1:
        groups = _groups(tuple(run["weights"] for run in result.values()) for result in results)
        detail = _brackets(groups.values()) if len(groups) > 1 else ""
        verdicts.append(("ranks' weights are equal bit for bit", len(groups) == 1, detail))
    return verdicts


def _fast_path_verdicts(results: list[dict[str, bool]]) -> list[tuple[str, bool, str]]:
    passed = {name: all(result[name] for result in results) for name in results[0]}
    return [(f"{name} gives the plain bits", ok, "" if ok else f"set {VARIABLE}={name}") for name, ok in passed.items()]


def _streams(draws: list[dict[str, list[int]]]) -> list[list[str]]:
    return [[name, _brackets(_groups(tuple(drawn[name]) for drawn in draws).values())] for name in draws[0]]


def _by_value(facts: list[dict[str, str]]) -> list[list[str]]:
    """A row for each fact, or where ranks differ, a row for each of its values."""
    rows = []
    for name in facts[0]:
        groups = _groups(fact[name] for fact in facts)
        rows += [[name, f"{value}{f'  <- {name_ranks(ranks)}' * (len(groups) > 1)}"] for value, ranks in groups.items()]
    return rows


def _groups(by_rank: Iterable[Hashable]) -> dict[Hashable, list[int]]:
    groups = defaultdict(list)
    for rank, value in enumerate(by_rank):
        groups[value].append(rank)
    return groups


def _brackets(groups: Iterable[list[int]]) -> str:
    """Such as `[0 1] [2 3]`, cut short for a large job."""
    shown = [[*ranks[:2], "...", ranks[-1]] if len(ranks) > _GROUPS_SHOWN else ranks for ranks in groups]
    more = f" and {len(shown) - _GROUPS_SHOWN} more" if len(shown) > _GROUPS_SHOWN else ""
    return " ".join(f"[{' '.join(map(str, ranks))}]" for ranks in shown[:_GROUPS_SHOWN]) + more
