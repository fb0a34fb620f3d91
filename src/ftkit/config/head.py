"""What the head of a classifier or a reward model predicts, and how an adapter records it. It imports no ML library."""

import dataclasses
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open

from ftkit.config.adapter_defaults import SETTINGS_FILE, WEIGHTS_FILE, read_peft_config, read_record
from ftkit.config.decode import decode
from ftkit.errors import UserError

ProblemType = Literal["single_label", "multi_label", "regression", "reward"]

_LAST_LAYER = re.compile(r"base_model\.model\.(score|classifier|classifier\.out_proj)\.weight")
_IN_TRANSFORMERS = {
    "single_label": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
    "reward": "regression",  # so that a pipeline gives the reward itself, and not its sigmoid
}


@dataclass(frozen=True)
class Head:
    """The outputs of a sequence-classification head. Another tool's adapter has no `problem_type` and no names."""

    problem_type: ProblemType | None
    labels: tuple[str, ...]  # the name of each output
    separator: str | None = None  # between several labels in one cell of the data

    @staticmethod
    def unnamed(outputs: int) -> "Head":
        """Return a head with the names that transformers gives when it knows none."""
        return Head(None, tuple(f"LABEL_{index}" for index in range(outputs)))

    def config_values(self) -> dict[str, Any]:
        """Return the keys of a transformers config that describe this head."""
        values: dict[str, Any] = {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {name: index for index, name in enumerate(self.labels)},
        }
        return values | {"problem_type": _IN_TRANSFORMERS.get(self.problem_type or "")}

    @staticmethod
    def of_config(config: dict[str, Any]) -> "Head | None":
        """Return the head that a model's `config.json` describes, if its files hold one."""
        if not any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
            return None
        names = config.get("id2label") or dict(enumerate(Head.unnamed(2).labels))
        labels = tuple(str(names[index]) for index in sorted(names, key=int))
        if labels == Head.unnamed(len(labels)).labels:
            return Head.unnamed(len(labels))
        if labels == REWARD_HEAD.labels:
            return REWARD_HEAD
        usual = "single_label" if len(labels) > 1 else "regression"
        kind: Any = next((ours for ours, own in _IN_TRANSFORMERS.items() if own == config.get("problem_type")), usual)
        return Head(kind, labels)

    def as_record(self) -> dict[str, Any]:
        """Return the `head` section of an adapter's `ftkit.yaml`."""
        return dataclasses.asdict(self) | {"labels": list(self.labels)}


REWARD_HEAD = Head("reward", ("reward",))


def read_model_head(model: Path) -> Head | None:
    """Return the head that a whole model's folder holds. Whoever loads the model reports a damaged `config.json`."""
    try:
        return Head.of_config(json.loads((model / "config.json").read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, AttributeError, TypeError):
        return None


def read_head(adapter: Path) -> Head | None:
    """Return the head that an adapter's folder holds. A language model's adapter has none."""
    if (recorded := read_record(adapter).get("head")) is not None:
        try:
            head: Head = decode(Head, recorded, "head.")
        except (UserError, TypeError) as error:
            raise UserError(f"Cannot read {adapter / SETTINGS_FILE}: {error}") from error
        return head
    if read_peft_config(adapter).get("task_type") != "SEQ_CLS":
        return None
    try:
        with safe_open(adapter / WEIGHTS_FILE, framework="np") as tensors:
            names = tensors.keys()
            shapes = [tensors.get_slice(key).get_shape() for key in names if _LAST_LAYER.fullmatch(key)]
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {adapter / WEIGHTS_FILE}: {error}") from error
    if not shapes:
        raise UserError(f"The adapter in {adapter} is a classifier's, and holds no head that ftkit knows.")
    return Head.unnamed(shapes[0][0])
