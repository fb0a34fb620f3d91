"""Taking in a run's data and weights. Each must be the same on all ranks, and the same as in a resumed checkpoint."""

from typing import Any

from ftkit.build import build
from ftkit.checkpoint.adapter_files import read_adapter
from ftkit.checkpoint.fingerprints import data_fingerprint, model_fingerprint
from ftkit.checkpoint.stored_weights import StoredWeights
from ftkit.data.prepare import Data
from ftkit.errors import UserError
from ftkit.models.description import ModelDescription
from ftkit.models.network import Network
from ftkit.plan.plan import Plan
from ftkit.runtime.hub import model_folder
from ftkit.train.resuming import changed_input, differences, refusal
from ftkit.train.run import Run


def check_data(run: Run, data: Data) -> None:
    """It also waits, with no timeout, for nodes that are still tokenising."""
    if run.config.checkpoint.keep_best and not data.validation:
        raise UserError("checkpoint.keep_best needs validation data. Set dataset.val_path, val_split or val_fraction.")
    _record(run, "training data", data_fingerprint(data.train), fixed_by="dataset")
    _record(run, "validation data", data_fingerprint(data.validation))


def load_network(run: Run, model: ModelDescription, plan: Plan) -> Network:
    config, world = run.config, run.world
    adapter = str(run.checkpoint.folder) if run.checkpoint else config.lora.init_from
    start = read_adapter(adapter, config.lora) if adapter else config.seed
    if world.local_rank == 0:
        model_folder(config.model, weights=True)  # one download for each node
    world.wait_for_all()
    weights = StoredWeights(model_folder(config.model, weights=True), model)
    _record(run, "base model", model_fingerprint(weights.folder, world), fixed_by="model")
    network = build(model, weights, config.lora, plan, run.meshes(plan.layout), world.device, start)
    world.wait_for_all()  # a slow disk must not run into the timeout of the first step's collectives
    return network


def _record(run: Run, subject: str, fingerprint: dict[str, Any], fixed_by: str | None = None) -> None:
    """`fixed_by` is the config's section for an input that must not change when the run is resumed."""
    everyones = run.world.gather(fingerprint)
    for rank, theirs in enumerate(everyones):
        for name, first, other in differences(everyones[0], theirs):
            raise UserError(
                f"The {subject} differs between nodes: {name} is {first} on rank 0 and {other} on rank {rank}. "
                "Give every node the same files and the same command."
            )
    checkpoint = run.checkpoint
    if checkpoint and fixed_by and checkpoint.manifest.fingerprints.get(subject) != fingerprint:
        raise refusal(checkpoint, changed_input(subject, fixed_by, run.config, checkpoint, fingerprint))
    run.fingerprints[subject] = fingerprint
