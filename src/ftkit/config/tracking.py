"""The keys that say how a run is watched. None of them changes what it learns."""

from dataclasses import dataclass
from typing import Literal

from ftkit.config.fields import Holds, key


@dataclass(frozen=True)
class WandbConfig:
    """Logging to Weights & Biases."""

    project: str | None = key(None, "Log to this Weights & Biases project; null logs nothing", holds=Holds.DESTINATION)
    entity: str | None = key(None, "Team or user that owns the project", holds=Holds.DESTINATION)
    name: str | None = key(None, "The run's name; null is the name of its folder", holds=Holds.DESTINATION)
    mode: Literal["online", "offline", "disabled"] | None = key(None, "null follows `WANDB_MODE`")
    log_adapter: bool = key(False, "Upload the final adapter as an artifact")
    wait_seconds: float = key(10.0, "How long a finished run waits for the server; the upload then goes on", at_least=0)


@dataclass(frozen=True)
class TensorBoardConfig:
    """Logging to TensorBoard."""

    enabled: bool = key(False, "Write the metrics to `tensorboard/` in the run's folder")


@dataclass(frozen=True)
class SamplesConfig:
    """Generating sample answers during the run."""

    count: int | None = key(
        None, "Prompts answered at each validation and at the end, which a tracker also gets; null is 0", at_least=0
    )
    max_new_tokens: int = key(64, "Longest answer", at_least=1)
