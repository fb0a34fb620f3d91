"""The degrees of parallelism: those that fit the world, and that the model can be split by."""

from collections.abc import Callable

from ftkit.config.schema import ParallelConfig
from ftkit.errors import UserError
from ftkit.models.description import ModelDescription
from ftkit.plan.plan import Choices, Layout


def choose_layout(
    wanted: ParallelConfig, model: ModelDescription, ranks: int, plain_because: str | None, choices: Choices
) -> Layout:
    others = wanted.dp_replicate * wanted.cp * wanted.tp
    dp_shard = max(1, ranks // others) if wanted.dp_shard == "auto" else wanted.dp_shard
    if others * dp_shard != ranks:
        raise UserError(
            f"parallel.dp_replicate × dp_shard × cp × tp is {wanted.dp_replicate} × {wanted.dp_shard} × {wanted.cp} × "
            f"{wanted.tp}, and the run has {ranks} rank{'s' * (ranks > 1)}. Their product must be the number of "
            "ranks: change them, or torchrun's --nproc_per_node."
        )
    for key, degree in (("tp", wanted.tp), ("cp", wanted.cp)):
        obstacle = plain_because or (model.unsplittable_because if key == "tp" else None)
        obstacle = "ftkit splits no encoder" if model.bidirectional else obstacle
        if degree > 1 and obstacle:
            raise UserError(f"parallel.{key}={degree} cannot split this model: {obstacle}. Use parallel.{key}=1.")
    sizes = model.sizes
    if sizes.heads % wanted.tp or sizes.kv_heads % wanted.tp:
        workable = _degrees(ranks, lambda tp: sizes.heads % tp == 0 and sizes.kv_heads % tp == 0, sizes.kv_heads)
        raise UserError(
            f"parallel.tp={wanted.tp} does not divide the model's {sizes.heads} attention heads and "
            f"{sizes.kv_heads} key-value heads. {workable}"
        )
    reason = "the ranks that the other degrees leave" if wanted.dp_shard == "auto" else "as asked"
    choices.settle("parallel.dp_shard", dp_shard, reason)
    ep = _choose_ep(wanted, sizes.experts, dp_shard * wanted.cp * wanted.tp, choices)
    return Layout(wanted.dp_replicate, dp_shard, wanted.cp, wanted.tp, ep, wanted.cpu_offload)


def _choose_ep(wanted: ParallelConfig, experts: int, shards: int, choices: Choices) -> int:
    if wanted.ep == "auto":
        if not experts:
            return choices.settle("parallel.ep", 1, "the model has no routed experts")
        ep = max(degree for degree in range(1, wanted.tp + 1) if wanted.tp % degree == 0 and experts % degree == 0)
        reason = "follows parallel.tp" if ep == wanted.tp else f"the most of tp that divides {experts} experts"
        return choices.settle("parallel.ep", ep, reason)
    if wanted.ep > 1 and not experts:
        raise UserError(f"parallel.ep={wanted.ep} needs routed experts that ftkit can run; this model has none.")
    if experts % wanted.ep or shards % wanted.ep:
        raise UserError(
            f"parallel.ep={wanted.ep} must divide both the model's {experts} experts and the {shards} ranks of "
            f"dp_shard × cp × tp. {_degrees(shards, lambda ep: experts % ep == 0, experts)}"
        )
    return choices.settle("parallel.ep", wanted.ep)


def _degrees(ranks: int, splits: Callable[[int], bool], most: int) -> str:
    possible = [degree for degree in range(1, most + 1) if splits(degree)]
    here = [degree for degree in possible if ranks % degree == 0]
    more = "" if here == possible else f" (on other numbers of ranks: {', '.join(map(str, possible))})"
    return f"These degrees would work: {', '.join(map(str, here))}{more}."
