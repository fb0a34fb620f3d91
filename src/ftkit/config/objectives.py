"""The keys that belong to one recipe each."""

from dataclasses import dataclass
from typing import Literal

from ftkit.config.fields import key


@dataclass(frozen=True)
class DpoConfig:
    beta: float = key(0.1, "How strongly the policy is held to the reference", above=0)
    loss: Literal["sigmoid", "ipo", "hinge"] = key("sigmoid", "The loss of a pair's margin")
    label_smoothing: float = key(0.0, "The share of pairs taken to be the wrong way round", at_least=0, below=0.5)
    sft_weight: float = key(0.0, "Weight of the chosen answers' mean token loss, added to the loss", at_least=0)


@dataclass(frozen=True)
class MlmConfig:
    mask_probability: float = key(0.15, "The share of a text's tokens that are predicted", above=0, below=1)


@dataclass(frozen=True)
class KdConfig:
    teacher: str | None = key(None, "Folder or hub id of the model to learn from")
    teacher_revision: str | None = key(None, "Its branch, tag or commit on the hub")
    ratio: float = key(0.5, "Weight of the teacher's term; the labels get the rest", at_least=0, at_most=1)
    temperature: float = key(1.0, "Divides both models' logits in the teacher's term", above=0)
