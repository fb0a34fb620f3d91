"""One step's forward and backward passes, and the one wait for their results."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from ftkit.adapters.lora import trainable_parameters
from ftkit.batch import Batch
from ftkit.data.example import Example
from ftkit.data.packing import micro_batches
from ftkit.models.network import Network
from ftkit.objectives.objective import Objective, OpensSteps
from ftkit.parallel import fsdp
from ftkit.parallel.gradients import squared_norm_share, sum_replicated_gradients
from ftkit.parallel.mesh import Meshes
from ftkit.plan.plan import Plan
from ftkit.runtime.device import peak_memory, to_device


@dataclass(frozen=True)
class StepResult:
    means: dict[str, float]  # the objective's sums over all ranks, divided by `count`
    count: int
    grad_norm: float
    computed_tokens: int
    flops: float
    peak_memory: float
    vote: bool  # whether any rank voted yes
    labels: int = 0

    @property
    def finite(self) -> bool:
        return math.isfinite(self.means["loss"]) and math.isfinite(self.grad_norm)


class Stepper:
    def __init__(self, network: Network, objective: Objective, plan: Plan, meshes: Meshes) -> None:
        self.network, self.objective, self.plan, self.meshes = network, objective, plan, meshes
        self.parameters = [parameter for _, parameter in trainable_parameters(network)]

    def micro_batches(self, examples: Mapping[int, Example]) -> list[Batch]:
        return micro_batches(examples, self.plan.packing, self.meshes.data_rank, self.plan.layout.data_parallel)

    def open_step(self, examples: Mapping[int, Example], epoch: int | None) -> tuple[list[Batch], int]:
        """This rank's micro-batches, and the divisor of the step's sums. `epoch` is None in validation."""
        if isinstance(self.objective, OpensSteps):
            examples = self.objective.open_step(examples, epoch)
        return self.micro_batches(examples), self.objective.count(list(examples.values()))

    def gradients(self, examples: Mapping[int, Example], vote: Callable[[], bool] = bool, epoch: int = 0) -> StepResult:
        """Leave the gradient of the examples' mean loss on the parameters. Every rank passes the same examples.

        `vote` is a question that the ranks must agree on. Its answer rides on the step's one collective.
        """
        batches, count = self.open_step(examples, epoch)
        sums = self.backward(batches, max(1, count))
        sums["squared_norm"] = squared_norm_share(self.parameters, self.network.device)
        own = batches if self.network.leads else []
        tokens, flops = sum(len(batch.input_ids) for batch in own), sum(map(self.plan.flops.of, own))
        labels, memory = sum(len(batch.labels) for batch in own), peak_memory(self.network.device)
        ranks = self.collect(sums, tokens=tokens, labels=labels, flops=flops, memory=memory, vote=vote())
        return StepResult(
            count=count,
            grad_norm=math.sqrt(sum(ranks.pop("squared_norm"))),
            computed_tokens=int(math.fsum(ranks.pop("tokens"))),
            flops=sum(ranks.pop("flops")),
            peak_memory=max(ranks.pop("memory")),
            labels=int(math.fsum(ranks.pop("labels"))),
            vote=any(ranks.pop("vote")),
            means={name: sum(shares) / max(1, count) for name, shares in ranks.items()},
        )

    def backward(self, batches: list[Batch], count: int) -> dict[str, Tensor]:
        sums: dict[str, Tensor] = {}
        for batch in batches:
            prepared = self.objective.prepare(batch, self.network)
            fsdp.begin_micro_batch(self.network, last=batch is batches[-1], keep_gathered=self.plan.keep_gathered)
            values = self.network(prepared, self.objective.loss)
            (values["loss"] / (count * self.network.sharers)).backward()
            self._add(sums, values)
        sum_replicated_gradients(self.parameters, self.meshes)
        return sums

    @torch.no_grad()
    def forward(self, batches: list[Batch], sums: dict[str, Tensor]) -> None:
        for batch in batches:
            self._add(sums, self.network(self.objective.prepare(batch, self.network), self.objective.loss))

    def _add(self, sums: dict[str, Tensor], values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            sums[name] = sums.get(name, 0) + value.detach().float() / self.network.sharers

    def collect(self, on_device: Mapping[str, Tensor], **on_host: float) -> dict[str, list[float]]:
        """Each rank's numbers, in one collective and one wait for the device."""
        from_host = to_device(torch.tensor(list(on_host.values()), dtype=torch.float32), self.network.device)
        own = torch.cat([torch.stack(list(on_device.values())), from_host])
        everyone = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(everyone, own)
        return dict(zip([*on_device, *on_host], torch.stack(everyone, dim=1).tolist(), strict=True))
