"""The `dataset` keys."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ftkit.config.fields import Holds, key, mapping_key

SAMPLE = "builtin:sample"

# The keys that say which data set is meant. They go together when the user names another one.
SOURCE_KEYS: tuple[str, ...] = (
    "path",
    "name",
    "revision",
    "split",
    "encoding",
    "format",
    "columns",
    "mix",
    "mix_size",
    "builder_kwargs",
)
SOURCE_KEYS += ("transform", "val_path", "val_split", "val_fraction")

Format = Literal["auto", "messages", "sharegpt", "alpaca", "prompt_completion", "text", "preference", "tokens"]
OnOverflow = Literal["auto", "truncate", "drop", "error"]
OnError = Literal["error", "skip"]
TrainOn = Literal["assistant", "last", "all"]


@dataclass(frozen=True)
class ColumnsConfig:
    """Names the columns that play each part, where they are not detected."""

    prompt: str | None = key(None, "Column that holds the prompt", holds=Holds.TEXT)
    completion: str | None = key(None, "Column that holds the answer", holds=Holds.TEXT)
    messages: str | None = key(None, "Column that holds the chat", holds=Holds.TEXT)
    text: str | None = key(None, "Column that holds plain text, or a classifier's text", holds=Holds.TEXT)
    text_pair: str | None = key(None, "Column that holds a classifier's second text; `''` reads none", holds=Holds.TEXT)
    label: str | None = key(None, "Column that holds a classifier's label, labels or number", holds=Holds.TEXT)
    chosen: str | None = key(None, "Column that holds a pair's better answer", holds=Holds.TEXT)
    rejected: str | None = key(None, "Column that holds a pair's worse answer", holds=Holds.TEXT)
    images: str | None = key(None, "Column that holds images, as paths or bytes; `''` reads none", holds=Holds.TEXT)


@dataclass(frozen=True)
class MixEntry:
    """One data set of `dataset.mix`. A key that it leaves out has the value of the `dataset` key of that name."""

    path: str
    weight: float | None = key(None, "Its share of an epoch's examples, relative to the other weights", above=0)
    label: str | None = key(None, "Its name in `eval_loss/LABEL`; null is its number in the mix", holds=Holds.TEXT)
    val_path: str | None = None
    val_split: str | None = None
    name: str | None = None
    revision: str | None = None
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
    split_turns: Literal["auto"] | bool | None = None
    ignore_columns: tuple[str, ...] | None = None
    transform: str | None = None
    builder_kwargs: dict[str, Any] | None = None


@dataclass(frozen=True)
class DatasetConfig:
    """Which rows a run trains and validates on, and how they become examples."""

    path: str = key(SAMPLE, "File, folder, glob, hub id, or `torchtune:BUILDER`", holds=Holds.INPUT)
    name: str | None = key(None, "Subset of a hub data set, or sheet of a workbook", holds=Holds.TEXT)
    revision: str | None = key(None, "Branch, tag or commit of a hub data set", holds=Holds.INPUT)
    split: str | None = key(None, "Split, with an optional slice such as `train[:95%]`", holds=Holds.TEXT)
    encoding: str | None = key(
        None, "Of text files, such as `cp1251`; null is UTF-8, or as a byte-order mark says", holds=Holds.TEXT
    )
    format: Format = key("auto", "Shape of the rows; `auto` reads it from the columns")
    columns: ColumnsConfig = field(default_factory=ColumnsConfig)
    ignore_columns: tuple[str, ...] = key(
        (), "Columns, and fields of messages, to treat as if they were absent", holds=Holds.TEXT
    )
    system_prompt: str | None = key(None, "Put before each chat that has none", holds=Holds.TEXT)
    chat_template: str | None = key(
        None, "Jinja file in place of the model's template, `builtin:tools` or `builtin:bare`", holds=Holds.FILE
    )
    chat_template_kwargs: dict[str, Any] = mapping_key(
        "The template's switches, such as `enable_thinking`", holds=Holds.TEXT
    )
    added_tokens: tuple[str, ...] = key((), "New special tokens; their embeddings are trained", holds=Holds.TEXT)
    max_seq_len: int | None = key(None, "Longest example; null is the model's limit", at_least=2)
    on_overflow: OnOverflow = key("auto", "What happens to a longer example; `auto` keeps its whole answers")
    max_left_out: float = key(
        0.05, "Share of the rows that may be left out as too long or empty", at_least=0, at_most=1
    )
    on_error: OnError = key("error", "What happens to a bad row")
    train_on: TrainOn = key("assistant", "Which tokens of a chat are supervised")
    split_turns: Literal["auto"] | bool = key(
        "auto", "Train each answer as an example of its own; `auto` does where the template rewrites earlier turns"
    )
    mix: tuple[MixEntry, ...] = key(
        (), "Several data sets, as `[{path: a.jsonl, weight: 3}, {path: b.csv}]`", holds=Holds.INPUT
    )
    mix_size: Literal["largest", "smallest"] | int = key(
        "largest",
        "Examples in an epoch of a weighted mix: `largest` repeats small sets, `smallest` samples large ones",
        at_least=1,
    )
    shuffle: bool = key(True, "False takes the rows in file order")
    packing: Literal["auto"] | bool = key("auto", "Put several examples in one micro-batch; changes speed only")
    share_prefixes: Literal["auto"] | bool = key("auto", "Compute common first tokens once; changes speed only")
    allow_change: bool = key(False, "Resume a checkpoint although the training examples have changed")
    val_path: str | None = key(None, "Validation data: file, folder, glob or hub id", holds=Holds.INPUT)
    val_split: str | None = key(None, "Validation split", holds=Holds.TEXT)
    val_fraction: float | None = key(None, "Share of the training rows to hold out", above=0, below=1)
    allow_overlap: bool = key(False, "Hold out by row, not by prompt, and validate on rows that are also trained on")
    transform: str | None = key(
        None, "Your function from a row to a row or None, as `FILE.py:name` or `module:name`", holds=Holds.CODE
    )
    builder_kwargs: dict[str, Any] = mapping_key(
        "Arguments of the builder in `dataset.path=torchtune:BUILDER`", holds=Holds.TEXT
    )
    processor_kwargs: dict[str, Any] = mapping_key(
        "The image processor's switches, such as `do_image_splitting`", holds=Holds.TEXT
    )
