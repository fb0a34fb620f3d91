"""Writing the adapted model as a plain transformers checkpoint, one shard at a time."""

import json
import math
import os
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from ftkit.checkpoint import folders
from ftkit.data.tokenizer import load_tokenizer
from ftkit.errors import UserError
from ftkit.inference.adaptation import read_adaptation
from ftkit.inference.merged_weights import MergedWeights
from ftkit.inference.model_files import write_config, write_tokenizer_and_rest
from ftkit.inference.settings import Settings
from ftkit.inference.stored_layout import Shard, StoredLayout
from ftkit.runtime import log
from ftkit.runtime.device import GIB

_NOTABLE_ROUNDING = 0.25


def merge(settings: Settings, out: Path) -> None:
    refuse_taken(out)
    model = settings.config.model
    adaptation, tokenizer = read_adaptation(settings.folder, model), load_tokenizer(settings.config)
    merged = MergedWeights(adaptation, model)
    dtype = None if model.dtype == "auto" else getattr(torch, model.dtype)
    layout = StoredLayout(merged, dtype)
    log.info(f"Merging {settings.folder} into {model.path}")
    if model.quantization:
        log.info(f"Its weights are rounded to {model.quantization} first. model.quantization=null leaves that out.")
    if adaptation.unties:
        log.info("The adapter treats the embeddings and the output head differently, so they are no longer tied.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        _check_room(out, merged, dtype)
        with tempfile.TemporaryDirectory(prefix=f".{out.name[:100]}.partial-", dir=out.parent) as scratch:
            whole = Path(scratch) / "model"
            (folder := folders.aside(whole)).mkdir()
            write_tokenizer_and_rest(folder, merged.stored.folder, settings, tokenizer)
            write_config(folder, merged, model.dtype, unpacked=bool(layout.unpacked))
            _write_weights(folder, layout.shards())
            folders.commit(whole)
            whole.rename(out)  # it fails if anything has appeared in `out` meanwhile
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {out}: {error}") from error
    if merged.rounding > _NOTABLE_ROUNDING:
        log.warn(
            f"The adapter's update is so small that rounding the weights changed it by {merged.rounding:.0%}. "
            "Merge with model.dtype=float32 to keep all of it, or serve the adapter unmerged."
        )
    log.info(f"The merged model is in {out}")


def refuse_taken(out: Path) -> None:
    try:
        taken = os.path.lexists(out) and (not out.is_dir() or any(out.iterdir()))
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error}") from error
    if taken:
        raise UserError(f"{out} already exists, and is never overwritten. Name a new folder.")
    if os.path.ismount(out) or out == Path.cwd():
        raise UserError(f"{out} is in use as a mount point or the working folder. Name a new folder inside it.")


def _check_room(out: Path, merged: MergedWeights, dtype: torch.dtype | None) -> None:
    tensors = merged.stored.tensors.values()
    needed = sum(file.stat().st_size for file in {each.file for each in tensors})
    if dtype is not None:
        needed = dtype.itemsize * sum(math.prod(each.shape) for each in tensors)
    if needed > (free := shutil.disk_usage(out.parent).free):
        raise UserError(
            f"The merged model takes {needed / GIB:.1f} GiB, and {out.parent} has {free / GIB:.1f} GiB free."
        )


def _write_weights(folder: Path, shards: dict[str, Shard]) -> None:
    count, size = len(shards), 0
    places: dict[str, str] = {}
    for number, (_, shard) in enumerate(sorted(shards.items()), 1):
        name = "model.safetensors" if count == 1 else f"model-{number:05d}-of-{count:05d}.safetensors"
        size += _write_shard(folder / name, shard)
        places |= dict.fromkeys(shard, name)
        log.info(f"  wrote {name}")
    if count > 1:
        index = {"metadata": {"total_size": size}, "weight_map": dict(sorted(places.items()))}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _write_shard(file: Path, shard: Shard) -> int:
    tensors = {key: make().contiguous() for key, make in shard.items()}
    save_file(tensors, file, metadata={"format": "pt"})
    shutil.copymode(file.with_name("config.json"), file)  # safetensors ignores the umask
    return sum(tensor.nbytes for tensor in tensors.values())
