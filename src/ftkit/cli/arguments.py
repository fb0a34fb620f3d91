"""The arguments that every command which takes config keys shares."""

import argparse
import dataclasses
import os
from pathlib import Path
from typing import Any, NoReturn

from ftkit.config.compose import Composed, Request, compose_request
from ftkit.config.presets import config_folder
from ftkit.config.recipes import is_own_recipe, recipe_file
from ftkit.errors import UserError, nearest
from ftkit.runtime import log


class Parser(argparse.ArgumentParser):
    """An argument parser whose complaints are `UserError`s."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


class ConfigParser(Parser):
    """Takes `KEY=VALUE` words and Hydra's flags for files and folders, in any order among a command's own flags.

    The parsed arguments have all the files in `config`, and all the folders in `config_dir`.
    """

    def __init__(self, prog: str, description: str, epilog: str | None = None) -> None:
        super().__init__(prog, description=description, epilog=epilog, formatter_class=argparse.RawTextHelpFormatter)
        add, repeated = self.add_argument, dict[str, Any](action="append", default=[])
        add("overrides", nargs="*", metavar="KEY=VALUE", help="a config key, or a preset as GROUP=NAME")
        add("--config", metavar="FILE", **repeated, help="a YAML file: yours, a run's or torchtune's; later ones win")
        add("--config-dir", "-cd", metavar="DIR", **repeated, help="a folder with your presets, as GROUP/NAME.yaml")
        add("--config-path", "-cp", metavar="DIR", **repeated, help="likewise, and the folder of --config-name")
        add("--config-name", "-cn", metavar="NAME", **repeated, help="read NAME.yaml first; the default is config")

    def parse_intermixed_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Parse the arguments, and fold `--config-name` and `--config-path` into `config` and `config_dir`."""
        arguments = super().parse_intermixed_args(args, namespace)
        for folder in arguments.config_path:
            config_folder(folder, "--config-path")
        folders = arguments.config_dir = [*arguments.config_path, *arguments.config_dir]
        has_default = any(Path(folder, "config.yaml").expanduser().is_file() for folder in arguments.config_path)
        names = arguments.config_name or (["config"] if has_default else [])
        arguments.config = [*(_named_config(name, folders) for name in names), *arguments.config]
        return arguments

    def parse_config(self, argv: list[str]) -> tuple[argparse.Namespace, Composed]:
        """Parse the arguments, and compose the config that they name."""
        arguments = self.parse_intermixed_args(argv)
        return arguments, compose_arguments(arguments)


def _named_config(name: str, folders: list[str]) -> str:
    """Return the file of `--config-name`, from the first folder that has it, or else from the current one."""
    places = [Path(folder).expanduser() for folder in folders or ["."]]
    for place in places:
        for file in (place / f"{name}.yaml", place / f"{name}.yml", place / name):
            if file.is_file():
                return str(file)
    known = [file.stem for place in places for file in place.glob("*.yaml")]
    advice = nearest(name, known) if known else "Name its folder with --config-path."
    raise UserError(f"--config-name {name}: there is no {name}.yaml in {' or '.join(map(str, places))}. {advice}")


def request_of(arguments: argparse.Namespace) -> Request:
    """Return what the parsed arguments of a `ConfigParser` say about the config."""
    world_size = getattr(arguments, "world_size", None)  # of a command that plans for other ranks than its own
    return Request(tuple(arguments.overrides), tuple(arguments.config), tuple(arguments.config_dir), world_size)


def compose_arguments(arguments: argparse.Namespace, uses_recipe: bool = True) -> Composed:
    """Compose a command's config, and show its notes.

    A recipe that a `--config` file names is shown before it runs, and does not run at all without `uses_recipe`.
    """
    request = request_of(arguments)
    composed = compose_request(dataclasses.replace(request, trusts_files=False))
    recipe_file(composed.config.recipe)
    for note in composed.notes:
        log.info(note)
    return compose_request(request) if uses_recipe and is_own_recipe(composed.config.recipe) else composed


def is_override(word: str) -> bool:
    """Return whether a word is `KEY=VALUE`, as against a path. A sweep's folders have an = in their names too."""
    key, equals, _ = word.partition("=")
    return bool(equals) and "/" not in key and not os.path.isdir(word)
