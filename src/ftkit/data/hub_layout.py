"""Data sets on the hub, and folders laid out like them.

`datasets` says which files make a split. ftkit's own readers read them, so a hub file gives the same tokens as its
local copy.
"""

import contextlib
import json
import os
import re
from pathlib import Path
from urllib.parse import unquote

from huggingface_hub import errors, hf_hub_download

from ftkit.data.cache import cache_folder, digest
from ftkit.data.readers.kinds import kind_by_name
from ftkit.data.sources import Source
from ftkit.errors import UserError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_FILE = re.compile(r"hf://datasets/(?P<repository>[^@]+)@(?P<revision>[^/]+)/(?P<file>.+)")


def could_be_hub_id(path: str) -> bool:
    """A mistyped local path must not be sent to the hub: `data/chats.jsonl` is no id."""
    return bool(_HUB_ID.fullmatch(path)) and not kind_by_name(path)


def declares_subsets(folder: Path) -> bool:
    card = folder / "README.md"
    if not os.path.isfile(card):
        return False
    header = re.match(r"\s*---\n(.*?)\n---", card.read_text(encoding="utf-8-sig", errors="replace"), re.DOTALL)
    return bool(header and re.search(r"^configs:", header[1], re.MULTILINE))


def list_splits(source: Source, on_hub: bool) -> dict[str, list[str]]:
    """Each split's files. The hub's answer is kept, for nodes that cannot reach it later."""
    kept = cache_folder() / "hub" / f"{digest([source.path, source.name])}.json"
    subject = f"{source.path_key}={source.path}"
    try:
        splits = _ask_datasets(source.path if on_hub else str(Path(source.path).expanduser().resolve()), source.name)
    except Exception as error:  # `datasets` and its HTTP client share no base class
        cause = str(error).partition("\n")[0]
        if not on_hub or (isinstance(error, ValueError) and "config" in cause.lower()):
            advice = "dataset.name chooses a subset."
            raise UserError(
                f"Cannot read {subject}: {str(error).partition('Example of')[0].strip()} {advice}"
            ) from error
        with contextlib.suppress(OSError, ValueError):
            return json.loads(kept.read_text())
        raise UserError(
            f"{subject} is not a file or a folder, and the hub gave no such data set: {cause.rstrip('.')}. "
            "Check the name and the network; for a private or gated data set, run `hf auth login`."
        ) from error
    if on_hub:
        with contextlib.suppress(OSError):  # without the copy, only offline starts fail, and they say so
            kept.parent.mkdir(parents=True, exist_ok=True)
            aside = kept.with_suffix(f".{os.getpid()}")
            aside.write_text(json.dumps(splits))
            aside.replace(kept)
    return splits


def _ask_datasets(path: str, name: str | None) -> dict[str, list[str]]:
    from datasets import load_dataset_builder

    files = load_dataset_builder(path, name).config.data_files
    if not files:
        raise FileNotFoundError("it lists no data files")
    return {str(split): [str(file) for file in own] for split, own in files.items()}


def fetch(file: str) -> tuple[Path, str]:
    """The file on this machine, and its name for messages."""
    found = _HUB_FILE.fullmatch(file)
    if not found:
        return Path(file), file
    name = f"{found['repository']}/{found['file']}"
    try:
        revision = unquote(found["revision"])
        return Path(hf_hub_download(found["repository"], found["file"], repo_type="dataset", revision=revision)), name
    except (errors.HTTPError, errors.XetDownloadError, OSError) as error:
        cause, refused = str(error).partition("\n")[0].rstrip("."), isinstance(error, errors.RepositoryNotFoundError)
        advice = "For a gated data set, run `hf auth login`" if refused else "Check the network, and start again"
        raise UserError(f"Cannot download {name}: {cause}. {advice}.") from error
