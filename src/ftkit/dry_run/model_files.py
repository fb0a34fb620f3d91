"""Finding a model's `config.json` for `ftkit plan`, without a download where the model is a preset's."""

import contextlib
import dataclasses
import functools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ftkit.config.schema import ModelConfig
from ftkit.errors import UserError
from ftkit.runtime.hub import cached_folder


@functools.cache
def architectures() -> dict[str, dict[str, Any]]:
    """Return the bundled configs of the presets' models, by hub id."""
    return dict(yaml.safe_load(Path(__file__).with_name("architectures.yaml").read_bytes()))


@contextlib.contextmanager
def without_download(model: ModelConfig) -> Iterator[tuple[ModelConfig, str]]:
    """Yield the model's keys with a path that needs no network if there is one, and a phrase for where that is."""
    if model.path not in architectures() or model.revision is not None or Path(model.path).expanduser().is_dir():
        yield model, "its config.json"
        return
    with tempfile.TemporaryDirectory() as written:
        Path(written, "config.json").write_text(json.dumps(architectures()[model.path]))
        cached = cached_folder(model)
        folder, source = (
            (str(cached), "its cached config.json") if cached else (written, "the sizes that ftkit carries")
        )
        try:
            yield dataclasses.replace(model, path=folder), source
        except UserError as error:
            raise UserError(str(error).replace(folder, model.path)) from error
