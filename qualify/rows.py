"""Generated rows. The tokenizer has a token for each character, so a text's length is its number of tokens."""

import json
import random
import string
from collections.abc import Callable
from pathlib import Path

_WORDS = ("red", "green", "blue", "black", "white", "grey")  # so few that a model learns them in some steps


def _text(numbers: random.Random, shortest: int, longest: int) -> str:
    return " ".join(numbers.choices(_WORDS, k=longest))[: numbers.randint(shortest, longest)].strip()


def _question(numbers: random.Random) -> list[dict]:
    """Random letters, so that the rows have no first tokens in common beyond the template's."""
    return [{"role": "user", "content": "".join(numbers.choices(string.ascii_letters, k=numbers.randint(25, 95)))}]


def _chat(numbers: random.Random) -> dict:
    """About 200 tokens with the template's, of which the answer has 120."""
    return {"messages": [*_question(numbers), {"role": "assistant", "content": _text(numbers, 40, 200)}]}


def _pair(numbers: random.Random) -> dict:
    answers = {"chosen": _text(numbers, 20, 80), "rejected": _text(numbers, 20, 80).upper()}
    turns = {side: [{"role": "assistant", "content": text}] for side, text in answers.items()}
    return {"prompt": _question(numbers), **turns}


def _labelled(numbers: random.Random) -> dict:
    """A text in small letters or in capitals, which is its label."""
    case = numbers.choice(("lower", "upper"))
    return {"text": getattr(_text(numbers, 20, 80), case)(), "label": case}


def _long_sequence(numbers: random.Random) -> dict:
    ids = numbers.choices(range(4, 1024), k=4096)
    return {"input_ids": ids, "labels": ids}


KINDS: dict[str, Callable[[random.Random], dict]] = {
    "chats": _chat,
    "pairs": _pair,
    "texts": lambda numbers: {"text": _text(numbers, 40, 400)},
    "labelled": _labelled,
    "4096_tokens": _long_sequence,
}


def write_rows(file: Path, kind: str, count: int, seed: int = 0) -> list[dict]:
    """Write `count` rows as JSON Lines, and return them. They depend on the seed alone."""
    numbers = random.Random(seed)
    rows = [KINDS[kind](numbers) for _ in range(count)]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows
