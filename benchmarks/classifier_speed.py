"""Texts a second and peak memory of ftkit's classifier beside transformers' Trainer with PEFT.

    python benchmarks/classifier_speed.py [--data FILE] [--dtype bfloat16] [--steps 8] [--seconds 30] [--rounds 3]

Both get the same token ids and labels, in the same order. Without --data they are random, with the lengths and the 77
labels of BANKING77. The peer pads each batch to its longest text only. With `sorted=1` its texts are also sorted by
length first, which leaves it next to no padding, and which is the most that grouping by length could gain.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from contest import parse
from runs import Work, repeat_rows

RECIPE = "lora_classifier_distributed"
CPU = {
    "ftkit": ["train.compile=false", "train.compile=true"],
    "transformers_classifier": [
        "micro_batch=all",
        "micro_batch=all sorted=1",
        "micro_batch=all sorted=1 attention=eager",
        "micro_batch=all sorted=1 compile=blocks",
    ],
}
GPU = {
    "ftkit": ["train.compile=false", "train.compile=true", "train.compile=reduce-overhead"],
    "transformers_classifier": [
        "micro_batch=all sorted=1",
        "micro_batch=all sorted=1 compile=blocks",
        "micro_batch=all sorted=1 attention=flash_attention_2",
    ],
}
_START, _END, _WORDS, _LABELS = 50281, 50282, range(1000, 50000), 77  # in ModernBERT's vocabulary


def random_row(numbers: random.Random) -> dict:
    words = numbers.choices(_WORDS, k=max(1, round(numbers.lognormvariate(2.45, 0.5))))
    return {"input_ids": [_START, *words, _END], "label": numbers.randrange(_LABELS)}


def tokenised_rows(model: str, data: str) -> list[dict]:
    """A file's texts as token ids, each with the number of its label."""
    keys = (f"recipe={RECIPE}", f"model.path={model}", f"dataset.path={data}")
    printed = subprocess.check_output([sys.executable, "-m", "ftkit.cli.main", "data", *keys, "--json"], text=True)
    rows = list(map(json.loads, printed.splitlines()))
    numbers = {name: number for number, name in enumerate(sorted({row["label"] for row in rows}))}
    return [{"input_ids": row["input_ids"], "label": numbers[row["label"]]} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="answerdotai/ModernBERT-base")
    parser.add_argument("--data", help="a file of texts with one label each")
    arguments, contest = parse(parser, CPU, GPU, steps=8, warmup=8)
    numbers, count = random.Random(0), arguments.batch_size * arguments.steps
    if arguments.data:
        rows = numbers.sample(every := tokenised_rows(arguments.model, arguments.data), min(count, len(every)))
    else:
        rows = [random_row(numbers) for _ in range(count)]
    used = sorted({row["label"] for row in rows})  # so that both build a head of the same size
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "rows.jsonl"
        file.write_text("".join(json.dumps(row | {"label": used.index(row["label"])}) + "\n" for row in rows))
        steps = repeat_rows(file, arguments.batch_size, contest.timing)
        contest.run(
            Work(arguments.model, file, arguments.dtype, arguments.batch_size, steps, recipe=RECIPE, unit="texts")
        )


if __name__ == "__main__":
    main()
