"""The keys that belong to one recipe each."""

from dataclasses import dataclass
from typing import Literal

from ftkit.config.fields import Holds, key


@dataclass(frozen=True)
class DpoConfig:
    """The keys of the preference losses. Once it is built, each `auto` holds the value that `loss` gives it."""

    beta: Literal["auto"] | float = key(
        "auto", "The margin's scale, or for `orpo` its term's weight; `auto` is 2 for `simpo`, else 0.1", above=0
    )
    loss: Literal["sigmoid", "ipo", "hinge", "orpo", "simpo"] = key(
        "sigmoid", "The loss of a pair; `orpo` and `simpo` need no reference model"
    )
    label_smoothing: float = key(0.0, "The share of pairs taken to be the wrong way round", at_least=0, below=0.5)
    sft_weight: Literal["auto"] | float = key(
        "auto", "Weight of the chosen side's mean token loss in the loss; `auto` is 1 for `orpo`, else 0", at_least=0
    )
    sft_on_prompt: Literal["auto"] | bool = key(
        "auto", "Whether that mean includes the prompt's tokens; `auto` does for `orpo` alone, as TRL does"
    )
    simpo_gamma: float = key(0.5, "The margin that `simpo` asks for", at_least=0)

    def __post_init__(self) -> None:
        is_orpo = self.loss == "orpo"
        usual = {"beta": 2.0 if self.loss == "simpo" else 0.1, "sft_weight": float(is_orpo), "sft_on_prompt": is_orpo}
        for name, value in usual.items():
            if getattr(self, name) == "auto":
                object.__setattr__(self, name, value)


@dataclass(frozen=True)
class MlmConfig:
    """The keys of masked language modelling."""

    mask_probability: float = key(0.15, "The share of a text's tokens that are predicted", above=0, below=1)


@dataclass(frozen=True)
class KdConfig:
    """The keys of knowledge distillation."""

    teacher: str | None = key(None, "Folder or hub id of the model to learn from", holds=Holds.INPUT)
    teacher_revision: str | None = key(None, "Its branch, tag or commit on the hub", holds=Holds.INPUT)
    ratio: float = key(0.5, "Weight of the teacher's term; the labels get the rest", at_least=0, at_most=1)
    temperature: float = key(1.0, "Divides both models' logits in the teacher's term", above=0)
    on_policy: float = key(0.0, "The share of examples that the student answers itself", at_least=0, at_most=1)
    max_new_tokens: int = key(256, "Longest answer of the student's own", at_least=1)


@dataclass(frozen=True)
class ClassifierConfig:
    """The keys of sequence classification."""

    problem_type: Literal["auto", "single_label", "multi_label", "regression"] = key(
        "auto", "Whether a text has one label, any number of them, or a number; `auto` reads it from the labels"
    )
    labels: tuple[str, ...] | None = key(
        None, "The labels in the order of the head's outputs; null is the training data's, sorted", holds=Holds.TEXT
    )
    label_separator: str | None = key(
        None, "What parts several labels in one cell; null looks for a semicolon, a bar or a comma", holds=Holds.TEXT
    )


@dataclass(frozen=True)
class RewardConfig:
    """The keys of a reward model."""

    center_weight: float = key(
        0.0, "Weight of the squared sum of a pair's rewards, which keeps them near 0", at_least=0
    )
