"""zerorng's Trainer against Transformers' own, which uses DDP."""

import contextlib
import copy
import itertools
import json
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zerorng
from tests.integrations import support
from tests.integrations.support import refusal

pytest.importorskip("transformers")

scenarios = support.Scenarios()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return scenarios.run(tmp_path_factory.mktemp("transformers"))


def sentences(count=24):
    """Unequal numbers of labels, so a mean over tokens is not one over batches. Token 0 numbers the sample."""
    generator, samples = torch.Generator().manual_seed(0), []
    for number in range(count):
        tokens = torch.cat([torch.tensor([number]), torch.randint(31, (8,), generator=generator)])
        samples.append({"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(9) > 1 + number % 8, -100)})
    return samples


def gpt(dropout=0.0):
    from transformers import GPT2Config, GPT2LMHeadModel

    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"vocab_size": 31, "n_positions": 9, "n_embd": 14, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **drops, bos_token_id=0, eos_token_id=0))
    model.transformer.wpe.requires_grad_(False)
    return model


def build(folder, stock=False, *, dropout=0.0, extras=lambda model: {}, seq2seq=False, recompute=False, **settings):
    """Only the ranks import the trainers, which takes seconds."""
    import transformers
    from accelerate.state import AcceleratorState

    from zerorng.integrations import transformers as ours

    AcceleratorState._reset_state(reset_partial_state=True)
    defaults = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
    defaults |= {"per_device_train_batch_size": 2, "num_train_epochs": 2, "learning_rate": 0.01, "adam_epsilon": 1e-4}
    if recompute:  # Earlier versions have only the second name, and later ones deprecate it.
        has_new_name = hasattr(transformers.TrainingArguments, "activation_checkpointing")
        defaults["activation_checkpointing" if has_new_name else "gradient_checkpointing"] = True
    prefix = "Seq2Seq" if seq2seq else ""
    arguments = getattr(transformers, f"{prefix}TrainingArguments")(folder, **defaults | settings)
    torch.manual_seed(arguments.process_index)  # Unequal weights, which the ranks must make equal.
    model = gpt(dropout)
    given = {"model": model, "train_dataset": sentences(), "eval_dataset": sentences(4)} | extras(model)
    trainer = getattr(transformers if stock else ours, f"{prefix}Trainer")(args=arguments, **given)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def mending_stock_resumes(trainer):
    """On several CPU ranks, the stock Trainer of 5.17 loads its optimizer to "cpu:0", which torch refuses."""
    if type(trainer).__module__.startswith("zerorng."):
        return contextlib.nullcontext()
    load = torch.load
    return mock.patch("torch.load", lambda *args, **kwargs: load(*args, **kwargs | {"map_location": "cpu"}))


@support.with_warnings
def run(trainer, resume=None):
    masks, seen = [], []

    def note_mask(module, inputs, output):
        masks.extend([tuple((output == 0).flatten().tolist())] if module.training else [])

    def note_batch(module, inputs):
        seen.extend(inputs[0][:, 0].tolist() if module.training else [])

    hooks = [trainer.model.transformer.drop.register_forward_hook(note_mask)]
    hooks.append(trainer.model.transformer.wte.register_forward_pre_hook(note_batch))
    with mending_stock_resumes(trainer):
        trainer.train(resume_from_checkpoint=resume and str(resume))
    for hook in hooks:
        hook.remove()
    first = int(resume.name.split("-")[1]) if resume else 0
    logs = [log for log in trainer.state.log_history if "loss" in log and log["step"] > first]
    fields = {"losses": "loss", "norms": "grad_norm", "rates": "learning_rate"}
    return {key: [float(log[field]) for log in logs] for key, field in fields.items()} | {
        "weights": support.weights_of(trainer.model),
        "evaluated": [log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log],
        "masks": masks,
        "seen": seen,
        "is_wrapped": isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel),
        "last_step": getattr(trainer.optimizer.optimizer, "last_step", None),
    }


def own_optimizer(model):
    """It leaves out the embedding, which the Trainer's norm still counts."""
    optimizer = torch.optim.SGD(model.transformer.h.parameters(), lr=0.5, momentum=0.9)
    return {"optimizers": (optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))}


SGD = {"optim": "sgd", "learning_rate": 0.3, "max_grad_norm": 0}
COMPARED = {
    "the defaults": {},
    "sgd over tokens, accumulated unevenly": SGD | {"gradient_accumulation_steps": 4, "warmup_steps": 1},
    "sgd over tokens, five a step": SGD | {"gradient_accumulation_steps": 5},
    "sgd over means, three a step": SGD | {"gradient_accumulation_steps": 3, "extras": lambda model: by_means(model)},
    "sgd over each rank's tokens": SGD | {"average_tokens_across_devices": False},
    "decay, a cosine and recomputation": {
        "weight_decay": 0.1,
        "lr_scheduler_type": "cosine",
        "recompute": True,
        "optim": "adamw_torch",
    },
    "adafactor": {"optim": "adafactor", "extras": lambda model: freeze_attention_bias(model)},
    "bf16": SGD | {"bf16": True, "max_steps": 2},
    "the script's optimizer": {"extras": own_optimizer, "max_grad_norm": 0.3},
    "Seq2SeqTrainer": SGD | {"seq2seq": True},
    "the best model at the end": {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True},
}


def by_means(model):
    model.accepts_loss_kwargs = False
    return {}


def freeze_attention_bias(model):
    """The keys' bias has a gradient of zero, whose rounding errors Adafactor would scale up to whole steps."""
    model.transformer.h[0].attn.c_attn.bias.requires_grad_(False)
    return {}


@scenarios.on_two_ranks
def compared(folder):
    return {
        name: [run(build(folder / f"{number}-{stock}", stock, **way)) for stock in (False, True)]
        for number, (name, way) in enumerate(COMPARED.items())
    }


@pytest.mark.parametrize("name", COMPARED)
def test_it_trains_as_ddp_does(results, name):
    (ours, stock), (other, _) = (by_name[name] for by_name in results["compared"])
    assert stock["is_wrapped"] and not ours["is_wrapped"]
    assert ours["last_step"].gradient_bytes_sent > 0
    assert ours["seen"] == stock["seen"]
    assert set(ours["warnings"]) <= set(stock["warnings"])
    assert ours["evaluated"] == pytest.approx(stock["evaluated"], rel=1e-5)
    support.assert_same_run(ours, stock)
    support.assert_equal_weights(ours, other)


def test_the_settings_under_test_take_effect(results):
    runs = {name: ours for name, (ours, _) in results["compared"][0].items()}
    assert max(runs["the defaults"]["norms"]) > 1 and max(runs["the script's optimizer"]["norms"]) > 0.3
    assert runs["bf16"]["losses"][0] != runs["the defaults"]["losses"][0]
    assert runs["sgd over each rank's tokens"]["losses"][0] != runs["the defaults"]["losses"][0]
    assert len(runs["the best model at the end"]["evaluated"]) == 2


RESUMED = {"dropout": 0.3, "gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2}


@scenarios.on_two_ranks
def resumed(folder):
    trainer = build(folder / "unbroken", **RESUMED, save_strategy="steps", save_steps=1)
    runs = {"unbroken": run(trainer)}
    run(build(folder / "stock", True, save_strategy="epoch"))
    dist.barrier()
    runs["the same trainer"] = run(trainer, folder / "unbroken/checkpoint-4")
    dist.barrier()
    for name, step in {"in mid-epoch": 2, "between epochs": 3}.items():
        runs[name] = run(build(folder / "again", **RESUMED), folder / f"unbroken/checkpoint-{step}")
    runs["crossed"] = [run(build(folder / "again", stock), folder / "stock/checkpoint-6") for stock in (False, True)]
    return runs


@pytest.mark.parametrize("name", ["in mid-epoch", "between epochs", "the same trainer"])
def test_a_resume_matches_with_dropout_on(results, name):
    for runs in results["resumed"]:
        support.assert_continues(runs[name], runs["unbroken"])


@scenarios.on_two_ranks
def signalled(folder):
    from zerorng.integrations.transformers import SaveOnSignal

    trainer, handler = build(folder / "signalled", **RESUMED), signal.getsignal(signal.SIGTERM)
    trainer.add_callback(SaveOnSignal())
    support.signal_in_forward(trainer.model, rank=1, number=3)
    with pytest.raises(SystemExit) as stop:
        trainer.train()
    assert signal.getsignal(signal.SIGTERM) == handler
    (saved,) = (folder / "signalled").iterdir()
    return stop.value.code, saved.name, run(build(folder / "again", **RESUMED), saved)


def test_a_signal_to_one_rank_saves_a_run_that_goes_on_as_the_unbroken_one(results):
    for (status, name, again), runs in zip(results["signalled"], results["resumed"], strict=True):
        assert (status, name) == (143, "checkpoint-2")
        support.assert_continues(again, runs["unbroken"])


def test_it_resumes_from_a_stock_checkpoint(results):
    support.assert_same_run(*results["resumed"][0]["crossed"])


def test_replicas_get_distinct_dropout(results):
    support.assert_distinct_masks([runs["unbroken"] for runs in results["resumed"]])


@scenarios.on_two_ranks
def grouped(folder):
    way = {"train_sampling_strategy": "group_by_length", "dropout": 0.3}
    unbroken = run(build(folder / "grouped", **way, save_strategy="steps", save_steps=8))
    dist.barrier()
    return unbroken | {"again": run(build(folder / "again", **way), folder / "grouped/checkpoint-8")}


def test_grouping_by_length_covers_each_epoch_and_resumes(results):
    support.assert_epochs_cover(results["grouped"], 24)
    for unbroken in results["grouped"]:
        support.assert_continues(unbroken["again"], unbroken)


@scenarios.on_two_ranks
def restarted(folder):
    def extras(model):
        return {"model": None, "model_init": lambda: gpt(0.3), "zerorng_options": {"max_chunk_bytes": 256}}

    trainer = build(folder / "again", extras=extras, max_steps=3)
    return [run(trainer), run(trainer)]


def test_model_init_repeats_a_run_and_options_reach_the_optimizer(results):
    first, second = results["restarted"][0]
    assert first["losses"] == second["losses"]
    assert 0 < first["last_step"].largest_chunk_bytes <= 256


@scenarios.on_two_ranks
def between(folder):
    build(folder / "again", dropout=0.3, max_steps=2).train()
    return support.split_and_draws()


def test_splits_and_models_made_between_two_trainers_are_equal_on_all_ranks(results):
    first, second = results["between"]
    assert first == second


def loss_of(model, number=0):
    return model(**{name: value[None] for name, value in sentences()[number].items()}).loss


def go_on_after_train(folder, stock, **way):
    """What scripts do with a trainer that has finished."""
    trainer = build(folder, stock, max_steps=2, **way)
    run(trainer)
    model, optimizer, found = trainer.model, trainer.optimizer, {}
    if dist.get_rank() == 1 and not stock:
        # Accelerate leaves its autocast around `forward`, with or without zerorng, and a pickle loses that.
        support.assert_plain(model, torch.autocast("cpu", enabled=trainer.args.bf16)(loss_of))
    if dist.get_rank() == 0:
        found["state"] = copy.deepcopy(optimizer.state_dict()["state"])
    found["evaluated"] = trainer.evaluate()["eval_loss"]
    trainer.save_model(folder)
    dist.barrier()
    found["saved"] = support.weights_of(type(model).from_pretrained(folder))
    found["again"] = run(trainer)["weights"]

    optimizer.param_groups[0]["lr"] = optimizer.param_groups[1]["lr"] = 0.01
    trainer.accelerator.backward(loss_of(trainer.model_wrapped, dist.get_rank()))
    found["norm"] = trainer.accelerator.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    return found | {"by hand": support.weights_of(model)}


AFTERWARDS = {
    "adamw": {},
    "the script's optimizer": {"extras": lambda model: two_groups_without_embedding(model)},
    "bf16": SGD | {"bf16": True, "learning_rate": 0.0},  # In 16 bits, runs that learn part ways.
}


def two_groups_without_embedding(model):
    groups = [{"params": part.parameters()} for part in (model.transformer.h, model.transformer.ln_f)]
    return {"optimizers": (torch.optim.SGD(groups, lr=0.1, momentum=0.9), None)}


@scenarios.on_two_ranks
def afterwards(folder):
    return {
        name: [go_on_after_train(folder / f"after-{number}-{stock}", stock, **way) for stock in (False, True)]
        for number, (name, way) in enumerate(AFTERWARDS.items())
    }


@pytest.mark.parametrize("name", AFTERWARDS)
def test_after_train_the_model_is_plain_and_the_trainer_goes_on_as_the_stock_one(results, name):
    for runs in results["afterwards"]:
        torch.testing.assert_close(*runs[name], rtol=1e-5, atol=1e-6)


@scenarios.on_two_ranks
def taken_back(folder):
    def finished():
        trainer = build(folder / "again", **SGD, max_steps=1, lr_scheduler_type="constant")
        trainer.train()
        return trainer

    @support.with_warnings
    def step_by_hand(prepare):
        trainer = finished()
        plain = copy.deepcopy(trainer.model)
        ((loss_of(plain, 0) + loss_of(plain, 1)) / 2).backward()
        torch.optim.SGD(plain.parameters(), lr=SGD["learning_rate"]).step()
        prepare(trainer.optimizer)
        loss_of(trainer.model, dist.get_rank()).backward()
        trainer.optimizer.step()
        torch.testing.assert_close(support.weights_of(trainer.model), support.weights_of(plain))
        return {}

    @support.with_warnings
    def stock_optimizer(name, prepare=lambda optimizer, model: None):
        model = getattr(finished(), name)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        prepare(optimizer, model=model)
        for _ in range(2):
            loss_of(model, dist.get_rank()).backward()
            optimizer.step()
        return {"weights": support.weights_of(model)}

    found = {"late": step_by_hand(lambda _: None), "early": step_by_hand(zerorng.shard)}
    found["stock"] = [stock_optimizer(*way) for way in (["model_wrapped"], ["model"], ["model_wrapped", zerorng.shard])]
    first = finished()
    second = build(folder / "again", **SGD, max_steps=1, extras=lambda _: {"model": first.model})
    second.train()
    with torch.no_grad():
        for param in first.model.parameters():
            param.add_(dist.get_rank())
    found["in turns"] = run(first)
    first.model.double()
    found["converted"] = refusal(first.train)
    first.optimizer.optimizer.close()
    support.assert_plain(first.model, loss_of)

    failing = build(folder / "again", **SGD, max_steps=2)
    hook = failing.model.transformer.wte.weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        failing.train()
    hook.remove()
    support.assert_plain(failing.model, loss_of)
    return found | {"retried": run(failing), "unfailed": run(build(folder / "again", **SGD, max_steps=2))}


def test_a_step_by_hand_after_train_is_averaged_and_says_if_that_came_late(results):
    found = results["taken_back"][0]
    assert sum("are averaged only now" in warning for warning in found["late"]["warnings"]) == 1
    assert not any("averaged" in warning for warning in found["early"]["warnings"])


def test_a_stock_optimizer_on_model_wrapped_is_told_that_nothing_averages(results):
    first, second = (found["stock"] for found in results["taken_back"])
    assert [sum("no DDP wrapper" in warning for warning in each["warnings"]) for each in first] == [1, 0, 0]
    support.assert_equal_weights(first[2], second[2])


def test_two_trainers_take_turns_with_a_model_that_ranks_changed_in_between(results):
    first, second = (found["in turns"] for found in results["taken_back"])
    support.assert_equal_weights(first, second)
    assert not any("differs between replicas" in warning for warning in first["warnings"])


def test_an_optimizer_does_not_take_back_a_model_that_was_converted(results):
    for found in results["taken_back"]:
        assert found["converted"].startswith("RuntimeError") and "float64" in found["converted"]


def test_a_train_that_failed_in_backward_leaves_a_plain_model_and_can_be_repeated(results):
    for found in results["taken_back"]:
        support.assert_equal_weights(found["retried"], found["unfailed"])


class Failing(torch.optim.SGD):
    has_room = True

    def step(self, closure=None):
        if not Failing.has_room:
            raise torch.OutOfMemoryError("There is no room for the state.")
        return super().step(closure)


@scenarios.on_two_ranks
def failed_step(folder):
    def extras(model):
        return {"optimizer_cls_and_kwargs": (Failing, {"lr": 0.1})}

    trainer = build(folder / "again", extras=extras, max_steps=2)
    trainer.model.register_forward_pre_hook(lambda *_: setattr(Failing, "has_room", False))
    error = refusal(trainer.train)
    hooks = [hook for param in trainer.model.parameters() for hook in param._post_accumulate_grad_hooks or ()]
    return error, hooks, [run(build(folder / "again", stock, **SGD, max_steps=2)) for stock in (False, True)]


def test_after_a_step_has_failed_the_model_has_no_hooks_and_a_new_trainer_trains(results):
    for error, hooks, runs in results["failed_step"]:
        assert "no room for the state" in error and hooks == []
        support.assert_same_run(*runs)


class Regression(support.Net):
    def forward(self, inputs, labels):
        return {"loss": (self.head(self.norm(self.body(self.frozen(inputs)))) - labels).square().mean()}


@scenarios.on_two_ranks
def buffered(folder):
    samples = [{"inputs": inputs, "labels": labels} for inputs, labels, _ in support.regression_data(32)]
    way = SGD | {"per_device_train_batch_size": 8}  # BatchNorm over two samples would magnify rounding errors.

    def weights(evaluate_first=False, **settings):
        trainer = build(folder, extras=lambda _: {"model": Regression(), "train_dataset": samples}, **way, **settings)
        if evaluate_first:
            trainer.evaluate(samples)
        trainer.train()
        trainer.train()
        return {"weights": support.weights_of(trainer.model)}

    compiled = weights(evaluate_first=True, torch_compile_backend="eager")
    return {"stock": weights(stock=True), "compiled": compiled, "apart": weights(ddp_broadcast_buffers=False)}


def test_buffers_and_frozen_layers_follow_rank_0_in_a_model_that_evaluation_compiled(results):
    first, second = results["buffered"]
    torch.testing.assert_close(first["compiled"], first["stock"])
    support.assert_equal_weights(first["compiled"], second["compiled"])
    assert not torch.equal(*(runs["apart"]["weights"]["norm.running_mean"] for runs in (first, second)))


@scenarios.on_two_ranks
def refused(folder):
    def with_options(**options):
        return refusal(build, folder, extras=lambda model: {"zerorng_options": options})

    def layerwise(model):
        from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

        return {"optimizers": (LayerWiseDummyOptimizer({}), None)}

    def with_setting(name, value):
        trainer = build(folder)
        setattr(trainer.args, name, value)  # Without DeepSpeed or a GPU, TrainingArguments would refuse first.
        return refusal(type(trainer), trainer.model, trainer.args)

    return {
        "Leave deepspeed= out": with_setting("deepspeed", "zero2.json"),
        "Leave fsdp= out": with_setting("fsdp", True),
        "averaged. Use optim='sgd'": refusal(build(folder, optim="lomo").train),
        "averaged. Use optim='galore_adamw'": refusal(build(folder, optim="galore_adamw_layerwise").train),
        "LayerWiseDummyOptimizer updates the weights during backward": refusal(build(folder, extras=layerwise).train),
        "own max_grad_norm. Move it": with_options(max_grad_norm=1.0),
        "unknown key 'lr'": with_options(lr=1.0),
        "can't take a process_group": with_options(process_group=None),
    }


def test_what_cannot_work_is_refused_with_the_cure(results):
    for wanted, message in itertools.chain(*(found.items() for found in results["refused"])):
        assert wanted in message


@scenarios.on_two_ranks
def example(folder):
    import tokenizers
    import transformers

    from examples.finetune.__main__ import main

    if dist.get_rank() == 0:
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(31)}, "w0"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "tiny")
        gpt().save_pretrained(folder / "tiny")
        (folder / "text.txt").write_text(" ".join(f"w{i % 7}" for i in range(700)), "utf-16")
    dist.barrier()
    common = f"--model {folder}/tiny --data {folder}/text.txt --context 8 --steps 8 --lr 0.01 --save-every 5".split()
    found = {}
    for name, flags in {"stock": ["--stock"], "ours": [], "ours, resumed": ["--resume"]}.items():
        out = folder / f"example-{name.split(',')[0]}"
        main([*common, "--out", str(out), *flags])
        dist.barrier()
        found[name] = json.loads((out / "results.json").read_text())
        dist.barrier()
    return found


def test_the_example_learns_a_text_as_the_stock_trainer_does(results):
    stock, ours, resumed = results["example"][0].values()
    assert ours["loss_after"] == pytest.approx(stock["loss_after"], rel=1e-4)
    assert ours["loss_after"] < 0.8 * ours["loss_before"]
    assert resumed["loss_after"] == ours["loss_after"]
    assert ours["ranks"] == 2 and ours["step_s"] > 0 and ours["peak_bytes"] > 2**26


@scenarios.on_one_process
def alone(folder):
    checkpoint, way = folder / "unbroken/checkpoint-3", {"gradient_accumulation_steps": 4}
    return {
        "compared": [run(build(folder / "alone", stock, **way)) for stock in (False, True)],
        "crossed": [run(build(folder / "alone", stock, **way), checkpoint) for stock in (False, True)],
    }


def test_one_process_trains_as_without_zerorng(results):
    support.assert_same_run(*results["alone"]["compared"])


def test_a_checkpoint_of_two_ranks_resumes_on_one_with_or_without_zerorng(results):
    support.assert_same_run(*results["alone"]["crossed"])
