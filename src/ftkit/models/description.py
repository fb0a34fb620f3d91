"""What planning needs to know about a model, from its `config.json` alone."""

import copy
import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from ftkit.adapters.peft_format import is_classifier
from ftkit.adapters.quantisation.config import Quantisation
from ftkit.adapters.quantisation.layers import matrix_names, quantisable_layers
from ftkit.adapters.targets import Candidates
from ftkit.config.head import Head
from ftkit.config.schema import ModelConfig
from ftkit.errors import UserError
from ftkit.kernels.attention.backends import IMAGE_MASK
from ftkit.models import anatomy
from ftkit.models.classifiers import ENCODER_HEADS, classifier_class, config_with_head
from ftkit.models.config_file import causal_class, encoder_class, read_config
from ftkit.models.encoders import LISTED_ENCODERS, is_encoder
from ftkit.models.families import (
    FAMILIES,
    LOGIT_CAP,
    LOGIT_DIVISOR,
    LOGIT_MULTIPLIER,
    PER_LAYER_SIZES,
    TEXT_WRAPPERS,
    Family,
    bidirectional_image_layers,
)
from ftkit.models.recurrent.kinds import recurrent_layers
from ftkit.models.recurrent.layer import RecurrentLayer
from ftkit.models.sizes import ATTENTION_KINDS, Sizes, measure_sizes
from ftkit.models.skeleton import build_skeleton
from ftkit.runtime import log
from ftkit.runtime.hub import model_folder

_HYBRID_KINDS = ("linear_attention", "conv", "mlp", "moe")  # the other layer types of a model with recurrent layers


@dataclass(frozen=True)
class ModelDescription:
    """A model's class, config and structure, and what the fast path and TP can do with it."""

    model_class: Any
    config: Any
    family: Family
    listed: bool
    sizes: Sizes
    candidates: Candidates
    block_kinds: tuple[int, ...]
    attention_features: frozenset[str]  # what a backend must be able to do
    has_dropout: bool
    plain_because: str | None  # why the fast path cannot run this model
    unsplittable_because: str | None  # why TP cannot
    rope_changes_after: int | None  # the length past which RoPE depends on the longest example of the batch
    recurrent: tuple[RecurrentLayer, ...]  # on the meta device
    without_towers: bool  # whether the towers are left out, as in a twin
    stored_vocabulary: int | None = None  # the rows of the tables in the model's files, if the model has other ones

    def skeleton(self, dtype: torch.dtype, attention: str | None = None) -> Any:
        """Build the transformers model on the meta device."""
        return build_skeleton(self.model_class, self.config, dtype, attention, self.without_towers)

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def bidirectional(self) -> bool:
        return is_encoder(self.model_class, self.config)

    def features_needed(self, has_images: bool) -> frozenset[str]:
        """Return what an attention backend must be able to do in a run with or without images."""
        needs_mask = has_images and bidirectional_image_layers(self.config)
        return self.attention_features | {IMAGE_MASK} if needs_mask else self.attention_features

    @property
    def classifies(self) -> bool:
        """Whether it is a sequence classifier or a reward model, and so no language model."""
        return is_classifier(self.model_class)

    @property
    def no_cache(self) -> dict[str, bool]:
        """For the model's forward pass."""
        return {} if self.bidirectional else {"use_cache": False}


def describe_model(
    model: ModelConfig, *, masked: bool = False, dropout: bool = True, head: Head | None = None
) -> ModelDescription:
    """Describe a causal language model, with `masked` a masked one, or with a `head` a sequence classifier.

    Without `dropout`, the model's own is turned off.
    """
    config, quantisation = read_config(model_folder(model), model.path)
    if getattr(config.get_text_config(), "layerdrop", 0):
        log.warn("The model's layerdrop is turned off: ranks that skip different layers cannot share their weights.")
        config.get_text_config().layerdrop = 0.0
    for key, value in () if dropout else config.get_text_config().to_dict().items():
        if is_dropout_key(key, value) or (head is not None and key == "classifier_dropout"):
            setattr(config.get_text_config(), key, 0.0)
    if head is not None:
        if model.text_only and config.get_text_config() is not config:
            raise UserError("model.text_only does not apply to a classifier or a reward model. Leave it out.")
        description = describe(classifier_class(config, model.path), config_with_head(config, head))
    elif model.text_only and (text_class := text_model_class(config)) is not None:
        description = describe(text_class, config.get_text_config())
    elif model.text_only and config.get_text_config() is not config:
        raise UserError(f"model.text_only: transformers has no class for the language model of {model.path} alone.")
    else:
        description = describe((encoder_class if masked else causal_class)(config, model.path), config)
    if quantisation is not None:
        found = description.candidates
        linears = matrix_names(found, (path for path in quantisable_layers(found) if path not in found.experts))
        unfused = description.family.dense_moe_block is not None
        expected = quantisation.expecting(linears, matrix_names(found, found.experts), unfused)
        description = with_quantisation(description, expected)
    return description if model.vocab_size is None else with_vocabulary(description, model.vocab_size)


def text_model_class(config: Any) -> Any:
    """Return the class that loads only the language model from a multimodal model's files, if there is one."""
    text = config.get_text_config()
    return None if text is config else transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(text), None)


def with_vocabulary(description: ModelDescription, size: int) -> ModelDescription:
    """Describe the model with its embeddings and its head resized."""
    if size == description.sizes.vocabulary:
        return description
    config = copy.deepcopy(description.config)
    text = config.get_text_config()
    if getattr(text, "vocab_size_per_layer_input", None) == text.vocab_size:  # Gemma 4 has a second table
        text.vocab_size_per_layer_input = size
    text.vocab_size = size
    resized = with_quantisation(describe(description.model_class, config), description.candidates.quantisation)
    return dataclasses.replace(resized, stored_vocabulary=description.stored_vocabulary or description.sizes.vocabulary)


def with_quantisation(description: ModelDescription, quantisation: Quantisation | None) -> ModelDescription:
    """Describe the model as a checkpoint that is quantised in this way."""
    candidates = dataclasses.replace(description.candidates, quantisation=quantisation)
    return dataclasses.replace(description, candidates=candidates)


def untied(description: ModelDescription) -> ModelDescription:
    """Describe the model with an output head of its own."""
    config = copy.deepcopy(description.config)
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    candidates = dataclasses.replace(description.candidates, tied=False)
    return dataclasses.replace(description, config=config, candidates=candidates)


def describe(model_class: Any, config: Any, without_towers: bool = False) -> ModelDescription:
    """Describe a model by building it on the meta device and inspecting its layers."""
    text = config.get_text_config()
    listed = text.model_type in FAMILIES and (text is config or _passes_text_through(config))
    if is_encoder(model_class, config):
        listed = config.model_type in LISTED_ENCODERS
    family = FAMILIES.get(text.model_type, Family())
    model = build_skeleton(model_class, config, torch.float32, without_towers=without_towers)
    decoder = anatomy.decoder_path(model)
    recurrent = dict(recurrent_layers(model.get_submodule(decoder)))
    attention = {
        name: part
        for name, part in model.named_modules()
        if anatomy.inside(name, decoder) and anatomy.is_attention(part)
    }
    unplanned = sorted(attention.keys() - anatomy.tensor_regions(model, family).keys())
    found = anatomy.candidates(model, family)
    dropouts = {key: value for key, value in text.to_dict().items() if is_dropout_key(key, value) and value > 0}
    features = {
        "softcap": getattr(text, "attn_logit_softcapping", None),
        "sinks": any(hasattr(part, "sinks") for part in attention.values()),
        "dropout": any(key.startswith("att") for key in dropouts),
    }
    return ModelDescription(
        model_class=model_class,
        config=config,
        family=family,
        listed=listed,
        sizes=measure_sizes(model, family, found, list(attention.values()), list(recurrent.values())),
        candidates=found,
        block_kinds=anatomy.block_kinds(model.get_submodule(decoder)),
        attention_features=frozenset(name for name, present in features.items() if present),
        has_dropout=bool(dropouts),
        plain_because=_fast_path_obstacle(model, listed, list(attention.values()), recurrent),
        unsplittable_because=f"no TP plan splits {unplanned[0]} by heads" if unplanned else None,
        rope_changes_after=_rope_threshold(text),
        recurrent=tuple(recurrent.values()),
        without_towers=without_towers,
    )


def _passes_text_through(wrapper: Any) -> bool:
    """Whether a multimodal model is known to compute on text what its language model does.

    Its own output head need not scale or cap the logits as the language model's would. Gemma 4's is known to.
    """
    rules = (getattr(wrapper.get_text_config(), key, None) for key in (LOGIT_MULTIPLIER, LOGIT_DIVISOR, LOGIT_CAP))
    return wrapper.model_type in TEXT_WRAPPERS and (not any(rules) or wrapper.model_type.startswith("gemma4"))


def is_dropout_key(key: str, value: Any) -> bool:
    random = any(word in key for word in ("dropout", "pdrop", "jitter", "layerdrop"))
    return random and type(value) in (int, float) and not key.startswith(("classifier", "summary"))


def _fast_path_obstacle(model: Any, listed: bool, attention: list[nn.Module], recurrent: Collection[str]) -> str | None:
    """Return why the fast path cannot run this model, or None if it may try."""
    text, decoder = model.config.get_text_config(), model.get_submodule(anatomy.decoder_path(model))
    kinds = set(getattr(text, "layer_types", None) or ())
    convolving = {path.rpartition(".")[0] for path, part in decoder.named_modules() if isinstance(part, nn.Conv1d)}
    if not attention or convolving - set(recurrent):
        return "it has layers that carry a state from token to token, of a kind that ftkit does not know"
    if others := sorted(kinds - {*ATTENTION_KINDS, *(_HYBRID_KINDS if recurrent else ())}):
        return f"it has layers of type {others[0]}"
    causal = all(getattr(each, "is_causal", True) for each in (text, *attention))
    if not causal and not is_encoder(type(model), model.config):
        return "it has attention layers that are not causal"
    if varying := sorted((text.per_layer_attributes or set()) - PER_LAYER_SIZES):
        return f"its {varying[0]} differs from layer to layer"
    if is_classifier(type(model)) and not (text.model_type in ENCODER_HEADS or hasattr(model, "score")):
        return "ftkit does not know how its head pools the tokens"
    if listed:
        return None
    uses_registry = model._supports_attention_backend or getattr(decoder, "_supports_attention_backend", False)
    if not (uses_registry or (recurrent and model._can_set_attn_implementation())):
        return "it does not use transformers' attention registry"
    if not isinstance(model.get_input_embeddings(), nn.Embedding) or not anatomy.decoder_path(model):
        return "its embeddings are no plain table"
    head = (
        model.get_submodule(anatomy.output_path(model)) if is_classifier(type(model)) else model.get_output_embeddings()
    )
    return None if type(head) is nn.Linear else "its output head is no plain linear layer"


def _rope_threshold(text: Any) -> int | None:
    """Return the length past which RoPE depends on the longest sequence of the batch, if there is one."""
    rope = getattr(text, "rope_parameters", None) or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if parameters.get("rope_type") == "longrope":
            return int(parameters["original_max_position_embeddings"])
        if parameters.get("rope_type") == "dynamic":
            return int(text.max_position_embeddings)
    return None
