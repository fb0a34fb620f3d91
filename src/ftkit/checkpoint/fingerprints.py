"""What identifies a base model and a data set, wherever they lie and however their files are split."""

import heapq
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from ftkit.data.example import Examples
from ftkit.errors import UserError
from ftkit.runtime.safetensors_files import StoredTensor, index_tensors
from ftkit.runtime.world import World

WEIGHTS_CHECKSUM = "checksum of the weights"
_NOT_THE_MODEL = ("transformers_version", "_name_or_path", "use_cache")
_BLOCK = 2**22


def data_fingerprint(examples: Examples | None) -> dict[str, Any]:
    if examples is None:
        return {"examples": 0}
    return {"examples": len(examples), "tokens": int(examples.lengths.sum()), "checksum": examples.fingerprint}


def model_fingerprint(folder: Path, world: World) -> dict[str, Any]:
    """Return the entries of the model's `config.json` and the checksum of its weights. Every rank must call it."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read the model in {folder}: {error}") from error
    properties = {f"config.json's {key}": value for key, value in config.items() if key not in _NOT_THE_MODEL}
    return properties | {WEIGHTS_CHECKSUM: weights_checksum(folder, world)}


def weights_checksum(folder: Path, world: World | None = None) -> str:
    """Hash the name and every byte of each tensor in this rank's copy of the model. Every rank of `world` must call it.

    Ranks that see the same files share the reading. So a shared folder is read once, and a node with a copy of its own
    reads all of that copy, which can then be compared with the others.
    """
    gather, rank = (world.all_gather, world.rank) if world else (lambda value: [value], 0)
    try:
        tensors = index_tensors(folder)
        statuses = [file.stat() for file in sorted({each.file for each in tensors.values()})]
        copies = gather([(status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses])
        readers = [other for other, copy in enumerate(copies) if copy == copies[rank]]
        shares = deal_by_size({name: each.nbytes for name, each in tensors.items()}, len(readers))
        share = sorted(map(tensors.__getitem__, shares[readers.index(rank)]), key=lambda each: (each.file, each.offset))
        own = {each.key: _checksum(each) for each in share}
    except OSError as error:
        raise UserError(f"Cannot read the model in {folder}: {error}") from error
    everyones = gather(own)
    checksums = sorted(pair for reader in readers for pair in everyones[reader].items())
    return xxhash.xxh3_128_hexdigest(json.dumps(checksums).encode())


def deal_by_size(sizes: Mapping[str, int], count: int) -> list[list[str]]:
    """Split the names into `count` shares of about equal size: the largest first, each to the lightest share."""
    shares: list[list[str]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        load, lightest = loads[0]
        shares[lightest].append(name)
        heapq.heapreplace(loads, (load + sizes[name], lightest))
    return shares


def _checksum(tensor: StoredTensor) -> str:
    state = xxhash.xxh3_128()
    with tensor.file.open("rb") as content:
        content.seek(tensor.offset)
        for done in range(0, tensor.nbytes, _BLOCK):
            state.update(content.read(min(_BLOCK, tensor.nbytes - done)))
    return state.hexdigest()
