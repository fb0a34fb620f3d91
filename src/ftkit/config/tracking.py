"""The keys of the experiment trackers."""

from dataclasses import dataclass
from typing import Literal

from ftkit.config.fields import key


@dataclass(frozen=True)
class WandbConfig:
    project: str | None = key(None, "Log to this Weights & Biases project; null logs nothing")
    entity: str | None = key(None, "Team or user that owns the project")
    name: str | None = key(None, "The run's name; null is the name of its folder")
    mode: Literal["online", "offline", "disabled"] | None = key(None, "null follows `WANDB_MODE`")


@dataclass(frozen=True)
class TensorBoardConfig:
    enabled: bool = key(False, "Write the metrics to `tensorboard/` in the run's folder")
