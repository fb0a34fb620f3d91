"""A model's files: a folder as it is, or a hub id fetched into the shared cache."""

import contextlib
import functools
import os
import sys
from pathlib import Path

from huggingface_hub import errors, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils import disable_progress_bars, validate_repo_id

from ftkit.config.schema import ModelConfig
from ftkit.errors import UserError

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_WEIGHTS = ["model*.safetensors"]
_OTHER_FORMATS = ["original/*", "onnx/*", "coreml/*", "metal/*"]


def model_folder(model: ModelConfig, *, weights: bool = False) -> Path:
    """The folder with the model's config and tokenizer, and its weights too if asked."""
    folder = Path(model.path).expanduser()
    if folder.is_dir():
        if model.revision is not None:
            raise UserError(f"model.revision applies to a hub id, and {model.path} is a folder. Set it to null.")
        return folder
    try:
        validate_repo_id(model.path)
        return _fetch(model.path, model.revision, weights)
    # A ValueError is a bad id, or a proxy's page in the place of the hub's answer.
    except (errors.HTTPError, errors.XetDownloadError, ValueError, OSError) as error:
        raise UserError(_explain(model, error)) from error


def cached_folder(model: ModelConfig) -> Path | None:
    """For a hub id whose config has been fetched before. It asks no server."""
    config = try_to_load_from_cache(model.path, "config.json", revision=model.revision)
    return Path(config).parent if isinstance(config, str) else None


@functools.cache
def _fetch(repository: str, revision: str | None, weights: bool) -> Path:
    patterns = _SMALL_FILES + _WEIGHTS if weights else _SMALL_FILES
    watched = weights and os.environ.get("LOCAL_RANK", "0") == "0" and sys.stderr.isatty()
    with contextlib.nullcontext() if watched else disable_progress_bars():
        return Path(
            snapshot_download(repository, revision=revision, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS)
        )


def _explain(model: ModelConfig, error: Exception) -> str:
    subject = f"model.path={model.path}"
    # With nothing in the cache, the client wraps the hub's own answer.
    cause = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(cause, errors.HFValidationError):
        return f"{subject} is neither a folder nor a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct."
    if isinstance(cause, errors.GatedRepoError):
        return f"{subject} is gated. Ask for access at https://huggingface.co/{model.path}, then run `hf auth login`."
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"model.revision={model.revision} does not exist in {model.path}."
    if isinstance(cause, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return (
            f"{subject} is not a folder, and the hub has no such model that you may read. "
            "Check the name; for a private or gated model, run `hf auth login`."
        )
    if isinstance(error, OSError) and error.errno is not None and not isinstance(error, ConnectionError):
        return f"Cannot store {model.path} in the hub's cache: {error}. HF_HOME chooses another folder."
    return (
        f"{subject} is not a folder or wholly in the cache, and the hub cannot be reached. "
        "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or point model.path at a downloaded copy."
    )
