"""Time and peak memory of zerorng.save and load beside torch.distributed.checkpoint: `python -m benchmarks.checkpoint`.

Both store the same bytes: FP32 weights that every rank holds, and AdamW's two moments, sharded (for torch, as
DTensors). Both flush every file to the disk. A load starts as a resume does, with a model but no optimizer state.
Only zerorng takes and checks checksums. Peak memory is read from /proc, so this needs Linux.
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import os
import re
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing
from torch.distributed.tensor import DTensor, Shard

import zerorng

WIDTH = 1024
ACTIONS = SAVE, PAUSE, COLD, WARM = ("save", "pause of a background save", "load from disk", "load from page cache")


class Zerorng:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model, self.optimizer = model, zerorng.optim.AdamW(model.parameters())
        self._blank = self.optimizer.state_dict()

    def make_state(self) -> None:
        sum(param.sum() for param in self.model.parameters()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self, path: Path) -> None:
        zerorng.save(path, model=self.model, optimizer=self.optimizer)

    def start_save(self, path: Path) -> Callable[[], Any]:
        return zerorng.save_in_background(path, model=self.model, optimizer=self.optimizer).wait

    def forget(self) -> None:
        self.optimizer.load_state_dict(self._blank)

    def load(self, path: Path) -> None:
        zerorng.load(path, model=self.model, optimizer=self.optimizer)


class Torch:
    def __init__(self, model: torch.nn.Module, mesh: Any) -> None:
        self.model, self.mesh, self.group = model, mesh, dist.new_group()
        self.moments: dict[str, Any] = {}

    def make_state(self) -> None:
        self.moments = self._moments(torch.rand)

    def _moments(self, make: Callable[..., torch.Tensor]) -> dict[str, Any]:
        def shard(p: torch.Tensor) -> DTensor:
            local = make(p.chunk(dist.get_world_size())[dist.get_rank()].shape)
            return DTensor.from_local(local, self.mesh, [Shard(0)], shape=p.shape, stride=p.stride())

        named = self.model.named_parameters()
        return {name: {"exp_avg": shard(p), "exp_avg_sq": shard(p), "step": torch.ones(())} for name, p in named}

    def _state(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.moments}

    def save(self, path: Path) -> None:
        dcp.save(self._state(), storage_writer=dcp.FileSystemWriter(path, sync_files=True))

    def start_save(self, path: Path) -> Callable[[], Any]:
        writer = dcp.FileSystemWriter(path, sync_files=True)
        return dcp.async_save(self._state(), storage_writer=writer, process_group=self.group).result

    def forget(self) -> None:
        self.moments = {}

    def load(self, path: Path) -> None:
        self.moments = self._moments(torch.empty)
        dcp.load(self._state(), checkpoint_id=path)


def status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(action: Callable[[Path], Any], path: Path) -> list[float]:
    """Seconds, CPU seconds, and the rise of resident memory at its peak: each the largest of any rank."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's VmHWM.
    before = status_bytes("VmRSS")
    dist.barrier()
    start, start_cpu = time.perf_counter(), time.process_time()
    wait = action(path)
    times = [time.perf_counter() - start, time.process_time() - start_cpu]
    if wait is not None:
        wait()
    figures = torch.tensor([*times, status_bytes("VmHWM") - before], dtype=torch.float64)
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    return figures.tolist()


def evict(path: Path) -> None:
    for file in path.iterdir():
        with open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def delete(path: Path) -> None:
    if dist.get_rank() == 0:
        shutil.rmtree(path)
        descriptor = os.open(path.parent, os.O_RDONLY)
        os.fsync(descriptor)  # or the next contender would pay for it
        os.close(descriptor)


def one_round(contender: Zerorng | Torch, path: Path) -> dict[str, list[float]]:
    contender.make_state()
    figures = {SAVE: measure(contender.save, path)}
    evict(path)
    for action in (COLD, WARM):
        contender.forget()
        figures[action] = measure(contender.load, path)
    delete(path)
    figures[PAUSE] = measure(contender.start_save, path)
    delete(path)
    contender.forget()
    return figures


def compare(millions: float, mesh: Any, folder: Path, rounds: int, budget_s: float) -> list[str]:
    """Table rows. The contenders take turns to go first, and no round starts that would overrun the budget."""
    deadline = time.monotonic() + budget_s
    layers = max(round(millions * 1e6 / (WIDTH * (WIDTH + 1))), 1)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    ours = Zerorng(model)
    contenders: list[Zerorng | Torch] = [Torch(model, mesh), ours]
    found: dict[tuple[str, bool], list[list[float]]] = defaultdict(list)
    for number in range(rounds):
        start = time.monotonic()
        for contender in contenders[:: -1 if number % 2 else 1]:
            for action, figures in one_round(contender, folder / "checkpoint").items():
                found[action, contender is ours].append(figures)
        is_late = torch.tensor(float(2 * time.monotonic() - start > deadline))
        dist.all_reduce(is_late)
        if is_late:
            break
    ours.optimizer.close()

    rows = []
    for action in ACTIONS:
        a, b = (
            [statistics.median(column) for column in zip(*found[action, side], strict=True)] for side in (False, True)
        )
        cells = [f"{sum(p.numel() for p in model.parameters()) / 1e6:.0f}M", action, str(len(found[action, True]))]
        cells += [f"{a[0]:.3f}", f"{b[0]:.3f}", f"{b[0] / a[0]:.2f}", f"{b[1] / a[1]:.2f}"]
        cells += [f"{a[2] / 2**20:.0f}", f"{b[2] / 2**20:.0f}", f"{b[2] / max(a[2], 1):.2f}"]
        rows.append(f"| {' | '.join(cells)} |")
    return rows


def run_rank(rank: int, options: argparse.Namespace, folder: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=options.ranks, rank=rank)
    mesh = zerorng.init(seed=0, device="cpu").mesh
    compare(1, mesh, folder, 1, 0)  # warms up imports and connections
    for millions in options.millions:
        rows = compare(millions, mesh, folder, options.rounds, options.budget * millions / sum(options.millions))
        if rank == 0:
            print("\n".join(rows), flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=float, nargs="+", default=[30, 300], help="model sizes, in parameters")
    parser.add_argument("--ranks", type=int, default=2, choices=[1, 2, 4, 8, 16])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--budget", type=float, default=180, help="seconds in all; fewer rounds are run to fit")
    parser.add_argument("--folder", type=Path, help="on the disk to measure (default: the temporary folder)")
    options = parser.parse_args()
    if options.rounds < 1 or min(options.millions) <= 0:
        parser.error("--rounds and --millions must be positive.")
    print(f"{options.ranks} ranks, torch {torch.__version__}. Medians; a ratio below 1 is in zerorng's favour.\n")
    times = "torch, s | zerorng, s | ratio | CPU ratio"
    print(f"| parameters | action | rounds | {times} | torch, MiB | zerorng, MiB | ratio |")
    print("|---" * 10 + "|", flush=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        torch.multiprocessing.spawn(run_rank, (options, Path(folder).absolute()), options.ranks)


if __name__ == "__main__":
    main()
