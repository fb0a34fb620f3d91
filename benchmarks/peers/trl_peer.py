"""TRL's SFTTrainer with PEFT, without gradient checkpointing."""

from typing import Any

import datasets
import peft
import transformers
import trl
from job import Job


class Timer(transformers.TrainerCallback):
    def __init__(self, job: Job) -> None:
        self.job = job

    def on_log(self, *_: Any, logs: dict, **__: Any) -> None:
        if "loss" in logs:
            self.job.finish_step(float(logs["loss"]))


def main() -> None:
    job = Job()
    settings = job.settings
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job.model, dtype=job.dtype, attn_implementation=settings.get("attention", "sdpa")
    )
    arguments = trl.SFTConfig(
        output_dir=f"{settings['folder']}/trl",
        use_cpu=job.device.type == "cpu",
        bf16=settings["dtype"] == "bfloat16",
        per_device_train_batch_size=job.micro_batch,
        gradient_accumulation_steps=job.batch_size // job.micro_batch,
        gradient_checkpointing=False,
        padding_free="padding_free" in settings,
        pad_to_multiple_of=int(settings["pad_to"]) if "pad_to" in settings else None,
        torch_compile="compile" in settings,
        torch_compile_mode=settings.get("compile"),
        train_sampling_strategy="sequential",
        max_length=None,
        max_steps=job.steps,
        learning_rate=2e-4,
        lr_scheduler_type="constant",
        router_aux_loss_coef=0.0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = peft.LoraConfig(r=job.rank, lora_alpha=2 * job.rank, target_modules="all-linear", task_type="CAUSAL_LM")
    rows = datasets.Dataset.from_list([{name: row[name] for name in ("input_ids", "labels")} for row in job.rows])
    trl.SFTTrainer(model, arguments, train_dataset=rows, peft_config=lora, callbacks=[Timer(job)]).train()


if __name__ == "__main__":
    main()
