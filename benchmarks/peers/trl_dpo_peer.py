"""TRL's DPOTrainer with PEFT. As in ftkit, each step includes the reference's pass over its pairs."""

import datasets
import transformers
import trl
from job import Job
from trainer import Timer, load, lora_config, training_arguments


def main() -> None:
    job = Job()
    arguments = trl.DPOConfig(
        pad_to_multiple_of=int(job.settings["pad_to"]) if "pad_to" in job.settings else None,
        max_length=None,
        router_aux_loss_coef=0.0,
        **training_arguments(job) | {"learning_rate": 5e-6},
    )
    model, lora = load(job, transformers.AutoModelForCausalLM), lora_config(job, task_type="CAUSAL_LM")
    pairs = datasets.Dataset.from_list(job.rows)
    trl.DPOTrainer(model, args=arguments, train_dataset=pairs, peft_config=lora, callbacks=[Timer(job)]).train()


if __name__ == "__main__":
    main()
