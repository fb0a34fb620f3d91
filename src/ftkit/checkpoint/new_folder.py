"""The folder that a command writes for the user: never over anything of theirs, and whole or absent."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from ftkit.checkpoint import folders
from ftkit.errors import UserError


def refuse_taken(out: Path) -> None:
    """Raise `UserError` unless the resolved path `out` is free or an empty folder that can be replaced."""
    try:
        taken = os.path.lexists(out) and (not out.is_dir() or any(out.iterdir()))
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error}") from error
    if taken:
        raise UserError(f"{out} already exists, and is never overwritten. Name a new folder.")
    if os.path.ismount(out) or out == Path.cwd():
        raise UserError(f"{out} is in use as a mount point or the working folder. Name a new folder inside it.")


@contextlib.contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill, which then becomes `out`."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name[:100]}.partial-", dir=out.parent) as scratch:
            whole = Path(scratch) / "whole"
            (folder := folders.aside(whole)).mkdir()
            yield folder
            folders.commit(whole)
            whole.rename(out)  # it fails if anything has appeared in `out` meanwhile
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {out}: {error}") from error
