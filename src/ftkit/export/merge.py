"""Writing the adapted model as a plain transformers checkpoint, a few rows at a time."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

import torch

from ftkit.checkpoint.merged.adaptation import read_adaptation
from ftkit.checkpoint.merged.weights import MergedWeights
from ftkit.checkpoint.new_folder import new_folder, refuse_taken
from ftkit.config.trained_on import ALPACA
from ftkit.data.tokenizer import load_tokenizer
from ftkit.errors import UserError
from ftkit.evaluate.settings import Settings
from ftkit.export.check.checker import Checker
from ftkit.export.check.comparison import Precision
from ftkit.export.check.transformers_engine import transformers_engine
from ftkit.export.model_card import merged_model_usage, write_card
from ftkit.export.model_files import write_config, write_tokenizer_and_rest
from ftkit.export.stored_layout import Shard, StoredLayout
from ftkit.runtime import log
from ftkit.runtime.device import GIB
from ftkit.runtime.safetensors_files import INDEX_FILE, ONE_FILE, write_tensors

MOST_ROUNDING = 0.25  # of the norm of the adapter's update


def merge(settings: Settings, out: Path, check: bool = True) -> None:
    """Write the base model with the adapter added into its weights, as the new folder `out`, and check it."""
    refuse_taken(out)
    settings = settings.with_trained_prompt()
    model, dataset = settings.config.model, settings.config.dataset
    adaptation, tokenizer = read_adaptation(settings.folder, model), load_tokenizer(settings.config)
    merged = MergedWeights(adaptation, model)
    checker = Checker(settings, adaptation, check)
    log.info(f"Merging {settings.folder} into {model.path}")
    if merged.rounded_to_nf4:
        log.info(f"Its weights are rounded to {model.quantization} first. model.quantization=null leaves that out.")
    if adaptation.unties:
        log.info("The embeddings and the output head differ, so they are no longer tied.")
    dtype = _choose_dtype(merged, model.dtype, out)
    layout = StoredLayout(merged, dtype)
    if (quantisation := adaptation.base.candidates.quantisation) is not None and merged.stored.formats:
        log.info(_quantisation_notice(quantisation.name, layout))
    with new_folder(out) as folder:
        write_merged(folder, merged, dtype, settings, tokenizer)
        write_card(folder, settings, merged_model_usage(adaptation.adapted))
    precision = Precision("rounding to bfloat16" if model.dtype == "bfloat16" else None, layout.is_float32())
    if adaptation.adapted.classifies:
        checker.run_on_head(out, precision)
    else:
        checker.run(out, [transformers_engine(out, adaptation.adapted, settings.config.device)], precision)
    log.info(f"The merged model is in {out}")
    if tokenizer is not None and dataset.system_prompt:
        log.info(f"Its chat template adds the system prompt {dataset.system_prompt!r} to a chat that has none.")
    if tokenizer is not None and dataset.chat_template_kwargs:
        log.info(f"Its chat template's switches default to {json.dumps(dataset.chat_template_kwargs)}.")
    if ALPACA in [each.transform for each in settings.trained_on.sets]:
        log.info("It was trained on prompts in Alpaca's wording, which each request must have too.")


def write_merged(
    folder: Path, merged: MergedWeights, dtype: torch.dtype | None, settings: Settings, tokenizer: Any
) -> None:
    """Fill a folder with the merged model. A `dtype` of None keeps each tensor's own."""
    layout = StoredLayout(merged, dtype)
    write_tokenizer_and_rest(folder, merged.stored.folder, settings, tokenizer)
    write_config(folder, merged, dtype, layout.dequantises, tokenizer)
    _write_weights(folder, layout.shards)


def _quantisation_notice(format: str, layout: StoredLayout) -> str:
    if not layout.dequantises:
        return f"The adapter changes none of the base model's {format} weights, so they are copied as they are."
    dtype = layout.dequantised_dtype()
    weights = f"{8 * dtype.itemsize}-bit weights ({str(dtype).removeprefix('torch.')})"
    return (
        f"The base model is quantised with {format}, which cannot hold the sum. "
        f"The merged model has {weights}, and takes {layout.size() / GIB:.2f} GiB."
    )


def _choose_dtype(merged: MergedWeights, wanted: str, out: Path) -> torch.dtype | None:
    """Return a dtype that holds the adapter's update, and for which there is room. None keeps each tensor's own."""
    dtype = None if wanted == "auto" else getattr(torch, wanted)
    layout = StoredLayout(merged, dtype)
    check_room(out, layout.size())
    if (rounding := merged.rounding(layout.dtype_for)) <= MOST_ROUNDING:
        return dtype
    loss = f"change the adapter's update by {rounding:.0%} of its norm" if math.isfinite(rounding) else "overflow"
    if dtype is not None:
        log.warn(f"model.dtype={wanted} is obeyed, although rounding to it will {loss}.")
        return dtype
    log.info(
        f"Writing float32, since rounding to the base model's 16 bits would {loss}. Serve it in float32 too, as with "
        "`vllm serve --dtype float32`, or serve the adapter unmerged. model.dtype=bfloat16 rounds all the same."
    )
    check_room(out, StoredLayout(merged, torch.float32).size())
    return torch.float32


def check_room(out: Path, needed: int, subject: str = "The merged model") -> None:
    """Refuse if the disk of `out` has fewer than `needed` bytes free."""
    parent = next(folder for folder in out.parents if folder.exists())
    usage = shutil.disk_usage(parent)
    if usage.total and needed > usage.free:  # some mounts report no size at all
        raise UserError(
            f"{subject} takes {needed / GIB:.2f} GiB, and {parent} has {usage.free / GIB:.2f} GiB free. "
            "Free some space, or choose another folder."
        )


def _write_weights(folder: Path, shards: dict[str, Shard]) -> None:
    count, size = len(shards), 0
    places: dict[str, str] = {}
    for number, (_, shard) in enumerate(sorted(shards.items()), 1):
        name = ONE_FILE if count == 1 else f"model-{number:05d}-of-{count:05d}.safetensors"
        write_tensors(folder / name, shard)
        size += sum(tensor.nbytes for tensor in shard.values())
        places |= dict.fromkeys(shard, name)
        if count > 1:
            log.info(f"  merged file {number} of {count}")
    if count > 1:
        index = {"metadata": {"total_size": size}, "weight_map": dict(sorted(places.items()))}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n")
