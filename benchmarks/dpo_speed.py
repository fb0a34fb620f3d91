"""Pairs a second and peak memory of ftkit's DPO beside TRL's, in the first epoch, which includes the reference.

    python benchmarks/dpo_speed.py PAIRS.jsonl [--dtype bfloat16] [--steps 6] [--rounds 3]

The file has `prompt`, `chosen` and `rejected` as lists of messages. Each side tokenises it by itself.
"""

import argparse
from pathlib import Path

from contest import Work, compare, parse

CPU = {
    "ftkit": ["", "train.compile=true train.micro_batch_tokens=2048"],
    "trl_dpo": ["micro_batch=1", "micro_batch=1 attention=eager"],
}
GPU = {
    "ftkit": ["", "train.compile=true", "train.compile=reduce-overhead"],
    "trl_dpo": [
        "micro_batch=all",
        "micro_batch=all attention=flash_attention_2",
        "micro_batch=all pad_to=128 compile=reduce-overhead",
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments, ours, peers = parse(parser, CPU, GPU)
    job = (arguments.model, arguments.data, arguments.dtype, arguments.batch_size, arguments.steps)
    compare(ours, peers, Work(*job, recipe="lora_dpo_distributed", unit="pairs"), arguments.rounds)


if __name__ == "__main__":
    main()
