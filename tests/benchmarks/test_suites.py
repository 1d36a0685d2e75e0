"""Every suite runs at a tiny size. Times mean nothing there, so only what is exact is checked."""

import json
import subprocess
import sys

import pytest
import torch

from benchmarks import network, paired
from benchmarks.__main__ import main
from benchmarks.contenders import CONTENDERS
from benchmarks.race import Result, race
from benchmarks.rank import Entry, Turn
from benchmarks.report import Report
from benchmarks.suites import hosts, peers
from benchmarks.workload import Workload
from tests.ranks import run_python  # Its fork server has imported torch, and serves the benchmark's ranks too.

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")


def run(folder, suite, *contenders):
    chosen = ["--contenders", *contenders] if contenders else []
    assert main([suite, "--small", "--output", str(folder), *chosen]) == 0
    return json.loads((folder / f"{suite}.json").read_text()), (folder / f"{suite}.md").read_text()


def losses(result):
    return [loss for turns in result["turns"] for loss in turns[0]["losses"]]


def made_up(contender, ms, losses=(2.0, 1.0)):
    turn = Turn([ms / 1000] * 2, list(losses), 1400, 1400, 0, 0, 100, None, None)
    return Result(Entry(contender, Workload()), [[turn], [turn]])


def test_the_main_model_has_its_stated_size():
    with torch.device("meta"):
        assert round(sum(param.numel() for param in Workload().model().parameters()), -5) == 33_600_000
        assert len(list(Workload(tiny_tensors=2000).model().parameters())) == 2000


def test_step_compares_like_with_like(tmp_path):
    record, text = run(tmp_path, "step", "alone", "ddp", "zero-redundancy", "fsdp2", "zerorng")
    alone, ddp, *others = map(losses, record["results"])
    assert others == [pytest.approx(ddp, rel=1e-5)] * 3
    assert alone[0] == ddp[0] and alone != pytest.approx(ddp, rel=1e-4)  # So the check of losses has teeth.
    assert "not run: fairscale, deepspeed" in text
    assert (tmp_path / "step.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "suite, contenders",
    [
        ("accumulate", ["fsdp2", "zerorng", "zerorng-no-sync", "zerorng-per-exchange"]),
        ("bf16", ["ddp", "zerorng", "zerorng-8"]),
        ("tiny", ["ddp", "zerorng"]),
        ("single", ["fused", "zerorng"]),
        ("heavy", ["fairscale", "ddp"]),
        ("heavy", ["deepspeed", "ddp"]),
    ],
)
def test_contenders_train_alike(tmp_path, suite, contenders):
    if not CONTENDERS[contenders[0]].is_installed():
        pytest.skip(f"{contenders[0]} is not installed")
    record, text = run(tmp_path, suite, *contenders)
    assert [result["entry"]["contender"] for result in record["results"]] == sorted(contenders, key=[*CONTENDERS].index)
    assert "steps agree to" in text


@pytest.mark.parametrize("suite, results", [("scale", 7), ("soak", 3), ("chunks", 6), ("plan", 4)])
def test_zerorngs_own_suites_judge_their_targets(tmp_path, suite, results):
    record, text = run(tmp_path, suite)
    assert len(record["results"]) == results
    assert record["targets"] and all(row["target"] in text for row in record["targets"])


def test_what_cannot_run_is_skipped_with_a_note(tmp_path, monkeypatch):
    monkeypatch.setattr(CONTENDERS["fairscale"], "package", "no_such_package")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(network, "obstacle", lambda **_: "it is a test")
    assert "not installed: fairscale" in run(tmp_path, "step", "fairscale")[1]
    assert "there is no GPU" in run(tmp_path, "gpu")[1]
    assert "Skipped, because it is a test" in run(tmp_path, "hosts")[1]


def test_targets_are_judged_against_the_best_peer():
    times = {"alone": 100, "ddp": 200, "fsdp2": 270, "deepspeed": 300, "zerorng": 140}
    report = Report("made up")
    peers._main_targets({name: made_up(name, ms) for name, ms in times.items()}, report)
    assert [row["met"] for row in report.targets] == [True, False, True, False, True]


def test_a_drifting_machine_cancels_out_of_ratios_and_overheads():
    def over_rounds(times):
        return Result(Entry("ddp", Workload()), [made_up("ddp", ms).turns[0] for ms in [1, *times]])

    drift = [100, 900, 300, 700, 500]
    alone, peer = over_rounds(drift), over_rounds([ms + 80 for ms in drift])
    ours = over_rounds([ms + more for ms, more in zip(drift, [10, 20, 30, 20, 500], strict=True)])
    assert f"{paired.overhead_ms(ours, alone):.0f}" == "20 (10 to 500)"
    assert paired.overhead_share(ours, [over_rounds([2000] * 5), peer], alone).value == pytest.approx(0.25)
    assert f"{paired.ratio(over_rounds([2 * ms for ms in drift]), alone):.1f}" == "2.0 (2.0 to 2.0)"
    assert paired.overhead_share(ours, [alone], alone).value == float("inf")


@pytest.mark.parametrize("last", [1.001, float("nan")])
def test_losses_that_differ_void_a_comparison(last):
    report = Report("made up")
    report.check_losses([made_up("ddp", 1), made_up("zerorng", 1, (2.0, last))])
    assert not report.is_sound


def test_a_failing_rank_is_reported():
    with pytest.raises(RuntimeError, match="transport='pigeon' is unknown"):
        race([Entry("zerorng", Workload(1, 32, 64, 8), options={"transport": "pigeon"})], 1, 1)


def test_torchrun_starts_two_nodes_across_the_delay_line():
    if obstacle := network.obstacle(delayed=True):
        pytest.skip(obstacle)
    entry = Entry("zerorng", Workload(1, 32, 64, 8))
    with network.two_hosts(delay_ms=25) as pair:
        (result,) = race([entry], 1, 1, lambda entry: hosts._torchrun(pair, entry))
    assert result.turns[0][0].transport == "sockets"
    assert result.wire_bytes(network.HEADER_BYTES) >= 4 * result.parameters
    assert result.median_ms >= 50  # No step can beat one round trip.
    left = subprocess.run(["ip", "netns", "list"], capture_output=True, text=True, check=True).stdout
    assert not any(name in left for name in pair.names)


def test_a_limited_link_slows_a_step_whose_gather_overlaps():
    if obstacle := network.obstacle():
        pytest.skip(obstacle)
    entry = Entry("zerorng-overlap", Workload(1, 256, 64, 8), lead_in=1)
    with network.two_hosts() as pair:
        pair.limit(2e7)
        (result,) = race([entry], 1, 2, lambda entry: hosts._torchrun(pair, entry))
    assert result.wire_bytes(network.HEADER_BYTES) == pytest.approx(4 * result.parameters, rel=0.02)
    assert len(result.step_ms) == 2 and sum(result.step_ms) / 1000 >= 4 * result.parameters / 2e7


@pytest.mark.parametrize(
    ("module", "arguments", "words"),
    [
        ("step_on_shapes", [], "545"),
        ("kernels", ["--numel", "4096", "--rounds", "1"], "AdamW bf16, 8 bits"),
    ],
)
def test_the_scripts_beside_the_suites_run(module, arguments, words):
    assert words in run_python("-m", f"benchmarks.{module}", *arguments).stdout
