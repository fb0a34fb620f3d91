"""The `lora` keys."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ftkit.config.fields import Holds, key, mapping_key
from ftkit.config.patterns import check_speed
from ftkit.errors import UserError

MAX_RANK = 16_384  # the hidden size of the widest models
MAX_ALPHA = 1e9
_PATH_END = r"(.*\.)?({})"


@dataclass(frozen=True)
class LoraConfig:
    """Which layers get adapters, and of what kind."""

    rank: int = key(16, "Rank of each adapter", at_least=1, at_most=MAX_RANK)
    alpha: float = key(32.0, "An adapter's output is scaled by alpha / rank", above=0, at_most=MAX_ALPHA)
    dropout: float = key(0.0, "Dropout on an adapter's input", at_least=0, below=1)
    target_modules: str | tuple[str, ...] = key(
        "all-linear",
        "As in PEFT: a list of names or one regular expression. `all-linear` is attention and MLPs",
        holds=Holds.NAME,
    )
    experts: bool = key(True, "Also adapt routed experts")
    use_rslora: bool = key(False, "Scale by alpha / sqrt(rank)")
    init_from: str | None = key(None, "Start from this adapter folder, checkpoint or run", holds=Holds.FILE)
    use_dora: bool = key(False, "DoRA: also train the length of each adapted weight's rows")
    rank_pattern: dict[str, Any] = mapping_key(
        "As in PEFT: other ranks, by regular expressions for a path's end", holds=Holds.NAME
    )
    alpha_pattern: dict[str, Any] = mapping_key("Other alphas, likewise", holds=Holds.NAME)
    modules_to_save: tuple[str, ...] | None = key(
        None, "As in PEFT: modules that are trained whole, by their names", holds=Holds.NAME
    )
    ensure_weight_tying: bool = key(False, "Tied embeddings in `modules_to_save` stay one matrix; else they part")
    train_chat_tokens: bool = key(True, "Also train the embeddings of chat tokens that the base model never learned")

    def __post_init__(self) -> None:
        """Check the patterns, whose names are regular expressions."""
        if isinstance(self.target_modules, str):
            check_speed("lora.target_modules", (self.target_modules,), "{}")
        for name, kinds, noun, most in (
            ("rank_pattern", (int,), "whole number", MAX_RANK),
            ("alpha_pattern", (int, float), "number", MAX_ALPHA),
        ):
            patterns = dict(_dotted(getattr(self, name)))
            object.__setattr__(self, name, patterns)
            check_speed(f"lora.{name}", tuple(patterns), _PATH_END)
            for pattern, value in patterns.items():
                if type(value) not in kinds or not 0 < value <= most:
                    raise UserError(
                        f"lora.{name}: {pattern} cannot be {value!r}. It takes a {noun} above 0, at most {most:,.0f}."
                    )
                try:
                    pattern_matches(pattern, "")
                except re.error as error:
                    raise UserError(f"lora.{name}: {pattern} is not a regular expression: {error.msg}.") from error

    def rank_of(self, path: str) -> int:
        """Return the rank of the adapter of the module at `path`."""
        return int(_first_match(self.rank_pattern, path, self.rank))

    def scale_of(self, path: str) -> float:
        """Return the factor on the output of the adapter of the module at `path`."""
        rank = self.rank_of(path)
        return _first_match(self.alpha_pattern, path, self.alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def pattern_matches(pattern: str, path: str) -> bool:
    """Return whether a name of `rank_pattern` or `alpha_pattern` matches the end of a module's path, as in PEFT."""
    return re.fullmatch(_PATH_END.format(pattern), path) is not None


def _first_match(patterns: Mapping[str, float], path: str, default: float) -> float:
    return next((value for pattern, value in patterns.items() if pattern_matches(pattern, path)), default)


def _dotted(patterns: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the items of nested mappings by dotted names, as which `lora.rank_pattern.mlp.up_proj=8` was typed."""
    for head, value in patterns.items():
        if isinstance(value, Mapping):
            yield from ((f"{head}.{rest}", inner) for rest, inner in _dotted(value))
        else:
            yield str(head), value
