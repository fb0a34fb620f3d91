"""The data and one reward of the example in docs/grpo.md. `python examples/sums.py FOLDER` writes the data."""

import itertools
import json
import random
import re
import sys
from pathlib import Path
from typing import Any


def numbers(completions: list[str], **_: Any) -> list[float]:
    """Reward an answer for getting as far as three numbers: the two that it was given, and a result."""
    return [min(3, len(re.findall(r"\d+", text))) / 3 for text in completions]


def write_sums(folder: Path) -> None:
    """Write train.jsonl and test.jsonl, which have no pair of numbers in common, in either order."""
    pairs, draw = list(itertools.combinations(range(2, 50), 2)), random.Random(0)
    draw.shuffle(pairs)
    folder.mkdir(parents=True, exist_ok=True)
    for name, own in (("test", pairs[:200]), ("train", pairs[200:])):
        sums = (draw.sample(pair, 2) for pair in own)
        rows = (
            {"prompt": f"I have {a} apples and buy {b} more. How many do I have?", "answer": a + b} for a, b in sums
        )
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write_sums(Path(sys.argv[1]))
