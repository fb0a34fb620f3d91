"""Stores by key, each built once however many processes ask for it, and whole or absent."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from ftkit.data.store import Store
from ftkit.errors import UserError


def cache_folder() -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("FTKIT_CACHE") or Path(shared, "ftkit")).expanduser()


def digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def file_digest(path: Path) -> str:
    """Of the content: times and sizes miss an edit that is quick, or a copy that keeps them."""
    state = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            state.update(block)
    return state.hexdigest()


def open_or_build(key: str, build: Callable[[Path], None]) -> Store:
    """Whoever gets the lock builds. If it fails or dies, the next one tries, and meets the same fault itself."""
    folder = cache_folder() / "data" / key
    if store := _current(folder):
        return store
    aside = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if store := _current(folder):
                return store
            for leftover in (folder, aside):
                shutil.rmtree(leftover, ignore_errors=True)
            aside.mkdir()
            try:
                build(aside)
                aside.rename(folder)
            finally:
                shutil.rmtree(aside, ignore_errors=True)
            return Store(folder)
    except OSError as error:
        raise UserError(
            f"Cannot write the data cache in {folder.parent}: {error}. FTKIT_CACHE chooses another."
        ) from error


def _current(folder: Path) -> Store | None:
    """No key can cover the image files, since only reading the rows shows which they are."""
    with contextlib.suppress(OSError, ValueError):
        if (store := Store(folder)).images_are_unchanged():
            return store
    return None
