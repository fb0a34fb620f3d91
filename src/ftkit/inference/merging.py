"""Writing the adapted model as a plain transformers checkpoint, one shard at a time."""

import json
import math
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from ftkit.checkpoint.new_folder import new_folder, refuse_taken
from ftkit.config.dataset import DatasetConfig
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
    with new_folder(out) as folder:
        _check_room(out, merged, dtype)
        write_tokenizer_and_rest(folder, merged.stored.folder, settings, tokenizer)
        write_config(folder, merged, model.dtype, unpacked=bool(layout.unpacked))
        _write_weights(folder, layout.shards())
    if merged.rounding > _NOTABLE_ROUNDING:
        log.warn(
            f"The adapter's update is so small that rounding the weights changed it by {merged.rounding:.0%}. "
            "Merge with model.dtype=float32 to keep all of it, or serve the adapter unmerged."
        )
    log.info(f"The merged model is in {out}")
    _show_what_clients_send(settings.config.dataset)


def _show_what_clients_send(dataset: DatasetConfig) -> None:
    """A model's files have no place for these, and without them it answers worse, with no error."""
    if dataset.system_prompt:
        log.info(f"It was trained with the system prompt {dataset.system_prompt!r}. Send that with each request.")
    if switches := dataset.chat_template_kwargs:
        log.info(f"It was trained with the template's switches {json.dumps(switches)}. Send them with each request.")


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
