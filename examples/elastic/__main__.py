"""Kill one of two hosts in mid-run, and let torchrun carry on with the other: `python -m examples.elastic`.

Each "host" is a torchrun agent on this machine, and they talk over loopback. The first has two ranks and the second
one. It prints the weight hash of that run beside the hash of a run on one process that nothing disturbed.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

ENVIRONMENT = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
}


def torchrun(ranks: int, port: int, is_first: bool) -> list[str]:
    """Between one and two hosts. The first keeps the rendezvous, so it is the second that may be lost."""
    return [
        *("-m", "torch.distributed.run", "--nnodes=1:2", f"--nproc-per-node={ranks}", "--max-restarts=3"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1", "--rdzv-id=elastic"),
        f"--rdzv-conf=is_host={int(is_first)},last_call_timeout=3,keep_alive_interval=2",
    ]


def kill(process: subprocess.Popen[str]) -> None:
    """SIGKILL an agent and its ranks, as a power cut would."""
    if process.poll() is None:
        agent = psutil.Process(process.pid)
        for victim in [agent, *agent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()
    process.wait()


@contextlib.contextmanager
def started(arguments: list[str], log: Path, limit_s: float, output: int) -> Iterator[subprocess.Popen[str]]:
    with open(log, "a") as errors:
        process = subprocess.Popen(
            [sys.executable, *arguments], env=ENVIRONMENT, stdout=output, stderr=errors, text=True
        )
    watchdog = threading.Timer(limit_s, kill, [process])
    watchdog.start()
    try:
        yield process
    finally:
        watchdog.cancel()
        kill(process)


def broken_run(script: list[str], kill_after: int, log: Path, limit_s: float) -> Iterator[str]:
    """The lines that the job prints, and one of our own at the kill."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    lines, sink = os.pipe()  # Rank 0, which prints, may be on either host.
    with (
        open(lines) as output,
        started([*torchrun(2, port, is_first=True), *script], log, limit_s, sink),
        started([*torchrun(1, port, is_first=False), *script], log, limit_s, sink) as second,
    ):
        os.close(sink)
        for line in output:
            yield line.rstrip()
            saved = re.match(r"saved step (\d+), world size 3", line)
            if saved and int(saved[1]) >= kill_after and second.poll() is None:
                kill(second)
                yield "KILLED the second host"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--kill-after", type=int, default=15, help="kill once this step is saved")
    parser.add_argument("--limit", type=float, default=240, help="give up after so many seconds")
    options = parser.parse_args()
    if not 0 < options.kill_after <= options.steps - 20:
        parser.error(f"--kill-after {options.kill_after} must be positive, and leave 20 of the {options.steps} steps.")

    with tempfile.TemporaryDirectory() as folder:
        log, script = Path(folder, "log"), ["-m", "examples.elastic.train", f"--steps={options.steps}"]
        with started([*script, f"--out={folder}/unbroken"], log, options.limit, subprocess.PIPE) as alone:
            expected = re.findall(r"^weights (\w+)", alone.communicate()[0], re.MULTILINE)
        story = ""
        for line in broken_run(
            [*script, f"--out={folder}/broken", "--pause=0.05"], options.kill_after, log, options.limit
        ):
            print(line, flush=True)
            story += line + "\n"
        found = re.findall(
            r"KILLED.*after step [1-9]\d*, world size 2.*^weights (\w+)", story, re.DOTALL | re.MULTILINE
        )
        if not expected or not found:
            print(
                f"{log.read_text()}\nThe job was not killed, resumed and finished. Its log is above.", file=sys.stderr
            )
            return 1
    print(f"unbroken, on 1 process:     {expected[0]}\nkilled on 3, finished on 2: {found[0]}")
    return 0 if found == expected else 1


if __name__ == "__main__":
    sys.exit(main())
