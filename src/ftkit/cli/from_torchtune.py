"""`ftkit from-torchtune`: a torchtune config as ftkit's YAML, or a torchtune adapter as PEFT's."""

from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from ftkit.cli.arguments import Parser, is_override
from ftkit.config.compose import stated_layers
from ftkit.config.layers import FIELDS, merge
from ftkit.config.presets import read_config_file
from ftkit.config.torchtune.convert import is_torchtune
from ftkit.errors import UserError
from ftkit.runtime import log

_WEIGHTS = (".pt", ".pth", ".bin", ".safetensors")
_ADAPTER_KEYS = ("model.path", "model.revision", "lora.alpha")


def main(argv: list[str]) -> None:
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
    if not is_torchtune(read_config_file(file)):
        raise UserError(f"{file} is not a torchtune config: none of its sections has a _component_.")
    stated = stated_layers(overrides, file, None)
    layers = [*stated.brought, *stated.own]
    config = merge(layers, world_size).config
    keys = {name: value for _, layer in layers for name, value in layer.items()}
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
    """In the order of the manual."""
    tree, order = OmegaConf.create(), {name: index for index, name in enumerate(FIELDS)}
    for name in sorted(keys, key=lambda name: order.get(name, len(order))):
        OmegaConf.update(tree, name, keys[name], merge=False)
    return OmegaConf.to_yaml(tree)


def _adapter(source: Path, out: Path, overrides: list[str]) -> None:
    for word in overrides:
        if word.partition("=")[0] not in _ADAPTER_KEYS:
            raise UserError(f"{word} does not apply to an adapter. These keys do: {', '.join(_ADAPTER_KEYS)}.")
    typed = merge(stated_layers(overrides, None, None).own)
    if "model.revision" in typed.origins and "model.path" not in typed.origins:
        raise UserError("model.revision needs model.path.")
    from ftkit.checkpoint.torchtune.adapter import convert_adapter

    model = typed.config.model if "model.path" in typed.origins else None
    convert_adapter(source, out, model, typed.config.lora.alpha if "lora.alpha" in typed.origins else None)
    log.info(f"The adapter is in {out}")
