"""What the user is told about the data before training."""

from ftkit.data.prepare import Data
from ftkit.runtime import log


def report(data: Data) -> None:
    log.info(f"Data: {len(data.train):,} examples, {int(data.train.lengths.sum()):,} tokens")
