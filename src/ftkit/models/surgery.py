"""Putting our layers, and the adapters, in the place of a skeleton's own. Every path in the model stays valid."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import nn

from ftkit.adapters.lora import EmbeddingLora, Lora, TokenRows
from ftkit.adapters.projection import Projection, linear_shape
from ftkit.adapters.quantisation.formats import Format
from ftkit.adapters.quantisation.layers import held_formats
from ftkit.adapters.saved import train_whole
from ftkit.adapters.targets import Targets
from ftkit.config.schema import LoraConfig
from ftkit.models import anatomy
from ftkit.models.description import ModelDescription
from ftkit.models.experts import Experts, SparseMoe
from ftkit.models.families import SHARED_INPUTS, UNSCALED_WRAPPERS, Family
from ftkit.models.recurrent.kinds import recurrent_layers
from ftkit.models.vocabulary import OutputHead, TokenEmbedding, VocabularyTable


def attach_adapters(model: Any, description: ModelDescription, targets: Targets, lora: LoraConfig, fast: bool) -> None:
    """Replace the model's layers with ours, which hold the adapters.

    The fast path also takes over the layers without adapters, to fuse and split them.
    """
    _replace_experts(model, description.family, targets, lora)
    decoder = anatomy.decoder_path(model)
    if fast and description.family.standard_norms:
        _replace_norms(model.get_submodule(decoder))
    outputs = list(_replace_recurrent_layers(model, decoder)) if fast else []
    found = description.candidates
    formats = held_formats(found, targets)
    quantised = (name.removesuffix(".weight") for name in formats if name.endswith(".weight"))
    taken = (*(found.language + found.head_layers if fast else ()), *outputs, *targets.linears, *quantised)
    paths = [path for path in dict.fromkeys(taken) if path not in found.experts and not (fast and path in found.ends)]
    fusable = [path for path in paths if fast and not targets.trains_whole(path)]
    scales = {path: lora.scale_of(path) for path in targets.linears}
    for group in _groups(model, paths, set(fusable), scales, formats):
        layers = {path: model.get_submodule(path) for path in group}
        shapes = {path: linear_shape(layers[path]) for path in group if path in targets.linears}
        loras = {path: Lora(path, inputs, outputs, lora) for path, (outputs, inputs) in shapes.items()}
        projection = Projection(layers, loras, lora.dropout)
        for index, path in enumerate(group):
            model.set_submodule(path, projection.part(index))
    for path in targets.tables:
        if not (fast and path in found.ends):
            table = model.get_submodule(path)
            model.set_submodule(path, TokenEmbedding(table, None, _table_lora(path, table, lora)))
    grown = _replace_vocabulary(model, targets, lora) if fast else {}
    train_whole(model, targets.saved, lora.ensure_weight_tying, grown)


def quantise_layers(model: nn.Module, description: ModelDescription, targets: Targets) -> None:
    """Give each layer whose weight stays quantised a `QuantisedMatrix` in its place. Call it after placement."""
    formats = held_formats(description.candidates, targets)
    for layer in list(model.modules()):
        if isinstance(layer, Experts):
            layer.quantise(formats)
        elif isinstance(layer, Projection) and (name := f"{layer.names[0]}.weight") in formats:
            layer.quantise(formats[name])


def keep_in_float32(model: Any, dtype: torch.dtype, towers: list[str]) -> list[str]:
    """Hold in float32 what transformers would: routers' weights and biases, and a state's rate of decay.

    These small tensors become buffers, whole on each rank, since an FSDP unit has one dtype. Returns their names.
    """
    patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    moved = []
    for path, module in model.named_modules() if dtype != torch.float32 else ():
        ours = isinstance(module, Projection | Experts | VocabularyTable)
        if ours or module is model.get_output_embeddings() or any(anatomy.inside(path, each) for each in towers):
            continue
        for leaf, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            name = f"{path}.{leaf}".lstrip(".")
            wide = tensor.dtype == torch.float32 or any(re.search(pattern, name) for pattern in patterns)
            if not wide or tensor.requires_grad or not tensor.is_floating_point():
                continue
            if leaf in module._buffers:
                module._buffers[leaf] = tensor.float()
            else:
                delattr(module, leaf)
                module.register_buffer(leaf, torch.zeros(tensor.shape, dtype=torch.float32))
                moved.append(name)
    return moved


def _groups(
    model: nn.Module, paths: list[str], fusable: set[str], scales: dict[str, float], formats: Mapping[str, Format]
) -> Iterator[list[str]]:
    """Yield the groups of layers that become one `Projection` each. `scales` has those with an adapter."""
    left = dict.fromkeys(paths)
    for path in paths:
        parent, _, leaf = path.rpartition(".")
        siblings = next(([f"{parent}.{name}" for name in names] for names in SHARED_INPUTS if leaf in names), [])
        if path in left:
            one_scale = len({scales[each] for each in siblings if each in scales}) <= 1
            one_format = len({formats.get(f"{each}.weight") for each in siblings}) == 1
            together = one_scale and one_format and fusable.issuperset(siblings) and _alike(model, siblings)
            for member in (group := siblings if together else [path]):
                del left[member]
            yield group


def _alike(model: nn.Module, paths: list[str]) -> bool:
    layers = [model.get_submodule(path) for path in paths]
    if not all(isinstance(layer, nn.Linear) for layer in layers):
        return False
    return len({(layer.in_features, layer.bias is None) for layer in layers}) == 1


def _replace_experts(model: nn.Module, family: Family, targets: Targets, lora: LoraConfig) -> None:
    for path, bank in list(anatomy.fused_experts(model, family)):
        block = path.rpartition(".")[0]
        dense = type(model.get_submodule(block)).__name__ == family.dense_moe_block
        model.set_submodule(path, Experts(path, bank, lora if path in targets.experts else None, scales_input=dense))
        if dense:
            model.set_submodule(block, SparseMoe(model.get_submodule(block)))


def _replace_recurrent_layers(model: nn.Module, decoder: str) -> Iterator[str]:
    """Yields the paths of their output projections, which TP splits even where they take no adapter."""
    for path, layer in recurrent_layers(model.get_submodule(decoder)):
        model.get_submodule(decoder).set_submodule(path, layer)
        yield f"{decoder}.{path}.out_proj".lstrip(".")


def _replace_norms(decoder: nn.Module) -> None:
    """Put `torch.nn.RMSNorm`, which is one kernel on a GPU, in the place of the model's own."""
    for path, norm in list(decoder.named_modules()):
        if type(norm).__name__.endswith("RMSNorm") and isinstance(
            weight := getattr(norm, "weight", None), nn.Parameter
        ):
            fused = nn.RMSNorm(len(weight), cast(float, norm.variance_epsilon), device="meta")
            fused.weight = weight
            decoder.set_submodule(path, fused)


def _table_lora(path: str, table: Any, lora: LoraConfig) -> Lora:
    tokens, width = table.weight.shape
    return EmbeddingLora(path, tokens, width, lora)


def _replace_vocabulary(model: Any, targets: Targets, lora: LoraConfig) -> dict[nn.Module, int]:
    """Returns the new length of each table that is trained whole. Added tokens get their rows there."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    embedding_path, head_path = anatomy.path_of(model, embedding), anatomy.output_path(model)

    def trained(path: str, table: Any = embedding) -> TokenRows | None:
        wanted = targets.tokens and not targets.trains_whole(path)
        return TokenRows(path, targets.tokens, table.weight.shape[1]) if wanted else None

    logit_config = None if model.config.model_type in UNSCALED_WRAPPERS else model.config.get_text_config()
    inputs = trained(embedding_path)
    on_inputs = _table_lora(embedding_path, embedding, lora) if embedding_path in targets.tables else None
    tables: dict[str, VocabularyTable] = {embedding_path: TokenEmbedding(embedding, inputs, on_inputs)}
    if head is not None:  # a classifier has none
        outputs = inputs if head.weight is embedding.weight else trained(head_path)
        adapter = Lora(head_path, head.in_features, head.out_features, lora) if head_path in targets.linears else None
        tables[head_path] = OutputHead(head, outputs, logit_config, adapter, lora.dropout)
    for path, table in model.named_modules() if targets.tokens else ():
        # Gemma 4 has a second table, in which a new token needs a row too.
        is_per_layer = path.endswith(".embed_tokens_per_layer") and isinstance(table, nn.Embedding)
        if is_per_layer and max(targets.tokens) >= table.num_embeddings:
            tables[path] = TokenEmbedding(table, trained(path, table))
    grown: dict[nn.Module, int] = {}
    for path, table in tables.items():
        model.set_submodule(path, table)
        if targets.trains_whole(path):
            grown[table] = table.size = max(table.size, 1 + max(targets.tokens, default=0))
    return grown
