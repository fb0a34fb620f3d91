"""The objective's means over a validation set."""

from collections.abc import Sequence

from torch import Tensor

from ftkit.data.example import Example, Examples
from ftkit.parallel import fsdp
from ftkit.train.step import Stepper


def evaluate(stepper: Stepper, examples: Examples | Sequence[Example], batch_size: int) -> dict[str, float]:
    sums: dict[str, Tensor] = {}
    count = 0
    stepper.network.eval()
    for first in range(0, len(examples), batch_size):
        step = {index: examples[index] for index in range(first, min(len(examples), first + batch_size))}
        batches, divisor = stepper.open_step(step, epoch=None)
        count += divisor
        stepper.forward(batches, sums)
    stepper.network.train()
    fsdp.reshard(stepper.network)
    return {f"eval_{name}": sum(shares) / count for name, shares in stepper.collect(sums).items()}
