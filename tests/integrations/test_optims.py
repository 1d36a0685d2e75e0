"""The Trainer's values of `optim` against their DDP runs, through a checkpoint and a resume.

With ZERORNG_OPTIMS=all, as in `make sweep-trainer`, it runs every one, and `-s` shows what the manual's table sums up.
The variable also takes names, with commas between them. The suite's sample is in `test_finetuning.py`.
"""

import importlib
import os
import pkgutil
import sys

import pytest
import torch
import torch.distributed as dist

from tests.integrations import support
from tests.integrations.test_transformers import build, mending_stock_resumes
from tests.ranks import Pool
from zerorng import rng

transformers = pytest.importorskip("transformers")

NAMES = [name for name in os.environ.get("ZERORNG_OPTIMS", "").split(",") if name]
if NAMES == ["all"]:
    NAMES = [name.value for name in transformers.training_args.OptimizerNames]


@pytest.fixture(scope="module")
def pool():
    pool = Pool(2)
    yield pool
    pool.close()


def llama():
    """Some tensors have the 4,096 elements from which state is quantised, the embedding among them, and some don't."""
    sizes = {"vocab_size": 68, "hidden_size": 64, "intermediate_size": 76, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1)
    )


def attempt(folder, name, stock, resume=None):
    """A run's record, state bytes and partition, or its error. No clipping, whose last bit could flip an 8-bit code."""
    settings = {"optim": name, "max_steps": 6, "max_grad_norm": 0, "weight_decay": 0.1, "learning_rate": 0.003}
    settings |= {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 4}
    if name.startswith(("galore", "apollo")):
        settings |= {"optim_target_modules": ["mlp"], "optim_args": "rank=4, update_proj_gap=3"}
    try:
        trainer = build(folder, stock, extras=lambda _: {"model": llama()}, **settings)
        if resume:  # GaLore and APOLLO keep objects in their state, which the Trainer loads only if they are allowed.
            names = torch.serialization.get_unsafe_globals_in_checkpoint(resume / "checkpoint-4/optimizer.pt")
            classes = [pkgutil.resolve_name(each) for each in names if each.startswith(("galore", "apollo"))]
            torch.serialization.add_safe_globals(classes)
        with mending_stock_resumes(trainer), torch.compiler.set_stance("force_eager"):  # torchao compiles for minutes.
            trainer.train(resume_from_checkpoint=resume and str(resume / "checkpoint-4"))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    finally:
        dist.barrier()
    losses = [log[key] for log in trainer.state.log_history for key in ("loss", "eval_loss") if key in log]
    found = {"losses": losses, "weights": support.weights_of(trainer.model)}
    optimizer = trainer.optimizer.optimizer
    return found, state_bytes(list(optimizer.state.values())), getattr(optimizer, "partition", None)


def state_bytes(value):
    if hasattr(value, "__tensor_flatten__"):
        return state_bytes([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    if isinstance(value, dict | list):
        return sum(map(state_bytes, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, torch.Tensor) else 0


def hide_while_importing(hidden, package):
    original = importlib.import_module(hidden)
    sys.modules[hidden] = None
    try:
        importlib.import_module(package)
    finally:
        sys.modules[hidden] = original


@support.with_warnings
def play(folder, name):
    support.name_the_job()
    rng.reset()
    if name == "stable_adamw":  # Its package asks Triton for a GPU as it is imported, unless there is no Triton.
        hide_while_importing("triton", "optimi")
    ours, stock, again = folder / "ours", folder / "stock", folder / "again"
    return {
        "stock": attempt(stock, name, True),
        "ours": attempt(ours, name, False),
        "stock resumed": attempt(again, name, True, stock),
        "ours resumed": attempt(again, name, False, ours),
        "ours from stock": attempt(again, name, False, stock),
        "stock from ours": attempt(again, name, True, ours),
    }


def why_not(name, first, second):
    """Why a run counts as a failure, if it does."""
    if isinstance(first[name], str):
        return first[name]
    weights = [runs[name][0]["weights"].values() for runs in (first, second)]
    return None if all(map(torch.equal, *weights)) else "replicas differ"


def assert_alike(first, second):
    """Compare the ranks' results of `play`. Returns why the stock Trainer can't resume, if it can't."""
    assert not [text for text in first["warnings"] if "zerorng" in text or "partition" in text]
    pairs = {"ours": "stock"}
    if not (reason := why_not("stock resumed", first, second)):
        pairs |= dict.fromkeys(["ours resumed", "ours from stock", "stock from ours"], "stock resumed")
    for run, reference in pairs.items():
        assert not (error := why_not(run, first, second)), f"{run}: {error}"
        torch.testing.assert_close(
            first[run][0], first[reference][0], rtol=1e-5, atol=1e-6, msg=lambda text, run=run: f"{run}: {text}"
        )
    return reason


@pytest.mark.parametrize("name", NAMES)
def test_an_optim_that_works_under_ddp_works_alike(pool, tmp_path, name):
    first, second = pool.run(play, tmp_path, name, limit_s=280)
    here = why_not("ours", first, second)
    if reason := why_not("stock", first, second):
        print(f"\n| {name} | fails under DDP: {reason:.150} | here: {here or 'runs':.150} |")
        assert here != "replicas differ"
        return
    reason, (_, whole_bytes, _) = assert_alike(first, second), first["stock"]
    share = max(runs["ours"][1] for runs in (first, second)) / (whole_bytes or 1)
    resume = f"DDP does not resume: {reason:.150}" if reason else "resumes"
    print(f"\n| {name} | {first['ours'][2]} | {share:.2f} of DDP's state | {resume} |")
