"""What the data pipeline hands to training."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

IGNORED = -100


@dataclass(frozen=True)
class Example:
    input_ids: np.ndarray
    labels: np.ndarray  # unshifted, `IGNORED` where nothing is supervised; the first one is never predicted


class Examples(Protocol):
    """Tokenised examples in file order."""

    @property
    def lengths(self) -> np.ndarray: ...

    @property
    def fingerprint(self) -> str:
        """Equal for two sets exactly when they hold the same ids and labels in the same order."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Example: ...

    def origin(self, index: int) -> str:
        """Where the example came from, such as `chats.jsonl:17`."""
