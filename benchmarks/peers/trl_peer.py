"""TRL's SFTTrainer with PEFT."""

import datasets
import transformers
import trl
from job import Job
from trainer import Timer, load, lora_config, training_arguments


def main() -> None:
    job = Job()
    arguments = trl.SFTConfig(
        padding_free="padding_free" in job.settings,
        pad_to_multiple_of=int(job.settings["pad_to"]) if "pad_to" in job.settings else None,
        max_length=None,
        router_aux_loss_coef=0.0,
        **training_arguments(job),
    )
    model, lora = load(job, transformers.AutoModelForCausalLM), lora_config(job, task_type="CAUSAL_LM")
    rows = datasets.Dataset.from_list([{name: row[name] for name in ("input_ids", "labels")} for row in job.rows])
    trl.SFTTrainer(model, arguments, train_dataset=rows, peft_config=lora, callbacks=[Timer(job)]).train()


if __name__ == "__main__":
    main()
