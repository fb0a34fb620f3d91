"""Released names keep working. public_names.txt has a line for each, and only ever grows."""

import contextlib
import importlib
import io
import re
import typing
from pathlib import Path

import pytest

from ftkit.cli.main import COMMANDS
from ftkit.config.decode import walk_keys
from ftkit.config.overrides import GROUPS
from ftkit.config.presets import preset_names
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


def public_names():
    return {*keys(), *presets(), *flags()}


def test_no_name_is_gone_and_each_new_one_is_pinned():
    pinned, present = set(PINNED.read_text().splitlines()), public_names()
    assert not sorted(pinned - present), "these are released, and must keep working"
    assert not sorted(present - pinned), f"add these to {PINNED.name}"
