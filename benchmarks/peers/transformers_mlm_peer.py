"""transformers' Trainer with PEFT on ModernBERT. `sparse=1` runs its head on the labelled positions only."""

import peft
import transformers
from job import Job
from trainer import Timer, load, lora_config, training_arguments


def main() -> None:
    job = Job()
    model = load(job, transformers.AutoModelForMaskedLM, sparse_prediction="sparse" in job.settings)
    transformers.Trainer(
        peft.get_peft_model(model, lora_config(job, target_modules=["Wqkv", "Wo", "Wi"])),
        transformers.TrainingArguments(label_names=["labels"], **training_arguments(job)),
        data_collator=transformers.DataCollatorForTokenClassification(
            transformers.AutoTokenizer.from_pretrained(job.model)
        ),
        train_dataset=job.rows,
        callbacks=[Timer(job)],
    ).train()


if __name__ == "__main__":
    main()
