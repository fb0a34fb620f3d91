"""Checking the degrees of parallelism against the number of ranks and the model's sizes."""

from collections.abc import Callable

from ftkit.config.schema import ParallelConfig
from ftkit.errors import UserError
from ftkit.models.description import ModelDescription
from ftkit.plan.plan import Choices, Layout


def possible_layouts(
    wanted: ParallelConfig, model: ModelDescription, ranks: int, plain_because: str | None, choices: Choices
) -> list[Layout]:
    """Return a layout for each degree of EP that could run, the lowest first.

    The other degrees are resolved here, and refused if they do not match the ranks or cannot split the model.
    """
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
        if key == "cp" and model.recurrent:
            obstacle = obstacle or "its recurrent layers carry a state through all of an example's tokens"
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
    choices.record("parallel.dp_shard", dp_shard, reason)
    degrees = _expert_degrees(wanted, sizes.experts, dp_shard * wanted.cp * wanted.tp)
    return [Layout(wanted.dp_replicate, dp_shard, wanted.cp, wanted.tp, ep, wanted.cpu_offload) for ep in degrees]


def _expert_degrees(wanted: ParallelConfig, experts: int, shards: int) -> list[int]:
    """Return the degrees of EP to try: the one that was asked for, or all that divide the experts and the ranks."""
    if wanted.ep == "auto":
        return [ep for ep in range(1, max(1, experts) + 1) if experts % ep == 0 and shards % ep == 0]
    if wanted.ep > 1 and not experts:
        raise UserError(f"parallel.ep={wanted.ep} needs routed experts that ftkit can run; this model has none.")
    if experts % wanted.ep or shards % wanted.ep:
        raise UserError(
            f"parallel.ep={wanted.ep} must divide both the model's {experts} experts and the {shards} ranks of "
            f"dp_shard × cp × tp. {_degrees(shards, lambda ep: experts % ep == 0, experts)}"
        )
    return [wanted.ep]


def _degrees(ranks: int, splits: Callable[[int], bool], most: int) -> str:
    """Return a sentence that lists the degrees which would work."""
    possible = [degree for degree in range(1, most + 1) if splits(degree)]
    here = [degree for degree in possible if ranks % degree == 0]
    more = "" if here == possible else f" (on other numbers of ranks: {', '.join(map(str, possible))})"
    return f"These degrees would work: {', '.join(map(str, here))}{more}."
