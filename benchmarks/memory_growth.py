"""Peak memory against the number of steps, and against the length of one example.

    python benchmarks/memory_growth.py

The model is random, with SmolLM2-135M's widths and a few of its layers, so that a CPU takes minutes.
"""

import tempfile
from pathlib import Path

import torch
import transformers
from runs import Contender, Timing, Work, measure
from scout_shaped import VOCABULARY, save_rows

LAYERS = 4
RUNS = [(256, 4), (256, 40), (2048, 2), (4096, 2), (8192, 2)]  # tokens in the one example, and steps


def main() -> None:
    widths = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=LAYERS, max_position_embeddings=8192, **widths
    )
    contender = Contender("ftkit", "dataset.max_seq_len=8192 train.activation_checkpointing=false")
    print("| Tokens | Steps | Peak GiB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(scratch)
        for length, steps in RUNS:
            rows = save_rows(Path(scratch) / "rows.jsonl", 1, length)
            work = Work(scratch, rows, "bfloat16", batch_size=1, steps=steps)
            result = measure(contender, work, Timing(warmup=0, steps=steps))
            print(f"| {length:,} | {steps} | {result.peak_gib:.2f} |", flush=True)


if __name__ == "__main__":
    main()
