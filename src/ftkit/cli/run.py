"""`ftkit run`: compose the config, load the recipe, call it."""

import argparse
import importlib.util
import shlex
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ftkit.cli.arguments import ConfigParser, compose_arguments
from ftkit.config.compose import Composed, to_yaml
from ftkit.config.presets import BUNDLED, recipe_file
from ftkit.config.reference import help_text
from ftkit.config.sweep import compose_sweep
from ftkit.errors import UserError
from ftkit.runtime import log


def main(argv: list[str]) -> None:
    parser = ConfigParser("ftkit run", "Fine-tune a model with LoRA.", epilog=help_text())
    parser.add_argument("--cfg", choices=["job"], help="print the composed config, and stop")
    parser.add_argument("--multirun", action="store_true", help="one run for each combination of KEY=A,B,...")
    arguments = parser.parse_intermixed_args(argv)
    if arguments.multirun:
        _sweep(arguments)
    elif arguments.cfg is None:
        run_recipe(compose_arguments(arguments))
    else:
        _print(to_yaml(compose_arguments(arguments).config))


def _sweep(arguments: argparse.Namespace) -> None:
    trials = compose_sweep(arguments.overrides, arguments.config, arguments.config_dir)
    for note in dict.fromkeys(note for trial in trials for note in trial.composed.notes):
        log.info(note)
    if arguments.cfg:
        _print("---\n".join(to_yaml(trial.composed.config) for trial in trials))
        return
    for trial in trials:
        recipe_file(trial.composed.config.recipe)
    from ftkit.cli.sweep_checks import check_trials

    check_trials(trials)
    from ftkit.runtime.leftovers import clear_leftovers

    for number, trial in enumerate(trials, 1):
        log.info(f"Run {number} of {len(trials)}: {trial.label}")
        run_recipe(trial.composed)
        clear_leftovers()
    log.info(f"Compare the runs with: ftkit report {shlex.join(str(trial.folder) for trial in trials)}")


def _print(text: str) -> None:
    if log.is_speaker():
        print(text, end="")


def run_recipe(composed: Composed) -> None:
    file = recipe_file(composed.config.recipe)
    # torch comes in only now, so that help and mistakes in the config answer at once.
    from ftkit.train.reporting import show_settings
    from ftkit.train.run import start_run

    recipe = _load_recipe(file)
    show_settings(composed.config, composed.origins)
    with start_run(composed) as run:
        recipe(run)


def _load_recipe(file: Path) -> Callable[[Any], None]:
    spec = importlib.util.spec_from_file_location(f"ftkit_recipe_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if (beside := str(file.resolve().parent)) not in sys.path and not file.is_relative_to(BUNDLED / "recipes"):
        sys.path.append(beside)  # last, so that a file there cannot hide a library
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        if isinstance(error, UserError) or file.is_relative_to(BUNDLED / "recipes"):
            raise
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin]
        where = f" at line {lines[-1]}" if lines else ""  # a SyntaxError names its own
        raise UserError(f"Cannot load recipe={file}: {type(error).__name__}{where}: {error}") from error
    if not callable(recipe := getattr(module, "main", None)):
        raise UserError(f"recipe={file} must define main(run), as {BUNDLED / 'recipes/lora_distributed.py'} does.")
    return recipe
