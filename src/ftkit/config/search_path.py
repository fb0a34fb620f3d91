"""Hydra's search path for one command, and Hydra's expansion of a `defaults:` list into the configs that it names.

`hydra.compose` is not used, for three reasons. It does not say which file set a key, it takes one primary config, and
it replaces global state, so it would fail inside a Hydra app of the user's own.
"""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal import defaults_list
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository, ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.core_plugins.importlib_resources_config_source import ImportlibResourcesConfigSource
from hydra._internal.utils import create_config_search_path
from hydra.core.default_element import GroupDefault
from hydra.core.object_type import ObjectType
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ftkit.config.interpolation import escape
from ftkit.config.overrides import GROUPS
from ftkit.config.presets import BUNDLED, config_folder
from ftkit.config.yaml_files import read_config_file
from ftkit.errors import UserError, nearest

_PRIMARY = "_primary_"
_PLUGIN_EXTRAS = {"hydra/launcher": "submitit", "hydra/sweeper": "optuna"}

Option = str | list[str] | None


@dataclass
class Choices:
    """The option that is chosen for each config group. Hydra puts it in the place of the one that a list names."""

    options: dict[str, Option] = field(default_factory=dict)
    listed: set[str] = field(default_factory=set)  # the groups that some defaults list has named


@dataclass(frozen=True)
class Included:
    """One config of an expanded defaults list."""

    lineage: tuple[str, ...]  # from the primary's entry down to it, as `group/option`; empty for the primary itself
    keys: dict[str, Any]  # nested, and inside the config's package
    file: str | None


class _Folder(FileConfigSource):
    """A folder of YAML files, read within ftkit's limits. `recipe/NAME.py` is also an option of the group `recipe`."""

    def _code(self, config_path: str) -> Path | None:
        file = Path(self.path, f"{config_path}.py")
        return file if config_path.startswith("recipe/") and file.is_file() else None

    def is_config(self, config_path: str) -> bool:
        return super().is_config(config_path) or self._code(config_path.removesuffix(".py")) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        """Read an option's YAML file. Beside a recipe's code, it also sets `recipe` to that file."""
        file = Path(self.path, self._normalize_file_name(config_path))
        keys: dict[str, Any] = {}
        header: dict[str, str | None] = {"package": "_global_"}
        if file.is_file():
            keys, header = read_config_file(file), self._get_header_dict(file.read_text("utf-8-sig", errors="replace"))
        if config_path.partition("/")[0] in GROUPS and isinstance(keys.get("defaults"), list):
            keys["defaults"] = list(map(_as_part_of_the_preset, keys["defaults"]))
        if code := self._code(config_path):
            keys["recipe"] = escape(str(code))
        return ConfigResult(self.provider, str(file), OmegaConf.create(keys), header)


def _as_part_of_the_preset(entry: Any) -> Any:
    """Turn `/dataset: NAME` in a preset's defaults list into `/dataset/NAME`, which leaves the group free to choose."""
    for group in GROUPS:
        if isinstance(entry, dict) and isinstance(option := entry.get(f"/{group}"), str):
            return f"/{group}/{option}"
    return entry


class _Primary(FileConfigSource):
    """Serves keys that are in memory as Hydra's primary config, so that a file may have any name and place."""

    def __init__(self, keys: Mapping[str, Any]) -> None:
        super().__init__("primary", "")
        self._keys = dict(keys)

    def is_config(self, config_path: str) -> bool:
        return config_path == _PRIMARY

    def is_group(self, config_path: str) -> bool:
        return False

    def load_config(self, config_path: str) -> ConfigResult:
        return ConfigResult(self.provider, "", OmegaConf.create(self._keys), {"package": None})


class SearchPath:
    """The places where config groups are looked for: `first`, the bundled presets, `last`, and Hydra's own."""

    def __init__(self, first: Sequence[str] = (), last: Sequence[str] = ()) -> None:
        if not isinstance(version.getbase(), version.Version):  # unless the caller's own Hydra app has chosen
            version.setbase("1.3")
        setup_globals()
        self.first, self.last = tuple(first), tuple(last)
        self._loader = ConfigLoaderImpl(create_config_search_path(None))
        self._repository: ConfigRepository = self._loader.repository
        self._repository.sources[:0] = map(_source, dict.fromkeys((*first, str(BUNDLED / "configs"), *last)))

    def options(self, group: str, kind: ObjectType | None = ObjectType.CONFIG) -> list[str]:
        """Return the names of a group's options, or of another kind of entry."""
        return [name for name in self._repository.get_group_options(group, kind) if not name.startswith(("_", "."))]

    def expand(
        self, primary: Mapping[str, Any], choices: Choices, appended: Sequence[tuple[str, Option]] = (), name: str = ""
    ) -> list[Included]:
        """Return the configs that a primary config stands for, in the order in which they are merged.

        `appended` are the groups and options of `+GROUP=OPTION`. `choices` gains what the defaults lists choose.
        """
        repository = CachingConfigRepository(self._repository)
        repository.get_sources().insert(0, _Primary(primary))
        overrides = defaults_list.Overrides(repository, [])
        for group, option in choices.options.items():
            overrides.override_choices[group] = option
            overrides.override_metadata[group] = defaults_list.OverrideMetadata(external_override=True)
        for key, option in appended:
            group, _, package = key.partition("@")
            entry = GroupDefault(group=group, package=package or None, value=option, external_append=True)
            overrides.append_group_defaults.append(entry)
        with self._translating_errors(name):
            # Unlike `create_defaults_list`, this lets an override go unused. Another file's list may name its group.
            defaults, _ = defaults_list._create_defaults_list(
                repository, _PRIMARY, overrides, prepend_hydra=False, skip_missing=False
            )
            parents = {default.config_path: default.parent for default in defaults}
            included = []
            for default in defaults:
                loaded = repository.load_config(str(default.config_path))
                assert loaded is not None
                keys: Any = OmegaConf.to_container(loaded.config, resolve=False)
                for part in reversed(default.package.split(".") if default.package else []):
                    keys = {part: keys}
                included.append(Included(_lineage(default.config_path, parents), keys, loaded.path or None))
        choices.options = overrides.known_choices | overrides.override_choices
        choices.listed |= set(overrides.known_choices)
        return included

    def hydra_config(self, choices: Choices) -> DictConfig:
        """Return the `hydra` section, with the launcher and the sweeper that `choices` name."""
        words = [
            f"{group}={option}" for group, option in choices.options.items() if group.startswith(tuple(_PLUGIN_EXTRAS))
        ]
        with self._translating_errors("Hydra's own config"):
            section: DictConfig = self._loader.load_configuration(None, words, RunMode.RUN).hydra
        return copy.deepcopy(section)

    @contextlib.contextmanager
    def _translating_errors(self, name: str) -> Iterator[None]:
        """Turn Hydra's errors about the config `name` into `UserError`s."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that a list has no `_self_`, which then comes last
                yield
        except MissingConfigException as error:
            raise self._no_such_config(str(error.missing_cfg_file), name) from error
        except RecursionError:
            raise UserError(f"Cannot compose {name}: a defaults list leads back to its own file.") from None
        except (HydraException, OmegaConfBaseException, ValueError, AssertionError) as error:
            raise UserError(f"Cannot compose {name}: {str(error).replace(_PRIMARY, name)}") from error

    def _no_such_config(self, path: str, name: str) -> UserError:
        """Return the error for a config that a defaults list or an override names, with the nearest option."""
        group, _, option = path.rpartition("/")
        if (top := path.partition("/")[0]) in GROUPS:
            group, option = top, path.partition("/")[2]
        if not group or not (known := self.options(group)):
            return UserError(f"There is no config {path}.yaml for {name}. Put it beside the file, or in --config-dir.")
        advice = nearest(option, known)
        if group in ("model", "dataset"):
            advice += f" For a folder, a file or a hub id, use {group}.path={option}."
        elif (extra := _PLUGIN_EXTRAS.get(group)) and option.startswith(extra):
            advice = f"It needs Hydra's plugin: pip install 'ftkit[{extra}]'."
        return UserError(f"There is no preset {group}={option}. {advice}")


def _source(path: str) -> ConfigSource:
    if path.startswith("pkg://"):
        if not (package := ImportlibResourcesConfigSource("user", path)).available():
            raise UserError(f"hydra.searchpath: {path} is no package that can be imported.")
        return package
    return _Folder("user", str(config_folder(path.removeprefix("file://"), "hydra.searchpath")))


def _lineage(path: str | None, parents: Mapping[str | None, str | None]) -> tuple[str, ...]:
    return () if path is None or path == _PRIMARY else (*_lineage(parents.get(path), parents), path)
