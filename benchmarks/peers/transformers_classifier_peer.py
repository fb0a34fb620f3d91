"""transformers' Trainer with PEFT on a sequence classifier. `sorted=1` puts texts of like length into one step."""

import json

import peft
import transformers
from job import Job
from trainer import Timer, load, lora_config, training_arguments


def sorted_by_length(rows: list[dict]) -> list[dict]:
    """Sort each pass over the repeated rows, so that any whole pass still holds the same texts."""
    texts = list(map(json.dumps, rows))
    period = next(size for size in range(1, len(rows) + 1) if texts[size:] == texts[: len(rows) - size])
    one_pass = sorted(rows[:period], key=lambda row: len(row["input_ids"]))
    return [one_pass[index % period] for index in range(len(rows))]


def main() -> None:
    job = Job()
    job.rows = sorted_by_length(job.rows) if "sorted" in job.settings else job.rows
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    outputs = 1 + max(row["label"] for row in job.rows)
    model = load(
        job, transformers.AutoModelForSequenceClassification, num_labels=outputs, pad_token_id=tokenizer.pad_token_id
    )
    blocks = {name for name, module in model.base_model.named_modules() if type(module).__name__ == "Linear"}
    layers = [f"{model.base_model_prefix}.{name}" for name in sorted(blocks)]  # as ftkit, none in the head
    transformers.Trainer(
        peft.get_peft_model(model, lora_config(job, task_type="SEQ_CLS", target_modules=layers)),
        transformers.TrainingArguments(label_names=["labels"], **training_arguments(job)),
        data_collator=transformers.DataCollatorWithPadding(tokenizer),
        train_dataset=job.rows,
        callbacks=[Timer(job)],
    ).train()


if __name__ == "__main__":
    main()
