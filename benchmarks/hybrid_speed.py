"""ftkit beside TRL + PEFT on a random model of Qwen3.5's shape with about 100M parameters.

    python benchmarks/hybrid_speed.py CHATS.jsonl

Three of every four layers are gated delta nets. The tokenizer is SmolLM2's. TRL never packs here, since without
flash-linear-attention transformers carries the recurrent state from one packed example into the next.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers
from contest import ON_GPU, parse
from runs import Work, repeat_rows, write_tokenised
from sft_speed import shorten_first_step

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
FTKIT = ["train.compile=false", "train.compile=true"]
CPU = {
    "ftkit": FTKIT,
    "trl": ["micro_batch=1", "micro_batch=1 attention=eager", "micro_batch=2", "micro_batch=1 compile=blocks"],
}
GPU = {"ftkit": FTKIT, "trl": ["micro_batch=all", "micro_batch=all liger=1", "micro_batch=all compile=blocks"]}


def save_model(folder: Path) -> Path:
    """Qwen3.5-0.8B at half its widths and two thirds of its depth. Heads keep their sizes."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    config = transformers.Qwen3_5TextConfig(
        vocab_size=len(tokenizer),
        hidden_size=512,
        intermediate_size=1792,
        num_hidden_layers=16,
        num_attention_heads=4,
        num_key_value_heads=2,
        linear_num_key_heads=8,
        linear_num_value_heads=8,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    transformers.Qwen3_5ForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="any file that ftkit reads")
    arguments, contest = parse(parser, CPU, GPU)
    with tempfile.TemporaryDirectory() as scratch:
        model = save_model(Path(scratch) / "model")
        write_tokenised(TOKENIZER, arguments.data, rows := Path(scratch) / "rows.jsonl")
        steps = repeat_rows(rows, arguments.batch_size, contest.timing)
        if not ON_GPU:
            shorten_first_step(rows, arguments.batch_size)
        contest.run(Work(str(model), rows, arguments.dtype, arguments.batch_size, steps))


if __name__ == "__main__":
    main()
