"""ftkit beside transformers + PEFT on a Scout-shaped model: 16 experts, top-1, and a shared expert.

    python benchmarks/moe_speed.py [--dtype bfloat16]

An example has 256 tokens.
"""

import argparse
import tempfile
from pathlib import Path

from contest import parse
from runs import Work, repeat_rows
from scout_shaped import save_model, save_rows

SETTINGS = {
    "ftkit": ["train.compile=false", "train.compile=true"],
    # PEFT builds W + Δ once a forward pass, so the peer is fastest on the whole step at once.
    "transformers": ["micro_batch=all", "micro_batch=all experts=batched_mm", "micro_batch=all compile=blocks"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=2)
    arguments, contest = parse(parser, SETTINGS, SETTINGS, batch_size=4)
    with tempfile.TemporaryDirectory() as scratch:
        model = save_model(Path(scratch) / "model", arguments.layers)
        rows = save_rows(Path(scratch) / "rows.jsonl", arguments.steps * arguments.batch_size, 256)
        steps = repeat_rows(rows, arguments.batch_size, contest.timing)
        contest.run(Work(str(model), rows, arguments.dtype, arguments.batch_size, steps))


if __name__ == "__main__":
    main()
