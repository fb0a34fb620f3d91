"""Finding and reading the YAML files that set keys: Hydra's groups and the user's own file."""

import copy
import functools
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ftkit.errors import UserError, nearest

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries configs/ and recipes/ inside the package; a checkout has them at its top.
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parents[1]


def preset_names(group: str, config_dir: str | None = None) -> list[str]:
    return list(preset_files(group, config_dir))


def preset_files(group: str, config_dir: str | None = None) -> dict[str, Path]:
    """By name. The user's own hide the bundled ones, and a recipe needs no keys beside its code."""
    patterns = ("*.py", "*.yaml") if group == "recipe" else ("*.yaml",)
    folders = [folder / group for folder in reversed(_search_path(config_dir))]
    files = {file.stem: file for folder in folders for pattern in patterns for file in folder.glob(pattern)}
    return {name: files[name] for name in sorted(files) if not name.startswith(("_", "."))}


def recipe_file(name: str) -> Path:
    own = name.endswith(".py")
    file = Path(name).expanduser() if own else BUNDLED / "recipes" / f"{name}.py"
    if not file.is_file():
        bundled = [each.stem for each in (BUNDLED / "recipes").glob("*.py")]
        raise UserError(f"recipe={name} does not exist. {'Check the path.' if own else nearest(name, bundled)}")
    return file


def own_recipe_file(name: str, config_dir: str | None) -> Path | None:
    """`recipe/NAME.py` in the user's folder."""
    if config_dir is None or name not in preset_files("recipe", config_dir):
        return None
    file = _search_path(config_dir)[0] / "recipe" / f"{name}.py"
    return file if file.is_file() else None


def read_preset(group: str, name: str, config_dir: str | None) -> dict[str, Any]:
    """The keys that a preset sets, its Hydra defaults list included."""
    if config_dir is None:
        return copy.deepcopy(_bundled_preset(group, name))
    return _compose_preset(group, name, config_dir)


@functools.cache  # Hydra takes a tenth of a second, and a sweep asks for each of its runs
def _bundled_preset(group: str, name: str) -> dict[str, Any]:
    return _compose_preset(group, name, None)


def _compose_preset(group: str, name: str, config_dir: str | None) -> dict[str, Any]:
    known = preset_names(group, config_dir)
    if name not in known:
        own = f" For a folder, a file or a hub id, use {group}.path={name}." if group in ("model", "dataset") else ""
        raise UserError(f"There is no preset {group}={name}. {nearest(name, known)}{own}")
    folders = ",".join(f"'file://{folder}'" for folder in _search_path(config_dir))
    try:
        with hydra.initialize_config_module("ftkit.config", version_base="1.3"):
            return _plain(hydra.compose(None, [f"hydra.searchpath=[{folders}]", f"+{group}={name}"]))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the preset {group}={name}: {error}") from error


def read_config_file(path: str) -> dict[str, Any]:
    try:
        # From bytes, YAML finds the encoding itself: UTF-8 or UTF-16, with or without a byte-order mark.
        with open(Path(path).expanduser(), "rb") as file:
            content = OmegaConf.load(file)
    except (OSError, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the config file {path}: {error}") from error
    if not isinstance(content, DictConfig):
        raise UserError(f"The config file {path} must hold keys and their values, not a list.")
    return _plain(content)


def _search_path(config_dir: str | None) -> list[Path]:
    if config_dir is None:
        return [BUNDLED / "configs"]
    if not (folder := Path(config_dir).expanduser()).is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder.")
    return [folder.resolve(), BUNDLED / "configs"]


def _plain(content: DictConfig) -> Any:
    return OmegaConf.to_container(content, resolve=False)
