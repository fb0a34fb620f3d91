"""Tokens a second and peak memory of ftkit beside TRL + PEFT and torchtune's modules, in one process each.

    python benchmarks/sft_speed.py CHATS.jsonl [--dtype bfloat16] [--steps 2] [--seconds 30] [--rounds 3]

All get the same model, adapters, dtype, tokens and labels, in the same order, on a GPU if there is one.
torchtune takes part if it is installed (torchtune==0.6.1 with torchao==0.15.0) and the model is a Llama.
An option such as `--torchtune` with no settings leaves that tool out.
"""

import argparse
import json
import tempfile
from pathlib import Path

from contest import ON_GPU, parse
from runs import Work, repeat_rows, write_tokenised

CPU = {
    "ftkit": ["train.compile=false", "train.compile=true"],
    "trl": [
        "micro_batch=1",
        "micro_batch=1 attention=eager",
        "micro_batch=2",
        "micro_batch=1 compile=blocks",
        "micro_batch=1 attention=eager compile=blocks",
    ],
    "torchtune": ["micro_batch=1", "micro_batch=1 compile=blocks"],
}
GPU = {
    "ftkit": ["train.compile=false", "train.compile=true", "train.compile=reduce-overhead"],
    "trl": [
        "micro_batch=all",
        "micro_batch=all padding_free=1 attention=varlen",
        "micro_batch=all padding_free=1 attention=varlen liger=1",
        "micro_batch=all padding_free=1 attention=varlen compile=blocks",
        "micro_batch=all padding_free=1 attention=flash_attention_2 liger=1",
        "micro_batch=all padding_free=1 attention=flash_attention_2 compile=blocks",
        "micro_batch=all pad_to=128 compile=reduce-overhead",
    ],
    "torchtune": ["micro_batch=all", "micro_batch=all compile=blocks"],
}
_WHOLE_ROWS, _KEPT_TOKENS = 4, 16


def shorten_first_step(file: Path, batch_size: int) -> None:
    """Cut all but four rows of the first step, which is not timed, down to their last tokens.

    On a CPU a whole step takes a peer minutes, and four rows warm it up and compile its graphs as well.
    """
    lines = file.read_text().splitlines()
    for index in range(_WHOLE_ROWS, batch_size):
        lines[index] = json.dumps({name: values[-_KEPT_TOKENS:] for name, values in json.loads(lines[index]).items()})
    file.write_text("\n".join(lines) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="any file that ftkit reads")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments, contest = parse(parser, CPU, GPU)
    with tempfile.TemporaryDirectory() as scratch:
        write_tokenised(arguments.model, arguments.data, rows := Path(scratch) / "rows.jsonl")
        steps = repeat_rows(rows, arguments.batch_size, contest.timing)
        if not ON_GPU:
            shorten_first_step(rows, arguments.batch_size)
        contest.run(Work(arguments.model, rows, arguments.dtype, arguments.batch_size, steps))


if __name__ == "__main__":
    main()
