"""TRL's trainers and PEFT's adapters and other packages' optimizers in zerorng's Trainer, against their DDP runs."""

import importlib.util

import pytest
import torch
import torch.distributed as dist

from tests.integrations import support, test_optims
from tests.integrations.test_transformers import go_on_after_train, mending_stock_resumes

if not all(map(importlib.util.find_spec, ("trl", "peft", "bitsandbytes", "schedulefree"))):
    pytest.skip("it needs packages of the dev extra", allow_module_level=True)

scenarios = support.Scenarios()
WORDS = ["<eos>", *(f"w{number}" for number in range(30))]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return scenarios.run(tmp_path_factory.mktemp("finetuning"))


def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>", pad_token="<eos>")


def llama(width=20, inner_width=27):
    import transformers

    sizes = {"vocab_size": len(WORDS), "hidden_size": width, "intermediate_size": inner_width, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "bos_token_id": None, "eos_token_id": 0, "pad_token_id": 0}
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, initializer_range=0.2))


def quantised(folder):
    """A base model in 4 bits, as for QLoRA."""
    import transformers

    if dist.get_rank() == 0 and not folder.exists():
        llama(64, 128).save_pretrained(folder)
    dist.barrier()
    torch.manual_seed(0)  # An older TRL does not seed the adapter's weights.
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return transformers.LlamaForCausalLM.from_pretrained(folder, quantization_config=config, device_map={"": "cpu"})


def texts(*columns):
    """Of unequal lengths, so a mean over tokens is not one over batches."""
    import datasets

    generator = torch.Generator().manual_seed(0)

    def text(length):
        return "".join(f" {WORDS[n]}" for n in torch.randint(1, len(WORDS), (length,), generator=generator))

    return datasets.Dataset.from_list([{name: text(2 + row % 5) for name in columns} for row in range(16)])


def lora(**settings):
    import peft

    return peft.LoraConfig(r=3, target_modules="all-linear", task_type="CAUSAL_LM", **settings)


def adalora():
    import peft

    schedule = {"init_r": 4, "target_r": 2, "tinit": 1, "tfinal": 1, "deltaT": 1, "total_step": 4}
    return peft.AdaLoraConfig(target_modules=["v_proj", "up_proj", "down_proj"], task_type="CAUSAL_LM", **schedule)


def allocating():
    """AdaLoRA's own step, which ranks singular values by `p * p.grad`, and zeroes the weakest."""
    import transformers

    class Allocate(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **kwargs):
            model.base_model.update_and_allocate(state.global_step)

    return Allocate()


def build(folder, stock, method="SFT", adapter=None, in_4_bits=False, **settings):
    import datasets
    import huggingface_hub
    import transformers
    import trl
    from accelerate.state import AcceleratorState

    from zerorng.integrations.transformers import Trainer

    assert huggingface_hub.constants.HF_HUB_OFFLINE
    datasets.disable_progress_bars()
    AcceleratorState._reset_state(reset_partial_state=True)
    defaults = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    defaults |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    defaults |= {"logging_steps": 1, "optim": "sgd", "learning_rate": 0.1, "adam_epsilon": 1e-4}
    given = {"args": getattr(trl, f"{method}Config")(folder, **defaults | settings), "processing_class": tokenizer()}
    data = texts("prompt", "completion") if method == "SFT" else texts("prompt", "chosen", "rejected")
    given |= {"train_dataset": data, "eval_dataset": data.select(range(4)), "peft_config": adapter and adapter()}
    given |= {"ref_model": llama()} if method == "DPO" and adapter is None else {}
    kind = getattr(trl, f"{method}Trainer")
    model = quantised(folder / "base") if in_4_bits else llama()
    trainer = (kind if stock else type("Mine", (Trainer, kind), {}))(model, **given)
    trainer.remove_callback(transformers.PrinterCallback)
    if adapter is adalora:
        trainer.add_callback(allocating())
    return trainer


@support.with_warnings
def run(trainer, resume=None):
    with mending_stock_resumes(trainer):
        trainer.train(resume_from_checkpoint=resume and str(resume))
    first = int(resume.name.split("-")[1]) if resume else 0
    logs = [log for log in trainer.state.log_history if "loss" in log and log["step"] > first]
    fields = {"losses": "loss", "norms": "grad_norm", "rates": "learning_rate"}
    return {key: [float(log[field]) for log in logs] for key, field in fields.items()} | {
        "weights": support.weights_of(trainer.model),
        "evaluated": trainer.evaluate()["eval_loss"],
        "state": support.state_numel(trainer.optimizer),
        "is_wrapped": isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel),
    }


ADAMW = {"optim": "adamw_torch", "learning_rate": 0.01}
COMPARED = {
    "SFT": {},
    "SFT with LoRA": ADAMW | {"adapter": lora},
    "SFT with QLoRA": ADAMW | {"adapter": lora, "in_4_bits": True, "optim": "paged_adamw_8bit"},
    "SFT with AdaLoRA": ADAMW | {"adapter": adalora},
    "DPO": {"method": "DPO"},
    "DPO with LoRA": ADAMW | {"method": "DPO", "adapter": lora},
}
if test_optims.NAMES:  # `make sweep-trainer`
    COMPARED |= {
        "DoRA and a trained embedding": {"adapter": lambda: lora(use_dora=True, modules_to_save=["embed_tokens"])},
        "DPO whose reference follows": {"method": "DPO", "sync_ref_model": True, "ref_model_sync_steps": 2},
    }


@scenarios.on_two_ranks
def compared(folder):
    return {name: [run(build(folder, stock, **way)) for stock in (False, True)] for name, way in COMPARED.items()}


@pytest.mark.parametrize("name", COMPARED)
def test_it_trains_as_ddp_does(results, name):
    (ours, stock), (other, _) = (by_name[name] for by_name in results["compared"])
    assert stock["is_wrapped"] and not ours["is_wrapped"]
    assert ours["state"] + other["state"] == stock["state"]
    assert set(ours["warnings"]) <= set(stock["warnings"])
    assert min(stock["norms"]) > 0 and ours["evaluated"] == pytest.approx(stock["evaluated"], rel=1e-5)
    support.assert_same_run(ours, stock)
    support.assert_equal_weights(ours, other)


def test_adalora_has_spent_its_budget(results):
    weights = results["compared"][0]["SFT with AdaLoRA"][0]["weights"]
    assert sum(value.count_nonzero() for name, value in weights.items() if "lora_E" in name) == 3 * 2


RESUMED = {
    "SFT": ADAMW | {"adapter": lambda: lora(lora_dropout=0.3)},
    "DPO": ADAMW | {"method": "DPO"},
}


@scenarios.on_two_ranks
def resumed(folder):
    runs = {}
    for name, way in RESUMED.items():
        unbroken = run(build(folder / name, False, **way, save_strategy="steps", save_steps=3))
        dist.barrier()
        runs[name] = run(build(folder, False, **way), folder / name / "checkpoint-3"), unbroken
    return runs


@pytest.mark.parametrize("name", RESUMED)
def test_it_resumes_bit_for_bit(results, name):
    for runs in results["resumed"]:
        support.assert_continues(*runs[name])


@scenarios.on_two_ranks
def merged(folder):
    trainer, tokens = build(folder, False, adapter=lora), torch.arange(1, 9)[None]
    trainer.train()
    if dist.get_rank() == 0:
        with torch.no_grad():
            before = trainer.model.eval()(input_ids=tokens).logits
        model = trainer.model.merge_and_unload().requires_grad_()
        model(input_ids=tokens, labels=tokens).loss.backward()
        return before, model(input_ids=tokens).logits.detach(), {type(param.grad) for param in model.parameters()}


def test_after_train_one_rank_merges_the_adapter_and_goes_on_alone(results):
    before, after, kinds = results["merged"][0]
    torch.testing.assert_close(after, before)
    assert kinds == {torch.Tensor}


OPTIMS = ["adamw_8bit", "schedule_free_adamw"]


@scenarios.on_two_ranks
def optims(folder):
    return {name: test_optims.play(folder / name, name) for name in OPTIMS}


@pytest.mark.parametrize("name", OPTIMS)
def test_an_optim_of_another_package_trains_and_resumes_as_under_ddp(results, name):
    assert test_optims.assert_alike(*(runs[name] for runs in results["optims"])) is None


@scenarios.on_two_ranks
def afterwards(folder):
    way = {"optim": "schedule_free_adamw"}
    return [go_on_after_train(folder / f"after-{stock}", stock, **way) for stock in (False, True)]


def test_an_optimizer_that_swaps_the_weights_evaluates_and_trains_again_after_train(results):
    for runs in results["afterwards"]:
        torch.testing.assert_close(*runs, rtol=1e-5, atol=1e-6)
