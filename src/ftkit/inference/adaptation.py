"""An adapter folder, read as the model that it makes of its base."""

import copy
import dataclasses
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ftkit.checkpoint.adapter_files import read_tensors
from ftkit.config.adapter_defaults import read_peft_config
from ftkit.config.schema import ModelConfig
from ftkit.errors import UserError
from ftkit.inference.change import Change
from ftkit.inference.peft_changes import Misfit, changes_to, refuse_unmergeable
from ftkit.models import anatomy
from ftkit.models.description import ModelDescription, describe, describe_model
from ftkit.models.skeleton import build_skeleton


@dataclass(frozen=True)
class Adaptation:
    base: ModelDescription
    adapted: ModelDescription  # it may have another vocabulary, and an output head of its own
    changes: Mapping[str, Change]
    aliases: Mapping[str, list[str]]  # all the names of each tensor that the base model holds under several
    unties: bool

    @property
    def resizes(self) -> bool:
        return self.adapted.sizes.vocabulary != self.base.sizes.vocabulary

    def undone(self) -> "Adaptation":
        """The base model, with a row for each of the adapter's tokens."""
        return dataclasses.replace(self, changes={})


def read_adaptation(folder: Path, model: ModelConfig) -> Adaptation:
    """Every refusal comes here, before a base weight is fetched."""
    options = read_peft_config(folder)
    refuse_unmergeable(options, str(folder))
    tensors, base = read_tensors(folder), _describe(model)
    try:
        return _fit(base, options, tensors)
    except Misfit as misfit:
        try:
            return _fit(_language_model(base), options, tensors)
        except Misfit:
            raise UserError(f"The adapter in {folder} does not fit model.path={model.path}: {misfit}.") from misfit


def _describe(model: ModelConfig) -> ModelDescription:
    """No model is both causal and masked, so the adapter need not say which it is for."""
    try:
        return describe_model(model)
    except UserError as error:
        try:
            return describe_model(model, masked=True)
        except UserError:
            raise error from None


def _language_model(base: ModelDescription) -> ModelDescription:
    """What `AutoModelForCausalLM` loads from a multimodal model's files. Its layers have other paths."""
    if base.text_config is base.config or type(base.text_config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise Misfit
    return describe(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(base.text_config)], base.text_config)


def _fit(base: ModelDescription, options: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Adaptation:
    config, model = copy.deepcopy(base.config), build_skeleton(base.model_class, base.config, torch.float32)
    if (vocabulary := _vocabulary(model, base.sizes.vocabulary, options, tensors)) != base.sizes.vocabulary:
        config.get_text_config().vocab_size = vocabulary
        model = build_skeleton(base.model_class, config, torch.float32)
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    aliases = {name: group for group in names.values() if len(group) > 1 for name in group}
    changes = changes_to(model, options, tensors)
    if unties := _unties(changes, aliases):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    sizes = dataclasses.replace(base.sizes, vocabulary=vocabulary)
    return Adaptation(base, dataclasses.replace(base, config=config, sizes=sizes), changes, aliases, unties)


def _unties(changes: Mapping[str, Change], aliases: Mapping[str, list[str]]) -> bool:
    nothing = Change()
    return not all(changes.get(name, nothing).equals(changes.get(group[0], nothing)) for name, group in aliases.items())


def _vocabulary(model: Any, stored: int, options: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> int:
    """PEFT does not record that the embeddings were resized. The adapter's shapes and token ids show it."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    paths = "|".join(re.escape(anatomy.path_of(model, table)) for table in tables)
    sized = re.compile(rf"base_model\.model\.(?:{paths})\.(?:\w+\.)*?(weight|lora_embedding_A)")
    for key, tensor in tensors.items():
        if (found := sized.fullmatch(key)) and ".lora_A." not in key and tensor.ndim == 2:
            return tensor.shape[0 if found[1] == "weight" else 1]
    trained = options.get("trainable_token_indices") or []
    groups = trained.values() if isinstance(trained, dict) else [trained]
    return max([stored, *(token + 1 for group in groups for token in group)])
