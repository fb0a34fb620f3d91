"""TRL's GRPOTrainer with PEFT. `micro_batch` counts answers, and a step's answers are generated in one batch."""

import datasets
import transformers
import trl
from job import Job
from reward import checksum
from trainer import Timer, load, lora_config, training_arguments

SAMPLES = 8


def main() -> None:
    job = Job()
    own = {"learning_rate": 1e-5, "gradient_accumulation_steps": job.batch_size * SAMPLES // job.micro_batch}
    arguments = trl.GRPOConfig(
        num_generations=SAMPLES,
        max_completion_length=job.settings["max_new_tokens"],
        shuffle_dataset=False,
        cache_implementation=job.settings.get("cache"),
        use_transformers_continuous_batching="continuous" in job.settings,
        **training_arguments(job) | own,
    )
    model, lora = load(job, transformers.AutoModelForCausalLM), lora_config(job, task_type="CAUSAL_LM")
    prompts = datasets.Dataset.from_list(job.rows)
    trl.GRPOTrainer(model, checksum, arguments, prompts, peft_config=lora, callbacks=[Timer(job)]).train()


if __name__ == "__main__":
    main()
