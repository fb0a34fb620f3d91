"""`ftkit ls`: the recipes and presets, each with a line about it."""

import ast
from pathlib import Path

import yaml

from ftkit.cli.arguments import Parser
from ftkit.config.overrides import GROUPS
from ftkit.config.presets import BUNDLED, preset_files
from ftkit.runtime.log import printable

_ORDER = ("recipe", *(group for group in GROUPS if group != "recipe"))


def main(argv: list[str]) -> None:
    parser = Parser("ftkit ls", description="List the recipes and presets.")
    parser.add_argument("group", nargs="?", choices=_ORDER, help="list only these")
    parser.add_argument("--config-dir", metavar="DIR", help="also list the presets in this folder")
    arguments = parser.parse_args(argv)
    listings = []
    for group in [arguments.group] if arguments.group else _ORDER:
        files = {f"{group}={name}": file for name, file in preset_files(group, arguments.config_dir).items()}
        width = max(map(len, files))
        lines = [f"{name:<{width}}  {_mark(file)}{_summary(group, file)}".rstrip() for name, file in files.items()]
        listings.append("\n".join(lines))
    print(printable("\n\n".join(listings)))


def _mark(file: Path) -> str:
    return "" if file.is_relative_to(BUNDLED / "configs") else "(yours) "


def _summary(group: str, file: Path) -> str:
    """The path that it sets, else the first sentence of its comment or docstring. No code runs for this."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        if file.suffix == ".py":
            return (ast.get_docstring(ast.parse(text)) or "").partition("\n")[0]
        keys = yaml.safe_load(text)
    except (OSError, ValueError, SyntaxError, yaml.YAMLError):
        return f"cannot be read: {file}"
    section = keys.get(group, keys) if isinstance(keys, dict) else None
    if isinstance(section, dict) and "path" in section:
        return str(section["path"])
    comments = [line.lstrip("# ") for line in text.splitlines() if line.startswith("#") and "@package" not in line]
    return " ".join(comments).partition(". ")[0].rstrip(".")
