"""The example's promises, on real processes."""

import io
import json
import math
import os
import signal
import sys

import pytest
import torch.distributed as dist

from examples.gpt import report
from examples.gpt.__main__ import main
from examples.gpt.options import OPTIONAL_SETTINGS, SETTINGS, parse
from examples.gpt.text import load_corpus
from examples.gpt.train import Trainer
from tests.ranks import run_python, run_ranks, start_python, torchrun

EXAMPLE = ["-m", "examples.gpt"]
DEFAULT_THREADS = {"OMP_NUM_THREADS": None}
SMALL = ["--layers=1", "--width=32", "--context=16", "--lr=1e-2", "--device=cpu"]


def train(*arguments):
    options = parse(["--device=cpu", *arguments])
    trainer = Trainer(options, load_corpus(None, options.context))
    for _ in range(options.steps):
        trainer.losses.append(trainer.step())
    memory = report.memory_table(trainer.optimizer, trainer.layout)
    validation = report.validation_loss(trainer.model.eval(), trainer.corpus.validation[:500], trainer.layout)
    return {
        "hash": report.weight_hash(trainer.model),
        "losses": trainer.losses,
        "validation": validation,
        "memory": memory,
    }


def test_the_default_model_gets_the_same_weights_on_1_to_4_ranks():
    (alone,) = run_ranks(1, train, "--steps=3")
    for size, extra in [(2, []), (3, ["--chunk-bytes=64KiB"]), (4, [])]:
        for found in run_ranks(size, train, "--steps=3", *extra):
            assert (found["hash"], found["losses"]) == (alone["hash"], alone["losses"])
            assert found["validation"] == pytest.approx(alone["validation"])
    rank_0, *_, unsharded = [line.split()[2 - (line[0] == "u") :] for line in found["memory"].splitlines()[1:]]
    assert [float(size) for size in rank_0[:3]] == pytest.approx([3.24, 3.24 / 4, 6.47 / 4], abs=0.01)
    assert [float(size) for size in unsharded[:3]] == [3.24, 3.24, 6.47]


def test_bfloat16_gets_the_same_weights_too_and_the_seed_changes_them():
    flags = [*SMALL, "--steps=5", "--dtype=bfloat16", "--clip=0"]
    alone = run_ranks(1, train, *flags)[0]["hash"]
    assert run_ranks(3, train, *flags, "--chunk-bytes=4096")[2]["hash"] == alone
    assert run_ranks(1, train, *flags, "--seed=1")[0]["hash"] != alone


def test_two_replicas_of_two_tensor_ranks_follow_one_process():
    flags = ["--steps=20", "--layers=2", "--width=32", "--context=16", "--dropout=0.2", "--lr=1e-2", "--clip=0.5"]
    (alone,) = run_ranks(1, train, *flags)
    for found in run_ranks(4, train, *flags, "--tensor-parallel=2"):
        assert found["losses"] == pytest.approx(alone["losses"], abs=1e-4, rel=0)
        assert found["validation"] == pytest.approx(alone["validation"], abs=1e-4, rel=0)


STEPS = 90
RUN = [*SMALL, f"--steps={STEPS}"]


def results(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    ran = run_python(*EXAMPLE, *RUN, f"--out={folder}", "--save-every=25", env=DEFAULT_THREADS)
    return folder, ran.stdout + ran.stderr


def test_under_plain_python_it_learns_and_reports(unbroken):
    folder, output = unbroken
    found = results(folder)
    assert len(found["losses"]) == STEPS
    assert found["validation_loss"] < 0.7 * math.log(100) < found["losses"][0]
    for part in ["tokens/s", "Sample:", "unsharded", "Validation loss", f"Weight hash: {found['weight_hash']}"]:
        assert part in output
    assert "Warning" not in output
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert os.listdir(folder / "checkpoints") == ["final"]


def interrupted(arguments, rank, step, how, times=1):
    """Run the example, and have one rank signal itself in the middle of a step. Returns the steps that it took."""
    take_step, taken = Trainer.step, []

    def step_and_signal(trainer):
        taken.append(len(trainer.losses) + 1)
        if (dist.get_rank(), taken[-1]) == (rank, step):
            for _ in range(times):
                signal.raise_signal(how)
        return take_step(trainer)

    Trainer.step = step_and_signal
    try:
        main(arguments)
    except SystemExit as stop:
        return taken, stop.code
    return taken, 0


def test_a_stopped_and_an_aborted_run_go_on_at_other_sizes_to_the_same_weights(unbroken, tmp_path):
    arguments = [*RUN, f"--out={tmp_path}", "--save-every=25"]
    assert run_ranks(3, interrupted, arguments, 2, 7, signal.SIGTERM) == [(list(range(1, 8)), 143)] * 3
    assert run_ranks(1, interrupted, [*arguments, "--lr=0.5"], None, None, None) == [([], 2)]
    run_ranks(1, aborted, arguments, 30)
    assert run_ranks(2, interrupted, arguments, None, None, None) == [(list(range(26, STEPS + 1)), 0)] * 2
    assert results(tmp_path)["losses"] == results(unbroken[0])["losses"]
    assert results(tmp_path)["weight_hash"] == results(unbroken[0])["weight_hash"]


def test_a_run_resumes_at_another_tensor_parallel_size(unbroken, tmp_path):
    arguments = [*RUN, f"--out={tmp_path}"]
    assert run_ranks(2, interrupted, [*arguments, "--tensor-parallel=2"], 1, 9, signal.SIGTERM)[0][1] == 143
    assert run_ranks(1, interrupted, arguments, None, None, None) == [(list(range(10, STEPS + 1)), 0)]
    assert results(tmp_path)["losses"][:20] == pytest.approx(results(unbroken[0])["losses"][:20], abs=1e-4, rel=0)


def aborted(arguments, step):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    with pytest.raises(KeyboardInterrupt):
        interrupted(arguments, 0, step, signal.SIGINT, times=2)


def test_sigterm_to_torchrun_saves(tmp_path):
    arguments = [*SMALL, "--steps=100000", "--save-every=0", f"--out={tmp_path}"]
    with start_python(*torchrun(2), *EXAMPLE, *arguments, env=DEFAULT_THREADS) as job:
        for line in job.stdout:
            if "tokens/s" in line:
                break
        job.terminate()
        output = job.communicate()[0]
    assert output.count("Saved after step") == 1, output
    assert os.listdir(tmp_path / "checkpoints") == ["unfinished"]


def polish_to_an_ascii_terminal(folder):
    (folder / "żółw.txt").write_text("Zażółć gęślą jaźń, źdźbło żółte. " * 60, encoding="utf-8")
    sys.stdout = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    main([*SMALL, "--steps=2", f"--data={folder / 'żółw.txt'}", f"--out={folder}"])
    return sys.stdout.buffer.getvalue().decode("ascii")


def test_text_that_the_terminal_cannot_show_is_escaped(tmp_path):
    (output,) = run_ranks(1, polish_to_an_ascii_terminal, tmp_path)
    assert "\\u017c" in output.partition("Sample:")[2] and "Weight hash" in output
    assert os.listdir(tmp_path / "checkpoints") == ["final"]


def test_under_torchrun_a_bad_file_gets_one_line(tmp_path):
    ran = run_python(*torchrun(2), *EXAMPLE, f"--data={tmp_path / 'absent.txt'}", env=DEFAULT_THREADS, check=False)
    output = ran.stdout + ran.stderr
    assert ran.returncode != 0
    assert output.count("absent.txt can't be read") == 1, output
    assert 'examples/gpt/__main__.py", line' not in output


def refused(arguments):
    sys.stderr = errors = io.StringIO()
    with pytest.raises(SystemExit, match="2"):
        main([*SMALL, *arguments])
    return errors.getvalue()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dropout=1"], "--dropout: 1 is out of range"),
        (["--clip=nan"], "--clip: nan is out of range"),
        (["--encoding=base64"], "not a text encoding"),
        (["--device=abacus"], "--device"),
        (["--heads=5"], "5 heads"),
        (["--steps=5", "--warmup=9"], "warmup_steps=9"),
        (["--chunk-bytes=2"], "max_chunk_bytes=2"),
        (["--tensor-parallel=2"], "tensor_parallel=2"),
        ([f"--seed={2**64}"], str(2**64)),
        ([f"--out={__file__}"], "--out"),
    ],
)
def test_a_bad_flag_gets_one_line(arguments, message):
    (errors,) = run_ranks(1, refused, arguments)
    assert message in errors and errors.count("\n") == 1


def test_every_option_is_a_setting_or_is_known_to_leave_the_run_alone():
    free = {"data", "encoding", "tensor_parallel", "chunk_bytes", "device", "out", "save_every"}
    free |= {"overlap_gather", "offload"}
    assert set(vars(parse([]))) == {*SETTINGS, *OPTIONAL_SETTINGS, *free}
