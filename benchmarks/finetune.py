"""Fine-tune distilgpt2 on two ranks with each Trainer, and compare them: `python -m benchmarks.finetune`.

Other arguments, such as `--context 256`, go to examples/finetune.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


def measure(ranks: int, arguments: list[str]) -> dict[str, Any]:
    """Run the example in fresh processes, so that the peak of memory is this run's own."""
    with tempfile.TemporaryDirectory() as folder:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        command = [*launcher, "--nproc-per-node", str(ranks), "-m", "examples.finetune", *arguments, "--out", folder]
        run = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if run.returncode:
            sys.exit(f"{run.stdout}\nThe example failed: {' '.join(command)}")
        return json.loads(Path(folder, "results.json").read_text())


def table(stock: dict[str, Any], ours: dict[str, Any]) -> str:
    rows = ["| | stock Trainer | zerorng Trainer | ratio |", "|---|---|---|---|"]
    for title, key, unit, form in [
        ("median step, s", "step_s", 1, ".2f"),
        ("peak resident memory of a rank, MiB", "peak_bytes", 2**20, ",.0f"),
        ("validation loss before", "loss_before", 1, ".3f"),
        ("validation loss after", "loss_after", 1, ".3f"),
    ]:
        if stock[key] is not None:
            cells = (title, format(stock[key] / unit, form), format(ours[key] / unit, form))
            rows.append(f"| {' | '.join(cells)} | {ours[key] / stock[key]:.2f} |")
    return "\n".join(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=12, help="the first two are not timed")
    options, passed_on = parser.parse_known_args()
    if options.steps < 3 or options.ranks < 1:
        parser.error("give at least 3 steps and 1 rank")
    arguments = ["--steps", str(options.steps), "--validation-blocks", "8", *passed_on]
    stock, ours = measure(options.ranks, [*arguments, "--stock"]), measure(options.ranks, arguments)
    print(f"{ours['ranks']} rank(s) on {ours['device']}, {options.steps} steps\n\n{table(stock, ours)}")


if __name__ == "__main__":
    main()
