"""The `dataset` keys."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ftkit.config.fields import key, mapping_key

SAMPLE = "builtin:sample"

# The keys that say which data set is meant. They go together when the user names another one.
SOURCE_KEYS: tuple[str, ...] = ("path", "name", "split", "encoding", "format", "columns", "mix", "builder_kwargs")
SOURCE_KEYS += ("transform", "val_path", "val_split", "val_fraction")

Format = Literal["auto", "messages", "sharegpt", "alpaca", "prompt_completion", "text", "preference", "tokens"]
OnOverflow = Literal["truncate", "drop", "error"]
OnError = Literal["error", "skip"]
TrainOn = Literal["assistant", "last", "all"]


@dataclass(frozen=True)
class ColumnsConfig:
    prompt: str | None = key(None, "Column that holds the prompt")
    completion: str | None = key(None, "Column that holds the answer")
    messages: str | None = key(None, "Column that holds the chat")
    text: str | None = key(None, "Column that holds plain text")
    chosen: str | None = key(None, "Column that holds a pair's better answer")
    rejected: str | None = key(None, "Column that holds a pair's worse answer")
    images: str | None = key(None, "Column that holds images, as paths or bytes; `''` reads none")


@dataclass(frozen=True)
class MixEntry:
    """One data set of `dataset.mix`. A key that it leaves out has the value of the `dataset` key of that name."""

    path: str
    weight: float | None = key(None, "Its share of an epoch's examples, relative to the other weights", above=0)
    name: str | None = None
    split: str | None = None
    encoding: str | None = None
    format: Format | None = None
    columns: ColumnsConfig = field(default_factory=ColumnsConfig)
    system_prompt: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    max_seq_len: int | None = key(None, "Longest example", at_least=2)
    on_overflow: OnOverflow | None = None
    on_error: OnError | None = None
    train_on: TrainOn | None = None
    split_turns: bool | None = None
    transform: str | None = None
    builder_kwargs: dict[str, Any] | None = None


@dataclass(frozen=True)
class DatasetConfig:
    path: str = key(SAMPLE, "File, folder, glob, hub id, or `torchtune:BUILDER`")
    name: str | None = key(None, "Subset of a hub data set, or sheet of a workbook")
    split: str | None = key(None, "Split, with an optional slice such as `train[:95%]`")
    encoding: str | None = key(None, "Of text files, such as `cp1251`; null finds UTF-8, UTF-16 and Windows-1252")
    format: Format = key("auto", "Shape of the rows; `auto` reads it from the columns")
    columns: ColumnsConfig = field(default_factory=ColumnsConfig)
    system_prompt: str | None = key(None, "Put before each chat that has none")
    chat_template: str | None = key(None, "Jinja file to use instead of the model's template, or `builtin:bare`")
    chat_template_kwargs: dict[str, Any] = mapping_key("The template's switches, such as `enable_thinking`")
    added_tokens: tuple[str, ...] = key((), "New special tokens; their embeddings are trained")
    max_seq_len: int | None = key(None, "Longest example; null is 4,096 or the model's limit", at_least=2)
    on_overflow: OnOverflow = key("truncate", "What happens to a longer example")
    on_error: OnError = key("error", "What happens to a bad row")
    train_on: TrainOn = key("assistant", "Which tokens of a chat are supervised")
    split_turns: bool = key(False, "Train each answer of a chat as an example of its own, with the turns before it")
    mix: tuple[MixEntry, ...] = key((), "Several data sets, as `[{path: a.jsonl, weight: 3}, {path: b.csv}]`")
    shuffle: bool = key(True, "False takes the rows in file order")
    packing: Literal["auto"] | bool = key("auto", "Put several examples in one micro-batch; changes speed only")
    share_prefixes: Literal["auto"] | bool = key("auto", "Compute common first tokens once; changes speed only")
    val_path: str | None = key(None, "Validation data: file, folder, glob or hub id")
    val_split: str | None = key(None, "Validation split")
    val_fraction: float | None = key(None, "Share of the training rows to hold out", above=0, below=1)
    transform: str | None = key(None, "Your function from a row to a row or None, as `FILE.py:name` or `module:name`")
    builder_kwargs: dict[str, Any] = mapping_key("Arguments of the builder in `dataset.path=torchtune:BUILDER`")
    processor_kwargs: dict[str, Any] = mapping_key("The image processor's switches, such as `do_image_splitting`")
