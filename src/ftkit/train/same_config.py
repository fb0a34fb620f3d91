"""Checking that every rank has the same config. Nodes read their own copies of a `--config` file and of a recipe."""

from typing import Any

from ftkit.config.fields import Holds
from ftkit.config.recipes import recipe_file
from ftkit.config.schema import Config
from ftkit.config.trust import marked_values
from ftkit.data.cache import file_digest
from ftkit.errors import UserError
from ftkit.runtime.world import World
from ftkit.train.resume.changes import differences

# A path may differ between nodes, since what it leads to is compared by its content. Only rank 0 uses a destination.
_MAY_DIFFER = (Holds.INPUT, Holds.FILE, Holds.CODE, Holds.DESTINATION)


def check_same_config(config: Config, world: World) -> None:
    """Refuse a run whose ranks have different keys, or different copies of the recipe's file."""
    keys: dict[str, Any] = {
        name: bool(value) if holds in _MAY_DIFFER else value
        for name, holds, value in marked_values(config)
        if holds is not Holds.DESTINATION and not name.endswith("revision")
    }
    if world.size > 1:
        keys["the checksum of the recipe's file"] = file_digest(recipe_file(config.recipe))
    check_same_on_all_ranks("config", keys, world)


def check_same_on_all_ranks(subject: str, values: dict[str, Any], world: World) -> None:
    """Refuse `values` that differ between ranks, naming the first difference."""
    everyones = world.all_gather(values)
    for rank, theirs in enumerate(everyones):
        for name, first, other in differences(everyones[0], theirs):
            raise UserError(
                f"The {subject} differs between nodes: {name} is {first} on rank 0 and {other} on rank {rank}. "
                "Give every node the same files and the same command."
            )
