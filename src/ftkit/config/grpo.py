"""The keys of the GRPO recipe. The loss has the defaults of TRL's `GRPOConfig`."""

from dataclasses import dataclass
from typing import Literal

from ftkit.config.fields import Holds, key


@dataclass(frozen=True)
class GrpoConfig:
    """The keys of GRPO: its rewards, its sampling and its loss."""

    rewards: tuple[str, ...] = key(
        (), "Built-in scorers, `FILE.py:function`, or the folder of a trained reward model", holds=Holds.CODE
    )
    reward_weights: tuple[float, ...] = key((), "A weight for each reward; without any, they are added up")
    samples: int = key(8, "Answers sampled for each prompt", at_least=2, at_most=4096)
    max_new_tokens: int = key(256, "Longest answer", at_least=1)
    temperature: float = key(1.0, "Of the sampling, and of the log-probabilities in the loss", at_least=0.01)
    beta: float = key(0.0, "Weight of the KL divergence from the model at step 0", at_least=0)
    scale_advantages: bool = key(True, "Divide each advantage by its group's standard deviation")
    updates: int = key(1, "Optimizer updates in each step, all on the same answers", at_least=1, at_most=1024)
    clip: float = key(0.2, "How far a probability ratio may fall below 1 in the later updates", above=0)
    clip_high: float | None = key(None, "How far it may rise above 1; null is `clip`", above=0)
    ratio: Literal["token", "sequence"] = key("token", "One ratio for each token, or their geometric mean, as in GSPO")
    mask_cut_off: bool = key(False, "Leave the answers that reach `max_new_tokens` out of the loss")
    log_rollouts: bool = key(False, "Write every sampled answer to `rollouts.jsonl`")
