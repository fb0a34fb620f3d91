"""`ftkit ls`: the recipes and presets, each with a line about it."""

import ast
from pathlib import Path

from ftkit.cli.arguments import Parser
from ftkit.config.overrides import GROUPS
from ftkit.config.presets import BUNDLED, config_folder, preset_files
from ftkit.config.yaml_files import read_config_file
from ftkit.errors import UserError, nearest
from ftkit.runtime.log import printable

_ORDER = ("recipe", *(group for group in GROUPS if group != "recipe"))


def main(argv: list[str]) -> None:
    """Print the presets of one group, or of all."""
    parser = Parser("ftkit ls", description="List the recipes and presets.")
    parser.add_argument("group", nargs="?", help=f"list only one group: {', '.join(_ORDER)} or your own")
    parser.add_argument(
        "--config-dir", "--config-path", action="append", default=[], metavar="DIR", help="also list your own presets"
    )
    arguments = parser.parse_args(argv)
    folders = [config_folder(path) for path in arguments.config_dir]
    own_groups = sorted({file.parent.name for folder in folders for file in folder.glob("[!._]*/[!._]*.yaml")})
    groups = list(dict.fromkeys((*_ORDER, *own_groups)))
    if arguments.group not in (None, *groups):
        raise UserError(f"There is no group {arguments.group}. {nearest(arguments.group, groups)}")
    listings = []
    for group in [arguments.group] if arguments.group else groups:
        files = {f"{group}={name}": file for name, file in preset_files(group, folders).items()}
        width = max(map(len, files))
        lines = [f"{name:<{width}}  {_mark(file)}{_summary(group, file)}".rstrip() for name, file in files.items()]
        listings.append("\n".join(lines))
    print(printable("\n\n".join(listings)))


def _mark(file: Path) -> str:
    return "" if file.is_relative_to(BUNDLED / "configs") else "(yours) "


def _summary(group: str, file: Path) -> str:
    """Return the path that a preset sets, else the first sentence of its comment or docstring. No code is run."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        if file.suffix == ".py":
            return (ast.get_docstring(ast.parse(text)) or "").partition("\n")[0]
        keys = read_config_file(file)
    except (OSError, ValueError, SyntaxError, UserError):
        return f"cannot be read: {file}"
    section = keys.get(group, keys)
    if isinstance(section, dict) and "path" in section:
        return str(section["path"])
    comments = [line.lstrip("# ") for line in text.splitlines() if line.startswith("#") and "@package" not in line]
    return " ".join(comments).partition(". ")[0].rstrip(".")
