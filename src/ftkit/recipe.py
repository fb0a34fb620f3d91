"""`Recipe`, which a recipe's file declares, and the loading of such a file. This module imports no ML library."""

import ast
import dataclasses
import functools
import sys
import traceback
import types
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ftkit.errors import UserError, nearest

DataKind = Literal["supervised", "preference", "masked", "prompts", "labelled"]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What a run trains: an objective, on a kind of data, with config keys of its own.

    A recipe's file assigns one to the name `recipe`. Every command reads it, and `train/assembly.py` does the rest.
    """

    objective: type[Any]  # a subclass of `Objective`, which is built with no argument, or with a `RunContext`
    data: DataKind = "supervised"
    section: tuple[str, type] | None = None  # the name of a config section, and the dataclass of its keys
    keeps_rows: bool = False  # whether each example has its row's `columns`, as a prompt always has

    def __post_init__(self) -> None:
        if not (isinstance(self.objective, type) and hasattr(self.objective, "config_sections")):
            raise UserError(
                f"objective={self.objective!r} must be a class, not an instance of one, and a subclass of "
                "ftkit.Objective or of an objective such as ftkit.NextTokenLoss."
            )
        if missing := sorted(self.objective.__abstractmethods__):
            raise UserError(f"{self.objective.__name__} must define {' and '.join(missing)}.")
        if self.data not in (kinds := typing.get_args(DataKind)):
            raise UserError(f"data={self.data!r} is no kind of data. {nearest(str(self.data), kinds)}")
        if self.section is not None:
            _check_section(self.section)

    @property
    def section_names(self) -> tuple[str, ...]:
        """The recipe's own config section, and any that its objective reads by inheritance."""
        own = () if self.section is None else self.section[:1]
        return tuple(dict.fromkeys((*own, *self.objective.config_sections)))


def _check_section(section: Any) -> None:
    name, keys = section if isinstance(section, tuple) and len(section) == 2 else (None, None)
    if not (
        isinstance(name, str) and name.isidentifier() and isinstance(keys, type) and dataclasses.is_dataclass(keys)
    ):
        raise UserError(f'section={section!r} must be a name and a dataclass, such as ("focal", FocalConfig).')
    for field in dataclasses.fields(keys):
        if field.default is field.default_factory is dataclasses.MISSING:
            raise UserError(f"{name}.{field.name} needs a default, which a checkpoint from before the key takes.")


def load_recipe(file: Path, is_bundled: bool) -> Recipe:
    """Run a recipe's file and return its `recipe`. A file runs once in a process, and again after it has changed."""
    try:
        source = file.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot load recipe={file}: {error}") from error
    return _run_file(file, file.resolve(), source, is_bundled)


@functools.cache
def _run_file(shown: Path, file: Path, source: bytes, is_bundled: bool) -> Recipe:
    # Dataclasses look their module up by its name, to resolve their annotations.
    module = sys.modules[f"ftkit_recipe_{file.stem}"] = types.ModuleType(f"ftkit_recipe_{file.stem}")
    module.__file__ = str(file)
    if not is_bundled and str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # last, so that a file there cannot hide a library
    try:
        tree = ast.parse(source, str(file))
        if not _is_a_main_function(tree):
            exec(compile(tree, str(file), "exec"), vars(module))
    except Exception as error:
        if is_bundled:
            raise
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        where = f" at line {lines[-1]}" if lines else ""  # a SyntaxError names its own
        kind = "a mistake" if isinstance(error, UserError) else type(error).__name__
        raise UserError(f"Cannot load recipe={shown}: {kind}{where}: {error}") from error
    if isinstance(recipe := getattr(module, "recipe", None), Recipe):
        return recipe
    declaration = "recipe = ftkit.Recipe(objective=...)"
    if _is_a_main_function(tree) or hasattr(module, "main"):
        raise UserError(
            f"recipe={shown} defines main(run), which ftkit no longer calls. A recipe now declares {declaration}. "
            'The upgrade step is in CHANGELOG.md, under "Recipes". Its runs resume once the file is rewritten.'
        )
    raise UserError(f"recipe={shown} must declare {declaration}. docs/extending.md has an example.")


def _is_a_main_function(tree: ast.Module) -> bool:
    """Whether a file is a recipe of ftkit 0.1, with `main` and no `recipe`. Its imports would fail if it were run."""
    defines_main = any(isinstance(node, ast.FunctionDef) and node.name == "main" for node in tree.body)
    assigned = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    imported = {node.asname or node.name for node in ast.walk(tree) if isinstance(node, ast.alias)}
    return defines_main and "recipe" not in assigned | imported
