"""Released names keep working. public_names.txt has a line for each, and only ever grows."""

import ast
import contextlib
import importlib
import inspect
import io
import re
import typing
from pathlib import Path

import pytest

import ftkit
from ftkit.cli.main import COMMANDS
from ftkit.config.decode import walk_keys
from ftkit.config.overrides import GROUPS
from ftkit.config.presets import BUNDLED, preset_names
from ftkit.config.schema import Config

PINNED = Path(__file__).with_name("public_names.txt")


def keys():
    for name, kind, _ in walk_keys(Config):
        yield f"key {name}"
        for each in (kind, *typing.get_args(kind)):
            if typing.get_origin(each) is typing.Literal:
                yield from (f"key {name}={value}" for value in typing.get_args(each))


def presets():
    return (f"preset {group}={name}" for group in GROUPS for name in preset_names(group))


def flags():
    for command in COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as text, pytest.raises(SystemExit):
            importlib.import_module(f"ftkit.cli.{command.replace('-', '_')}").main(["--help"])
        for spellings in re.findall(r"^  (-\S+(?: \S+)*)", text.getvalue(), re.MULTILINE):
            yield from (f"flag ftkit {command} {flag}" for flag in re.findall(r"(?<!\S)--?[\w-]+", spellings))


def described(path, value):
    """The name, each argument with its place, and a class's own methods and fields."""
    yield f"python {path}"
    if inspect.isclass(value):
        for name, member in vars(value).items():
            if name == "__init__" or not name.startswith("_"):
                yield from described(f"{path}.{name}", member)
    elif inspect.isfunction(value):
        for place, each in enumerate(inspect.signature(value).parameters.values()):
            if each.name != "self":
                yield f"python {path}({'*' if each.kind == each.KEYWORD_ONLY else place}: {each.name})"


def python_names():
    """The API, and what the bundled recipes import, since users' recipes are copies of them."""
    for name in ftkit.__all__:
        yield from described(f"ftkit.{name}", getattr(ftkit, name))
    for recipe in (BUNDLED / "recipes").glob("*.py"):
        for node in ast.walk(ast.parse(recipe.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("ftkit"):
                for each in node.names:
                    value = getattr(importlib.import_module(node.module), each.name)
                    yield from described(f"{node.module}.{each.name}", value)


def public_names():
    return {*keys(), *presets(), *flags(), *python_names()}


def test_no_name_is_gone_and_each_new_one_is_pinned():
    pinned, present = set(PINNED.read_text().splitlines()), public_names()
    assert not sorted(pinned - present), "these are released, and must keep working"
    assert not sorted(present - pinned), f"add these to {PINNED.name}"
