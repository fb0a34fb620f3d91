"""The trainable tensors of an adapter, and how each appears in PEFT's file."""

import abc
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor, nn

from ftkit.config.schema import LoraConfig
from ftkit.runtime.seeds import derive_seed
from ftkit.runtime.shards import fill


class Adapter(nn.Module, abc.ABC):
    """The base class of trainable parameters. `name` is the path of what they adapt in the original model."""

    name: str

    def tensors(self) -> dict[str, nn.Parameter]:
        return dict(self.named_parameters())

    def load(self, stored: dict[str, Tensor]) -> None:
        """Fill this rank's shards from the contents of PEFT's file."""
        parameters = self.tensors()
        for name, whole in self.from_peft(stored).items():
            fill(parameters[name], whole)

    @abc.abstractmethod
    def to_peft(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert whole tensors, by parameter name, to PEFT's keys and layout."""

    @abc.abstractmethod
    def from_peft(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert PEFT's tensors to ours, by parameter name. It is the inverse of `to_peft`."""


class Lora(Adapter):
    """Adds `scale * B @ A` to a weight of shape [out, in]."""

    KEYS: ClassVar[dict[str, str]] = {"A": "lora_A.weight", "B": "lora_B.weight", "magnitude": "lora_magnitude_vector"}

    def __init__(self, name: str, inputs: int, outputs: int, config: LoraConfig, experts: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.name = name
        self.scale, rank = config.scale_of(name), config.rank_of(name)
        self.A, self.B = _trainable(*experts, rank, inputs), _trainable(*experts, outputs, rank)
        self.magnitude = _trainable(outputs) if config.use_dora else None  # DoRA's length of each row

    def initial_values(self, seed: int) -> dict[str, Tensor]:
        """Draw the whole A and B, which depend on the seed and the name alone. DoRA's magnitudes are set later."""
        generator = torch.Generator().manual_seed(derive_seed(seed, self.name))
        bound = self.A.shape[-1] ** -0.5  # PEFT's default, Kaiming uniform with a = sqrt(5)
        return {
            "A": torch.empty(self.A.shape).uniform_(-bound, bound, generator=generator),
            "B": torch.zeros(self.B.shape),
        }

    def to_peft(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        return {f"{self.name}.{self.KEYS[name]}": value for name, value in values.items()}

    def from_peft(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: stored[f"{self.name}.{self.KEYS[name]}"] for name in self.tensors()}


class EmbeddingLora(Lora):
    """LoRA on an embedding table [in, out]. As in PEFT, A starts at zero and B from a normal distribution."""

    KEYS: ClassVar[dict[str, str]] = Lora.KEYS | {"A": "lora_embedding_A", "B": "lora_embedding_B"}

    def initial_values(self, seed: int) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(derive_seed(seed, self.name))
        return {"A": torch.zeros(self.A.shape), "B": torch.randn(self.B.shape, generator=generator)}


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
        experts = len(self.tensors()["A"])
        a = stored[f"{self.stored_as}.lora_A.weight"].unflatten(0, (experts, -1))
        b = stored[f"{self.stored_as}.lora_B.weight"].unflatten(1, (-1, experts)).permute(2, 0, 1)
        return {"A": b.mT, "B": a.mT} if self.mirrored else {"A": a, "B": b}


class TokenRows(Adapter):
    """Trained rows that take the place of some tokens' embeddings. PEFT calls them trainable tokens."""

    def __init__(self, name: str, ids: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.name, self.ids = name, ids
        self.rows = _trainable(len(ids), width)

    def to_peft(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        return {f"{self.name}.token_adapter.trainable_tokens_delta": values["rows"]}

    def from_peft(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"rows": stored[f"{self.name}.token_adapter.trainable_tokens_delta"]}


def _trainable(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta", dtype=torch.float32))


def adapters_of(model: nn.Module) -> list[Adapter]:
    return sorted((module for module in model.modules() if isinstance(module, Adapter)), key=lambda each: each.name)


def trainable_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Names, order and whole shapes are the same on every layout."""
    for adapter in adapters_of(model):
        for name, parameter in adapter.tensors().items():
            yield f"{adapter.name}.{name}", parameter


def fast_learners(model: nn.Module) -> set[str]:
    """Return the names of what LoRA+ speeds up, as in PEFT: each matmul's B, and vectors such as norms."""
    matmuls = [each for each in adapters_of(model) if isinstance(each, Lora) and not isinstance(each, EmbeddingLora)]
    vectors = {name for name, each in trainable_parameters(model) if each.ndim == 1}
    return vectors | {f"{each.name}.B" for each in matmuls}
