"""Models and data sets on the Hugging Face hub: resolving a revision to a commit, and downloading its files.

Every request is retried. The ranks of a node take turns under a file lock, so one of them asks the hub and the others
find the answer in its cache.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import socket
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import psutil
from filelock import FileLock
from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_cached_repo_tree,
    get_session,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import build_hf_headers, disable_progress_bars, hf_raise_for_status, validate_repo_id

from ftkit.config.schema import ModelConfig
from ftkit.errors import UserError
from ftkit.runtime import log
from ftkit.runtime.job_progress import record_progress
from ftkit.runtime.retries import HUB_ERRORS, WAITS, cause_of, describe, is_disk_error, status_of, with_retries

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_OTHER_FORMATS = ["original/*", "onnx/*", "coreml/*", "metal/*"]
_WEIGHTS, _WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
_COMMIT = re.compile("[0-9a-f]{40}")
_THREADS = 8
_TIMEOUT = 30  # seconds
_RETRIES_WITH_A_COPY = 2
_REMEMBERED_LAUNCHES = 256
_pins: list[dict[str, Any]] = []  # the tables of the open `pinning` blocks
_resolved: dict[str, str] = {}  # the commits that this process has found since the last `pinning` block began


@contextlib.contextmanager
def pinning(earlier: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Hold each branch or tag at one commit inside the block: the one in `earlier`, or else the first that is found.

    Yields the table of those commits, which fills as the run fetches things. A checkpoint stores it as `earlier` for
    the resumed run, which so goes on with the same model and data after their authors have pushed.
    """
    _resolved.clear()
    _pins.append({name: commit for name, commit in earlier.items() if _COMMIT.fullmatch(str(commit))})
    try:
        yield _pins[-1]
    finally:
        _pins.pop()


@dataclass(frozen=True)
class Repository:
    """A model or a data set on the hub, as the user has named it under the config's `key`."""

    kind: Literal["model", "dataset"]
    name: str
    revision: str | None = None
    key: str = "model.path"

    @property
    def cache(self) -> Path:
        """Its folder in the hub's cache."""
        return Path(constants.HF_HUB_CACHE).expanduser().resolve() / f"{self.kind}s--{self.name.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        """Return the folder that holds the downloaded files of a commit."""
        return self.cache / "snapshots" / commit

    def commit(self, cached: Callable[[], str | None]) -> str:
        """Return the commit that the revision stands for. Where the hub cannot say, it is `cached()`."""
        name = f"{self.kind} {self.name}" + (f"@{self.revision}" if self.revision else "")
        pins = _pins[-1] if _pins else {}
        if _COMMIT.fullmatch(self.revision or ""):
            return str(pins.setdefault(name, self.revision))
        if name not in pins and name not in _resolved:
            with self.explaining(), self.lock("commit"):
                _resolved[name] = self._once_for_the_node(name, lambda: self._ask_for_commit(cached()))
        return str(pins.setdefault(name, _resolved.get(name)))

    def _once_for_the_node(self, name: str, ask: Callable[[], str]) -> str:
        """Return `ask()`, or what it gave an earlier rank of the same launch. Those have one parent process."""
        if os.environ.get("LOCAL_WORLD_SIZE", "1") == "1":
            return ask()
        launcher = psutil.Process(os.getppid())
        launch = f"{socket.gethostname()} {launcher.pid} {launcher.create_time():.0f} {name}"
        if launch not in (answers := self.read_note("launches") or {}):
            answers = dict([*answers.items(), (launch, ask())][-_REMEMBERED_LAUNCHES:])
            self.write_note("launches", answers)
        return str(answers[launch])

    def _ask_for_commit(self, cached: str | None) -> str:
        ask = functools.partial(HfApi().repo_info, self.name, repo_type=self.kind, revision=self.revision)
        try:
            commit = with_retries(lambda: ask(timeout=_TIMEOUT), _RETRIES_WITH_A_COPY if cached else len(WAITS)).sha
        except HUB_ERRORS as error:
            if cached is None or isinstance(error, errors.RevisionNotFoundError):
                raise
            if not isinstance(error, errors.OfflineModeIsEnabled):
                log.warn(f"The hub failed ({describe(error)}), so {self.name} is the cached commit {cached[:8]}.")
            return cached
        if not _COMMIT.fullmatch(str(commit)):
            raise ValueError("its answer names no commit")
        if self.kind == "model":  # as the hub's client does, so that transformers finds the model offline too
            _write_quietly(self.cache / "refs" / (self.revision or "main"), str(commit))
        return str(commit)

    def download(self, commit: str, files: Sequence[str]) -> None:
        """Put these files into the commit's snapshot, after checking that the disk has room for them."""
        if not self.missing(commit, files):
            return
        with self.explaining(), self.lock("download"), _progress_bars(sys.stderr.isatty()):
            missing = self.missing(commit, files)
            found = _in_threads(lambda file: self._download(commit, file, dry_run=True), missing)
            needed = sum(each.file_size or 0 for each in found if each.will_download)
            free = shutil.disk_usage(next(each for each in (self.cache, *self.cache.parents) if each.exists())).free
            if needed > free:
                raise UserError(
                    f"{self.key}={self.name} needs {needed / 2**30:,.1f} GiB of disk space, and {self.cache.parent} "
                    f"has {free / 2**30:,.1f} GiB free. Make room, or choose another folder with HF_HOME."
                )
            _in_threads(lambda file: self._download(commit, file), missing)

    def download_any(self, commit: str, choices: Sequence[Sequence[str]]) -> None:
        """Download the first file of each choice that the repository has. They are small, such as images."""

        def first(files: Sequence[str]) -> None:
            for file in files if len(self.missing(commit, files)) == len(files) else ():
                # The cache also remembers which files a commit lacks.
                if try_to_load_from_cache(self.name, file, revision=commit, repo_type=self.kind) is None:
                    with contextlib.suppress(errors.RemoteEntryNotFoundError):
                        self._download(commit, file)
                        return

        with self.explaining(), _progress_bars(False):
            _in_threads(first, choices)

    def read_range(self, commit: str, file: str, start: int, size: int) -> bytes:
        """Return part of a file, without downloading the rest where possible. A negative `start` is from its end."""
        url = hf_hub_url(self.name, file, repo_type=self.kind, revision=commit)

        def request(first: int) -> bytes | None:
            headers = build_hf_headers() | {"Range": f"bytes={first}-{first + size - 1}"}
            with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT) as response:
                hf_raise_for_status(response)
                return bytes(response.read()) if response.status_code == 206 else None

        if self.missing(commit, [file]):
            with self.explaining():
                first = start if start >= 0 else max(self._download(commit, file, dry_run=True).file_size + start, 0)
                if (content := with_retries(lambda: request(first))) is not None:
                    return content
            self.download(commit, [file])
        with (path := self.snapshot(commit) / file).open("rb") as whole:
            whole.seek(start if start >= 0 else max(path.stat().st_size + start, 0))
            return whole.read(size)

    def missing(self, commit: str, files: Sequence[str]) -> list[str]:
        """Return those of the files that have not been downloaded."""
        return [file for file in files if not os.path.isfile(self.snapshot(commit) / file)]

    def _download(self, commit: str, file: str, dry_run: bool = False) -> Any:
        result = with_retries(
            lambda: hf_hub_download(self.name, file, repo_type=self.kind, revision=commit, dry_run=dry_run)
        )
        if not dry_run:
            record_progress(f"download {self.name} {commit} {file}")
        return result

    def read_note(self, subject: object) -> Any:
        """Return what `write_note` stored under the subject, or None."""
        with contextlib.suppress(OSError, ValueError):
            return json.loads(self._note(subject).read_bytes())
        return None

    def write_note(self, subject: object, value: Any) -> None:
        """Store a fact about the repository beside its files, so that it travels with a copy of the hub's cache."""
        if self.read_note(subject) != value:
            _write_quietly(self._note(subject), json.dumps(value))

    def _note(self, subject: object) -> Path:
        return self.cache / ".ftkit" / hashlib.sha256(json.dumps(subject, default=str).encode()).hexdigest()[:32]

    @contextlib.contextmanager
    def lock(self, purpose: str) -> Iterator[None]:
        """Wait until no other process holds the repository for this purpose. A read-only cache has no locks."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):
                stack.enter_context(FileLock(self.cache.parent / ".locks" / self.cache.name / f"ftkit-{purpose}.lock"))
            yield

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn an error of the hub's client into a `UserError` that names the cause and the cure."""
        try:
            validate_repo_id(self.name)
            yield
        except HUB_ERRORS as error:
            raise _explain(self, error) from error


class MissingFile(UserError):
    """The repository exists, and lacks a file."""


def _explain(repository: Repository, error: Exception) -> UserError:
    subject, status = f"{repository.key}={repository.name}", status_of(error)
    noun, local = ("model", "a folder") if repository.kind == "model" else ("data set", "a file or a folder")
    if isinstance(error, errors.HFValidationError):
        return UserError(f"{subject} is neither a folder nor a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    if cause_of(error, errors.GatedRepoError):
        page = f"https://huggingface.co/{'' if repository.kind == 'model' else 'datasets/'}{repository.name}"
        return UserError(f"{subject} is gated. Ask for access at {page}, then run `hf auth login`.")
    if cause_of(error, errors.RevisionNotFoundError):
        key, revision = f"{repository.key.rpartition('.')[0]}.revision", repository.revision
        missing = f"{key}={revision}" if revision else "The commit that the run began with"
        return UserError(f"{missing} does not exist in {repository.name}. To take the newest commit, set {key}=main.")
    if absent := cause_of(error, errors.RemoteEntryNotFoundError):
        return MissingFile(f"{subject} lacks the file {absent.response.url.path.rpartition('/')[2]}.")
    if cause_of(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return UserError(
            f"{subject} is not {local}, and the hub has no such {noun} that you may read. "
            f"Check the name; for a private or gated {noun}, run `hf auth login`."
        )
    if is_disk_error(error):
        return UserError(f"Cannot store {repository.name} in the hub's cache: {error}. HF_HOME chooses another folder.")
    if status is not None or isinstance(error, RuntimeError | errors.XetDownloadError):
        return UserError(
            f"Cannot download {subject}, since the hub keeps failing ({describe(error)}). Start again later: the files "
            "that are complete stay in the cache."
        )
    return UserError(
        f"{subject} is not {local} or wholly in the cache, and the hub cannot be reached ({describe(error)}). "
        f"Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or point {repository.key} at a downloaded copy."
    )


def _in_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    pool = ThreadPoolExecutor(_THREADS)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def _progress_bars(shown: bool) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if shown else disable_progress_bars()


def _write_quietly(file: Path, text: str) -> None:
    """Replace a file in one step, unless the cache is read-only."""
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        (aside := file.with_name(f"{file.name}.{os.getpid()}.tmp")).write_text(text)
        aside.replace(file)


def model_folder(model: ModelConfig, *, weights: bool = False) -> Path:
    """Return the folder with the model's config and tokenizer, and its weights too if asked. A hub id is downloaded."""
    folder = Path(model.path).expanduser()
    if folder.is_dir():
        if model.revision is not None:
            raise UserError(f"model.revision applies to a hub id, and {model.path} is a folder. Set it to null.")
        return folder
    return _fetch(model.path, model.revision, weights)


def _fetch(name: str, revision: str | None, weights: bool) -> Path:
    repository = Repository("model", name, revision)
    commit = repository.commit(lambda: _cached_commit(repository))
    _download_small_files(repository, commit)
    if weights:
        repository.download(commit, _weight_files(repository, commit))
        if commit == _last_seen(repository):
            repository.write_note(["with weights", revision or "main"], commit)
    return repository.snapshot(commit)


def model_commit(model: ModelConfig) -> str | None:
    """Return the hub's commit that the model's files come from, or None for a folder."""
    return None if Path(model.path).expanduser().is_dir() else model_folder(model).name


def cached_folder(model: ModelConfig) -> Path | None:
    """Return the folder of a hub id whose config has been downloaded before. It asks no server."""
    config = try_to_load_from_cache(model.path, "config.json", revision=model.revision)
    return Path(config).parent if isinstance(config, str) else None


@functools.cache
def _download_small_files(repository: Repository, commit: str) -> None:
    patterns: dict[str, Any] = {"allow_patterns": _SMALL_FILES, "ignore_patterns": _OTHER_FORMATS}
    with repository.explaining(), repository.lock("config"), _progress_bars(False):
        with_retries(lambda: snapshot_download(repository.name, revision=commit, **patterns))


def _weight_files(repository: Repository, commit: str) -> list[str]:
    """Return the safetensors files that transformers would load: the single one, or else those that the index names."""
    folder, listed = repository.snapshot(commit), []
    with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
        listed = [file.path for file in get_cached_repo_tree(repository.name, revision=commit)]
    if _WEIGHTS in listed or (folder / _WEIGHTS).is_file():
        return [_WEIGHTS]
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        return sorted(set(map(str, json.loads((folder / _WEIGHTS_INDEX).read_bytes())["weight_map"].values())))
    return []  # loading the weights says what is wrong


def _last_seen(repository: Repository) -> str | None:
    with contextlib.suppress(OSError):
        return (repository.cache / "refs" / (repository.revision or "main")).read_text()
    return None


def _cached_commit(repository: Repository) -> str | None:
    """Return the revision's latest commit whose weights are in the cache, or else the latest whose config is.

    A command that needs only the tokenizer may have seen a newer commit since `ftkit prepare` fetched the weights.
    """
    seen = [_last_seen(repository), repository.read_note(["with weights", repository.revision or "main"])]
    commits = [commit for commit in seen if commit and repository.snapshot(commit).is_dir()]
    for commit in commits:
        if (files := _weight_files(repository, commit)) and not repository.missing(commit, files):
            return str(commit)
    return next(iter(commits), None)
