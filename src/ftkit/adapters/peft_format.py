"""An adapter's config and tensors as PEFT stores them."""

from collections.abc import Mapping, Sequence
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

# Options that change what the stored tensors mean. A false or empty value is one that we train.
_OTHER_VARIANTS = (
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "megatron_config",
    "velora_config",
    "monteclora_config",
    "kasa_config",
)
# Any other initialisation, such as PiSSA, also rewrites the base weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


def peft_config(model: nn.Module, lora: LoraConfig, base: str | None = None, revision: str | None = None) -> PeftConfig:
    adapters = adapters_of(model)
    linears = [each.name for each in adapters if isinstance(each, Lora) and not isinstance(each, ExpertLora)]
    experts = [each.name for each in adapters if isinstance(each, ExpertLora)]
    tokens = {each.name: list(each.ids) for each in adapters if isinstance(each, TokenRows)}
    saved = [each.name for each in adapters if isinstance(each, SavedModule)]
    return PeftConfig(
        task_type="CAUSAL_LM" if generates(model) else None,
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


def generates(model: Any) -> bool:
    """PEFT's causal wrapper fails on a model that cannot, such as a masked language model."""
    return bool(model.can_generate())


def adapts_tied_weight(model: Any) -> bool:
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    adapted = any(isinstance(part, Lora) for end in ends if end is not None for part in end.modules())
    return adapted and getattr(ends[0], "weight", None) is getattr(ends[1], "weight", None)


def _peft_can_tie(model: Any) -> bool:
    """PEFT's tied head has no bias. Where ours has one, the two load as equal copies, which compute the same."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    weight = getattr(head, "weight", None)
    return weight is not None and weight.requires_grad and weight is embedding.weight and head.bias is None


def _shortest_names(model: nn.Module, linears: list[str]) -> list[str]:
    """Bare names such as `q_proj` where they select the same layers, and whole paths elsewhere."""
    modules = dict(model.named_modules())
    # PEFT reads a bare `gate_proj` as a wish to adapt the fused experts too.
    paths = [*modules, *(f"{name}.{leaf}" for name in modules if name.endswith("experts") for leaf in EXPERT_MATRICES)]
    names = []
    for leaf in sorted({name.rpartition(".")[2] for name in linears}):
        wanted = matching([leaf], linears)
        names += [leaf] if set(matching([leaf], paths)) == set(wanted) else wanted
    return names


def refuse_other_variants(peft: Mapping[str, Any], where: str) -> None:
    used = [option for option in _OTHER_VARIANTS if peft.get(option)]
    used += [f"bias={peft['bias']}"] if peft.get("bias", "none") != "none" else []
    if peft.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS:
        used.append(f"init_lora_weights={peft['init_lora_weights']}")
    matrices = {name.rpartition(".")[2] for name in peft.get("target_parameters") or ()}
    if len(alone := matrices & {"gate_up_proj", "down_proj"}) == 1:
        used.append(f"target_parameters with the experts' {alone.pop()} alone")
    if used:
        raise UserError(f"The adapter in {where} uses {', '.join(used)}, which ftkit cannot train.")


def refuse_other_tokens(peft: Mapping[str, Any], tokens: Sequence[int], where: str) -> None:
    """The stored rows do not say whose they are, so as many other tokens would load without a fault."""
    indices = peft.get("trainable_token_indices") or {}
    for theirs in indices.values() if isinstance(indices, dict) else [indices]:
        if theirs != list(tokens):
            raise UserError(
                f"The adapter in {where} has trainable_token_indices={theirs}, and dataset.added_tokens gives "
                f"{list(tokens)}. ftkit trains the rows of those tokens only, in rising order."
            )


def to_peft(model: nn.Module, whole: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """From the whole tensors, named as in `trainable_parameters`, to the contents of PEFT's file."""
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
