"""`ftkit run`: compose the config, load the recipe, call it."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ftkit.cli.arguments import ConfigParser
from ftkit.config.compose import Composed, to_yaml
from ftkit.config.presets import BUNDLED
from ftkit.config.reference import help_text
from ftkit.errors import UserError, nearest
from ftkit.runtime import log


def main(argv: list[str]) -> None:
    parser = ConfigParser("ftkit run", "Fine-tune a model with LoRA.", epilog=help_text())
    parser.add_argument("--cfg", choices=["job"], help="print the composed config, and stop")
    arguments, composed = parser.parse_config(argv)
    if arguments.cfg is None:
        run_recipe(composed)
    elif log.is_speaker():
        print(to_yaml(composed.config), end="")


def run_recipe(composed: Composed) -> None:
    file = _recipe_file(composed.config.recipe)
    # torch comes in only now, so that help and mistakes in the config answer at once.
    from ftkit.train.reporting import show_settings
    from ftkit.train.run import start_run

    recipe = _load_recipe(file)
    show_settings(composed.config, composed.origins)
    with start_run(composed) as run:
        recipe(run)


def _recipe_file(name: str) -> Path:
    own = name.endswith(".py")
    file = Path(name).expanduser() if own else BUNDLED / "recipes" / f"{name}.py"
    if not file.is_file():
        bundled = [each.stem for each in (BUNDLED / "recipes").glob("*.py")]
        raise UserError(f"recipe={name} does not exist. {'Check the path.' if own else nearest(name, bundled)}")
    return file


def _load_recipe(file: Path) -> Callable[[Any], None]:
    spec = importlib.util.spec_from_file_location(f"ftkit_recipe_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(recipe := getattr(module, "main", None)):
        raise UserError(f"recipe={file} must define main(run), as {BUNDLED / 'recipes/lora_distributed.py'} does.")
    return recipe
