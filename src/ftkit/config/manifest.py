"""A checkpoint's `checkpoint.json`, and where checkpoints are found. docs/checkpoints.md gives the format."""

import dataclasses
import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftkit.errors import UserError

FORMAT_VERSION = 1
MANIFEST_FILE = "checkpoint.json"
_NAME = re.compile(r"step_([0-9]{6,})")


class Damaged(UserError):
    """A checkpoint that cannot be used. An earlier one may still be whole."""

    def __init__(self, folder: Path, fault: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {fault}.")


@dataclass
class Progress:
    """How far a run has got."""

    step: int = 0  # steps done
    position: int = 0  # examples taken, over all epochs
    validated_step: int = 0  # the last step whose validation is in the metrics
    best_step: int | None = None  # in a run that keeps its best adapter
    best_loss: float | None = None  # or the negative of the metric in `eval.select`
    validations_since_best: int = 0

    def is_out_of_patience(self, patience: int | None) -> bool:
        """Return whether a run with this `eval.patience` has stopped early."""
        return isinstance(patience, int) and self.validations_since_best >= patience


@dataclass(frozen=True)
class Manifest:
    """The content of `checkpoint.json`."""

    progress: Progress
    config: dict[str, Any]  # by dotted key
    plan: dict[str, Any]  # what some `auto` keys had become
    fingerprints: dict[str, dict[str, Any]]  # for each input, its properties by name
    files: dict[str, str] = dataclasses.field(default_factory=dict)  # path to SHA-256

    @property
    def is_final(self) -> bool:
        """Whether the run had done all the steps that it then planned, or had stopped early."""
        is_last = isinstance(steps := self.plan.get("steps"), int) and self.progress.step >= steps
        return is_last or self.progress.is_out_of_patience(self.config.get("eval.patience"))


def checkpoint_name(step: int) -> str:
    return f"step_{step:06d}"


def checkpoints_in(run: Path) -> dict[int, Path]:
    """Return a run's checkpoint folders by step, the newest first, whole or not."""
    found = {int(name[1]): each for each in run.glob("checkpoints/step_*") if (name := _NAME.fullmatch(each.name))}
    return dict(sorted(found.items(), reverse=True))


def named_checkpoints(path: str) -> list[Path]:
    """Return the checkpoints that `resume=path` may continue from, the newest first. A bare adapter gives none."""
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise UserError(f"resume={path} is not a folder. It takes auto, a checkpoint, a run's folder or an adapter.")
    real = folder.resolve()
    for candidate in (folder, real.parent) if real.name == "adapter" else (folder,):
        named_like_one = _NAME.fullmatch(candidate.name) and candidate.parent.name == "checkpoints"
        if named_like_one or (candidate / MANIFEST_FILE).exists():
            return [candidate]
    return list(checkpoints_in(real.parent if real.name == "checkpoints" else folder).values())


def manifest_text(manifest: Manifest) -> str:
    content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(manifest)}
    return json.dumps(content | {"checksum": _checksum(content)}, indent=1) + "\n"


def read_manifest(folder: Path) -> Manifest:
    """Read and verify a checkpoint's `checkpoint.json`."""
    try:
        content = json.loads((folder / MANIFEST_FILE).read_bytes())
        # Before the checksum, which a later format may compute differently.
        if (version := content["format_version"]) > FORMAT_VERSION:
            raise UserError(
                f"The checkpoint {folder} has format version {version}, which is newer than this ftkit's "
                f"({FORMAT_VERSION}). Upgrade ftkit to resume it."
            )
        if content.pop("checksum") != _checksum(content):
            raise Damaged(folder, f"{MANIFEST_FILE} does not match its checksum")
        stored = {"validations_since_best": 0, **content["progress"]}  # ftkit 0.1 did not count them
        progress = Progress(**{field.name: stored[field.name] for field in dataclasses.fields(Progress)})
        counts = (progress.step, progress.position, progress.validations_since_best)
        if not all(type(count) is int and count >= 0 for count in counts):
            raise ValueError("its step and position must be whole numbers")
        manifest = Manifest(progress, *(dict(content[part]) for part in ("config", "plan", "fingerprints", "files")))
        _check_links(folder, manifest)
        return manifest
    except FileNotFoundError as error:
        raise Damaged(folder, f"{MANIFEST_FILE} is missing") from error
    except (NotADirectoryError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise Damaged(folder, f"{MANIFEST_FILE} cannot be read ({type(error).__name__}: {error})") from error
    except OSError as error:  # such as a lack of permission, which says nothing about the checkpoint
        raise UserError(f"Cannot read the checkpoint {folder}: {error}") from error


def _check_links(folder: Path, manifest: Manifest) -> None:
    """Refuse a symbolic link that does not lead to one of the checkpoint's own files.

    It could lead to any of this user's files, which resuming would copy. The hub's cache has harmless links.
    """
    for link in (each for each in folder.rglob("*") if each.is_symlink() and each != folder / MANIFEST_FILE):
        name = link.relative_to(folder).as_posix()
        if name not in manifest.files or not link.is_file():
            raise Damaged(folder, f"{name} is a link, and not one of its files")
        with link.open("rb") as content:
            if hashlib.file_digest(content, "sha256").hexdigest() != manifest.files[name]:
                raise Damaged(folder, f"{name} does not match its checksum")


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
