"""Completing commands, keys and presets in a shell, through Hydra's plugins for bash, zsh and fish."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.completion_plugin import CompletionPlugin
from omegaconf import DictConfig, OmegaConf

from ftkit.cli.arguments import ConfigParser, request_of
from ftkit.cli.main import COMMANDS
from ftkit.config.compose import Request, Stated, state
from ftkit.config.schema import Config
from ftkit.errors import UserError, nearest


def complete(action: str) -> None:
    """Do what `-sc install=SHELL`, `uninstall=SHELL` or `query=SHELL` asks. A shell sends the query at each Tab."""
    verb, _, shell = action.partition("=")
    found: list[Any] = Plugins.instance().discover(CompletionPlugin)
    plugins = {plugin.provides(): plugin for plugin in found}
    if verb not in ("install", "uninstall", "query"):
        raise UserError(f"-sc takes install=SHELL or uninstall=SHELL, not {action}.")
    if shell not in plugins:
        raise UserError(f"There is no completion for the shell {shell!r}. {nearest(shell, plugins)}")
    if verb == "query":
        matches = _matches(plugins[shell], os.environ.get("COMP_LINE", ""))
        print(("\n" if shell == "fish" else " ").join(matches))
    else:
        with _named_ftkit():
            getattr(plugins[shell](None), verb)()


@contextlib.contextmanager
def _named_ftkit() -> Iterator[None]:
    """Call the program ftkit inside the block. Hydra completes `sys.argv[0]`, which may be every Python."""
    program, sys.argv[0] = sys.argv[0], "ftkit"
    try:
        yield
    finally:
        sys.argv[0] = program


def _matches(plugin: type[Any], line: str) -> list[str]:
    """Return the words that may take the place of the last one on a command line."""
    *before, last = CompletionPlugin.strip_python_or_app_name(line).split(" ")
    before = [word for word in before if word]
    if not before and "=" not in last and "." not in last and "ftkit.run" not in line:
        return [command for command in COMMANDS if command.startswith(last)]
    if last.startswith("-") or (before and before[-1].startswith(("--config", "-cd", "-cp", "-cn"))):
        return []  # the shell then offers files
    try:
        arguments = ConfigParser("ftkit", "").parse_intermixed_args(_config_arguments(before))
        stated = state(dataclasses.replace(request_of(arguments), trusts_files=False))
    except UserError:
        stated = state(Request())
    return list(plugin(_Loader(stated))._query(None, last))


def _config_arguments(words: list[str]) -> list[str]:
    """Keep the flags for files and folders, with their values, and the overrides that are not sweeps."""
    flags = ("--config", "-cd", "-cp", "-cn")
    return [
        word
        for earlier, word in zip(["", *words], words, strict=False)
        if word.startswith(flags)
        or (earlier.startswith(flags) and "=" not in earlier)
        or ("=" in word and "," not in word and not word.startswith("-"))
    ]


class _Loader(ConfigLoaderImpl):
    """Answers a completion plugin's two questions from the words that have been typed so far."""

    def __init__(self, stated: Stated) -> None:
        self._stated = stated

    def get_group_options(  # type: ignore[override]
        self, group_name: str, results_filter: ObjectType | None = ObjectType.CONFIG, **_: Any
    ) -> list[str]:
        """Return a group's options, or with no group, the names of the groups."""
        search_path = self._stated.sources.search_path
        options = search_path.options(group_name, results_filter)
        if results_filter is ObjectType.GROUP and not group_name:  # not every folder beside a file is a group
            return [name for name in options if search_path.options(name)]
        return options

    def load_configuration(self, *_: Any, **__: Any) -> DictConfig:
        """Return the config whose keys and values are offered."""
        with contextlib.suppress(UserError):
            composed = self._stated.merge()
            return OmegaConf.create({**dataclasses.asdict(composed.config), **composed.unchecked})
        return OmegaConf.create(dataclasses.asdict(Config()))
