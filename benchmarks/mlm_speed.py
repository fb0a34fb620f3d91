"""Tokens a second and peak memory of ftkit's masked LM beside transformers' Trainer, on ModernBERT.

    python benchmarks/mlm_speed.py [--dtype bfloat16] [--steps 2] [--seconds 30] [--rounds 3]

Both get the same rows: random tokens, 15% of them masked, with lengths spread evenly on a log scale.
"""

import argparse
import json
import math
import random
import tempfile
from pathlib import Path

from contest import parse
from runs import Work, repeat_rows

CPU = {
    "ftkit": ["train.compile=false", "train.compile=true", "train.compile=true train.micro_batch_tokens=2048"],
    "transformers_mlm": [
        "micro_batch=1 sparse=1",
        "micro_batch=1 sparse=1 attention=eager",
        "micro_batch=4 sparse=1",
        "micro_batch=1 sparse=1 compile=blocks",
        "micro_batch=1 sparse=1 attention=eager compile=blocks",
    ],
}
GPU = {
    "ftkit": ["train.compile=false", "train.compile=true", "train.compile=reduce-overhead"],
    "transformers_mlm": [
        "micro_batch=all sparse=1",
        "micro_batch=all sparse=1 compile=blocks",
        "micro_batch=all sparse=1 attention=flash_attention_2",
    ],
}
_START, _END, _MASK, _WORDS = 50281, 50282, 50284, range(1000, 50000)  # in ModernBERT's vocabulary


def masked_row(numbers: random.Random, shortest: int, longest: int) -> dict[str, list[int]]:
    length = round(math.exp(numbers.uniform(math.log(shortest), math.log(longest))))
    ids, labels = [_START, *numbers.choices(_WORDS, k=length - 2), _END], [-100] * length
    for place in numbers.sample(range(1, length - 1), max(1, round(0.15 * length))):
        ids[place], labels[place] = _MASK, ids[place]
    return {"input_ids": ids, "labels": labels}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="answerdotai/ModernBERT-base")
    parser.add_argument("--lengths", type=int, nargs=2, default=(16, 512), metavar=("SHORTEST", "LONGEST"))
    arguments, contest = parse(parser, CPU, GPU)
    numbers, count = random.Random(0), arguments.batch_size * arguments.steps
    with tempfile.TemporaryDirectory() as scratch:
        rows = Path(scratch) / "rows.jsonl"
        rows.write_text("".join(json.dumps(masked_row(numbers, *arguments.lengths)) + "\n" for _ in range(count)))
        steps = repeat_rows(rows, arguments.batch_size, contest.timing)
        job = (arguments.model, rows, arguments.dtype, arguments.batch_size, steps)
        contest.run(Work(*job, recipe="lora_mlm_distributed"))


if __name__ == "__main__":
    main()
