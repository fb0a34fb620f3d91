"""Routed experts: each token runs through its own experts only, and LoRA never builds W + Δ."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from ftkit.adapters.lora import ExpertLora
from ftkit.adapters.packed import PackedMatrix
from ftkit.config.schema import LoraConfig
from ftkit.models.grouped_matmul import ALIGNMENT, group_ends, grouped_matmul, has_kernel, packed_grouped_matmul
from ftkit.runtime.device import to_device
from ftkit.runtime.shards import local

MATRICES = ("gate_up_proj", "down_proj")

# From rows sorted by expert and the count for each expert, to the rows for this rank's experts, their counts on the
# host, and the function that takes their results back.
Dispatch = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]]


class Experts(nn.Module):
    """Takes over the weights of a transformers expert bank, under the same names and with the same call."""

    def __init__(self, path: str, bank: Any, lora: LoraConfig | None, scales_input: bool) -> None:
        super().__init__()
        for name in (*MATRICES, *(f"{matrix}_bias" for matrix in MATRICES)):
            self.register_parameter(name, bank._parameters.pop(name, None))
        self.bank = bank  # now only the activation
        self.count = len(self.get_parameter("down_proj"))
        self.scales_input = scales_input
        self.inputs_first = scales_input or bank.is_transposed  # [experts, in, out]
        self.dropout = lora.dropout if lora else 0.0
        self.dispatch: Dispatch | None = None
        self.uses_kernel = False  # else a loop over the experts
        self.packed = nn.ModuleDict()
        self.loras = nn.ModuleDict()
        # PEFT wraps the bank once for each matrix, so the first ends up inside the second.
        for name, stored_as in zip(MATRICES, (f"{path}.base_layer", path), strict=True) if lora else ():
            count, inputs, outputs = self._matrix(name).shape
            mirrored = self.inputs_first != getattr(bank, "is_transposed", False)
            self.loras[name] = ExpertLora(
                f"{path}.{name}", (count, inputs, outputs), cast(LoraConfig, lora), stored_as, mirrored
            )

    def use_kernel_if_any(self, device: torch.device, dtype: torch.dtype) -> None:
        self.uses_kernel = all(has_kernel(device, dtype, self._matrix(name).shape) for name in MATRICES)

    def pack(self) -> None:
        """After placement and the choice of a kernel: hold the matrices in four bits."""
        for name in MATRICES:
            self.packed[name] = PackedMatrix(getattr(self, name), transposed=not self.inputs_first)
            delattr(self, name)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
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
        given, counts = counts, counts if counts.device == rows.device else to_device(counts, rows.device)
        ends = group_ends(counts if self.uses_kernel else given, self.uses_kernel)
        gate_up = self._project("gate_up_proj", rows, counts, ends)
        if self.scales_input:
            gate, up = gate_up.chunk(2, dim=-1)
            return self._project("down_proj", up * self.bank.act_fn(gate), counts, ends)
        return self._project("down_proj", self.bank._apply_gate(gate_up), counts, ends)

    def _matrix(self, name: str) -> Tensor:
        matrix = local(getattr(self, name))
        return matrix if self.inputs_first else matrix.mT

    def _project(self, name: str, rows: Tensor, counts: Tensor, ends: Tensor) -> Tensor:
        if name in self.packed:
            output = packed_grouped_matmul(rows, cast(PackedMatrix, self.packed[name]), ends)
        else:
            output = grouped_matmul(rows, self._matrix(name), ends)
        if (bias := getattr(self, f"{name}_bias")) is not None:
            places = torch.arange(rows.shape[0], device=rows.device)
            output = output + local(bias).index_select(0, torch.bucketize(places, counts.cumsum(0), right=True))
        if name not in self.loras:
            return output
        lora = cast(ExpertLora, self.loras[name])
        a, b = local(lora.A), local(lora.B)
        if spare := -a.shape[1] % ALIGNMENT:
            a, b = nn.functional.pad(a, (0, 0, 0, spare)), nn.functional.pad(b, (0, spare))
        low = grouped_matmul(nn.functional.dropout(rows, self.dropout, self.training), a.mT, ends)
        return output + grouped_matmul(low * lora.scale, b.mT, ends)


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
