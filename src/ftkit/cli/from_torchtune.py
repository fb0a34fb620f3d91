"""`ftkit from-torchtune`: a torchtune config as ftkit's YAML, or a torchtune adapter as PEFT's."""

import functools
import operator
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from ftkit.cli.arguments import Parser, is_override
from ftkit.config.compose import Request, state
from ftkit.config.interpolation import overlap
from ftkit.config.layers import FIELDS
from ftkit.config.torchtune.convert import is_torchtune
from ftkit.config.yaml_files import read_config_file
from ftkit.errors import UserError
from ftkit.runtime import log

_WEIGHTS = (".pt", ".pth", ".bin", ".safetensors")
_ADAPTER_KEYS = ("model.path", "model.revision", "lora.alpha")


def main(argv: list[str]) -> None:
    """Convert the config or the adapter that the arguments name."""
    parser = Parser("ftkit from-torchtune", description="Convert a torchtune config or adapter.")
    parser.add_argument("source", metavar="FILE_OR_ADAPTER", help="a YAML file; or an adapter's file or folder")
    parser.add_argument("words", nargs="*", metavar="OUT KEY=VALUE", help="a new file or folder, and ftkit's keys")
    parser.add_argument("--world-size", type=int, metavar="N", help="write the batch size of N devices as a number")
    arguments = parser.parse_intermixed_args(argv)
    overrides = [word for word in arguments.words if is_override(word)]
    paths = [Path(word).expanduser() for word in arguments.words if word not in overrides]
    source, out = Path(arguments.source).expanduser(), paths[0] if paths else None
    if len(paths) > 1:
        parser.error(f"{paths[0]} and {paths[1]} cannot both be OUT")
    if arguments.world_size is not None and arguments.world_size < 1:
        parser.error("--world-size must be at least 1")
    if not source.exists():
        raise UserError(f"There is no file or folder {source}.")
    if not source.is_dir() and source.suffix not in _WEIGHTS:
        _config(str(source), out, overrides, arguments.world_size)
    elif out is None or arguments.world_size:
        parser.error("An adapter takes OUT, the folder to write, and no --world-size")
    else:
        _adapter(source, out, overrides)


def _config(file: str, out: Path | None, overrides: list[str], world_size: int | None) -> None:
    """Write a torchtune config as ftkit's YAML to `out`, or print it."""
    if not is_torchtune(read_config_file(file)):
        raise UserError(f"{file} is not a torchtune config: none of its sections has a _component_.")
    stated = state(Request(tuple(overrides), (file,), world_size=world_size))
    composed = stated.merge()
    config = composed.config
    unresolved: Any = OmegaConf.to_container(composed.tree)
    # Whole keys only: an override may have reached into a list or a mapping.
    names = [name for name in FIELDS if any(overlap(name, each) for each in composed.origins)]
    keys: dict[str, Any] = {name: functools.reduce(operator.getitem, name.split("."), unresolved) for name in names}
    if world_size:
        keys["train.global_batch_size"] = config.train.global_batch_size
    comments = [f"Converted from {Path(file).name}.", *stated.notes]
    if "per_device" in str(keys["train.global_batch_size"]):
        comments.append("${per_device:N} is N times the number of devices that run this file.")
    text = "".join(f"# {' '.join(log.printable(line).split())}\n" for line in comments) + _yaml(keys)
    for note in stated.notes:
        log.info(note)
    if out is None:
        print(text, end="")
        return
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Name a new file.") from error
    log.info(f"Wrote {out}. Run it with --config {out}.")


def _yaml(keys: dict[str, Any]) -> str:
    """Return dotted keys as nested YAML."""
    tree = OmegaConf.create()
    for name, value in keys.items():
        OmegaConf.update(tree, name, value, merge=False)
    return OmegaConf.to_yaml(tree)


def _adapter(source: Path, out: Path, overrides: list[str]) -> None:
    """Write a torchtune adapter in PEFT's format to the folder `out`."""
    for word in overrides:
        if word.partition("=")[0] not in _ADAPTER_KEYS:
            raise UserError(f"{word} does not apply to an adapter. These keys do: {', '.join(_ADAPTER_KEYS)}.")
    typed = state(Request(tuple(overrides))).merge()
    if "model.revision" in typed.origins and "model.path" not in typed.origins:
        raise UserError("model.revision needs model.path.")
    from ftkit.checkpoint.torchtune.adapter import convert_adapter

    model = typed.config.model if "model.path" in typed.origins else None
    convert_adapter(source, out, model, typed.config.lora.alpha if "lora.alpha" in typed.origins else None)
    log.info(f"The adapter is in {out}")
