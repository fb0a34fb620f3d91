"""The `dataset` keys."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ftkit.config.fields import key, mapping_key

SAMPLE = "builtin:sample"

# The keys that say which data set is meant. They go together when the user names another one.
SOURCE_KEYS = ("path", "name", "split", "format", "columns", "mix", "val_path", "val_split", "val_fraction")


@dataclass(frozen=True)
class ColumnsConfig:
    prompt: str | None = key(None, "Column that holds the prompt")
    completion: str | None = key(None, "Column that holds the answer")
    messages: str | None = key(None, "Column that holds the chat")
    text: str | None = key(None, "Column that holds plain text")
    chosen: str | None = key(None, "Column that holds a pair's better answer")
    rejected: str | None = key(None, "Column that holds a pair's worse answer")


@dataclass(frozen=True)
class DatasetConfig:
    path: str = key(SAMPLE, "File, folder, glob or hub id")
    name: str | None = key(None, "Subset of a hub data set")
    split: str | None = key(None, "Split, with an optional slice such as `train[:95%]`")
    format: Literal["auto", "messages", "sharegpt", "alpaca", "prompt_completion", "text", "preference", "tokens"] = (
        key("auto", "Shape of the rows; `auto` reads it from the columns")
    )
    columns: ColumnsConfig = field(default_factory=ColumnsConfig)
    system_prompt: str | None = key(None, "Put before each chat that has none")
    chat_template: str | None = key(None, "Jinja file to use instead of the model's template")
    chat_template_kwargs: dict[str, Any] = mapping_key("The template's switches, such as `enable_thinking`")
    added_tokens: tuple[str, ...] = key((), "New special tokens; their embeddings are trained")
    max_seq_len: int | None = key(None, "Longest example; null is 4,096 or the model's limit", at_least=2)
    on_overflow: Literal["truncate", "drop", "error"] = key("truncate", "What happens to a longer example")
    on_error: Literal["error", "skip"] = key("error", "What happens to a bad row")
    train_on: Literal["assistant", "last", "all"] = key("assistant", "Which tokens of a chat are supervised")
    shuffle: bool = key(True, "False takes the rows in file order")
    packing: Literal["auto"] | bool = key("auto", "Put several examples in one micro-batch; changes speed only")
    share_prefixes: Literal["auto"] | bool = key("auto", "Compute common first tokens once; changes speed only")
    val_path: str | None = key(None, "Validation data: file, folder, glob or hub id")
    val_split: str | None = key(None, "Validation split")
    val_fraction: float | None = key(None, "Share of the training rows to hold out", above=0, below=1)
