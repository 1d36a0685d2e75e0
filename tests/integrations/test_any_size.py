"""The trainers end on the same bits on 1, 2 and 3 ranks, and across a resume at another size, or say why they don't.

With ZERORNG_OPTIMS set, as in `make sweep-trainer`, there are more cases. Importing the frameworks takes seconds, so
three processes form each job in turn.
"""

import datetime
import gc
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.integrations import support, test_optims
from tests.integrations.scripts import with_accelerate, with_lightning, with_transformers, with_trl
from tests.programs.player import host_as_its_own_device
from tests.ranks import run_unjoined
from zerorng import rng

pytest.importorskip("transformers")
pytest.importorskip("lightning")

SIZES = (2, 1, 3)  # Each also resumes the run of the one before.
LIMIT_S = 280
IN_PAIRS = {"microbatches": 12, "options": {"per_exchange": 2}}
OVERLAPPED = {"microbatches": 12, "options": {"per_exchange": 2, "overlap_gather": True}}
OFFLOADED = {"options": {"offload": True, "state_bits": 8, "transport": "process_group"}}
SAME = {
    "Transformers": (with_transformers, {}),
    "Transformers, a mean of means, grouped by length, in runs": (
        with_transformers,
        OVERLAPPED | {"per_token": False, "train_sampling_strategy": "group_by_length"},
    ),
    "Accelerate": (with_accelerate, {}),
    "Lightning, offloaded": (with_lightning, OFFLOADED),
    "Accelerate, in runs": (with_accelerate, OVERLAPPED | {"dtype": torch.bfloat16, "order": "sequential"}),
    "Accelerate, a short last step": (with_accelerate, {"microbatches": 12, "extra_samples": 12, "schedule": "steps"}),
    "Accelerate, a scaler and a sampler of its own": (with_accelerate, {"scaler": True, "order": "global"}),
    "Lightning, validated in mid-step": (with_lightning, {"settings": {"val_check_interval": 3}}),
    "Lightning, in runs, saved in mid-epoch": (with_lightning, OVERLAPPED | {"at_step": 3}),
}
# On two ranks: a script, and a part of the one notice that it must get.
TOLD = {
    "a ragged end in Transformers": (with_transformers, {"extra_samples": 2}, "multiple of the global batch"),
    "a ragged end in Accelerate": (with_accelerate, {"extra_samples": 1}, "multiple of the global batch"),
    "a ragged end in Lightning": (with_lightning, {"extra_samples": 2, "drop_last": True}, "multiple of the global"),
    "a stream's ragged end": (with_accelerate, {"extra_samples": 2, "order": "stream"}, "multiple of the global"),
    "each rank's tokens": (with_transformers, {"average_tokens_across_devices": False}, "average_tokens_across"),
    "uneven runs": (with_accelerate, {"options": {"per_exchange": 2}}, "not a multiple of per_exchange=2"),
    "a loader's other runs": (with_accelerate, IN_PAIRS | {"order": "zerorng's"}, "the trainer's per_exchange"),
    "a scheduler": (with_accelerate, {"schedule": "unscaled"}, "accelerator.num_processes"),
    "augmentation": (with_accelerate, {"augments": True}, "outside its micro-batches"),
    "BatchNorm": (with_lightning, {"norm": True}, "running statistics of 'net.norm'"),
    "no sampler of Lightning's": (with_lightning, {"settings": {"use_distributed_sampler": False}}, "own sampler"),
}
if test_optims.NAMES:
    SIZES, LIMIT_S = (3, 2, 1, 3), 900
    WORKERS = {"num_workers": 1}
    SAME |= {
        "Transformers, bf16 and recomputation": (with_transformers, {"bf16": True, "recompute": True}),
        "Transformers, a short last step": (with_transformers, {"microbatches": 18, "extra_samples": 12}),
        "Transformers, a short last step of means": (
            with_transformers,
            {"microbatches": 30, "extra_samples": 36, "per_token": False},
        ),
        "Transformers, workers": (with_transformers, IN_PAIRS | {"dataloader_num_workers": 1}),
        "TRL": (with_trl, {}),
        "Transformers, offloaded": (with_transformers, OFFLOADED),
        "Accelerate, offloaded": (with_accelerate, OFFLOADED),
        "Accelerate, bf16 weights": (with_accelerate, {"microbatches": 12, "dtype": torch.bfloat16}),
        "Accelerate, a seed for each rank": (with_accelerate, {"device_specific": True}),
        "Accelerate, workers": (with_accelerate, IN_PAIRS | WORKERS),
        "Accelerate, runs of five": (with_accelerate, {"microbatches": 30, "options": {"per_exchange": 5}}),
        "Accelerate, a dropped last batch": (with_accelerate, {"extra_samples": 1, "drop_last": True}),
        "Accelerate, the process group": (with_accelerate, {"options": {"transport": "process_group"}}),
        "Accelerate, a stream": (with_accelerate, IN_PAIRS | {"order": "stream"}),
        "Accelerate, zerorng's loader": (with_accelerate, IN_PAIRS | {"order": "zerorng's", "per_exchange": 2}),
        "Accelerate, compiled": (with_accelerate, {"compiles": True}),
        "Lightning, bf16": (with_lightning, {"settings": {"precision": "bf16-true"}}),
        "Lightning, a short last step in runs": (with_lightning, IN_PAIRS | {"microbatches": 24, "extra_samples": 24}),
        "Lightning, a sampler of its own": (with_lightning, WORKERS | {"order": "global"}),
        "Lightning, a dropped last batch": (with_lightning, IN_PAIRS | {"extra_samples": 1, "drop_last": True}),
        "Lightning, workers, saved in mid-epoch": (with_lightning, WORKERS | {"at_step": 3}),
        "Lightning, saved at an epoch's last step": (with_lightning, {"at_step": 2}),
        "Lightning, workers, saved at an epoch's last step": (with_lightning, WORKERS | {"at_step": 2}),
        "Lightning, workers, saved after validation": (with_lightning, WORKERS | {"at_epoch_end": False}),
    }
    TOLD["augmentation in workers"] = (with_lightning, WORKERS | {"augments": True}, "outside its micro-batches")
pytestmark = pytest.mark.timeout(LIMIT_S + 20)


@mock.patch("zerorng._grads.params.LEAST_COMPACT_NUMEL", 100)
def play_one_size(folder, turn):
    found, size = {}, SIZES[turn]

    def play(key, script, **way):
        rng.reset()
        with host_as_its_own_device():
            found[key] = script(folder / f"{turn}-{key}", **way)
        if size > 1:
            dist.barrier()

    for name, (script, way) in SAME.items():
        play(name, script, **way)
        if turn:
            play(f"{name}, resumed", script, **way, resume=folder / f"{turn - 1}-{name}")
    if size == 2:
        for name, (script, way, _) in TOLD.items():
            play(name, script, **way)
        play("meant", with_accelerate, extra_samples=1, schedule="unscaled", options={"same_bits": False})
    play("statistics", with_lightning, norm=True)
    if turn == 1:
        play("another batch", with_transformers, microbatches=4, resume=folder / "0-Transformers")
    return found


def play_all_sizes(rank, folder):
    found = []
    for turn, size in enumerate(SIZES):
        job = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        job = job | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0} if size > 1 else {}
        while turn and not (folder / f"done-{turn - 1}").exists():
            time.sleep(0.05)
        if rank >= size:
            continue
        os.environ.update({name: str(value) for name, value in job.items()}, OMP_NUM_THREADS="1")
        if size > 1:
            limit = datetime.timedelta(seconds=120)
            dist.init_process_group("gloo", f"file://{folder}/store-{turn}", limit, world_size=size, rank=rank)
        found.append(play_one_size(folder, turn))
        gc.collect()
        if dist.is_initialized():
            dist.destroy_process_group()
        for name in [*job, "MASTER_ADDR", "MASTER_PORT"]:
            os.environ.pop(name, None)
        (folder / f"done-{turn}").touch()
    return found


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Rank 0's, for each of the sizes."""
    return run_unjoined(3, play_all_sizes, tmp_path_factory.mktemp("sizes"), limit_s=LIMIT_S)[0]


@pytest.mark.parametrize("name", SAME)
def test_every_size_ends_on_the_same_bits_and_hears_nothing(results, name):
    for found in results:
        support.assert_equal_weights(found[name], results[0][name])
        assert found[name]["notices"] == found[name]["runtime"] == []


@pytest.mark.parametrize("name", SAME)
def test_a_resume_at_another_size_ends_on_those_bits_and_hears_nothing(results, name):
    for found in results[1:]:
        support.assert_equal_weights(resumed := found[f"{name}, resumed"], results[0][name])
        assert resumed["notices"] == resumed["runtime"] == []


@pytest.mark.parametrize("trainer", ["Transformers", "Lightning"])
def test_a_run_is_sent_once(results, trainer):
    """Six micro-batches on a rank, in pairs, against three."""
    single, in_pairs, *_ = (
        found for name, found in results[SIZES.index(2)].items() if name.startswith(trainer) and name in SAME
    )
    assert in_pairs["sent"] == single["sent"] > 0


@pytest.mark.parametrize("name", TOLD)
def test_a_broken_condition_is_told_once_with_its_cure(results, name):
    (notice,) = results[SIZES.index(2)][name]["notices"]
    assert TOLD[name][2] in notice and '"same_bits": False' in notice


def test_with_batch_norm_only_the_running_statistics_differ(results):
    first, *others = (found["statistics"]["weights"] for found in results)
    for weights in others:
        differing = {name for name in first if not torch.equal(first[name], weights[name])}
        assert differing <= {f"net.norm.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")}


def test_a_script_that_says_so_hears_nothing(results):
    assert results[SIZES.index(2)]["meant"]["notices"] == []


def test_a_resume_with_another_global_batch_is_told(results):
    (notice,) = results[1]["another batch"]["notices"]
    assert "micro-batches a step of 6, and this one has 4" in notice
