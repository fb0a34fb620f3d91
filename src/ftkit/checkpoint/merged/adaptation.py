"""An adapter folder, read as the model that it makes of its base."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ftkit.checkpoint.base_check import check_trained_base
from ftkit.checkpoint.fingerprints import weights_checksum
from ftkit.checkpoint.merged.change import Change
from ftkit.checkpoint.merged.peft_changes import changes_of
from ftkit.checkpoint.peft_loading import AttachedAdapter, attach_adapter, describe_either
from ftkit.checkpoint.stored_weights import StoredWeights
from ftkit.config.head import read_model_head
from ftkit.config.schema import ModelConfig
from ftkit.models.description import ModelDescription, untied
from ftkit.runtime.hub import model_folder
from ftkit.runtime.world import World


@dataclass(frozen=True)
class Adaptation:
    """A base model, the model that an adapter makes of it, and the change to each tensor."""

    base: ModelDescription
    adapted: ModelDescription  # it may have another vocabulary, and an output head of its own
    changes: Mapping[str, Change]
    aliases: Mapping[str, list[str]]  # all the names of each tensor that the base model holds under several
    unties: bool  # whether config.json ties the head, and the adapter or the base model's own files part it

    @property
    def resizes(self) -> bool:
        return self.adapted.sizes.vocabulary != self.base.sizes.vocabulary

    def undone(self) -> "Adaptation":
        """Return the base model, with a row for each of the adapter's tokens."""
        return dataclasses.replace(self, changes={})


def read_adaptation(folder: Path, model: ModelConfig, world: World | None = None) -> Adaptation:
    """Load the adapter, fetch its base, and check that the two belong together. Every rank of `world` must call it."""
    attached = attach_adapter(folder, model)
    adaptation = _adaptation(attached)  # it may refuse, before the long download
    if world is not None:
        if world.local_rank == 0:
            model_folder(model, weights=True)  # one download for each node
        world.barrier()
    stored = StoredWeights(model_folder(model, weights=True), attached.base)
    check_trained_base(folder, model, lambda: weights_checksum(stored.folder, world))
    if not stored.unties:
        return adaptation
    return dataclasses.replace(_adaptation(attach_adapter(folder, model, stored.description)), unties=True)


def unadapted(model: ModelConfig) -> Adaptation:
    """Return a model that has no adapter, such as a merged one."""
    description = describe_either(model, read_model_head(model_folder(model)))
    return Adaptation(description, description, {}, {}, unties=False)


def _adaptation(attached: AttachedAdapter) -> Adaptation:
    """Work out an attached adapter's changes, and whether they untie the embeddings and the head."""
    names = defaultdict(list)
    for name, parameter in attached.originals.items():
        names[parameter].append(name)
    aliases = {name: group for group in names.values() if len(group) > 1 for name in group}
    changes = changes_of(attached)
    unties = _unties(changes, aliases)
    return Adaptation(attached.base, untied(attached.adapted) if unties else attached.adapted, changes, aliases, unties)


def _unties(changes: Mapping[str, Change], aliases: Mapping[str, list[str]]) -> bool:
    nothing = Change()
    return not all(changes.get(name, nothing).equals(changes.get(group[0], nothing)) for name, group in aliases.items())
