"""Folders that are whole or invisible, even after a power cut: written aside, synced, renamed."""

import contextlib
import errno
import itertools
import os
import shutil
from pathlib import Path


def aside(target: Path) -> Path:
    """Return the hidden path at which `target` is written before it is renamed, and to which it moves to be deleted."""
    return target.with_name(f".{target.name}.partial")


def commit(target: Path) -> None:
    """Put what was written aside in the place of `target`."""
    for path in (*aside(target).rglob("*"), aside(target)):
        _sync(path)
    # No rename replaces a folder that has content. `tidy` brings the old one back if we die between the two.
    old = target.with_name(f".{target.name}.old")
    if target.exists():
        target.rename(old)
    aside(target).rename(target)
    _sync(target.parent)
    shutil.rmtree(old, ignore_errors=True)


def publish(source: Path, target: Path) -> None:
    try:
        copy(source, aside(target))
        commit(target)
    finally:
        shutil.rmtree(aside(target), ignore_errors=True)


def copy(source: Path, target: Path) -> None:
    """Copy a folder without its permissions, so that the copy of a read-only one can be deleted."""
    target.mkdir()
    for each in source.iterdir():
        (copy if each.is_dir() else shutil.copyfile)(each, target / each.name)


def delete(folder: Path) -> None:
    folder.rename(aside(folder))
    shutil.rmtree(aside(folder), ignore_errors=True)


def set_aside(folder: Path, why: str) -> Path:
    """Rename a folder so that its name is free, and return its new path."""
    names = (folder.with_name(f"{folder.name}.{why}{number if number > 1 else ''}") for number in itertools.count(1))
    return folder.rename(next(name for name in names if not name.exists()))


def tidy(parent: Path, names: str) -> None:
    """Undo what a run that died had half done to the folders that match `names`."""
    for old in parent.glob(f".{names}.old"):
        if (target := old.with_name(old.name[1 : -len(".old")])).exists():
            shutil.rmtree(old)
        else:
            old.rename(target)
    for partial in parent.glob(f".{names}.partial"):
        shutil.rmtree(partial)


def _sync(path: Path) -> None:
    """Flush a file or a folder to the disk."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
                raise
