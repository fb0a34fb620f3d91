"""One of torch's optimizers, stepping this rank's shards in place."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ftkit.runtime.shards import local


class ShardOptimizer:
    """AdamW and SGD treat each element alone, so the shards of any number of meshes can go through one kernel.

    Given DTensors, a `foreach` or `fused` kernel takes one mesh at a time, and works out every tensor's placement
    again for each new learning rate, which costs more than the update.
    """

    @torch.no_grad()
    def __init__(
        self,
        parameters: Sequence[Tensor],
        make: Callable[[list[Any]], torch.optim.Optimizer],
        ratios: Mapping[Tensor, float] | None = None,
    ) -> None:
        """The parameters in `ratios` learn at that multiple of the rate."""
        self._shards = {parameter: local(parameter).detach() for parameter in parameters}
        groups = defaultdict(list)
        for parameter, shard in self._shards.items():
            groups[(ratios or {}).get(parameter, 1.0)].append(shard)
        self._inner = make([{"params": shards, "ratio": ratio} for ratio, shards in groups.items()])
        self.fused = bool(self._inner.defaults["fused"])

    def state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        """Each value is a count, or has the shape of this rank's shard."""
        return self._inner.state[self._shards[parameter]]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for parameter, shard in self._shards.items():
            shard.grad = None if parameter.grad is None else local(parameter.grad).to(shard.device)
        for group in self._inner.param_groups:
            group["lr"] = rate * group["ratio"]
        self._inner.step()

    def zero_grad(self) -> None:
        for parameter, shard in self._shards.items():
            parameter.grad = shard.grad = None
