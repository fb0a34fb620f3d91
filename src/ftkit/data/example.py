"""What the data pipeline hands to training."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ftkit.data.images.image import Image

IGNORED = -100
MASK_LATER = -1  # as a label: masked-LM training may hide this token and predict it


@dataclass(frozen=True)
class Example:
    input_ids: np.ndarray
    labels: np.ndarray  # unshifted, `IGNORED` where nothing is supervised; a causal model never predicts the first
    rejected: "Example | None" = None  # of a preference pair, whose chosen side is this example itself
    images: tuple[Image, ...] = ()

    @property
    def keys(self) -> np.ndarray:
        """What a shared prefix must agree in: the ids, with each image's checksum in the place of its tokens."""
        keys = self.input_ids.astype(np.int64, copy=bool(self.images))
        for image in self.images:
            keys[image.start : image.stop] = image.digest >> 2 | 1 << 62
        return keys

    @property
    def sides(self) -> tuple["Example", ...]:
        """The sequences that must share a micro-batch."""
        return (self,) if self.rejected is None else (self, self.rejected)


class Examples(Protocol):
    """Tokenised examples in file order."""

    @property
    def lengths(self) -> np.ndarray: ...

    @property
    def fingerprint(self) -> str:
        """Equal for two sets exactly when they hold the same ids, labels and images in the same order."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Example: ...

    def origin(self, index: int) -> str:
        """Where the example came from, such as `chats.jsonl:17`."""
