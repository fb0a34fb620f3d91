"""TRL's SFTTrainer with PEFT. With `adapter=DIR`, it starts from that adapter and saves the last one."""

import contextlib

import datasets
import peft
import transformers
import trl
from job import Job
from trainer import Timer, load, lora_config, training_arguments
from varlen import varlen_attention
from widening import WidenedMatmuls


def main() -> None:
    job = Job()
    transformers.AttentionInterface.register("varlen", varlen_attention)
    arguments = trl.SFTConfig(
        padding_free="padding_free" in job.settings,
        pad_to_multiple_of=int(job.settings["pad_to"]) if "pad_to" in job.settings else None,
        max_length=None,
        router_aux_loss_coef=0.0,
        **training_arguments(job),
    )
    model, lora = load(job, transformers.AutoModelForCausalLM), lora_config(job, task_type="CAUSAL_LM")
    rows = datasets.Dataset.from_list([{name: row[name] for name in ("input_ids", "labels")} for row in job.rows])
    if first := job.settings.get("adapter"):
        model, lora = peft.PeftModel.from_pretrained(model, first, is_trainable=True), None
    trainer = trl.SFTTrainer(model, arguments, train_dataset=rows, peft_config=lora, callbacks=[Timer(job)])
    with WidenedMatmuls() if "widen" in job.settings else contextlib.nullcontext():
        trainer.train()
    if first:
        trainer.model.save_pretrained(f"{job.settings['folder']}/adapter")


if __name__ == "__main__":
    main()
