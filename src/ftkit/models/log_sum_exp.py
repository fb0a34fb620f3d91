"""The softmax's denominator over a frozen head, a slice of the vocabulary at a time.

With a frozen head, the gradient is one vector for each token. It is summed along with the denominator, so no logit is
kept or computed twice.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftkit.runtime.device import acts_as_cpu, matmul_dtype
from ftkit.runtime.matmul import linear

# Logits held at a time: what fits a CPU's cache, and enough to keep an accelerator busy.
CPU_LOGITS, ACCELERATOR_LOGITS = 2**20, 2**27
_NARROWEST, _WIDEST_ON_CPU = 1024, 4096
NOTHING = -1e30  # finite, so that a slice with nothing in it gives no NaN


class LogitRule(NamedTuple):
    scale: float = 1.0
    cap: float | None = None

    def apply(self, raw: Tensor) -> Tensor:
        scaled = raw if self.scale == 1 else raw * self.scale
        return scaled if self.cap is None else torch.tanh(scaled / self.cap) * self.cap


def slice_width(hidden: Tensor) -> int:
    """How many logits of each token are computed at a time."""
    tokens = max(1, len(hidden))
    if acts_as_cpu(hidden.device):
        return max(_NARROWEST, min(_WIDEST_ON_CPU, CPU_LOGITS // tokens // 128 * 128))
    return max(_NARROWEST, ACCELERATOR_LOGITS // tokens // 128 * 128)


def log_sum_exp_of_others(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, own: Tensor, never: list[int], rule: LogitRule
) -> Tensor:
    """For each token, over all rows of `weight` but the one in `own` (-1 for none) and those in `never`."""
    wants_grad = torch.is_grad_enabled() and hidden.requires_grad
    return _LogSumExp.apply(hidden, weight, bias, own, never, rule, wants_grad)


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, own: Tensor, *rest: Any) -> Tensor:
        never, rule, wants_grad = rest
        hidden = hidden.to(matmul_dtype(weight))
        tokens, width = len(hidden), slice_width(hidden)
        peak = hidden.new_full((tokens, 1), NOTHING, dtype=torch.float32)
        total = torch.zeros_like(peak)
        mean_row = torch.zeros_like(hidden, dtype=torch.float32) if wants_grad else None
        for start in range(0, len(weight) if tokens else 0, width):
            rows = weight[start : start + width].to(hidden.dtype)
            offset = None if bias is None else bias[start : start + len(rows)]
            logits = rule.apply(linear(hidden, rows, offset).float())
            slope = None if rule.cap is None else 1 - (logits / rule.cap).square()
            _leave_out(logits, own - start, [row - start for row in never])
            new_peak = torch.maximum(peak, logits.amax(1, keepdim=True))
            shrink, peak = (peak - new_peak).exp(), new_peak
            weights = logits.sub_(peak).exp_()
            total = total * shrink + weights.sum(1, keepdim=True)
            if mean_row is not None:
                weights = weights if slope is None else weights.mul_(slope)
                mean_row.mul_(shrink).add_(weights.to(rows.dtype) @ rows)
        total = total.clamp_min(1e-30)
        if mean_row is not None:
            ctx.save_for_backward(mean_row.mul_(rule.scale / total))
        return (peak + total.log()).squeeze(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad[:, None] * ctx.saved_tensors[0], *[None] * 6


def _leave_out(logits: Tensor, own: Tensor, never: list[int]) -> None:
    width = logits.shape[1]
    column = own.clamp(0, width - 1)[:, None]
    logits.scatter_(1, column, logits.gather(1, column).masked_fill_(column == own[:, None], -torch.inf))
    for row in never:
        if 0 <= row < width:
            logits[:, row] = -torch.inf
