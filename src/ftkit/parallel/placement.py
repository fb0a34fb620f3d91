"""Tensor, sequence and expert parallelism: which axis of each weight is sharded, and the collectives around it.

An adapter's DTensor placement is derived from its base weight's, so the two cannot disagree.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from ftkit.adapters.projection import Projection
from ftkit.models.anatomy import is_attention
from ftkit.models.experts import Experts
from ftkit.models.families import Family, Style
from ftkit.models.recurrent.layer import RecurrentLayer
from ftkit.models.vocabulary import VocabularyTable
from ftkit.parallel.dispatch import dispatch_to_owners
from ftkit.parallel.mesh import Meshes, group_of
from ftkit.runtime.collectives import Group

BASE_PLACEMENTS: dict[str, Placement] = {
    "colwise": Shard(0),
    "rowwise": Shard(1),
    "replicated": Replicate(),
    "experts": Shard(0),
    "vocabulary": Shard(0),
}


def factor_placements(base: Placement, ndim: int) -> tuple[Placement, Placement]:
    """Return the placements of LoRA's A and B for a base weight's placement.

    For a weight [..., out, in], A [..., rank, in] and B [..., out, rank] are sharded wherever they share its axis.
    """
    return (
        Replicate() if base.is_shard(ndim - 2) else base,
        Replicate() if base.is_shard(ndim - 1) else base,
    )


def place(model: Any, regions: dict[str, dict[str, Style]], family: Family, meshes: Meshes) -> None:
    """Apply tensor parallelism and then expert parallelism to a model on the meta device.

    `regions` maps each attention or MLP module's path to the style of each of its projections. Between those modules,
    each rank works on its own slice of the tokens (sequence parallelism).
    """
    if meshes.tp is not None:
        styles: dict[nn.Module, str] = {}
        for path, layers in regions.items():
            styles |= _split_region(model.get_submodule(path), layers, family, group_of(meshes.tp))
        for layer in [module for module in model.modules() if isinstance(module, RecurrentLayer)]:
            styles |= _split_recurrent_layer(layer, group_of(meshes.tp))
        for projection in [module for module in model.modules() if isinstance(module, Projection)]:
            _place_projection(projection, styles.get(projection, "replicated"), meshes.tp)
        tables = (model.get_input_embeddings(), model.get_output_embeddings())  # a classifier has only the first
        _place_vocabulary([table for table in tables if table is not None], meshes.tp)
    if meshes.ep is not None:
        for experts in [module for module in model.modules() if isinstance(module, Experts)]:
            _place_experts(experts, meshes.ep)


def _split_region(region: Any, layers: dict[str, Style], family: Family, tp: Group) -> dict[nn.Module, str]:
    """Have an attention or MLP module all-gather the tokens, and work on this rank's heads or columns.

    Returns the style of each projection that is to be sharded.
    """
    owners = {leaf: layer for leaf in layers if isinstance(layer := getattr(region, leaf), Projection)}
    sections = {}
    for leaf in owners.keys() & family.fused_outputs.keys():
        shares = [getattr(region.config, key) for key in family.fused_outputs[leaf]]
        sections[leaf] = [owners[leaf].widths[0] * share // sum(shares) for share in shares]
    columns = [sections.get(leaf, owner.widths) for leaf, owner in owners.items() if layers[leaf] == "colwise"]
    if any(width % tp.size for widths in columns for width in widths):
        return {}  # an MLP that does not divide stays whole, and takes only this rank's tokens
    for leaf, widths in sections.items():
        owners[leaf].sections = widths
    if is_attention(region):
        _count_local_heads(region, tp.size)
    region.forward = partial(_with_all_tokens, region.forward, tp)
    return {owner: layers[leaf] for leaf, owner in owners.items()}


def _split_recurrent_layer(layer: RecurrentLayer, tp: Group) -> dict[nn.Module, str]:
    """Like `_split_region`, for a recurrent layer.

    If its heads do not divide, every rank computes it whole and keeps its own tokens of the output.
    """
    layer.forward = partial(_with_all_tokens, layer.forward, tp)  # type: ignore[method-assign]
    if (cuts := layer.tensor_styles(tp.size)) is None:
        layer.register_forward_hook(lambda _, __, output: output.chunk(tp.size, -2)[tp.rank])
        return {}
    layer.heads_over = tp
    styles: dict[nn.Module, str] = {}
    for leaf, (style, sections) in cuts.items():
        if isinstance(projection := getattr(layer, leaf), Projection):  # else a part of a fused one
            projection.sections, styles[projection] = sections, style
    return styles


def _count_local_heads(attention: Any, ranks: int) -> None:
    """Divide an attention module's stored head counts by the TP degree. Most infer them from a width instead."""
    attention.config = copy.copy(attention.config)
    attention.config.num_attention_heads //= ranks
    for name in ("num_heads", "num_attention_heads", "num_key_value_heads"):
        if name in vars(attention):
            setattr(attention, name, getattr(attention, name) // ranks)


def _with_all_tokens(forward: Callable[..., Any], tp: Group, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` with the hidden states of all the TP ranks' tokens."""
    if args:
        return forward(tp.all_gather(args[0], dim=-2), *args[1:], **kwargs)
    return forward(**{**kwargs, "hidden_states": tp.all_gather(kwargs["hidden_states"], dim=-2)})


def _place_projection(projection: Projection, style: str, mesh: DeviceMesh) -> None:
    """Shard a linear layer and its adapters by columns or by rows, or replicate them."""
    base = BASE_PLACEMENTS[style]
    a, b = factor_placements(base, 2)

    def place_rows(module: nn.Module, name: str, placement: Placement) -> None:
        whole = projection.sections and getattr(getattr(module, name), "requires_grad", False)
        _distribute(module, name, mesh, Replicate() if whole else placement)

    place_rows(projection, "weight", base)
    place_rows(projection, "bias", b)
    for lora in projection.loras:
        _distribute(lora, "A", mesh, a)
        place_rows(lora, "B", b)
    projection.outputs_over = group_of(mesh if style == "colwise" else None)
    projection.inputs_over = group_of(mesh if style == "rowwise" else None)


def _place_vocabulary(tables: list[VocabularyTable], mesh: DeviceMesh) -> None:
    """Shard the embeddings and the output head by vocabulary."""
    placed: dict[nn.Parameter, nn.Parameter] = {}  # tied tables stay tied
    for table in tables:
        table.split_over = group_of(mesh)
        original = table.weight
        _distribute(table, "weight", mesh, BASE_PLACEMENTS["vocabulary"])
        table.weight = placed.setdefault(original, table.weight)
        _distribute(table, "bias", mesh, BASE_PLACEMENTS["vocabulary"])
        if table.trained is not None:
            _distribute(table.trained, "rows", mesh, Replicate())
        for name in "AB" if table.lora is not None else ():  # each rank takes its own slice as it computes
            _distribute(cast(nn.Module, table.lora), name, mesh, Replicate())


def _place_experts(experts: Experts, mesh: DeviceMesh) -> None:
    """Shard a layer's experts and their adapters by expert, and have it dispatch its tokens."""
    base = BASE_PLACEMENTS["experts"]
    for name, _ in list(experts.named_parameters(recurse=False)):
        _distribute(experts, name, mesh, base)
    for lora in experts.loras.values():
        for name, placement in zip("AB", factor_placements(base, 3), strict=True):
            _distribute(lora, name, mesh, placement)
    experts.dispatch = partial(dispatch_to_owners, group_of(mesh))


def _distribute(module: nn.Module, name: str, mesh: DeviceMesh, placement: Placement) -> None:
    """Replace a module's parameter by a DTensor on the meta device, with this placement.

    A size that does not divide, which only a vocabulary can be, is padded if the parameter is frozen. One that is
    trained has the same whole shape on every layout, so its last rank holds less.
    """
    whole = getattr(module, name, None)
    if whole is None or isinstance(whole, DTensor):
        return
    shape = [-(-size // mesh.size()) if placement.is_shard(dim) else size for dim, size in enumerate(whole.shape)]
    exact: dict[str, Any] = {}
    if whole.requires_grad and placement.is_shard(0):
        shape[0] = max(0, min(shape[0], len(whole) - shape[0] * mesh.get_local_rank()))
        exact = {"shape": whole.shape, "stride": whole.stride()}
    part = DTensor.from_local(torch.empty(shape, dtype=whole.dtype, device="meta"), mesh, [placement], **exact)
    setattr(module, name, nn.Parameter(part, requires_grad=whole.requires_grad))
