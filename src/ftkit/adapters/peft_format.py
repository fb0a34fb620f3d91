"""An adapter's config and tensors as PEFT stores them."""

from collections.abc import Mapping
from typing import Any

import torch
from peft import LoraConfig as PeftConfig
from torch import Tensor, nn

from ftkit.adapters.lora import ExpertLora, Lora, TokenRows, adapters_of, trainable_parameters
from ftkit.adapters.projection import Projection
from ftkit.adapters.saved import SavedModule
from ftkit.adapters.targets import EXPERT_MATRICES, matching
from ftkit.config.schema import LoraConfig
from ftkit.errors import UserError

PREFIX = "base_model.model."


def peft_config(model: nn.Module, lora: LoraConfig, base: str | None = None, revision: str | None = None) -> PeftConfig:
    """Build the `LoraConfig` with which PEFT attaches exactly this model's adapters."""
    adapters = adapters_of(model)
    linears = [each.name for each in adapters if isinstance(each, Lora) and not isinstance(each, ExpertLora)]
    experts = [each.name for each in adapters if isinstance(each, ExpertLora)]
    tokens = {each.name: list(each.ids) for each in adapters if isinstance(each, TokenRows)}
    saved = [each.name for each in adapters if isinstance(each, SavedModule)]
    return PeftConfig(
        task_type="SEQ_CLS" if is_classifier(type(model)) else "CAUSAL_LM" if generates(model) else None,
        base_model_name_or_path=base,
        revision=revision,
        r=lora.rank,
        lora_alpha=int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        lora_dropout=0.0 if experts else lora.dropout,  # PEFT refuses to load expert adapters that have dropout
        use_rslora=lora.use_rslora,
        use_dora=lora.use_dora,
        rank_pattern=dict(lora.rank_pattern),
        alpha_pattern=dict(lora.alpha_pattern),
        modules_to_save=_shortest_names(model, saved) or None,
        ensure_weight_tying=_peft_can_tie(model),
        target_modules=_shortest_names(model, linears),
        target_parameters=experts or None,
        trainable_token_indices=tokens or None,
        fan_in_fan_out=any(isinstance(each, Projection) and each.transposed for each in model.modules()),
    )


def is_classifier(model_class: type) -> bool:
    """Return whether a class is one of transformers' sequence classifiers, which reward models are too."""
    return model_class.__name__.endswith("ForSequenceClassification")


def generates(model: Any) -> bool:
    """Whether the model can generate.

    PEFT's causal wrapper fails on a model that cannot, such as a masked language model.
    """
    return bool(model.can_generate())


def adapts_tied_weight(model: Any) -> bool:
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    adapted = any(isinstance(part, Lora) for end in ends if end is not None for part in end.modules())
    return adapted and getattr(ends[0], "weight", None) is getattr(ends[1], "weight", None)


def _peft_can_tie(model: Any) -> bool:
    """Whether PEFT can keep trained embeddings and the head tied.

    PEFT's tied head has no bias. Where ours has one, the two load as equal copies, which compute the same.
    """
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    weight = getattr(head, "weight", None)
    return weight is not None and weight.requires_grad and weight is embedding.weight and head.bias is None


def _shortest_names(model: nn.Module, linears: list[str]) -> list[str]:
    """Return bare names such as `q_proj` where they select the same layers, and whole paths elsewhere."""
    modules = dict(model.named_modules())
    # PEFT reads a bare `gate_proj` as a wish to adapt the fused experts too.
    paths = [*modules, *(f"{name}.{leaf}" for name in modules if name.endswith("experts") for leaf in EXPERT_MATRICES)]
    names = []
    for leaf in sorted({name.rpartition(".")[2] for name in linears}):
        wanted = matching([leaf], linears)
        names += [leaf] if set(matching([leaf], paths)) == set(wanted) else wanted
    return names


def to_peft(model: nn.Module, whole: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert whole tensors, named as in `trainable_parameters`, to the contents of PEFT's file."""
    stored: dict[str, Tensor] = {}
    for adapter in adapters_of(model):
        values = {name: whole[f"{adapter.name}.{name}"] for name in adapter.tensors()}
        stored |= {PREFIX + key: tensor.contiguous() for key, tensor in adapter.to_peft(values).items()}
    return stored


def check_fit(model: nn.Module, shapes: Mapping[str, tuple[int, ...]], where: str) -> None:
    """Refuse stored tensors that are not exactly this model's adapters."""
    empty = {name: torch.empty(each.shape, device="meta") for name, each in trainable_parameters(model)}
    expected = {key: tuple(tensor.shape) for key, tensor in to_peft(model, empty).items()}
    for key in sorted(expected.keys() | shapes.keys()):
        if expected.get(key) != shapes.get(key):
            there, here = (list(found[key]) if key in found else "absent" for found in (shapes, expected))
            raise UserError(
                f"The adapter in {where} does not fit this run: {key.removeprefix(PREFIX)} is {there} there and {here} "
                "here. Check model.path, lora.rank, lora.target_modules, lora.experts, lora.modules_to_save, "
                "model.vision_encoder, model.projector and dataset.added_tokens."
            )


def load_from_peft(model: nn.Module, stored: Mapping[str, Tensor]) -> None:
    tensors = {key.removeprefix(PREFIX): tensor for key, tensor in stored.items()}
    for adapter in adapters_of(model):
        adapter.load(tensors)
