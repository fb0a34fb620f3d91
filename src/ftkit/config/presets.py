"""Listing the presets: the options of Hydra's config groups, bundled or in the user's folders."""

from collections.abc import Sequence
from pathlib import Path

from ftkit.errors import UserError

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries configs/ and recipes/ inside the package; a checkout has them at its top.
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parents[1]


def preset_names(group: str) -> list[str]:
    """Return the names of a group's bundled presets."""
    return list(preset_files(group))


def preset_files(group: str, folders: Sequence[Path] = ()) -> dict[str, Path]:
    """Return a group's files by name. One in an earlier folder hides later and bundled ones of that name."""
    patterns = ("*.py", "*.yaml") if group == "recipe" else ("*.yaml",)  # a recipe needs no keys beside its code
    groups = [folder / group for folder in (BUNDLED / "configs", *reversed(folders))]
    files = {file.stem: file for folder in groups for pattern in patterns for file in folder.glob(pattern)}
    return {name: files[name] for name in sorted(files) if not name.startswith(("_", "."))}


def config_folder(path: str, flag: str = "--config-dir") -> Path:
    """Return the absolute path of a folder of presets that `flag` names."""
    if not (folder := Path(path).expanduser()).is_dir():
        raise UserError(f"{flag} {path} is not a folder.")
    return folder.resolve()
