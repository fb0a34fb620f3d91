"""From the `dataset` keys to tokenised examples."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ftkit.config.dataset import SAMPLE
from ftkit.config.schema import Config
from ftkit.data.example import IGNORED, Example, Examples
from ftkit.errors import UserError


class _Listed:
    def __init__(self, path: Path, tokenizer: Any, limit: int) -> None:
        self.path, self.examples = path, []
        if not path.is_file():
            raise UserError(f"There is no file {path}.")
        for line in path.read_text(encoding="utf-8-sig").splitlines():
            row = json.loads(line)
            if "input_ids" in row:
                ids, labels = row["input_ids"], row.get("labels", row["input_ids"])
            else:
                ids = tokenizer.apply_chat_template(row["messages"])["input_ids"]
                asked = len(
                    tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True)["input_ids"]
                )
                labels = [IGNORED] * asked + ids[asked:-1] + [IGNORED]
            self.examples.append(Example(np.array(ids[:limit]), np.array(labels[:limit])))
        self.lengths = np.array([len(example.input_ids) for example in self.examples])
        self.fingerprint = hashlib.sha256(path.read_bytes()).hexdigest()

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Example:
        return self.examples[index]

    def origin(self, index: int) -> str:
        return f"{self.path}:{index + 1}"


@dataclass(frozen=True)
class Data:
    train: Examples
    validation: Examples | None


def prepare_data(config: Config, tokenizer: Any) -> Data:
    dataset, limit = config.dataset, config.dataset.max_seq_len or 4096
    path = Path(__file__).with_name("sample.jsonl") if dataset.path == SAMPLE else Path(dataset.path)
    validation = _Listed(Path(dataset.val_path), tokenizer, limit) if dataset.val_path else None
    return Data(_Listed(path, tokenizer, limit), validation)
