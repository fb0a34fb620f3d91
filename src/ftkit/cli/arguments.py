"""The arguments that every command which takes config keys shares."""

import argparse
import os
from typing import NoReturn

from ftkit.config.compose import Composed, compose
from ftkit.config.presets import recipe_file
from ftkit.errors import UserError
from ftkit.runtime import log


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


class ConfigParser(Parser):
    """Takes `KEY=VALUE` words, `--config` and `--config-dir`, in any order among a command's own flags."""

    def __init__(self, prog: str, description: str, epilog: str | None = None) -> None:
        super().__init__(prog, description=description, epilog=epilog, formatter_class=argparse.RawTextHelpFormatter)
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="a config key, or a preset as GROUP=NAME")
        self.add_argument("--config", metavar="FILE", help="a YAML file of keys: yours, a run's, or torchtune's")
        self.add_argument("--config-dir", metavar="DIR", help="a folder with presets of your own, as GROUP/NAME.yaml")

    def parse_config(self, argv: list[str]) -> tuple[argparse.Namespace, Composed]:
        arguments = self.parse_intermixed_args(argv)
        return arguments, compose_arguments(arguments)


def compose_arguments(arguments: argparse.Namespace) -> Composed:
    world_size = getattr(arguments, "world_size", None)  # of a command that plans for other ranks than its own
    composed = compose(arguments.overrides, arguments.config, arguments.config_dir, world_size)
    recipe_file(composed.config.recipe)  # also where the recipe is not run, since its name decides what is shown
    for note in composed.notes:
        log.info(note)
    return composed


def is_override(word: str) -> bool:
    """As against a path. A sweep's folders have an = in their names too."""
    key, equals, _ = word.partition("=")
    return bool(equals) and "/" not in key and not os.path.isdir(word)
