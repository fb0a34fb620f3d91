"""The kinds of recurrent layer that the fast path runs. A layer is recognised by its parts, whatever its family."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus
from transformers.activations import ACT2FN

from ftkit.kernels.short_convolution import Windows
from ftkit.models.families import Style
from ftkit.models.recurrent.layer import RecurrentLayer

_Styles = dict[str, tuple[Style, list[int]]] | None


class ShortConvolution(RecurrentLayer):
    """LFM2's layer: a convolution between two multiplicative gates. It has no recurrence."""

    PARTS = ({"in_proj", "conv", "out_proj"},)
    CONVOLUTION = "conv"
    in_proj: nn.Module
    out_proj: nn.Module

    def tensor_styles(self, ranks: int) -> _Styles:
        styles: _Styles = {"in_proj": ("colwise", [self.channels] * 3), "out_proj": ("rowwise", [])}
        return None if self.channels % ranks else styles

    def project(self, hidden: Tensor, windows: Windows, history: Tensor | None) -> tuple[Any, ...]:
        input_gate, output_gate, inputs = self.in_proj(hidden).squeeze(0).chunk(3, -1)
        mixed, history = self._convolve(input_gate * inputs, windows, history)
        return None, history, (output_gate * mixed)[None]

    def finish(self, *tensors: Tensor) -> Tensor:
        return self.out_proj(tensors[0])


class GatedDeltaNet(RecurrentLayer):
    """Qwen3.5's linear attention. Qwen3-Next packs the same projections into two, key head by key head."""

    _COMMON = frozenset({"conv1d", "A_log", "dt_bias", "norm", "out_proj"})
    PARTS = ({*_COMMON, "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"}, {*_COMMON, "in_proj_qkvz", "in_proj_ba"})
    A_log: Tensor
    dt_bias: Tensor
    norm: nn.Module
    out_proj: nn.Module

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self.key_heads, self.group = original.num_k_heads, original.num_v_heads // original.num_k_heads
        self.key_size, self.value_size = original.head_k_dim, original.head_v_dim
        self.state_shape = (original.num_v_heads, self.key_size, self.value_size)
        self.channel_sections = [self.key_heads * self.key_size] * 2 + [original.num_v_heads * self.value_size]
        self.activation = ACT2FN[original.activation]
        self.is_packed = hasattr(original, "in_proj_qkvz")

    def tensor_styles(self, ranks: int) -> _Styles:
        if self.key_heads % ranks:
            return None
        inputs = (name for name, _ in self.named_children() if name.startswith("in_proj"))
        styles: _Styles = {name: ("colwise", self.channel_sections * (name == "in_proj_qkv")) for name in inputs}
        return {**(styles or {}), "out_proj": ("rowwise", [])}

    def _projections(self, hidden: Tensor) -> list[Tensor]:
        """Return the convolution's input, the output gate, and the raw beta and decay: each [tokens, width]."""
        if not self.is_packed:
            return [getattr(self, f"in_proj_{name}")(hidden).squeeze(0) for name in ("qkv", "z", "b", "a")]
        heads, values = self.key_heads // self.heads_over.size, self.group * self.value_size
        wide, narrow = (
            getattr(self, f"in_proj_{name}")(hidden)[0].unflatten(1, (heads, -1)) for name in ("qkvz", "ba")
        )
        parts = [*wide.split([self.key_size, self.key_size, values, values], -1), *narrow.chunk(2, -1)]
        flat = [part.flatten(1) for part in parts]
        return [torch.cat(flat[:3], 1), *flat[3:]]

    def project(self, hidden: Tensor, windows: Windows, history: Tensor | None) -> tuple[Any, ...]:
        mixed, gate, beta, decay = self._projections(hidden)
        mixed, history = self._convolve(mixed, windows, history)
        query, key, value = self.activation(mixed).split(self._local(self.channel_sections), -1)
        log_decay = -self._own(self.A_log).float().exp() * softplus(decay.float() + self._own(self.dt_bias))
        query, key = self._unit_heads(query, self.key_size**-0.5), self._unit_heads(key, 1.0)
        inputs = (query, key, value.unflatten(1, (-1, self.value_size)), log_decay, beta.sigmoid())
        return inputs, history, gate[None]

    def _unit_heads(self, states: Tensor, length: float) -> Tensor:
        heads = states.unflatten(1, (-1, self.key_size)).float()
        return heads * (torch.rsqrt(heads.square().sum(-1, keepdim=True) + 1e-6) * length)

    def finish(self, *tensors: Tensor) -> Tensor:
        output, gate = tensors
        return self.out_proj(self.norm(output, gate.unflatten(2, (-1, self.value_size))).flatten(2))


class Mamba2(RecurrentLayer):
    """The state-space layer of Nemotron-H, Bamba and Granite 4. C is its query, B its key, and x times Δ its value."""

    PARTS = ({"in_proj", "conv1d", "A_log", "dt_bias", "D", "norm", "out_proj", "act"},)
    A_log: Tensor
    dt_bias: Tensor
    D: Tensor
    in_proj: nn.Module
    act: nn.Module
    norm: Any
    out_proj: nn.Module

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self.heads, self.head_size, self.groups = original.num_heads, original.head_dim, original.n_groups
        self.state_size, self.step_limits = original.ssm_state_size, tuple(original.time_step_limit)
        self.state_shape = (self.heads, self.state_size, self.head_size)
        self.channel_sections = [self.heads * self.head_size, *[self.groups * self.state_size] * 2]
        self.norms_each_group = hasattr(original.norm, "group_size")

    def tensor_styles(self, ranks: int) -> _Styles:
        if self.groups % ranks or not self.norms_each_group:
            return None
        widths = [self.heads * self.head_size, *self.channel_sections, self.heads]
        return {"in_proj": ("colwise", widths), "out_proj": ("rowwise", [])}

    def project(self, hidden: Tensor, windows: Windows, history: Tensor | None) -> tuple[Any, ...]:
        widths = self._local([self.heads * self.head_size, self.channels, self.heads])
        gate, mixed, step = self.in_proj(hidden).squeeze(0).split(widths, -1)
        mixed, history = self._convolve(mixed, windows, history)
        states, key, query = self.act(mixed).split(self._local(self.channel_sections), -1)
        step = softplus(step + self._own(self.dt_bias).to(step.dtype)).clamp(*self.step_limits).float()
        states = states.unflatten(1, (-1, self.head_size))
        query, key = (each.unflatten(1, (-1, self.state_size)) for each in (query, key))
        value, log_decay = (states * step[..., None]).to(states.dtype), -self._own(self.A_log).float().exp() * step
        return (query, key, value, log_decay, None), history, states[None], gate[None]

    def finish(self, *tensors: Tensor) -> Tensor:
        output, states, gate = tensors
        output = torch.addcmul(output.float(), states.float(), self._own(self.D).float()[:, None]).flatten(2)
        if not self.norms_each_group:
            return self.out_proj(self.norm(output, gate).to(gate.dtype))
        # The layer's own norm has weights for all the groups, and TP leaves a rank some of them.
        groups = (output * silu(gate.float())).unflatten(2, (-1, self.norm.group_size))
        normed = nn.functional.rms_norm(groups, groups.shape[-1:], eps=self.norm.variance_epsilon).flatten(2)
        return self.out_proj((normed * self._own(self.norm.weight)).to(gate.dtype))


KINDS: tuple[type[RecurrentLayer], ...] = (GatedDeltaNet, Mamba2, ShortConvolution)


def recurrent_layers(decoder: nn.Module) -> Iterator[tuple[str, RecurrentLayer]]:
    """Yield the path of each recurrent layer of a known kind, with the layer to put in its place."""
    for path, module in list(decoder.named_modules()):
        for kind in (each for each in KINDS if each.recognises(module) and not isinstance(module, each)):
            try:
                yield path, kind(module)
            except AttributeError:  # the same parts, with settings that we do not know
                continue
