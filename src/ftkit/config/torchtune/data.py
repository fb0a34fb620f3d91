"""torchtune's data set builders as `dataset` keys: native ones where they mean the same, else the builder itself."""

import posixpath
from dataclasses import dataclass
from typing import Any

from ftkit.config.torchtune.reading import COMPONENT, Section

ROWS = "ftkit.data.torchtune_rows"


@dataclass(frozen=True)
class _Native:
    """A builder whose rows ftkit can read by itself, without torchtune."""

    source: str | None
    columns: dict[str, str]  # from a name in `column_map` to the key of `dataset.columns`
    transform: str | None = None
    train_on_input: bool = False


_PAIR = {"chosen": "chosen", "rejected": "rejected"}
_NATIVE = {
    "alpaca_dataset": _Native("tatsu-lab/alpaca", {}, transform="alpaca", train_on_input=True),
    "alpaca_cleaned_dataset": _Native("yahma/alpaca-cleaned", {}, transform="alpaca", train_on_input=True),
    "instruct_dataset": _Native(None, {"input": "prompt", "output": "completion"}),
    "chat_dataset": _Native(None, {"conversation_column": "messages"}),
    "slimorca_dataset": _Native("Open-Orca/SlimOrca-Dedup", {"conversations": "messages"}),
    "text_completion_dataset": _Native(None, {"text": "text"}),
    "preference_dataset": _Native(None, _PAIR),
    "hh_rlhf_helpful_dataset": _Native("RLHFlow/HH-RLHF-Helpful-standard", _PAIR),
    "the_cauldron_dataset": _Native("HuggingFaceM4/the_cauldron", {}, transform="cauldron"),
}
_BUILT = ("stack_exchange_paired", "grammar", "samsum", "cnn_dailymail_articles", "wikitext")
_BUILDERS = [
    f"torchtune.datasets.{'multimodal.' * ('cauldron' in name)}{name}"
    for name in (*_NATIVE, *(f"{name}_dataset" for name in _BUILT))
]
_FILE_LOADERS = ("json", "csv", "parquet", "arrow")
_MASKING = {"train_on_all": "all", "train_on_assistant": "assistant", "train_on_last": "last"}
_WHERE = ("path", "name", "split")


def read_data(top: Section) -> None:
    """Convert `dataset`, which may be a list, and the validation data."""
    top.carry("shuffle", "dataset.shuffle", bool, True)
    if top.peek("datasets") is not None:
        top.refuse("datasets", "weighted streams never end an epoch, and ftkit's data does. See dataset.mix.")
        top.ignore("datasets", "dataloader", "dataset_val", "run_val_every_n_steps")
        return
    sources = [_source(section) for section in top.sections("dataset")]
    if len(sources) > 1:
        top.set("dataset.mix", sources, "dataset")
    else:
        top.findings.keys |= {f"dataset.{name}": value for name, value in sources[0].items()}
        top.findings.counterparts |= {"dataset.source": "dataset.path", "dataset.data_files": "dataset.path"}
    # Without an interval, torchtune loads the validation data and never uses it.
    if top.peek("run_val_every_n_steps") is None:
        top.ignore("dataset_val")
    elif all(sources):
        _read_validation(top, sources)
    top.carry("run_val_every_n_steps", "eval.every_steps", int)


def _read_validation(top: Section, training: list[dict[str, Any]]) -> None:
    """Convert `dataset_val`, which must be read in the same way as the training data."""
    first, *more = (_source(section) for section in top.sections("dataset_val"))
    if not first:
        return
    reading = [{name: value for name, value in keys.items() if name not in _WHERE} for keys in (first, *training)]
    same_place = len(training) == 1 and first["path"] == training[0]["path"]
    subset = training[0].get("name") if same_place else None  # the only one that validation can have
    if more or any(each != reading[0] for each in reading) or first.get("name") != subset:
        top.refuse("dataset_val", "ftkit validates on one data set, with the builder and arguments of `dataset`.")
        return
    if len(training) > 1:
        top.findings.keys |= {f"dataset.{name}": value for name, value in reading[0].items()}
    if not same_place:
        top.set("dataset.val_path", first["path"], "dataset_val.source")
    top.set("dataset.val_split", first.get("split", "train"), "dataset_val.split")


def _source(section: Section) -> dict[str, Any]:
    """Return the `dataset` keys of one data set, or none if it is refused."""
    if (builder := section.component(_BUILDERS, "data set builders")) is None:
        return {}
    section.only(
        "packed",
        False,
        "makes batch_size count packs, and ftkit's steps count examples. Set it to False, since ftkit packs anyway, "
        "and raise batch_size to the examples that the packs held.",
    )
    section.only("filter_fn", None, "is code. Remove it, and drop rows with dataset.transform.")
    section.only("trust_remote_code", False, "runs a data set's own code, which ftkit never does.")
    section.ignore("split_across_pack", "num_proc", "cache_dir", "keep_in_memory")
    split = section.take("split", str, None)
    arguments = {name: value for name, value in section.take_rest().items() if value is not None}
    for name, value in arguments.items():
        if COMPONENT in str(value):
            section.refuse(name, "it names code, which ftkit does not import.")
    keys = _native(section, builder, dict(arguments), split) if builder in _NATIVE else None
    if keys is not None:
        return keys
    if "cauldron" in builder:
        section.refuse(COMPONENT, f"{builder} carries over with source, subset and split only.")
    section.differs(COMPONENT, f"{builder} runs in torchtune itself, which needs ftkit's torchtune extra.")
    given = {"split": split, "builder_kwargs": arguments}
    return {"path": f"torchtune:{builder}"} | {name: value for name, value in given.items() if value}


def _native(section: Section, builder: str, arguments: dict[str, Any], split: str | None) -> dict[str, Any] | None:
    """Return the keys that read a builder's data without torchtune, or None if some argument has no such key."""
    native = _NATIVE[builder]
    if (keys := _location(arguments, native.source, split)) is None:
        return None
    on_input = arguments.pop("train_on_input", None)
    masking = arguments.pop("masking_strategy", "train_on_all" if native.train_on_input else "train_on_assistant")
    keys["train_on"] = _MASKING.get(str(masking)) if on_input is None else "all" if on_input else "assistant"
    if keys["train_on"] is None:
        return None

    theirs = arguments.pop("column_map", {})
    if builder == "chat_dataset":
        theirs = {"conversation_column": arguments.pop("conversation_column", None)}
        if arguments.pop("conversation_style", None) not in ("sharegpt", "openai"):
            return None
    elif builder == "text_completion_dataset":
        theirs = {"text": arguments.pop("column", "text")}
        if arguments.pop("add_eos", True) is not True:
            return None
    elif builder == "instruct_dataset" and keys["train_on"] != "all" and "new_system_prompt" in arguments:
        keys["system_prompt"] = arguments.pop("new_system_prompt")  # in a chat, it would replace the chat's own
    if arguments or not isinstance(theirs, dict) or set(theirs) - set(native.columns):
        return None

    if native.columns:
        keys["columns"] = {ours: theirs.get(name, name) for name, ours in native.columns.items()}
    if native.transform:
        keys["transform"] = f"{ROWS}:{native.transform}"
    if builder == "text_completion_dataset":
        section.differs(COMPONENT, "a text longer than the limit is trained in pieces, where torchtune drops its end.")
    return keys


def _location(arguments: dict[str, Any], default: str | None, split: str | None) -> dict[str, Any] | None:
    """Take the arguments of `datasets.load_dataset` out, and return them as a path, a subset and a split."""
    path, name = arguments.pop("source", default), arguments.pop("subset", None) or arguments.pop("name", None)
    if path in _FILE_LOADERS:
        files = arguments.pop("data_files", None)
        if isinstance(files, dict):
            named, bracket, rows = (split or "train").partition("[")
            files, split = files.get(named), f"train{bracket}{rows}"
        files = files[0] if isinstance(files, list) and len(files) == 1 else files
        if not isinstance(files, str) or "://" in files:
            return None
        path = posixpath.join(str(arguments.pop("data_dir", "")), files)
    if not isinstance(path, str) or path == "text":
        return None
    return {"path": path, "split": split or "train"} | ({"name": name} if name else {})
