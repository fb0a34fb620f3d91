"""Tokens a second and peak memory of ftkit beside TRL + PEFT and torchtune's modules, in one process each.

    python benchmarks/sft_speed.py CHATS.jsonl [--dtype bfloat16] [--steps 6] [--rounds 3]

All get the same model, adapters, dtype, tokens and labels, in the same order, on a GPU if there is one.
torchtune takes part if it is installed (torchtune==0.6.1 with torchao==0.15.0) and the model is a Llama.
"""

import argparse
import tempfile
from pathlib import Path

from contest import Work, compare, parse, write_tokenised

CPU = {
    "ftkit": ["", "train.compile=true"],
    "trl": ["micro_batch=1", "micro_batch=1 attention=eager", "micro_batch=2", "micro_batch=1 compile=default"],
    "torchtune": ["micro_batch=1"],
}
GPU = {
    "ftkit": ["", "train.compile=true", "train.compile=reduce-overhead"],
    "trl": [
        "micro_batch=all",
        "micro_batch=all attention=flash_attention_2 padding_free=1",
        "micro_batch=all attention=flash_attention_2 padding_free=1 compile=default",
        "micro_batch=all pad_to=128 compile=reduce-overhead",
    ],
    "torchtune": ["micro_batch=all"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="any file that ftkit reads")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments, ours, peers = parse(parser, CPU, GPU)
    with tempfile.TemporaryDirectory() as scratch:
        write_tokenised(arguments.model, arguments.data, rows := Path(scratch) / "rows.jsonl")
        work = Work(arguments.model, rows, arguments.dtype, arguments.batch_size, arguments.steps)
        compare(ours, peers, work, arguments.rounds)


if __name__ == "__main__":
    main()
