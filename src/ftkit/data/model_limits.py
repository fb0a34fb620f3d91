"""The limits that a model's config.json sets on examples: their length and their token ids."""

import json
from dataclasses import dataclass
from typing import Any

from ftkit.config.positions import DEFAULT_LENGTH, position_limit
from ftkit.config.schema import Config
from ftkit.errors import UserError
from ftkit.runtime.hub import model_folder

_NO_LIMIT = 2**31 - 1
_SPECIAL_KEYS = tuple(f"{name}_token_id" for name in ("pad", "bos", "eos", "cls", "sep", "mask"))


@dataclass(frozen=True)
class ModelLimits:
    """A model's number of positions, its vocabulary size, and the ids of its special tokens."""

    positions: int | None
    learned_positions: bool  # a table of positions has no row for a longer example; rotary ones only degrade
    vocabulary: int
    special_ids: tuple[int, ...] = ()

    @property
    def longest(self) -> int:
        """The default of `dataset.max_seq_len`: the model's own limit, if it has one."""
        return self.positions or _NO_LIMIT

    @property
    def default_length(self) -> int:
        """The length to plan for where the examples are not known."""
        return min(DEFAULT_LENGTH, self.positions or DEFAULT_LENGTH)


def read_limits(config: Config, tokenizer: Any) -> ModelLimits:
    """Read the limits from the model's config.json. The tokenizer, if any, adds the user's tokens."""
    file = model_folder(config.model) / "config.json"
    try:
        whole = json.loads(file.read_text(encoding="utf-8-sig")) if file.exists() else {}
        text = whole | (whole.get("text_config") or {})
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise UserError(f"Cannot read {file}: {error}") from error
    vocabulary = config.model.vocab_size or text.get("vocab_size")
    if tokenizer is not None and (vocabulary is None or config.dataset.added_tokens):
        vocabulary = max(vocabulary or 0, len(tokenizer))
    if vocabulary is None:
        raise UserError(f"model.path={config.model.path} has neither a tokenizer nor a vocab_size in a config.json.")
    rotary = any("rope" in key or "rotary" in key for key in text)
    named = [text.get(key) for key in _SPECIAL_KEYS] if tokenizer is None else tokenizer.all_special_ids
    special_ids = tuple(sorted({id for id in named if isinstance(id, int)}))
    return ModelLimits(position_limit(text), not rotary, vocabulary, special_ids)
