"""The adapter that a run starts from, under the names and options that this transformers and PEFT would save."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ftkit.adapters.peft_format import PREFIX
from ftkit.checkpoint.adapter_files import StoredAdapter, split_frozen
from ftkit.checkpoint.peft_loading import ADAPTER_NAME, AttachedAdapter, attach_adapter, read_tensors
from ftkit.checkpoint.stored_weights import StoredWeights, read_resized
from ftkit.config.adapter_defaults import SETTINGS_FILE, find_adapter, keys_of, read_peft_config, trained_tokens
from ftkit.config.decode import decode
from ftkit.config.layers import AdapterOrigin, Composed
from ftkit.config.schema import Config, LoraConfig, ModelConfig
from ftkit.errors import UserError
from ftkit.models import anatomy

_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
# Keys that decide what the stored tensors compute, and PEFT's names for them.
_OF_ITS_MEANING = {"rank": "r", "alpha": "lora_alpha"} | {
    key: key for key in ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern")
}


def fitted_to_adapter(composed: Composed) -> Composed:
    """Set the keys that follow from loading `lora.init_from` onto the model, unless the user has set them.

    Composing reads only the adapter's `adapter_config.json`. Another tool's adapter may also have resized the
    vocabulary, left a multimodal model's towers out, or named layers as an older transformers did.
    """
    config = composed.config
    if not config.lora.init_from or _is_ftkits(folder := find_adapter(config.lora.init_from)):
        return composed
    try:
        attached = attach_adapter(folder, config.model)
    except UserError:
        return composed  # `read_start` refuses it, after the recipe has named any fault of the model itself
    options, tensors = _as_saved_today(attached)
    keys = keys_of(options, [key.removeprefix(PREFIX) for key in tensors]) | {"model.text_only": attached.text_only}
    if attached.has_tables and attached.adapted.sizes.vocabulary != attached.base.sizes.vocabulary:
        keys["model.vocab_size"] = attached.adapted.sizes.vocabulary
    sections = {"model": dataclasses.asdict(config.model), "lora": dataclasses.asdict(config.lora)}
    for name, value in keys.items():
        set_by_user = name in composed.origins and not isinstance(composed.origins[name], AdapterOrigin)
        if not set_by_user and name not in ("model.path", "model.revision"):
            section, _, key = name.partition(".")
            sections[section][key] = value
    model, lora = decode(ModelConfig, sections["model"], "model."), decode(LoraConfig, sections["lora"], "lora.")
    return dataclasses.replace(composed, config=dataclasses.replace(config, model=model, lora=lora))


def read_start(path: str, config: Config, tokens: Sequence[int]) -> StoredAdapter:
    """Read an adapter to train or to score. `tokens` are the ids whose embeddings the run trains, in rising order."""
    folder = find_adapter(path)
    _refuse_untrainable(read_peft_config(folder), folder)
    unset_rows: dict[str, dict[int, int]] = {}
    if _is_ftkits(folder):
        options, tensors = read_peft_config(folder), read_tensors(folder)
    else:
        attached = attach_adapter(folder, config.model)
        options, tensors = _as_saved_today(attached)
        unset_rows = _arrange_token_rows(attached, options, tensors)
    _check_meaning(options, config.lora, folder)
    if (theirs := trained_tokens(options)) and theirs != tuple(tokens):
        raise UserError(
            f"The adapter in {folder} has trainable_token_indices={list(theirs)}, and dataset.added_tokens gives "
            f"{list(tokens)}. Leave dataset.added_tokens out."
        )
    trained, frozen = split_frozen(tensors, options)
    return StoredAdapter(str(folder), trained, frozen, unset_rows, options.get("bias") or "none")


def on_base(adapter: StoredAdapter | None, weights: StoredWeights) -> StoredAdapter | None:
    """Fit an adapter and its base's files together. Its resized tables and trained biases take the place of theirs."""
    ends, is_resized = weights.description.candidates.ends, weights.description.stored_vocabulary is not None
    held = set() if adapter is None else {*adapter.base, *(key.removeprefix(PREFIX) for key in adapter.tensors)}
    if is_resized and not held & {f"{end}.weight" for end in ends}:
        raise UserError("model.vocab_size is for an adapter that holds resized embeddings. Leave the key out.")
    if adapter is None:
        return None
    ties = anatomy.tied_names(weights.model) if weights.description.candidates.tied else {}
    for name, tensor in adapter.base.items():
        if (is_resized and name.rpartition(".")[0] in ends) or (adapter.bias != "none" and name.endswith("bias")):
            weights.replaced |= dict.fromkeys(ties.get(name, [name]), tensor)
    for table, places in adapter.unset_rows.items():
        rows, name = adapter.tensors[PREFIX + table + _TOKEN_ROWS], f"{table}.weight"
        for place, token in places.items():
            rows[place] = read_resized(
                partial(weights.read, name), weights.shapes[name], token + 1, (slice(token, None),)
            )[0]
    return adapter


def _is_ftkits(folder: Path) -> bool:
    """Whether ftkit wrote this adapter. It then has today's names, so PEFT has nothing to convert."""
    return (folder / SETTINGS_FILE).is_file()


def _as_saved_today(attached: AttachedAdapter) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the content of `adapter_config.json` and the tensors, after PEFT's conversions."""
    peft = attached.wrapped.peft_config[ADAPTER_NAME]
    options = json.loads(json.dumps(peft.to_dict(), default=sorted))
    # With `ensure_weight_tying`, PEFT also trains the layers that are tied to these, and does not list them.
    options["modules_to_save"] = [*(peft.modules_to_save or ()), *sorted(getattr(peft, "modules_to_tie", None) or ())]
    frozen = {id(parameter) for parameter in attached.originals.values()}
    tensors = {}
    for name, tensor in attached.wrapped.state_dict(keep_vars=True).items():
        if id(tensor) in attached.values and id(tensor) not in frozen and "trainable_tokens_original" not in name:
            key = re.sub(rf"(\.modules_to_save)?\.{ADAPTER_NAME}\b", "", name)
            tensors[key.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")] = attached.values[id(tensor)]
    for name, parameter in reversed(list(attached.originals.items())):  # of tied copies, PEFT keeps the last
        path, _, leaf = name.rpartition(".")
        if id(parameter) in attached.values and PREFIX + name not in tensors:
            tensors[f"{PREFIX}{path}.base_layer.{leaf}"] = attached.values[id(parameter)]
    return options, tensors


def _arrange_token_rows(
    attached: AttachedAdapter, options: Mapping[str, Any], tensors: dict[str, Tensor]
) -> dict[str, dict[int, int]]:
    """Put the trained tokens' rows into `tensors` as ftkit holds them: in rising order, in both tables.

    PEFT may train a token in one table only. Returns the rows that this leaves unset, as `StoredAdapter.unset_rows`.
    """
    ids, found, unset = trained_tokens(options), attached.adapted.candidates, {}
    for table in found.ends if ids else ():
        stored = tensors.pop(key := PREFIX + table + _TOKEN_ROWS, None)
        if f"{PREFIX}{table}.weight" in tensors or (found.tied and table != found.ends[0]):
            continue  # the table is trained whole, or shares the embeddings' rows
        tensors[key], theirs = torch.zeros(len(ids), attached.originals[f"{table}.weight"].shape[1]), []
        if stored is not None:
            theirs = attached.wrapped.get_submodule(PREFIX + table).token_adapter.token_indices[ADAPTER_NAME]
            tensors[key][[ids.index(token) for token in theirs]] = stored.float()
        unset[table] = {place: token for place, token in enumerate(ids) if token not in theirs}
    return unset


def _refuse_untrainable(options: Mapping[str, Any], folder: Path) -> None:
    """Raise `UserError` for PEFT options that ftkit can merge but not train."""
    used = ["lora_bias"] if options.get("lora_bias") else []
    matrices = {name.rpartition(".")[2] for name in options.get("target_parameters") or ()}
    if len(alone := matrices & {"gate_up_proj", "up_proj", "down_proj"}) == 1:
        used.append(f"target_parameters with the experts' {alone.pop()} alone")
    if used:
        raise UserError(
            f"The adapter in {folder} uses {', '.join(used)}, which ftkit cannot train. Merge it with `ftkit merge`, "
            "and train a new adapter on the merged model."
        )


def _check_meaning(options: Mapping[str, Any], lora: LoraConfig, folder: Path) -> None:
    """Raise `UserError` if the run's keys would change what the adapter's tensors compute."""
    for key, theirs in _OF_ITS_MEANING.items():
        ours = getattr(lora, key)
        stored = options.get(theirs) or type(ours)()
        # Of several patterns that match a layer, the first counts.
        if ours != stored or (isinstance(ours, dict) and list(ours) != list(stored)):
            raise UserError(
                f"The adapter in {folder} has lora.{key}={stored}, and this run sets {ours}, which would change what "
                f"it computes. Leave lora.{key} out."
            )
