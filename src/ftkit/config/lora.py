"""The `lora` keys."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ftkit.config.fields import key, mapping_key
from ftkit.errors import UserError


@dataclass(frozen=True)
class LoraConfig:
    rank: int = key(16, "Rank of each adapter", at_least=1)
    alpha: float = key(32.0, "An adapter's output is scaled by alpha / rank", above=0)
    dropout: float = key(0.0, "Dropout on an adapter's input", at_least=0, below=1)
    target_modules: str | tuple[str, ...] = key(
        "all-linear", "As in PEFT: a list of names or one regular expression. `all-linear` is attention and MLPs"
    )
    experts: bool = key(True, "Also adapt routed experts")
    use_rslora: bool = key(False, "Scale by alpha / sqrt(rank)")
    init_from: str | None = key(None, "Start from this adapter folder, checkpoint or run")
    use_dora: bool = key(False, "DoRA: also train the length of each adapted weight's rows")
    rank_pattern: dict[str, Any] = mapping_key("As in PEFT: other ranks, by regular expressions for a path's end")
    alpha_pattern: dict[str, Any] = mapping_key("Other alphas, likewise")
    modules_to_save: tuple[str, ...] | None = key(None, "As in PEFT: modules that are trained whole, by their names")
    ensure_weight_tying: bool = key(False, "Tied embeddings in `modules_to_save` stay one matrix; else they part")

    def __post_init__(self) -> None:
        for name, kinds, noun in (("rank_pattern", (int,), "whole number"), ("alpha_pattern", (int, float), "number")):
            patterns = dict(_dotted(getattr(self, name)))
            object.__setattr__(self, name, patterns)
            for pattern, value in patterns.items():
                if type(value) not in kinds or not 0 < value < math.inf:
                    raise UserError(f"lora.{name}: {pattern} cannot be {value!r}. It takes a {noun} above 0.")
                try:
                    pattern_matches(pattern, "")
                except re.error as error:
                    raise UserError(f"lora.{name}: {pattern} is not a regular expression: {error.msg}.") from error

    def rank_of(self, path: str) -> int:
        return int(_first_match(self.rank_pattern, path, self.rank))

    def scale_of(self, path: str) -> float:
        rank = self.rank_of(path)
        return _first_match(self.alpha_pattern, path, self.alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def pattern_matches(pattern: str, path: str) -> bool:
    """PEFT's rule for `rank_pattern` and `alpha_pattern`."""
    return re.fullmatch(rf"(.*\.)?({pattern})", path) is not None


def _first_match(patterns: Mapping[str, float], path: str, default: float) -> float:
    return next((value for pattern, value in patterns.items() if pattern_matches(pattern, path)), default)


def _dotted(patterns: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """On the command line, `lora.rank_pattern.mlp.up_proj=8` arrives as nested mappings."""
    for head, value in patterns.items():
        if isinstance(value, Mapping):
            yield from ((f"{head}.{rest}", inner) for rest, inner in _dotted(value))
        else:
            yield str(head), value
