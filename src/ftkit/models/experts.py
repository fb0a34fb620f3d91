"""Routed experts: each token runs through its own experts only, and LoRA never builds W + Δ."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from ftkit.adapters.lora import ExpertLora
from ftkit.adapters.quantisation.formats import Format
from ftkit.adapters.quantisation.matrix import Cut, QuantisedMatrix, Rows, dequantise
from ftkit.config.schema import LoraConfig
from ftkit.kernels.grouped_matmul import ALIGNMENT, group_ends, grouped_matmul, has_kernel, multiply_groups
from ftkit.models.anatomy import expert_matrices
from ftkit.runtime.device import to_device
from ftkit.runtime.shards import local

# From rows sorted by expert and the count for each expert, to the rows for this rank's experts, their counts on the
# host, and the function that takes their results back.
Dispatch = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]]


class Experts(nn.Module):
    """Takes over the weights of a transformers expert bank, under the same names and with the same call."""

    def __init__(self, path: str, bank: Any, lora: LoraConfig | None, scales_input: bool) -> None:
        super().__init__()
        self.path, self.matrices = path, expert_matrices(bank)
        for name in (*self.matrices, *(f"{matrix}_bias" for matrix in self.matrices)):
            self.register_parameter(name, bank._parameters.pop(name, None))
        self.bank = bank  # now only the activation
        self.count = len(self.get_parameter("down_proj"))
        self.scales_input = scales_input
        self.inputs_first = scales_input or bank.is_transposed  # [experts, in, out]
        self.dropout = lora.dropout if lora else 0.0
        self.dispatch: Dispatch | None = None
        self.uses_kernel = False  # else a batched matmul on padded groups
        self.quantised = nn.ModuleDict()
        self.loras = nn.ModuleDict()
        # PEFT wraps the bank once for each matrix, so the first ends up inside the second.
        for name, stored_as in zip(self.matrices, (f"{path}.base_layer", path), strict=True) if lora else ():
            count, inputs, outputs = self._matrix(name).shape
            mirrored = self.inputs_first != getattr(bank, "is_transposed", False)
            self.loras[name] = ExpertLora(
                f"{path}.{name}", (count, inputs, outputs), cast(LoraConfig, lora), stored_as, mirrored
            )

    def use_kernel_if_any(self, device: torch.device, dtype: torch.dtype) -> None:
        self.uses_kernel = all(has_kernel(device, dtype, self._matrix(name).shape) for name in self.matrices)

    def quantise(self, formats: Mapping[str, Format]) -> None:
        """Replace each matrix that `formats` names with a `QuantisedMatrix`. Call it once the kernel is chosen."""
        for name in self.matrices:
            if (format := formats.get(tensor := f"{self.path}.{name}")) is not None:
                weight = getattr(self, name)
                cut = Cut([[Rows(tensor, 0, weight.shape[2 if format.transposed else 1])]])
                self.quantised[name] = QuantisedMatrix(weight, format, cut, transposes=not self.inputs_first)
                delattr(self, name)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Run each of [tokens, hidden] through its chosen experts, and return their weighted sum."""
        tokens, per_token = top_k_index.shape
        chosen, order = top_k_index.flatten().sort(stable=True)
        # Not bincount, which waits for the device to learn its own size.
        counts = chosen.new_zeros(self.count).scatter_add_(0, chosen, torch.ones_like(chosen))
        weights = top_k_weights.flatten().index_select(0, order).unsqueeze(1)
        rows = hidden_states.index_select(0, order // per_token)
        if self.scales_input:
            rows = (rows * weights).to(hidden_states.dtype)
        if self.dispatch is None:
            rows = self._run(rows, counts)
        else:
            rows, local_counts, combine = self.dispatch(rows, counts)
            rows = combine(self._run(rows, local_counts))
        if not self.scales_input:
            rows = rows * weights
        # Unsorting and then adding is deterministic, which `index_add_` is not on a GPU.
        unsorted = rows.index_select(0, order.argsort()).view(tokens, per_token, -1)
        return unsorted.sum(1).to(hidden_states.dtype)

    def _run(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Run the experts' MLP on rows that are sorted by expert, `counts` of them for each."""
        given, counts = counts, counts if counts.device == rows.device else to_device(counts, rows.device)
        ends = group_ends(counts if self.uses_kernel else given, self.uses_kernel)
        gate_up = self._project(self.matrices[0], rows, counts, ends)
        if self.matrices[0] == "up_proj":
            return self._project("down_proj", self.bank.act_fn(gate_up), counts, ends)
        if self.scales_input:
            gate, up = gate_up.chunk(2, dim=-1)
            return self._project("down_proj", up * self.bank.act_fn(gate), counts, ends)
        return self._project("down_proj", self.bank._apply_gate(gate_up), counts, ends)

    def _matrix(self, name: str) -> Tensor:
        matrix = local(getattr(self, name))
        return matrix if self.inputs_first else matrix.mT

    def _project(self, name: str, rows: Tensor, counts: Tensor, ends: Tensor) -> Tensor:
        """Multiply each row by its expert's matrix `name`, and add the bias and LoRA."""
        if name in self.quantised:
            quantised = cast(QuantisedMatrix, self.quantised[name])
            output = _QuantisedGroupedMatmul.apply(rows, quantised.values(), ends, *quantised.parts())
        else:
            output = grouped_matmul(rows, self._matrix(name), ends)
        if (bias := getattr(self, f"{name}_bias")) is not None:
            places = torch.arange(rows.shape[0], device=rows.device)
            output = output + local(bias).index_select(0, torch.bucketize(places, counts.cumsum(0), right=True))
        if name not in self.loras:
            return output
        lora = cast(ExpertLora, self.loras[name])
        a: Tensor = lora.A
        b: Tensor = lora.B
        if spare := -a.shape[1] % ALIGNMENT:
            a, b = nn.functional.pad(a, (0, 0, 0, spare)), nn.functional.pad(b, (0, spare))
        low = grouped_matmul(nn.functional.dropout(rows, self.dropout, self.training), a.mT, ends)
        return output + grouped_matmul(low * lora.scale, b.mT, ends)


class _QuantisedGroupedMatmul(torch.autograd.Function):
    """A grouped matmul that keeps the codes of its quantised matrices, and dequantises them again for the gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrices: Tensor, ends: Tensor, *parts: Any) -> Tensor:
        codes, scales, ctx.decoding = parts
        ctx.save_for_backward(codes, scales, ends)
        return multiply_groups(rows, matrices, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales, ends = ctx.saved_tensors
        return multiply_groups(grad, dequantise(codes, scales, grad, *ctx.decoding).mT, ends), *[None] * 5


class SparseMoe(nn.Module):
    """Replaces a block that runs every expert on every token, with zeros as the input of those not chosen."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.top_k = block.top_k
        self.experts, self.router, self.shared_expert = block.experts, block.router, block.shared_expert

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
        logits = nn.functional.linear(tokens, self.router.weight)
        top, chosen = logits.topk(self.top_k, dim=1)
        routed = self.experts(tokens, chosen, top.float().sigmoid().to(tokens.dtype))
        return self.shared_expert(tokens) + routed, logits
