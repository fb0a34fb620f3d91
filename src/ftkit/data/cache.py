"""The token cache: a folder for each key, built once however many processes ask for it.

An entry is a copy of the user's data. So only its owner can read it, its files are checked before use, and the least
recently used entries are deleted when the cache outgrows its limit.
"""

import contextlib
import fcntl
import json
import math
import os
import re
import shutil
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import xxhash
from filelock import FileLock, Timeout

from ftkit.data.images.files import SeenFile, look_at
from ftkit.data.store import PROGRESS_FILE, Store
from ftkit.errors import UserError
from ftkit.runtime.job_progress import record_progress

T = TypeVar("T")

DEFAULT_LIMIT_GIB = 20.0
_CHECKSUMS = "checksums.json"
_DIGESTS = "digests"  # the folder of the tables of `file_digests`
_DIGESTS_KEPT = 30 * 24 * 3600  # seconds after a table's last use
# Nothing else is ever listed or deleted, since FTKIT_CACHE may name a folder that holds other things too.
_ENTRY = re.compile(r"data/[0-9a-f]{32}(\.partial)?|torchtune/[0-9a-f]{32}\.(jsonl|partial)")


def cache_folder() -> Path:
    """Return the cache's folder: `FTKIT_CACHE`, or `ftkit` in the user's cache folder."""
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("FTKIT_CACHE") or Path(shared, "ftkit")).expanduser()


def size_limit() -> float:
    """Return the cache's limit in bytes."""
    text = os.environ.get("FTKIT_CACHE_GIB") or str(DEFAULT_LIMIT_GIB)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= math.inf:
            return float(text) * 2**30
    raise UserError(f"FTKIT_CACHE_GIB={text} is no size. It takes a number of GiB, such as 50.")


def digest(value: Any) -> str:
    """Hash a value that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def file_digest(path: Path) -> str:
    """Hash a file's content."""
    state = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            state.update(block)
    return state.hexdigest()


def file_state(path: Path | str) -> list[int] | None:
    """Return a file's inode, size and times, or None if it cannot be found. No edit leaves its ctime as it was."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return [found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def file_digests(paths: Sequence[Path], hash_file: Callable[[Path], Any] | None = None, name: str = "") -> list[Any]:
    """Hash those of the files whose state has changed since the last call under this `name`, and return every hash.

    The name defaults to the paths. Ranks take turns, so one reads the files, and the others find its hashes.
    """
    paths = [path.absolute() for path in paths]
    table = cache_folder() / _DIGESTS / f"{digest(name or paths)}.json"
    with contextlib.ExitStack() as stack:
        known: dict[str, Any] = {}
        found, hashes = {}, []
        with contextlib.suppress(OSError, ValueError):  # the cache may be read-only, or have no such table
            _make_private(table.parent)
            stack.enter_context(_lock(table))
            known = json.loads(table.read_bytes())
        for path in paths:
            key, is_settled = digest([path, state := file_state(path)]), state and _is_settled(state[-1])
            hashes.append(known[key] if key in known else (hash_file or file_digest)(path))
            if is_settled:
                found[key] = hashes[-1]
        with contextlib.suppress(OSError):
            table.touch(0o600)
            if found != known:
                table.write_text(json.dumps(found))
    return hashes


def _is_settled(changed_ns: int) -> bool:
    """Return whether another edit would get a later ctime. Some file systems count in whole seconds."""
    return abs(time.time_ns() - changed_ns) > (0.05e9 if changed_ns % 10**9 else 2e9)


def open_or_build(key: str, build: Callable[[Path], None]) -> Store:
    """Return the tokenised examples under `key`. If they are absent or stale, `build` writes them into a folder."""

    def read(folder: Path) -> Store:
        # No key can cover the image files, since only reading the rows shows which they are.
        if not images_are_unchanged((store := Store(folder)).seen_files(), key):
            raise ValueError("an image has changed")
        return store

    return open_entry(key, build, read)


def images_are_unchanged(seen: Iterable[SeenFile], key: str) -> bool:
    """Return whether the image files of the entry under `key` still hold what they held when it was built."""
    touched = [file for file in seen if file_state(file.path) != file.state]
    paths = [Path(file.path) for file in touched]
    hashes = file_digests(paths, lambda path: look_at(str(path))[0].digest, f"images of {key}") if paths else []
    return hashes == [file.digest for file in touched]


def open_entry(key: str, build: Callable[[Path], None], read: Callable[[Path], T]) -> T:
    """Return `read(folder)` for the entry under `key`, which no process deletes while that result is alive.

    `read` raises ValueError or OSError for a stale entry. Whoever gets the lock builds. If it fails or dies, the next
    one tries, and meets the same fault itself.
    """
    folder, limit = cache_folder() / "data" / key, size_limit()
    with contextlib.suppress(OSError, ValueError):
        return _open(folder, read)
    try:
        _make_private(folder.parent)
        with _lock(folder):
            with contextlib.suppress(OSError, ValueError):
                return _open(folder, read)
            _write(folder, build)
            try:
                opened = _open(folder, read)
            except ValueError as error:
                raise UserError(f"The data changed while it was read: {error}. Start again.") from error
        _trim(limit)
    except OSError as error:
        raise UserError(
            f"Cannot write the data cache in {folder.parent}: {error}. FTKIT_CACHE chooses another."
        ) from error
    return opened


def _make_private(folder: Path) -> None:
    for each in (folder.parent, folder):
        each.mkdir(0o700, parents=True, exist_ok=True)


def _lock(entry: Path, timeout: float = -1) -> FileLock:
    return FileLock(entry.with_suffix(".lock"), timeout, mode=0o600)


def _write(folder: Path, build: Callable[[Path], None]) -> None:
    """Build an entry beside its place, and move it there. A build that has saved its progress is left to go on."""
    aside = folder.with_suffix(".partial")

    def discard_unless_resumable() -> None:
        if not (aside / PROGRESS_FILE).exists():
            shutil.rmtree(aside, ignore_errors=True)

    shutil.rmtree(folder, ignore_errors=True)
    discard_unless_resumable()
    aside.mkdir(0o700, exist_ok=True)
    try:
        build(aside)
        (aside / _CHECKSUMS).write_text(json.dumps({file.name: file_digest(file) for file in _contents(aside)}))
        for file in aside.iterdir():
            file.chmod(0o600)
        aside.rename(folder)
        record_progress(f"cache {folder.name}")
    finally:
        discard_unless_resumable()


def _contents(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if not file.name.startswith((_CHECKSUMS, ".")))


def _open(folder: Path, read: Callable[[Path], T]) -> T:
    """Verify an entry's checksums, and read it under a shared lock that lasts as long as the result."""
    with contextlib.ExitStack() as stack:
        listing = stack.enter_context((folder / _CHECKSUMS).open("rb"))
        with contextlib.suppress(OSError):  # some file systems have no locks
            fcntl.flock(listing, fcntl.LOCK_SH)
        files = _contents(folder)
        if json.load(listing) != {file.name: own for file, own in zip(files, file_digests(files), strict=True)}:
            raise ValueError("its files do not match their checksums")
        opened = read(folder)
        with contextlib.suppress(OSError):  # the cache may be read-only
            os.utime(folder)
        weakref.finalize(opened, stack.pop_all().close)
    return opened


@dataclass(frozen=True)
class Entry:
    """One folder of the cache, as `ftkit cache` lists it."""

    path: Path
    size: int  # bytes
    used: float  # seconds since the epoch

    @property
    def sources(self) -> list[str]:
        """The data files that it was made from, where it says."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            return list(map(str, json.loads((self.path / "manifest.json").read_bytes())["files"]))
        return []

    def delete(self) -> bool:
        """Delete the entry unless a process is building or reading it, and return whether it is gone."""
        with contextlib.suppress(Timeout, OSError), _lock(self.path, timeout=0):
            if (self.path / _CHECKSUMS).exists():
                with (self.path / _CHECKSUMS).open("r+b") as listing:
                    fcntl.flock(listing, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    (self.path / _CHECKSUMS).unlink()
            (shutil.rmtree if self.path.is_dir() else os.unlink)(self.path)
        return not self.path.exists()


def entries() -> list[Entry]:
    """List the cache, the least recently used entry first."""
    root, found = cache_folder(), []
    for path in (*root.glob("data/*"), *root.glob("torchtune/*")):
        if _ENTRY.fullmatch(path.relative_to(root).as_posix()):
            with contextlib.suppress(OSError):  # another process has just deleted it, or it is another user's
                files = list(path.iterdir()) if path.is_dir() else [path]
                found.append(Entry(path, sum(file.stat().st_size for file in files), path.stat().st_mtime))
    return sorted(found, key=lambda entry: entry.used)


def _trim(limit: float) -> None:
    """Delete entries until the rest fit, and make private those that an earlier release left readable."""
    for table in (cache_folder() / _DIGESTS).glob("[0-9a-f]" * 32 + ".json"):
        with contextlib.suppress(OSError):
            if table.stat().st_mtime < time.time() - _DIGESTS_KEPT:
                table.unlink()
                table.with_suffix(".lock").unlink()
    found = entries()
    excess = sum(entry.size for entry in found) - limit
    for entry in found:
        if excess > 0 and entry.delete():
            excess -= entry.size
            continue
        with contextlib.suppress(OSError):
            if (mode := entry.path.stat().st_mode) & 0o077:
                entry.path.chmod(mode & 0o700)
