"""What a model's tensors weigh once the run's adapters are attached, before anything is sharded."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from ftkit.adapters.projection import Projection
from ftkit.adapters.targets import Targets
from ftkit.config.schema import Config
from ftkit.models import anatomy
from ftkit.models.description import ModelDescription, Sizes
from ftkit.models.experts import Experts
from ftkit.models.skeleton import build_skeleton
from ftkit.models.surgery import attach_adapters, pack_layers


class Split(NamedTuple):
    """TP divides the dense part, and EP the routed experts'."""

    dense: float = 0
    experts: float = 0

    def over(self, tp: int, ep: int) -> float:
        return self.dense / tp + self.experts / ep


_NOTHING = Split()


class Footprint(NamedTuple):
    frozen: Split  # bytes
    trained: Split  # parameters
    block: Split  # bytes of the largest block as it is gathered, adapters included
    root: float  # bytes of what is in no block and no tower: the embeddings and the head
    towers: float = 0  # bytes
    largest_matrix: Split = _NOTHING  # elements that one matmul reads
    quantised: bool = False
    trained_ends: int = 0  # parameters, in the root
    norm_widths: int = 0  # of all the norms in the blocks that one token passes through


def rough_footprint(sizes: Sizes, element: int, lora_rank: int) -> Footprint:
    """From the sizes alone, with an adapter on every matrix."""
    routed = sizes.expert_parameters / sizes.parameters

    def split(total: float) -> Split:
        return Split(total * (1 - routed), total * routed)

    frozen, block = split(sizes.parameters * element), split(sizes.largest_block * element)
    trained, root = split(lora_rank * sizes.adapter_widths), sizes.embedding_parameters * element
    return Footprint(frozen, trained, block, root, norm_widths=2 * sizes.layers * sizes.hidden)


_measured: dict[str, Footprint] = {}


def footprint(config: Config, model: ModelDescription, targets: Targets, dtype: torch.dtype, fast: bool) -> Footprint:
    """Counted on the modules that training would use, so every kind of adapter and of weight is in it."""
    key = repr((model.model_class, model.sizes, config.model, config.lora, targets, dtype, fast))
    if key not in _measured:  # a search over layouts plans the same model many times
        skeleton = build_skeleton(model.model_class, model.config, dtype, "eager")
        decoder = anatomy.decoder_path(skeleton)
        blocks, towers = anatomy.shardable_blocks(skeleton), anatomy.tower_paths(skeleton, decoder)
        attach_adapters(skeleton, model, targets, config.lora, fast)
        pack_layers(skeleton, targets)
        blocks = [path for path in blocks if not any(anatomy.inside(path, tower) for tower in towers)]
        text, others = ([skeleton.get_submodule(path) for path in paths] for paths in (blocks, towers))
        _measured[key] = _count(skeleton, text, others, model.sizes, dtype.itemsize)
    return _measured[key]


def _count(model: nn.Module, blocks: list[nn.Module], towers: list[nn.Module], sizes: Sizes, element: int) -> Footprint:
    banks = [each for each in model.modules() if isinstance(each, Experts)]
    routed = {parameter for bank in banks for parameter in bank.parameters()}

    def split(amounts: Iterable[tuple[nn.Parameter, int]]) -> Split:
        totals = [0, 0]
        for parameter, amount in amounts:
            totals[parameter in routed] += amount
        return Split(*totals)

    def gathered(module: nn.Module) -> Split:
        return split(
            (each, each.numel() * element if each.requires_grad else each.nbytes) for each in module.parameters()
        )

    of_blocks, of_towers = [gathered(block) for block in blocks], sum(sum(gathered(tower)) for tower in towers)
    in_units = {parameter for unit in (*blocks, *towers) for parameter in unit.parameters()}
    projections = [each for each in model.modules() if isinstance(each, Projection)]
    return Footprint(
        frozen=split((each, each.nbytes) for each in model.parameters() if not each.requires_grad),
        trained=split((each, each.numel()) for each in model.parameters() if each.requires_grad),
        block=max(of_blocks, key=sum, default=Split()),
        root=sum(gathered(model)) - sum(map(sum, of_blocks)) - of_towers,
        towers=of_towers,
        largest_matrix=Split(
            max((each.in_features * sum(each.widths) for each in projections), default=0),
            sizes.expert_parameters * 2 / 3 / max(1, len(banks)),  # gate and up
        ),
        quantised=any(each.dtype == torch.uint8 for each in model.parameters()),
        trained_ends=sum(each.numel() for each in set(model.parameters()) - in_units if each.requires_grad),
        norm_widths=_norm_widths(blocks, sizes),
    )


def _norm_widths(blocks: list[nn.Module], sizes: Sizes) -> int:
    by_heads = {"q_norm": sizes.heads, "k_norm": sizes.kv_heads, "qk_norm": sizes.heads + sizes.kv_heads}
    leaves = [
        name.rpartition(".")[2]
        for block in blocks
        for name, part in block.named_modules()
        if type(part).__name__.endswith("Norm")
    ]
    return sum(by_heads[leaf] * sizes.head_size if leaf in by_heads else sizes.hidden for leaf in leaves)
