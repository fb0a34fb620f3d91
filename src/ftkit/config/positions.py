"""How many tokens a model takes, from the values of its config.json."""

from collections.abc import Mapping
from typing import Any

DEFAULT_LENGTH = 4096  # of a text's windows, and of examples that are planned for without being known
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length", "n_ctx")
# These number their positions from one past the padding token's id.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "xlm-roberta-xl", "roberta-prelayernorm", "camembert", "mpnet")


def position_limit(model_config: Mapping[str, Any]) -> int | None:
    """Return the longest sequence that a language model was made for, or None if it has no limit, like Mamba."""
    text = {**model_config, **(model_config.get("text_config") or {})}
    positions = next((text[key] for key in _LENGTH_KEYS if isinstance(text.get(key), int) and text[key] > 1), None)
    if positions and text.get("model_type") in _OFFSET_POSITIONS:
        positions -= 1 + (text["pad_token_id"] if isinstance(text.get("pad_token_id"), int) else 1)
    return positions
