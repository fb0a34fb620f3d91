"""ftkit beside transformers + PEFT on a Scout-shaped model: 16 experts, top-1, and a shared expert.

python benchmarks/moe_speed.py [--dtype bfloat16]
"""

import argparse
import tempfile
from pathlib import Path

from contest import Contender, Work, compare
from scout_shaped import save_model, save_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=4, help="examples of 256 tokens")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    # PEFT builds W + Δ once a forward pass, so the peer is fastest on the whole step at once.
    experts = ("", " experts=grouped_mm", " experts=batched_mm")
    peers = [Contender("transformers", f"micro_batch=all{each}") for each in experts]
    with tempfile.TemporaryDirectory() as scratch:
        model = save_model(Path(scratch) / "model", arguments.layers)
        rows = save_rows(Path(scratch) / "rows.jsonl", arguments.steps * arguments.batch_size, 256)
        work = Work(str(model), rows, arguments.dtype, arguments.batch_size, arguments.steps)
        compare([Contender("ftkit")], peers, work, arguments.rounds)


if __name__ == "__main__":
    main()
