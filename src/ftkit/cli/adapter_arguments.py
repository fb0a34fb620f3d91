"""The arguments of the commands that use a trained adapter."""

import argparse
from collections.abc import Sequence

from ftkit.cli.arguments import ConfigParser, is_override
from ftkit.config.layers import COMMAND_LINE
from ftkit.evaluate.settings import Settings, read_settings
from ftkit.runtime import log

_ADAPTER = "ADAPTER is an adapter's folder (ftkit's or PEFT's), a checkpoint or a run's folder."
BASE_MODEL_KEYS = ("model.path", "model.revision", "model.dtype", "model.quantization", "model.allow_other_weights")


class AdapterParser(ConfigParser):
    """`paths` come first, ADAPTER before any other. `keys` are the starts of the config keys that have an effect."""

    takes_whole_model = False  # whether ADAPTER may also be a model's folder

    def __init__(self, prog: str, description: str, keys: Sequence[str], paths: Sequence[str] = ("ADAPTER",)) -> None:
        super().__init__(prog, f"{description}\n{_ADAPTER}", epilog="keys:\n  " + "\n  ".join(map(_shown, keys)))
        self.usage = f"{prog} {' '.join(paths)} [KEY=VALUE ...] [options]"
        self._keys, self._paths = tuple(keys), paths

    def parse_settings(self, argv: list[str]) -> tuple[argparse.Namespace, Settings]:
        """Parse the arguments, whose paths go to `paths`, and read the adapter's settings under the overrides."""
        arguments = self.parse_intermixed_args(argv)
        arguments.paths, overrides = arguments.overrides[: len(self._paths)], arguments.overrides[len(self._paths) :]
        for place, name in enumerate(self._paths):
            if place >= len(arguments.paths) or not arguments.paths[place] or is_override(arguments.paths[place]):
                self.error(f"{name} is missing. It comes before any KEY=VALUE")
        settings = read_settings(
            arguments.paths[0], overrides, arguments.config, arguments.config_dir, self.takes_whole_model
        )
        for name, origin in settings.origins.items():
            if origin == COMMAND_LINE and not name.startswith(self._keys):
                log.warn(f"{name} has no effect on {self.prog}.")
        return arguments, settings


def at_least_one(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of 1 or more")
    return int(text)


def _shown(key: str) -> str:
    return f"{key}*" if key.endswith(".") else key
