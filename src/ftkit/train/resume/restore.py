"""Restoring the optimizer and the objective from a checkpoint. The adapter's weights are loaded with the model."""

from torch.distributed.tensor import DTensor

from ftkit.checkpoint.stored import Checkpoint, load_objective_state, load_optimizer
from ftkit.objectives.objective import overrides
from ftkit.runtime import log
from ftkit.train.resume.changes import (
    VALIDATION_WEIGHTS,
    loss_changed,
    planned_values,
    report_changes,
    selection_changed,
)
from ftkit.train.run import Run
from ftkit.train.schedule import scheduled_rate
from ftkit.train.trainer import Trainer


def restore(run: Run, checkpoint: Checkpoint, trainer: Trainer) -> None:
    """Load a checkpoint's state into `trainer`, and say what has changed since. Every rank must call it."""
    config, objective, progress = run.config, trainer.objective, trainer.progress
    load_optimizer(checkpoint.folder, trainer.trainable)
    state = objective.state_dict()
    # An objective may have had nothing to keep so far.
    if state or (overrides(objective, "state_dict") and (checkpoint.folder / "objective").is_dir()):
        sharded = {name: tensor for name, tensor in state.items() if isinstance(tensor, DTensor)}
        objective.load_state_dict(load_objective_state(checkpoint.folder, sharded))

    next_rate = scheduled_rate(config, trainer.plan, progress.step)
    report_changes(config, checkpoint, planned_values(trainer.plan, run.world.size), next_rate)
    earlier = checkpoint.manifest.fingerprints
    new_data = any(earlier.get(name) != run.fingerprints.get(name) for name in ("validation data", VALIDATION_WEIGHTS))
    if new_data or loss_changed(config, checkpoint) or selection_changed(config, checkpoint):
        subject = "the validation data" if new_data else "what the validation measures"
        if run.fingerprints["validation data"]["examples"]:
            log.info(f"  Changed: {subject}. Its earlier losses do not compare with the coming ones.")
        progress.best_step, progress.best_loss, progress.validations_since_best = None, None, 0
