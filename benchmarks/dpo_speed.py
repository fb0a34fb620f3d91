"""Pairs a second and peak memory of ftkit's DPO beside TRL's, in the first epoch, which includes the reference.

    python benchmarks/dpo_speed.py PAIRS.jsonl [--dtype bfloat16] [--steps 2] [--rounds 3]

The file has `prompt`, `chosen` and `rejected` as lists of messages. Each side tokenises it by itself.
"""

import argparse
from pathlib import Path

from contest import parse
from runs import Work

CPU = {
    "ftkit": ["train.compile=false", "train.compile=true train.micro_batch_tokens=2048"],
    "trl_dpo": ["micro_batch=1", "micro_batch=1 attention=eager", "micro_batch=1 compile=blocks"],
}
GPU = {
    "ftkit": ["train.compile=false", "train.compile=true", "train.compile=reduce-overhead"],
    "trl_dpo": [
        "micro_batch=all",
        "micro_batch=all compile=blocks",
        "micro_batch=all attention=flash_attention_2",
        "micro_batch=all pad_to=128 compile=reduce-overhead",
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    # ftkit remembers the reference's result for a pair, so a pair that came round again would cost it less.
    arguments, contest = parse(parser, CPU, GPU, repeats=False)
    job = (arguments.model, arguments.data, arguments.dtype, arguments.batch_size, arguments.warmup + arguments.steps)
    contest.run(Work(*job, recipe="lora_dpo_distributed", unit="pairs"))


if __name__ == "__main__":
    main()
