"""Checks of the trackers' keys before a run starts. Once it has started, no fault of a tracker stops it."""

import importlib.util

from ftkit.config.schema import Config
from ftkit.errors import UserError
from ftkit.runtime import log

_NOT_IN_A_PROJECT = "/\\#?%:"


def check_trackers(config: Config) -> None:
    """Refuse a missing package or an invalid project name, and warn of W&B keys that have no effect."""
    wandb = config.wandb
    if config.tensorboard.enabled and importlib.util.find_spec("tensorboard") is None:
        raise UserError("tensorboard.enabled needs TensorBoard. Run: pip install 'ftkit[tensorboard]'")
    if wandb.project and (len(wandb.project) > 128 or set(wandb.project) & set(_NOT_IN_A_PROJECT)):
        raise UserError(
            f"wandb.project={wandb.project} is no name that W&B takes: at most 128 characters, and none of "
            f"{' '.join(_NOT_IN_A_PROJECT)}. A team goes in wandb.entity."
        )
    if (
        not wandb.project
        and wandb.mode != "disabled"
        and any((wandb.entity, wandb.name, wandb.mode, wandb.log_adapter))
    ):
        log.warn("Nothing is logged to W&B until wandb.project is set.")
