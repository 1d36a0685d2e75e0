"""`python -m examples.finetune`, or `torchrun --standalone --nproc-per-node 2 -m examples.finetune`."""

from __future__ import annotations

import functools
import json

import torch
import torch.distributed as dist
import transformers

from examples.finetune.data import cut_into_blocks
from examples.finetune.meter import Meter
from examples.finetune.options import parse
from examples.gpt.options import leave
from zerorng.integrations.transformers import SaveOnSignal, Trainer


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        train, validation = cut_into_blocks(options.data, options.encoding, tokenizer, options.context)
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        leave(f"error: {error}", 2)
    if options.context > (longest := getattr(model.config, "max_position_embeddings", options.context)):
        leave(f"error: --context {options.context} is too long: {options.model} takes {longest} tokens.", 2)
    if options.resume and not any(options.out.glob("checkpoint-*")):
        leave(f"error: {options.out} has no checkpoint to resume from. Make some with --save-every.", 2)

    validation = validation[: options.validation_blocks]
    settings = transformers.TrainingArguments(
        str(options.out),
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        gradient_accumulation_steps=options.accumulate,
        learning_rate=options.lr,
        warmup_steps=options.steps // 10,
        weight_decay=0.01,
        seed=options.seed,
        logging_steps=max(1, options.steps // 10),
        save_strategy="steps" if options.save_every else "no",
        save_steps=options.save_every,
        save_total_limit=1,
        eval_on_start=bool(validation),
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
        report_to=[],
    )
    global_batch = options.batch_size * options.accumulate * settings.world_size
    whole = len(train) // global_batch * global_batch  # Whole steps are the same on any number of ranks.
    train = train[: whole or None]
    meter = Meter()
    chosen = {name: getattr(options, name) for name in ("per_exchange", "state_bits", "overlap_gather", "offload")}
    if options.stock and (options.state_bits != 32 or options.overlap_gather or options.offload):
        leave("error: --state-bits, --overlap-gather and --offload are zerorng's. Leave out --stock.", 2)
    ours = functools.partial(Trainer, zerorng_options=chosen)
    trainer = (transformers.Trainer if options.stock else ours)(
        model, settings, transformers.default_data_collator, train, validation, tokenizer, callbacks=[meter]
    )
    if not options.stock:
        trainer.add_callback(SaveOnSignal())  # After SIGTERM or Ctrl-C, --resume goes on from the same step.

    trainer.train(resume_from_checkpoint=options.resume)
    results = meter.summary() | {"ranks": settings.world_size, "device": settings.device.type}
    results["loss_before"] = meter.first_validation_loss
    results["loss_after"] = trainer.evaluate()["eval_loss"] if validation else None
    trainer.save_model()
    if trainer.is_world_process_zero():
        (options.out / "results.json").write_text(json.dumps(results))
        if validation:
            print(f"Validation loss: {results['loss_before']:.3f} before, {results['loss_after']:.3f} after")
        if results["step_s"] is not None:
            print(f"Median step: {results['step_s']:.2f} s")
        print(f"Peak resident memory of a rank: {results['peak_bytes'] / 2**20:,.0f} MiB\nModel: {options.out}")


if __name__ == "__main__":
    main()
    if dist.is_initialized():
        dist.destroy_process_group()
