"""What planning needs to know about a model, from its `config.json` alone."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from ftkit.adapters.projection import linear_shape
from ftkit.adapters.targets import Candidates
from ftkit.config.schema import ModelConfig
from ftkit.errors import UserError
from ftkit.models import anatomy
from ftkit.models.encoders import LISTED_ENCODERS, is_encoder, masked_class
from ftkit.models.families import (
    FAMILIES,
    LOGIT_CAP,
    LOGIT_DIVISOR,
    LOGIT_MULTIPLIER,
    PER_LAYER_SIZES,
    TEXT_WRAPPERS,
    Family,
)
from ftkit.models.skeleton import build_skeleton
from ftkit.runtime import log
from ftkit.runtime.hub import model_folder

ATTENTION_KINDS = ("full_attention", "sliding_attention", "chunked_attention")


@dataclass(frozen=True)
class Sizes:
    parameters: int
    expert_parameters: int
    largest_block: int  # parameters
    embedding_parameters: int  # with the output head
    layers: int
    hidden: int
    heads: int
    kv_heads: int  # where layers differ, the greatest common divisor
    head_size: int  # the largest
    experts: int
    experts_per_token: int
    projection_widths: int  # inputs and outputs of every matrix that one token passes through, over all layers
    adapter_widths: int  # likewise, of every matrix that may take an adapter
    matmul_parameters: int  # those that one token is multiplied by in the blocks
    vocabulary: int
    window: int | None  # or chunk, of the local layers
    local_layers: int


@dataclass(frozen=True)
class ModelDescription:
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

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def bidirectional(self) -> bool:
        return is_encoder(self.model_class, self.config)

    @property
    def no_cache(self) -> dict[str, bool]:
        """For the model's forward pass."""
        return {} if self.bidirectional else {"use_cache": False}


def describe_model(model: ModelConfig, *, masked: bool = False, dropout: bool = True) -> ModelDescription:
    """`masked` asks for a masked language model, not a causal one. Without `dropout`, the model's own is turned off."""
    config = _read_config(model_folder(model), model.path)
    if getattr(config.get_text_config(), "layerdrop", 0):
        log.warn("The model's layerdrop is turned off: ranks that skip different layers cannot share their weights.")
        config.get_text_config().layerdrop = 0.0
    for key, value in () if dropout else config.get_text_config().to_dict().items():
        if is_dropout_key(key, value):
            setattr(config.get_text_config(), key, 0.0)
    return describe((_encoder_class if masked else _model_class)(config, model.path), config)


def describe(model_class: Any, config: Any) -> ModelDescription:
    text = config.get_text_config()
    listed = text.model_type in FAMILIES and (text is config or _passes_text_through(config))
    if is_encoder(model_class, config):
        listed = config.model_type in LISTED_ENCODERS
    family = FAMILIES.get(text.model_type, Family())
    model = build_skeleton(model_class, config, torch.float32)
    decoder = anatomy.decoder_path(model)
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
        sizes=_measure(model, family, found),
        candidates=found,
        block_kinds=anatomy.block_kinds(model.get_submodule(decoder)),
        attention_features=frozenset(name for name, present in features.items() if present),
        has_dropout=bool(dropouts),
        plain_because=_fast_path_obstacle(model, listed, list(attention.values())),
        unsplittable_because=f"no TP plan splits {unplanned[0]} by heads" if unplanned else None,
        rope_changes_after=_rope_threshold(text),
    )


def _passes_text_through(wrapper: Any) -> bool:
    """A wrapper has its own output head, which need not scale or cap the logits as its language model's would."""
    rules = (getattr(wrapper.get_text_config(), key, None) for key in (LOGIT_MULTIPLIER, LOGIT_DIVISOR, LOGIT_CAP))
    return wrapper.model_type in TEXT_WRAPPERS and not any(rules)


def is_dropout_key(key: str, value: Any) -> bool:
    random = any(word in key for word in ("dropout", "pdrop", "jitter", "layerdrop"))
    return random and type(value) in (int, float) and not key.startswith(("classifier", "summary"))


def _read_config(folder: Path, shown: str) -> Any:
    file = folder / "config.json"
    if not file.is_file():
        adapter = " It holds an adapter: use lora.init_from." if (folder / "adapter_config.json").exists() else ""
        raise UserError(f"model.path={shown} has no config.json, so it is not a transformers model.{adapter}")
    try:
        kind = json.loads(file.read_bytes()).get("model_type")
        if kind not in transformers.CONFIG_MAPPING:
            raise UserError(
                f"model.path={shown} is of type {kind}, which transformers {transformers.__version__} does not "
                "contain. ftkit runs no code from a model's repository; a newer transformers may have it."
            )
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except UserError:
        raise
    except Exception as error:  # transformers validates configs with error classes of several libraries
        raise UserError(f"Cannot read {file}: {error}") from error
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method", "an unknown method")
    if getattr(config, "quantization_config", None):
        if method != "mxfp4":
            raise UserError(f"model.path={shown} is quantised with {method}. Use the model's unquantised release.")
        del config.quantization_config  # its experts are widened as they are read
    return config


def _model_class(config: Any, shown: str) -> Any:
    mappings = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    classes = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    if config.get_text_config() is not config:
        classes.reverse()  # the causal class may expect the text config alone
    saved_as = config.architectures or ()
    # An encoder such as BERT has a causal class too, in which each token would see its own label.
    if not classes or config.is_encoder_decoder or masked_class(config):
        advice = " Use recipe=lora_mlm_distributed." if masked_class(config) else ""
        raise UserError(
            f"model.path={shown} is a {config.model_type} model, which is not a causal language model.{advice}"
        )
    # The class that wrote the files decides the names in the adapter.
    return next((candidate for candidate in classes if candidate.__name__ in saved_as), classes[0])


def _encoder_class(config: Any, shown: str) -> Any:
    if (found := masked_class(config)) is None:
        raise UserError(
            f"model.path={shown} is a {config.model_type} model, which is not a masked language model. "
            "Choose one, such as model=modernbert_base."
        )
    return found


def _fast_path_obstacle(model: Any, listed: bool, attention: list[nn.Module]) -> str | None:
    text, decoder = model.config.get_text_config(), model.get_submodule(anatomy.decoder_path(model))
    kinds = set(getattr(text, "layer_types", None) or ())
    convolves = any(isinstance(part, nn.Conv1d) for part in decoder.modules())
    if not attention or convolves:
        return "it has layers that carry a state from token to token"
    if others := sorted(kinds - set(ATTENTION_KINDS)):
        return f"it has layers of type {others[0]}"
    causal = all(getattr(each, "is_causal", True) for each in (text, *attention))
    if not causal and not is_encoder(type(model), model.config):
        return "it has attention layers that are not causal"
    if varying := sorted((text.per_layer_attributes or set()) - PER_LAYER_SIZES):
        return f"its {varying[0]} differs from layer to layer"
    if listed:
        return None
    if not model._supports_attention_backend:
        return "it does not use transformers' attention registry"
    if text is not model.config:
        return "it is a multimodal model of a family that ftkit does not list"
    if not isinstance(model.get_input_embeddings(), nn.Embedding) or not anatomy.decoder_path(model):
        return "its embeddings are no plain table"
    return None if type(model.get_output_embeddings()) is nn.Linear else "its output head is no plain linear layer"


def _rope_threshold(text: Any) -> int | None:
    rope = getattr(text, "rope_parameters", None) or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if parameters.get("rope_type") == "longrope":
            return int(parameters["original_max_position_embeddings"])
        if parameters.get("rope_type") == "dynamic":
            return int(text.max_position_embeddings)
    return None


def _measure(model: Any, family: Family, found: Candidates) -> Sizes:
    def count(*modules: nn.Module) -> int:
        return sum(parameter.numel() for parameter in nn.ModuleList(modules).parameters())

    def by_layer(*keys: str, default: int) -> list[int]:
        return [
            next((value for key in keys if type(value := getattr(layer, key, None)) is int), default)
            for layer in (text.per_layer_config if text.is_heterogeneous else [text])
        ]

    def number(*keys: str, default: int) -> int:
        return max(by_layer(*keys, default=default))

    text = model.config.get_text_config()
    banks = [bank for _, bank in anatomy.fused_experts(model, family)]
    hidden = number("hidden_size", "d_model", default=1)
    heads, per_token = number("num_attention_heads", default=1), number("num_experts_per_tok", default=1)
    shapes = [linear_shape(model.get_submodule(name)) for name in found.language]
    routed = [tuple(matrix.shape[1:]) for bank in banks for matrix in (bank.gate_up_proj, bank.down_proj)]
    experts = len(banks[0].down_proj) if banks else 0
    layers = number("num_hidden_layers", default=1)
    window = number("sliding_window", "attention_chunk_size", default=0) or None
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * layers
    return Sizes(
        parameters=count(model),
        expert_parameters=count(*banks),
        largest_block=max((count(model.get_submodule(path)) for path in anatomy.block_paths(model)), default=0),
        embedding_parameters=count(model.get_input_embeddings(), model.get_output_embeddings()),
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=math.gcd(*by_layer("num_key_value_heads", default=heads)),
        head_size=number("head_dim", default=hidden // heads),
        experts=experts,
        experts_per_token=per_token,
        projection_widths=sum(rows + columns for rows, columns in shapes + routed * per_token),
        adapter_widths=sum(rows + columns for rows, columns in shapes + routed * experts),
        matmul_parameters=sum(rows * columns for rows, columns in shapes + routed * per_token),
        vocabulary=number("vocab_size", default=0),
        window=window,
        local_layers=sum(kind != "full_attention" for kind in kinds) if window else 0,
    )
