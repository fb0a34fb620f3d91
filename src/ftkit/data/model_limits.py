"""What the model's config.json allows an example to be."""

import json
from dataclasses import dataclass
from typing import Any

from ftkit.config.schema import Config
from ftkit.errors import UserError
from ftkit.runtime.hub import model_folder

DEFAULT_LENGTH = 4096
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length", "n_ctx")
_SPECIAL_KEYS = tuple(f"{name}_token_id" for name in ("pad", "bos", "eos", "cls", "sep", "mask"))
# These number their positions from one past the padding token's id.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "xlm-roberta-xl", "roberta-prelayernorm", "camembert", "mpnet")


@dataclass(frozen=True)
class ModelLimits:
    positions: int | None
    learned_positions: bool  # a table of positions has no row for a longer example; rotary ones only degrade
    vocabulary: int
    special_ids: tuple[int, ...] = ()

    @property
    def default_length(self) -> int:
        return min(DEFAULT_LENGTH, self.positions or DEFAULT_LENGTH)


def read_limits(config: Config, tokenizer: Any) -> ModelLimits:
    file = model_folder(config.model) / "config.json"
    try:
        whole = json.loads(file.read_text(encoding="utf-8-sig")) if file.exists() else {}
        text = whole | (whole.get("text_config") or {})
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise UserError(f"Cannot read {file}: {error}") from error
    positions = next((text[key] for key in _LENGTH_KEYS if isinstance(text.get(key), int) and text[key] > 1), None)
    if positions and text.get("model_type") in _OFFSET_POSITIONS:
        positions -= 1 + (text["pad_token_id"] if isinstance(text.get("pad_token_id"), int) else 1)
    vocabulary = text.get("vocab_size")
    if tokenizer is not None and (vocabulary is None or config.dataset.added_tokens):
        vocabulary = max(vocabulary or 0, len(tokenizer))
    if vocabulary is None:
        raise UserError(f"model.path={config.model.path} has neither a tokenizer nor a vocab_size in a config.json.")
    rotary = any("rope" in key or "rotary" in key for key in text)
    named = [text.get(key) for key in _SPECIAL_KEYS] if tokenizer is None else tokenizer.all_special_ids
    return ModelLimits(positions, not rotary, vocabulary, tuple(sorted({id for id in named if isinstance(id, int)})))
