"""The trainable tensors of an adapter, and how each appears in PEFT's file."""

import abc
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ftkit.config.schema import LoraConfig
from ftkit.runtime.seeds import derive_seed


class Adapter(nn.Module, abc.ABC):
    """Holds trainable parameters and nothing else. `name` is the path of what it adapts in the original model."""

    name: str

    @abc.abstractmethod
    def to_peft(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """Whole tensors by parameter name, into PEFT's keys and layout."""

    @abc.abstractmethod
    def from_peft(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """The inverse of `to_peft`."""


class Lora(Adapter):
    """Adds `scale * B @ A` to a weight of shape [out, in]."""

    def __init__(self, name: str, inputs: int, outputs: int, config: LoraConfig, experts: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.name = name
        self.scale = config.alpha / (math.sqrt(config.rank) if config.use_rslora else config.rank)
        self.A = nn.Parameter(torch.empty(*experts, config.rank, inputs, device="meta", dtype=torch.float32))
        self.B = nn.Parameter(torch.empty(*experts, outputs, config.rank, device="meta", dtype=torch.float32))

    def initial_values(self, seed: int) -> dict[str, Tensor]:
        """Whole tensors, which depend on the seed and the name alone."""
        generator = torch.Generator().manual_seed(derive_seed(seed, self.name))
        bound = self.A.shape[-1] ** -0.5  # PEFT's default, Kaiming uniform with a = sqrt(5)
        return {
            "A": torch.empty(self.A.shape).uniform_(-bound, bound, generator=generator),
            "B": torch.zeros(self.B.shape),
        }

    def to_peft(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        return {f"{self.name}.lora_{factor}.weight": values[factor] for factor in "AB"}

    def from_peft(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        return {factor: stored[f"{self.name}.lora_{factor}.weight"] for factor in "AB"}


class ExpertLora(Lora):
    """One pair of factors for each expert: A is [experts, rank, in] and B is [experts, out, rank].

    PEFT stacks the experts into two matrices, stored under the name `stored_as`. Where it takes a weight of shape
    [experts, in, out] for [experts, out, in], as on Llama 4, its factors are ours transposed and swapped: `mirrored`.
    """

    def __init__(
        self, name: str, shape: tuple[int, int, int], config: LoraConfig, stored_as: str, mirrored: bool
    ) -> None:
        experts, inputs, outputs = shape
        super().__init__(name, inputs, outputs, config, (experts,))
        self.stored_as, self.mirrored = stored_as, mirrored

    def to_peft(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        a, b = (values["B"].mT, values["A"].mT) if self.mirrored else (values["A"], values["B"])
        return {
            f"{self.stored_as}.lora_A.weight": a.flatten(0, 1),
            f"{self.stored_as}.lora_B.weight": b.permute(1, 2, 0).flatten(1),
        }

    def from_peft(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        experts = self.A.shape[0]
        a = stored[f"{self.stored_as}.lora_A.weight"].unflatten(0, (experts, -1))
        b = stored[f"{self.stored_as}.lora_B.weight"].unflatten(1, (-1, experts)).permute(2, 0, 1)
        return {"A": b.mT, "B": a.mT} if self.mirrored else {"A": a, "B": b}


class TokenRows(Adapter):
    """Trained rows that take the place of some tokens' embeddings. PEFT calls them trainable tokens."""

    def __init__(self, name: str, ids: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.name, self.ids = name, ids
        self.rows = nn.Parameter(torch.empty(len(ids), width, device="meta", dtype=torch.float32))

    def to_peft(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        return {f"{self.name}.token_adapter.trainable_tokens_delta": values["rows"]}

    def from_peft(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"rows": stored[f"{self.name}.token_adapter.trainable_tokens_delta"]}


def adapters_of(model: nn.Module) -> list[Adapter]:
    return sorted((module for module in model.modules() if isinstance(module, Adapter)), key=lambda each: each.name)


def trainable_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Names, order and whole shapes are the same on every layout."""
    for adapter in adapters_of(model):
        for name, parameter in adapter.named_parameters():
            yield f"{adapter.name}.{name}", parameter
