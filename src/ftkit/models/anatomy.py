"""Finding the parts of a transformers model: its decoder, blocks, attention, experts and towers."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ftkit.adapters.peft_format import is_classifier
from ftkit.adapters.projection import Projection, is_linear
from ftkit.adapters.targets import Candidates
from ftkit.config.adapter_defaults import PROJECTOR
from ftkit.models.classifiers import head_paths, last_layer_path
from ftkit.models.families import LATENT_PROJECTIONS, MIXER_INTERNALS, ROUTER_NAMES, Family, Style

_LAYER_NUMBER = re.compile(r"(idx|index|_id|layer_num|layer_number)$")
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def path_of(model: nn.Module, module: nn.Module | None) -> str:
    return next(name for name, candidate in model.named_modules() if candidate is module)


def inside(path: str, ancestor: str) -> bool:
    return not ancestor or path == ancestor or path.startswith(f"{ancestor}.")


def decoder_path(model: Any) -> str:
    """Return the path of the innermost sub-model that holds the token embeddings."""
    embedding = path_of(model, model.get_input_embeddings())
    owners = [name for name, part in model.named_modules() if isinstance(part, PreTrainedModel)]
    return max((name for name in owners if inside(embedding, name)), key=len)


def output_path(model: Any) -> str:
    """Return the path of the layer that gives the logits: a language model's output head, or a classifier's."""
    return last_layer_path(model) if is_classifier(type(model)) else path_of(model, model.get_output_embeddings())


def block_paths(model: nn.Module) -> list[str]:
    """Return the paths of a module's repeated layers: the members of its outermost lists of modules."""
    declared = {name for part in model.modules() for name in getattr(part, "_no_split_modules", None) or ()}
    blocks: list[str] = []
    for name, part in model.named_modules():
        if not isinstance(part, nn.ModuleList | nn.Sequential) or any(inside(name, block) for block in blocks):
            continue
        for index, member in part.named_children():
            called = type(member).forward is not nn.Module.forward and "Embed" not in type(member).__name__
            if called and (type(member).__name__ in declared or next(member.children(), None) is not None):
                blocks.append(f"{name}.{index}" if name else index)
    return blocks


def shardable_blocks(model: nn.Module) -> list[str]:
    """Return the blocks that can be FSDP units.

    A parameter can belong to one FSDP unit only, so blocks that share some stay with the root.
    """
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return [
        path
        for path in block_paths(model)
        if all(uses[id(parameter)] == 1 for parameter in model.get_submodule(path).parameters())
    ]


def block_kinds(decoder: nn.Module) -> tuple[int, ...]:
    """Return a number for each block. Blocks share one if they have the same modules and the same switches on."""
    numbers: dict[tuple[Any, ...], int] = {}
    kinds = []
    for path in block_paths(decoder):
        parts = decoder.get_submodule(path).modules()
        kinds.append(numbers.setdefault(tuple((type(part), *_switches(part)) for part in parts), len(numbers)))
    return tuple(kinds)


def _switches(module: nn.Module) -> Iterator[tuple[str, str | bool]]:
    for name, value in vars(module).items():
        if isinstance(value, str | int | float | None) and not _LAYER_NUMBER.search(name):
            yield name, value if isinstance(value, str) else bool(value)


def tower_paths(model: Any, decoder: str) -> list[str]:
    """Return the paths of a multimodal model's encoders and projectors: all that is not its decoder or head."""
    if model.config.get_text_config() is model.config:
        return []
    on_the_way = (decoder, output_path(model))
    towers: list[str] = []
    for name, part in model.named_modules():
        related = any(inside(path, name) or inside(name, path) for path in on_the_way)
        if not related and not any(inside(name, tower) for tower in towers) and list(part.parameters()):
            towers.append(name)
    return towers


def is_attention(module: nn.Module) -> bool:
    return "Attention" in type(module).__name__ and any(
        is_linear(child) or isinstance(child, Projection) for child in module.children()
    )


def fused_experts(model: nn.Module, family: Family) -> Iterator[tuple[str, Any]]:
    """Yield the expert banks that `models.experts` can run: MLPs with each matrix stacked over the experts."""
    for name, part in model.named_modules():
        if type(part).__name__ == family.dense_moe_block:
            yield f"{name}.experts", part.experts
        elif hasattr(part, "_apply_gate") and hasattr(part, "is_transposed"):
            own = {name.removesuffix("_bias") for name, _ in part.named_parameters()}
            if own == set(expert_matrices(part)):
                yield name, part


def expert_matrices(bank: nn.Module) -> tuple[str, str]:
    return ("gate_up_proj" if getattr(bank, "has_gate", True) else "up_proj", "down_proj")


def candidates(model: Any, family: Family) -> Candidates:
    """Sort a model's layers by the part that they play, for `choose_targets`."""
    decoder = decoder_path(model)
    towers = tower_paths(model, decoder)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    kinds = ("language", "projector", "vision", "tables", "head_layers", "modules")
    parts: dict[str, list[str]] = {kind: [] for kind in kinds}
    refused = []
    for name, module in model.named_modules():
        parent, _, leaf = name.rpartition(".")
        tower = next((tower for tower in towers if inside(name, tower)), None)
        if name and not isinstance(module, _LISTS) and next(module.parameters(), None) is not None:
            parts["modules"].append(name)
        if tower is not None:
            parts["projector" if PROJECTOR.search(name) else "vision"] += [name] if is_linear(module) else []
        elif _is_table(module):
            parts["tables"].append(name)
        elif isinstance(module, nn.Embedding) or (module is head and type(head) is not nn.Linear):
            refused.append((name, "it computes more than a plain table or linear layer"))
        elif _is_router(model, name):
            refused.append((name, "the router stays frozen"))
        elif leaf in MIXER_INTERNALS and _is_mixer(model.get_submodule(parent)):
            refused.append((name, "a state-space layer reads its weight directly"))
        elif is_linear(module):
            of_head = module is head or not (inside(name, decoder) or model.can_generate())
            parts["head_layers" if of_head else "language"].append(name)
    banks = dict(fused_experts(model, family))
    paths: dict[str, Any] = {kind: tuple(names) for kind, names in parts.items()}
    weights = [getattr(end, "weight", None) for end in (embedding, head)]
    return Candidates(
        **paths,
        experts=tuple(banks),
        expert_matrices=next(map(expert_matrices, banks.values()), Candidates.expert_matrices),
        refused=tuple(refused),
        towers=tuple(towers),
        classifier=head_paths(model),
        ends=tuple(path_of(model, end) for end in (embedding, head) if end is not None),
        tied=weights[0] is not None and weights[0] is weights[1],
    )


def _is_table(module: nn.Module) -> bool:
    return type(module) is nn.Embedding or (isinstance(module, nn.Embedding) and hasattr(module, "embed_scale"))


def tied_names(model: nn.Module) -> dict[str, list[str]]:
    """Map each name of a tied parameter to all of its names."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    return {name: aliases for aliases in names.values() if len(aliases) > 1 for name in aliases}


def _is_router(model: nn.Module, path: str) -> bool:
    steps = path.split(".")
    return any(
        step in ROUTER_NAMES and hasattr(model.get_submodule(".".join(steps[:depth])), "experts")
        for depth, step in enumerate(steps)
    )


def _is_mixer(module: nn.Module) -> bool:
    return hasattr(module, "A_log") and hasattr(module, "D")


def tensor_regions(model: Any, family: Family) -> dict[str, dict[str, Style]]:
    """Return the modules that TP can split, with each layer's style: column-wise layers that feed a row-wise one."""
    root = decoder_path(model)
    decoder = model.get_submodule(root)
    upstream = getattr(decoder.config, "base_model_tp_plan", None) or {}
    regions = {}
    for name, module in decoder.named_modules():
        pattern = re.sub(r"\b\d+\b", "*", name)
        layers = [leaf for leaf, child in module.named_children() if isinstance(child, nn.Linear)]
        layers = [leaf for leaf in layers if leaf not in LATENT_PROJECTIONS]
        styles: dict[str, Any] = {
            leaf: family.tensor_styles.get(leaf) or upstream.get(f"{pattern}.{leaf}") for leaf in layers
        }
        if set(styles.values()) == {"colwise", "rowwise"} and "experts" not in name.split("."):
            regions[f"{root}.{name}".lstrip(".")] = styles
    return regions
