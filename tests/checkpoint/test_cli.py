"""`inspect` and `export`."""

import argparse

import torch

import zerorng
from tests.checkpoint.support import build, data_files, flip, same, snapshot, train
from tests.checkpoint.test_values import ORDINARY
from zerorng._cli import checkpoints


def command(*arguments):
    parser = argparse.ArgumentParser()
    checkpoints.add_commands(parser.add_subparsers())
    args = parser.parse_args(list(map(str, arguments)))
    return args.run(args)


def test_inspect_lists_and_verifies(tmp_path, capsys):
    run = build()
    train(run, 1)
    zerorng.save(tmp_path, **run, step=120, **ORDINARY)
    assert command("inspect", tmp_path, "--tensors") == 0
    output = " ".join(capsys.readouterr().out.split())
    expected = ["format 2", "Seed 5, clock 2", "optimizer AdamW, 12 tensors", "step 120", "Verified 1 file"]
    assert all(text in output for text in [*expected, "model['0.weight'] float32 [101, 131]"])
    (file,) = data_files(tmp_path)
    flip(file, file.stat().st_size // 2)
    assert command("inspect", tmp_path) == 1
    assert file.name in capsys.readouterr().err
    assert command("inspect", tmp_path / "absent") == 1


def test_export_writes_what_plain_torch_loads(tmp_path, capsys):
    run = build(torch.bfloat16)
    train(run, 2)
    zerorng.save(tmp_path / "last", **run, **ORDINARY, **{"../up": 1})
    assert command("export", tmp_path / "last") == 0
    files = {path.stem: torch.load(path, weights_only=True) for path in (tmp_path / "last-export").iterdir()}
    assert files.keys() == {*run, *ORDINARY, "..%2Fup"}
    assert same({name: files[name] for name in run}, snapshot(run))
    assert files["args"]["out"] == "a/b"
    torch.optim.AdamW(run["model"].parameters()).load_state_dict(files["optimizer"])

    assert command("export", tmp_path / "last") == 1
    assert command("export", tmp_path / "last", tmp_path / "out", "--only", "ema") == 1
    assert "exists already" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
