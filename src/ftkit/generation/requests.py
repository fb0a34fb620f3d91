"""What the engine is asked for, and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ftkit.data.images.image import Image


@dataclass(frozen=True)
class Request:
    """One answer to generate. `row` and `sample` choose its random numbers, whatever else is generated with it."""

    prompt: list[int]
    max_new_tokens: int  # at least 1
    is_finished: Callable[[list[int]], bool]  # asked with the answer so far, after each token
    images: Sequence[Image] = ()  # those in the prompt
    row: int = 0
    sample: int = 0


@dataclass(frozen=True)
class SamplingOptions:
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    seed: int = 0
    step: int = 0  # of the training run, so that each step draws other numbers
    statistics: bool = False  # whether completions get `log_probs` and `entropies`


class Completion(NamedTuple):
    """An answer. The statistics are of the distribution at the sampling temperature, before top-p."""

    tokens: list[int]  # with the one that ended it
    finished: bool  # false if `max_new_tokens` cut it off
    log_probs: list[float]
    entropies: list[float]


@dataclass
class Generation:
    """A request while it is being answered."""

    request: Request
    answer: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    finished: bool = False

    @property
    def tokens(self) -> list[int]:
        return self.request.prompt + self.answer

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.answer)

    @property
    def max_length(self) -> int:
        return len(self.request.prompt) + self.request.max_new_tokens

    @property
    def is_over(self) -> bool:
        return self.finished or self.length >= self.max_length

    def append(self, token: int, statistics: Sequence[float]) -> None:
        self.answer.append(token)
        self.log_probs += statistics[:1]
        self.entropies += statistics[1:]
        self.finished = self.request.is_finished(self.answer)
