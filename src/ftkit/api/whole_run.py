"""`ftkit.finetune`: a whole run, as `ftkit run` trains it, from Python or a notebook."""

import gc
import json
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ftkit.api.overrides import Override, as_words, compose_overrides
from ftkit.checkpoint.stored import METRICS_FILE
from ftkit.config.compose import Paths, compose
from ftkit.config.interpolation import escape
from ftkit.config.overrides import split_word
from ftkit.data.stored_rows import store_rows
from ftkit.errors import UserError
from ftkit.runtime import log
from ftkit.runtime.failure import CRASH, Ending, stop_status
from ftkit.train.assembly import run_recipe

# The keys that each argument takes the place of. The first is the one that it sets.
_KEYS_OF = {
    "data": ("dataset.path", "dataset.mix"),
    "validation": ("dataset.val_path", "dataset.val_split", "dataset.val_fraction"),
}


@dataclass(frozen=True)
class RunResult:
    """A finished run."""

    folder: Path  # its adapter is in `folder / "adapter"`
    metrics: list[dict[str, Any]]  # the lines of its metrics.jsonl

    def __repr__(self) -> str:
        return f"RunResult(folder={self.folder!r}, metrics=[{len(self.metrics):,} lines])"


def finetune(
    *overrides: Override,
    data: Any = None,
    validation: Any = None,
    config_file: Paths = None,
    config_dir: Paths = None,
) -> RunResult:
    """Train a whole run, and return its folder and its metrics. Under torchrun, every rank makes the same call.

    `data` and `validation` are each a list of rows or a `datasets.Dataset`, in any format that a file may have. They
    are written to the cache as files, so they give the same examples as such a file, and the run can be resumed.
    """
    words = as_words(overrides)
    given = {name: rows for name, rows in (("data", data), ("validation", validation)) if rows is not None}
    for name in given:
        for word in (word for word in words if split_word(word).name in _KEYS_OF[name]):
            raise UserError(f"{word} and the argument {name} both name that data. Leave one out.")
    images = compose(words, config_file, config_dir).config.dataset.columns.images  # mistakes show before the writing
    files = {name: store_rows(rows, name, images) for name, rows in given.items()}  # kept in the cache while they live
    for name, stored in files.items():
        path_key, *others = _KEYS_OF[name]
        words += [f"{path_key}={escape(str(stored.file))}", *(f"~{key}" for key in others)]

    try:
        folder = run_recipe(compose_overrides(words, config_file, config_dir)).output.folder
    except Ending as ending:
        if ending.status == CRASH:
            raise RuntimeError(ending.message) from None
        # A signal has stopped the run, which has saved a checkpoint.
        if ending.status == stop_status(signal.SIGINT):
            raise KeyboardInterrupt(ending.message) from None
        log.info(ending.message)
        raise SystemExit(ending.status) from None
    finally:
        gc.collect()  # FSDP's hooks hold the model in cycles
        if torch.accelerator.is_available():
            torch.accelerator.empty_cache()
    return RunResult(folder, [json.loads(line) for line in (folder / METRICS_FILE).read_text().splitlines()])
