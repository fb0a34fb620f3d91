"""Taking in a run's data and weights. Each must be the same on all ranks, and the same as in a resumed checkpoint."""

from typing import Any

from ftkit.build import build
from ftkit.checkpoint.adapter_files import StoredAdapter
from ftkit.checkpoint.base_check import check_trained_base
from ftkit.checkpoint.fingerprints import WEIGHTS_CHECKSUM, data_fingerprint, model_fingerprint
from ftkit.checkpoint.start_adapter import on_base, read_start
from ftkit.checkpoint.stored_weights import StoredWeights
from ftkit.config.adapter_defaults import find_adapter
from ftkit.config.head import REWARD_HEAD
from ftkit.config.schema import LoraConfig, ModelConfig
from ftkit.data.cache import digest
from ftkit.data.prepare import Data
from ftkit.models.description import ModelDescription
from ftkit.parallel.network import ParallelNetwork
from ftkit.plan.plan import Plan
from ftkit.runtime import log
from ftkit.runtime.hub import model_folder
from ftkit.train.resume.changes import (
    FIRST_ADAPTER,
    OWN_RECIPE,
    VALIDATION_WEIGHTS,
    changed_input,
    check_same_examples,
    first_adapter_fingerprint,
    own_recipe_fingerprint,
    refusal,
    refuse_idle_changes,
)
from ftkit.train.run import Run
from ftkit.train.same_config import check_same_on_all_ranks


def check_data(run: Run, data: Data) -> None:
    """Compare the examples between the ranks and with the checkpoint's. It waits for nodes that still tokenise."""
    if data.head is not None and data.head != REWARD_HEAD:  # other labels would give the head's rows other meanings
        labels = {"count": len(data.head.labels), "checksum": digest(data.head.labels)}
        _record(run, "set of labels", labels | {"problem_type": data.head.problem_type}, fixed_by="dataset")
    _record(run, "training data", fingerprint := data_fingerprint(data.train))
    check_same_examples(run.config, run.checkpoint, fingerprint)
    _record(run, "validation data", data_fingerprint(data.validation))
    if len(data.validation_sets) > 1:
        _record(run, VALIDATION_WEIGHTS, {"weights": [own.weight for own in data.validation_sets]})
    run.record.note_data(run.config, data)


def load_network(run: Run, model: ModelDescription, plan: Plan) -> ParallelNetwork:
    """Load the base weights and the adapter: a checkpoint's, that of `lora.init_from`, or a new one."""
    config = run.config
    if recipe := own_recipe_fingerprint(config):
        _record(run, OWN_RECIPE, recipe)
    if run.checkpoint is None:
        _record(run, FIRST_ADAPTER, first_adapter_fingerprint(config))
    else:
        refuse_idle_changes(config, run.checkpoint, plan, run.fingerprints)
        if FIRST_ADAPTER in (earlier := run.checkpoint.manifest.fingerprints):
            run.fingerprints[FIRST_ADAPTER] = earlier[FIRST_ADAPTER]
    adapter = str(run.checkpoint.folder) if run.checkpoint else config.lora.init_from
    start = read_start(adapter, config, plan.targets.tokens) if adapter else None
    weights = _stored_weights(run, config.model, model)
    fingerprint = model_fingerprint(weights.folder, run.world)
    _record(run, "base model", fingerprint, fixed_by="model")
    if adapter and run.checkpoint is None:
        check_trained_base(find_adapter(adapter), config.model, lambda: fingerprint[WEIGHTS_CHECKSUM])
    start = on_base(start, weights)
    if start is not None and start.bias != "none":
        log.info(f"The adapter has bias={start.bias}. Its biases are used and saved again, and are trained no further.")
        run.record.bias = start.bias
    run.record.note_base(config, weights, fingerprint[WEIGHTS_CHECKSUM], plan)
    return _built(run, weights, config.lora, plan, start or config.seed)


def load_frozen_network(
    run: Run, subject: str, source: ModelConfig, model: ModelDescription, plan: Plan
) -> ParallelNetwork:
    """Load a second model, on a plan without adapters. `subject` names it in checkpoints and messages."""
    weights = _stored_weights(run, source, model)
    fingerprint = model_fingerprint(weights.folder, run.world)
    _record(run, subject, fingerprint)
    if run.checkpoint and run.checkpoint.manifest.fingerprints.get(subject) != fingerprint:
        raise refusal(run.checkpoint, f"the {subject} has changed (model.path={source.path})")
    return _built(run, weights, LoraConfig(), plan, start=0)


def _stored_weights(run: Run, source: ModelConfig, model: ModelDescription) -> StoredWeights:
    """Download a model's weights, once for each node, and open their files."""
    if run.world.local_rank == 0:
        model_folder(source, weights=True)  # one download for each node
    run.world.barrier()
    return StoredWeights(model_folder(source, weights=True), model)


def _built(
    run: Run, weights: StoredWeights, lora: LoraConfig, plan: Plan, start: StoredAdapter | int
) -> ParallelNetwork:
    """Build the parallel network on this rank. `start` is the adapter to load, or the seed of a new one."""
    network = build(weights.description, weights, lora, plan, run.meshes(plan.layout), run.world.device, start)
    run.world.barrier()  # a slow disk must not run into the timeout of the first step's collectives
    return network


def _record(run: Run, subject: str, fingerprint: dict[str, Any], fixed_by: str | None = None) -> None:
    """Check that all ranks have the same input, and keep its fingerprint for the checkpoints.

    `fixed_by` is the config's section for an input that must not change when the run is resumed.
    """
    check_same_on_all_ranks(subject, fingerprint, run.world)
    checkpoint = run.checkpoint
    if checkpoint and fixed_by and checkpoint.manifest.fingerprints.get(subject) != fingerprint:
        raise refusal(checkpoint, changed_input(subject, fixed_by, run.config, checkpoint, fingerprint))
    run.fingerprints[subject] = fingerprint
