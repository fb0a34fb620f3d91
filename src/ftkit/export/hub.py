"""`ftkit push`: uploading an adapter or an export to the Hugging Face hub, in one commit.

Files are chosen by their names, since people keep notes, keys and data in a model's folder.
"""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors
from huggingface_hub.utils import validate_repo_id

from ftkit.config.adapter_defaults import SETTINGS_FILE
from ftkit.errors import UserError
from ftkit.evaluate.settings import read_settings
from ftkit.export.gguf.modelfile import MODELFILE, PUBLIC_BASE
from ftkit.export.model_card import (
    CARD,
    hub_id,
    is_export_card,
    join_card,
    scores_section,
    split_card,
    with_training_facts,
)
from ftkit.export.model_files import is_model_file
from ftkit.runtime import log
from ftkit.runtime.retries import HUB_ERRORS, describe, is_disk_error, status_of, with_retries

_WEIGHTS = re.compile(r"(adapter_model|model(-\d+-of-\d+)?)\.safetensors|model\.safetensors\.index\.json|[^/]+\.gguf")
_CONFIGS = ("adapter_config.json", "config.json", "tokenizer_config.json")  # in which libraries note where things lay
_LOCAL_BASE = re.compile(r'^FROM "*/.*$', re.MULTILINE)
_OTHER_TOOLS_CARD = '# LoRA adapter\n\nLoad it with `peft.PeftModel.from_pretrained(base_model, "THIS_FOLDER")`.\n'

Files = dict[str, Path | bytes]


def push(path: str, repository: str, public: bool = False, scores: Path | None = None) -> str:
    """Upload the folder that `path` stands for, and return the repository's address.

    `scores` is a file with the output of `ftkit eval --json`, for the model card.
    """
    try:
        validate_repo_id(repository)
    except errors.HFValidationError as error:
        raise UserError(f"{repository} is not a repository's name, such as my-team/my-model.") from error
    folder, card = _folder_and_card(path)
    files, figures = _published_files(folder), scores_section("Evaluation", _read_scores(scores))
    api = HfApi()
    try:
        url = with_retries(lambda: api.create_repo(repository, private=not public, exist_ok=True))
        repository = url.repo_id  # with the user's own name in front, if it had none
        if card or figures:
            files[CARD] = "\n".join(filter(None, [(card or "").replace("THIS_FOLDER", repository), figures])).encode()
        found = with_retries(lambda: api.model_info(repository))
        _check_visibility(repository, bool(found.private), public)
        stale = [each.rfilename for each in found.siblings or () if _is_stale(each.rfilename, files)]
        log.info(f"Uploading {', '.join(files)} from {folder}")
        with_retries(lambda: _commit(api, repository, files, stale))
    except HUB_ERRORS as error:
        raise _explain(repository, error) from error
    log.info(f"It is {'public' if public else 'private'}." + (f" It replaced {', '.join(stale)}." if stale else ""))
    return str(url)


def _commit(api: HfApi, repository: str, files: Files, stale: list[str]) -> None:
    """The hub keeps the data that has arrived, by its hash. So another attempt sends only the rest."""
    additions = [CommitOperationAdd(name, content) for name, content in files.items()]
    api.create_commit(repository, [*additions, *map(CommitOperationDelete, stale)], commit_message="Upload with ftkit")


def _check_visibility(repository: str, is_private: bool, wants_public: bool) -> None:
    """A repository that exists keeps its visibility, so it must be the one that the user expects."""
    if not is_private and not wants_public:
        raise UserError(f"{repository} exists and is public, so nothing was uploaded. Add --public, or name another.")
    if is_private and wants_public:
        raise UserError(f"{repository} exists and is private. Leave out --public, or make it public in its settings.")


def _is_stale(name: str, files: Files) -> bool:
    """Return whether a file of an earlier upload would be loaded in the place of the new ones, or beside them."""
    if name in files or name.endswith(".gguf"):  # several quantisations often share a repository
        return False
    is_replaced = any(each.endswith(".safetensors") for each in files)
    return is_replaced and bool(_WEIGHTS.fullmatch(name) or name in ("adapter_config.json", "chat_template.jinja"))


def _folder_and_card(path: str) -> tuple[Path, str | None]:
    """Return the folder to upload, and its model card. An export has its own, and an adapter's is completed here."""
    folder = Path(path).expanduser().absolute()
    card = _read_text(folder / CARD)
    is_model = not (folder / "adapter_config.json").exists() and (
        any(folder.glob("*.gguf")) or (folder / "config.json").exists()
    )
    if is_model or is_export_card(card):
        if card is None:
            log.warn(f"{folder} has no {CARD}, so the repository gets no model card. `ftkit merge` writes one.")
        return folder, card
    settings = read_settings(path)
    # PEFT's own card is an empty form, with the base model's path in it.
    own = _read_text(settings.folder / CARD) if settings.written_by_ftkit else None
    if own is None and (settings.folder / CARD).exists():
        log.info(f"ftkit writes a model card in the place of the {CARD} that another tool has left.")
    header, body = split_card(own or join_card({"library_name": "peft", "tags": ["lora"]}, _OTHER_TOOLS_CARD))
    return settings.folder, with_training_facts(header, body, settings, is_default=False)


def _published_files(folder: Path) -> Files:
    """Return the files to upload by their names. Those that name a local path are edited."""
    files: Files = {}
    names = sorted(each.relative_to(folder).as_posix() for each in (*folder.glob("*"), *folder.glob("*/*.jinja")))
    for name in (each for each in names if (folder / each).is_file() and each != CARD):
        if name in _CONFIGS:
            files[name] = _without_paths(folder / name)
        elif name == MODELFILE:
            files[name] = _LOCAL_BASE.sub(f"FROM {PUBLIC_BASE}", _read_text(folder / name) or "", count=1).encode()
        elif _WEIGHTS.fullmatch(name) or is_model_file(name) or name == SETTINGS_FILE:
            files[name] = folder / name
        else:
            log.info(f"Leaving out {name}, which is no part of the model.")
    if not any(map(_WEIGHTS.fullmatch, files)):
        raise UserError(f"{folder} has no weights in safetensors or GGUF, so there is nothing to upload.")
    return files


def _without_paths(file: Path) -> bytes | Path:
    """Return a config in which each local path has become the hub id that it stands for, or null."""
    config = _read_json(file)
    is_path = {
        key: (
            hub_id(value) != value if key.endswith("name_or_path") else key.endswith("_file") and os.path.isabs(value)
        )
        for key, value in config.items()
        if isinstance(value, str) and value
    }
    if not any(is_path.values()):
        return file
    public = {key: hub_id(value) if is_path.get(key) else value for key, value in config.items()}
    if is_path.get("base_model_name_or_path") and public["base_model_name_or_path"] is None:
        log.warn(
            "The base model is a local folder, whose path is not uploaded. Whoever loads the adapter must name it."
        )
    return (json.dumps(public, indent=2) + "\n").encode()


def _read_scores(file: Path | None) -> Mapping[str, Any]:
    if file is None:
        return {}
    if not scores_section("", scores := _read_json(file)):
        raise UserError(f"--scores takes the output of `ftkit eval --json`, and {file} has no figures.")
    return scores


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {file}: {error}") from error


def _read_text(file: Path) -> str | None:
    try:
        return file.read_text(encoding="utf-8-sig") if file.is_file() else None
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {file}: {error}") from error


def _explain(repository: str, error: Exception) -> UserError:
    if status_of(error) in (401, 403) or isinstance(error, errors.LocalTokenNotFoundError):
        return UserError(f"You may not write to {repository}. Run `hf auth login` with a token that has write access.")
    if is_disk_error(error) or (isinstance(error, ValueError) and not isinstance(error, json.JSONDecodeError)):
        return UserError(f"Cannot upload to {repository}: {error}")
    return UserError(
        f"The upload to {repository} failed ({describe(error)}), and changed none of its files. Repeat the command: "
        "what has arrived is not sent again."
    )
