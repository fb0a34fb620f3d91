"""Taking in a run's data and weights. Each must be the same on all ranks, and the same as in a resumed checkpoint."""

from typing import Any

from ftkit.build import build
from ftkit.checkpoint.adapter_files import StoredAdapter, read_adapter
from ftkit.checkpoint.fingerprints import data_fingerprint, model_fingerprint
from ftkit.checkpoint.stored_weights import StoredWeights
from ftkit.config.schema import LoraConfig, ModelConfig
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
    config = run.config
    adapter = str(run.checkpoint.folder) if run.checkpoint else config.lora.init_from
    start = read_adapter(adapter, config.lora, plan.targets.tokens) if adapter else config.seed
    weights = _stored_weights(run, config.model, model)
    _record(run, "base model", model_fingerprint(weights.folder, run.world), fixed_by="model")
    return _built(run, model, weights, config.lora, plan, start)


def load_frozen_network(run: Run, subject: str, source: ModelConfig, model: ModelDescription, plan: Plan) -> Network:
    """A second model, on a plan without adapters."""
    weights = _stored_weights(run, source, model)
    fingerprint = model_fingerprint(weights.folder, run.world)
    _record(run, subject, fingerprint)
    if run.checkpoint and run.checkpoint.manifest.fingerprints.get(subject) != fingerprint:
        raise refusal(run.checkpoint, f"the {subject} has changed (model.path={source.path})")
    return _built(run, model, weights, LoraConfig(), plan, start=0)


def _stored_weights(run: Run, source: ModelConfig, model: ModelDescription) -> StoredWeights:
    if run.world.local_rank == 0:
        model_folder(source, weights=True)  # one download for each node
    run.world.wait_for_all()
    return StoredWeights(model_folder(source, weights=True), model)


def _built(
    run: Run, model: ModelDescription, weights: StoredWeights, lora: LoraConfig, plan: Plan, start: StoredAdapter | int
) -> Network:
    network = build(model, weights, lora, plan, run.meshes(plan.layout), run.world.device, start)
    run.world.wait_for_all()  # a slow disk must not run into the timeout of the first step's collectives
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
