"""The sizes of a model's tensors once the run's adapters are attached, before anything is sharded."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from ftkit.adapters.projection import Projection
from ftkit.adapters.targets import Targets
from ftkit.config.schema import Config
from ftkit.models import anatomy
from ftkit.models.description import ModelDescription
from ftkit.models.experts import Experts
from ftkit.models.sizes import Sizes
from ftkit.models.skeleton import build_skeleton
from ftkit.models.surgery import attach_adapters, quantise_layers


class Split(NamedTuple):
    """An amount in two parts: the dense weights', which TP divides, and the routed experts', which EP divides."""

    dense: float = 0
    experts: float = 0


class Footprint(NamedTuple):
    """What the memory estimate needs to know of the adapted model."""

    frozen: Split  # bytes
    trained: Split  # parameters
    copied: Split  # elements of the trained parameters' compute copies, with the zeros of fused factors
    block: Split  # frozen bytes of the largest block
    root: float  # frozen bytes of what is in no block and no tower: the embeddings and the head
    towers: float  # frozen bytes
    largest_matrix: Split  # elements that one matmul reads
    quantised: bool
    trained_ends: int  # parameters, in the root
    norm_widths: int  # of all the norms in the blocks that one token passes through


_measured: dict[str, Footprint] = {}


def footprint(config: Config, model: ModelDescription, targets: Targets, dtype: torch.dtype, fast: bool) -> Footprint:
    """Measure a model on the meta device, with the modules that training would use.

    So every kind of adapter and of quantised weight is counted, with no formula for each.
    """
    stored = model.candidates.quantisation
    key = repr((model.model_class, model.sizes, stored, config.model, config.lora, targets, dtype, fast))
    if key not in _measured:  # a search over layouts plans the same model many times
        skeleton = build_skeleton(model.model_class, model.config, dtype, "eager")
        decoder = anatomy.decoder_path(skeleton)
        blocks, towers = anatomy.shardable_blocks(skeleton), anatomy.tower_paths(skeleton, decoder)
        attach_adapters(skeleton, model, targets, config.lora, fast)
        quantise_layers(skeleton, model, targets)
        blocks = [path for path in blocks if not any(anatomy.inside(path, tower) for tower in towers)]
        text, others = ([skeleton.get_submodule(path) for path in paths] for paths in (blocks, towers))
        _measured[key] = _count(skeleton, text, others, model.sizes)
    return _measured[key]


def _count(model: nn.Module, blocks: list[nn.Module], towers: list[nn.Module], sizes: Sizes) -> Footprint:
    """Add up the parameters of an adapted model, of its text `blocks` and of its other `towers`."""
    expert_modules = [each for each in model.modules() if isinstance(each, Experts)]
    routed = {parameter for experts in expert_modules for parameter in experts.parameters()}

    def split(amounts: Iterable[tuple[nn.Parameter, int]]) -> Split:
        totals = [0, 0]
        for parameter, amount in amounts:
            totals[parameter in routed] += amount
        return Split(*totals)

    def frozen(module: nn.Module) -> Split:
        return split((each, each.nbytes) for each in module.parameters() if not each.requires_grad)

    of_blocks, of_towers = [frozen(block) for block in blocks], sum(sum(frozen(tower)) for tower in towers)
    in_units = {parameter for unit in (*blocks, *towers) for parameter in unit.parameters()}
    projections = [each for each in model.modules() if isinstance(each, Projection)]
    trained = split((each, each.numel()) for each in model.parameters() if each.requires_grad)
    fused = [factor for each in projections for factor in each.fused_factors().values()]
    zeros = sum(math.prod(shape) - sum(each.numel() for each in corners) for shape, corners in fused)
    return Footprint(
        frozen=frozen(model),
        trained=trained,
        copied=Split(trained.dense + zeros, trained.experts),
        block=max(of_blocks, key=sum, default=Split()),
        root=sum(frozen(model)) - sum(map(sum, of_blocks)) - of_towers,
        towers=of_towers,
        largest_matrix=Split(
            max((each.in_features * sum(each.widths) for each in projections), default=0),
            sizes.expert_parameters * 2 / 3 / max(1, len(expert_modules)),  # gate and up
        ),
        quantised=any(each.dtype == torch.uint8 for each in model.parameters()),
        trained_ends=sum(each.numel() for each in set(model.parameters()) - in_units if each.requires_grad),
        norm_widths=_norm_widths(blocks, sizes),
    )


def _norm_widths(blocks: list[nn.Module], sizes: Sizes) -> int:
    """Return the sum of the input widths of all the blocks' norms, for one token."""
    by_heads = {"q_norm": sizes.heads, "k_norm": sizes.kv_heads, "qk_norm": sizes.heads + sizes.kv_heads}
    leaves = [
        name.rpartition(".")[2]
        for block in blocks
        for name, part in block.named_modules()
        if type(part).__name__.endswith("Norm")
    ]
    return sum(by_heads[leaf] * sizes.head_size if leaf in by_heads else sizes.hidden for leaf in leaves)
