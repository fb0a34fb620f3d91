"""What identifies a base model and a data set, wherever they lie and however their files are split."""

import json
from pathlib import Path
from typing import Any

import xxhash

from ftkit.data.example import Examples
from ftkit.errors import UserError
from ftkit.runtime.world import World

_NOT_THE_MODEL = ("transformers_version", "_name_or_path", "use_cache")
_BLOCK = 2**22


def data_fingerprint(examples: Examples | None) -> dict[str, Any]:
    if examples is None:
        return {"examples": 0}
    return {"examples": len(examples), "tokens": int(examples.lengths.sum()), "checksum": examples.fingerprint}


def model_fingerprint(folder: Path, world: World) -> dict[str, Any]:
    """Covers every byte of the weights. Every rank must call it, and reads a share of the tensors."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        tensors = _tensors(folder)
        own = {name: _checksum(*tensors[name]) for name in sorted(tensors)[world.rank :: world.size]}
    except OSError as error:
        raise UserError(f"Cannot read the model in {folder}: {error}") from error
    checksums = sorted(pair for share in world.gather(own) for pair in share.items())
    properties = {f"config.json's {key}": value for key, value in config.items() if key not in _NOT_THE_MODEL}
    return properties | {"checksum of the weights": xxhash.xxh3_128_hexdigest(json.dumps(checksums).encode())}


def _tensors(folder: Path) -> dict[str, tuple[Path, int, int]]:
    """Where each lies. Plain reads, unlike safetensors' mapped ones, add nothing to a rank's resident memory."""
    names = {"model.safetensors"}
    if not (folder / "model.safetensors").is_file():
        names = set(json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"].values())
    tensors = {}
    for file in (folder / name for name in sorted(names)):
        with file.open("rb") as content:
            length = int.from_bytes(content.read(8), "little")
            header = json.loads(content.read(length))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, stop = entry["data_offsets"]
            tensors[name] = (file, 8 + length + start, stop - start)
    return tensors


def _checksum(file: Path, start: int, size: int) -> str:
    state = xxhash.xxh3_128()
    with file.open("rb") as content:
        content.seek(start)
        for done in range(0, size, _BLOCK):
            state.update(content.read(min(_BLOCK, size - done)))
    return state.hexdigest()
