"""The manual's recipes for Slurm and for containers, on two hosts that are network namespaces. Run `make recipes`.

The hosts' names resolve to 127.0.1.1 on themselves, as Debian's do. Each has a container's 64 MiB of /dev/shm.
There are no GPUs, so the ranks train on CPUs.
"""

import contextlib
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from benchmarks import network
from tests.ranks import ROOT

pytestmark = pytest.mark.skipif(not os.environ.get("ZERORNG_RECIPES"), reason="`make recipes` runs these")
LIMIT_S = 120

TRAIN = """
import pathlib, socket, torch, zerorng
layout = zerorng.init(seed=1, timeout=120)
weight = torch.zeros(300_000, requires_grad=True)
optimizer = zerorng.optim.SGD([weight], lr=1.0)
(weight.sum() * layout.rank).backward()
optimizer.step()
pathlib.Path(f"rank-{layout.rank}").write_text(f"{socket.gethostname()} {weight.unique().tolist()}")
"""
TRAINED = [f"node{rank // 2} [-1.5]" for rank in range(4)]

SLURM_CONF = """
ClusterName=recipes
SlurmctldHost=node0({first})
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n-spool
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
NodeName=node0 NodeAddr={first} CPUs=2
NodeName=node1 NodeAddr={second} CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


def recipe(word):
    """The manual's shell block that has this word, for two ranks a host and no GPUs."""
    (block,) = [
        each for each in re.findall(r"```sh\n(.*?)```", (ROOT / "docs/launching.md").read_text(), re.S) if word in each
    ]
    return re.sub(r"(-per-node[= ])8", r"\g<1>2", block.replace(" --gpus-per-node=8", ""))


@pytest.fixture
def start(tmp_path):
    """A function that starts a shell command on a host, in `tmp_path`. All are ended with the test."""
    if obstacle := network.obstacle():
        pytest.skip(obstacle)
    (tmp_path / "train.py").write_text(TRAIN)
    for host, other in ((0, 1), (1, 0)):
        names = f"127.0.0.1 localhost\n127.0.1.1 node{host}\n{network.ADDRESSES[other]} node{other}\n"
        (tmp_path / f"hosts{host}").write_text(names)
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    environment |= {"SLURM_CONF": str(tmp_path / "slurm.conf"), "OMP_NUM_THREADS": "1"}
    with network.two_hosts() as hosts, contextlib.ExitStack() as stack:

        def start(host, command):
            setup = f"hostname node{host}; mount --bind hosts{host} /etc/hosts; mount -t tmpfs -o size=64m shm /dev/shm"
            isolated = ["unshare", "--mount", "--uts", "sh", "-ec", f"{setup}; exec {command}"]
            return stack.enter_context(network.running(hosts.names[host], isolated, cwd=tmp_path, env=environment))

        yield start


def results(folder):
    logs = "".join(path.read_text() for path in folder.glob("slurm-*.out"))
    paths = sorted(folder.glob("rank-*"))
    assert len(paths) == 4, logs
    return [path.read_text() for path in paths]


@pytest.mark.parametrize("word", ["srun python", "srun torchrun"])
def test_slurm(tmp_path, start, word):
    if not all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"])):
        pytest.skip("it needs Debian's munge, slurmctld, slurmd and slurm-client")
    first, second = network.ADDRESSES
    (tmp_path / "slurm.conf").write_text(SLURM_CONF.format(folder=tmp_path, first=first, second=second))
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1")  # Unused, but slurmd can't detect one here.
    (tmp_path / "job.sh").write_text(recipe(word))
    (tmp_path / "key").write_bytes(os.urandom(128))
    (tmp_path / "key").chmod(0o600)
    files = " ".join(f"--{name}-file={tmp_path}/{name}" for name in ("key", "pid", "seed"))
    start(0, f"munged --foreground --force --socket={tmp_path}/munge {files}")
    network.await_true((tmp_path / "munge").exists, "munged")
    start(0, "slurmctld -D -c")
    for host in (0, 1):
        (tmp_path / f"node{host}-spool").mkdir()
        start(host, f"slurmd -D -N node{host}")
    network.await_true(lambda: len(list(tmp_path.glob("node?.pid"))) == 2, "slurmd")
    status = start(0, "sbatch --wait job.sh").wait(LIMIT_S)
    assert results(tmp_path) == TRAINED and status == 0


def test_containers(tmp_path, start):
    """Only what runs inside the containers is tried. With --network host, each has its host's name and interfaces."""
    command = "torchrun " + recipe("docker run").partition("torchrun")[2].replace("\\\n", "").strip()
    command = command.replace("FIRST_HOST", "node0")
    jobs = [start(host, command.replace("$HOST_NUMBER", str(host))) for host in (0, 1)]
    assert [job.wait(LIMIT_S) for job in jobs] == [0, 0] and results(tmp_path) == TRAINED
