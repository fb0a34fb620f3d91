"""The fused linear cross-entropy for a frozen output head: a log-sum-exp over one slice of the vocabulary at a time.

With a frozen head, the gradient is one vector for each token. It is summed along with the softmax's denominator, so no
logit is kept or computed twice.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from ftkit.kernels.compiling import compile_function
from ftkit.runtime.device import acts_as_cpu, matmul_dtype

# Logits held at a time: what fits a CPU's cache, and enough to keep an accelerator busy.
CPU_LOGITS, ACCELERATOR_LOGITS = 2**20, 2**27
_NARROWEST, _WIDEST_ON_CPU = 1024, 4096
NOTHING = -1e30  # finite, so that a slice with nothing in it gives no NaN


class LogitRule(NamedTuple):
    """What a model does to the raw output of its head: a factor, and then soft-capping."""

    scale: float = 1.0
    cap: float | None = None

    def apply(self, raw: Tensor) -> Tensor:
        scaled = raw if self.scale == 1 else raw * self.scale
        return scaled if self.cap is None else torch.tanh(scaled / self.cap) * self.cap


def slice_width(hidden: Tensor) -> int:
    """Return how many logits of each token to compute at a time, for `hidden` of [tokens, width]."""
    tokens = max(1, len(hidden))
    if acts_as_cpu(hidden.device):
        return max(_NARROWEST, min(_WIDEST_ON_CPU, CPU_LOGITS // tokens // 128 * 128))
    return max(_NARROWEST, ACCELERATOR_LOGITS // tokens // 128 * 128)


def log_sum_exp_of_others(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    label: Tensor,
    excluded: Tensor | None,
    rule: LogitRule,
    compiled: bool = False,
) -> Tensor:
    """Return the log-sum-exp of each token's logits, without that of its own label: [tokens], in float32.

    `hidden` is [tokens, width] and `weight` is [vocabulary, width]. `label` [tokens] is the row to leave out for each
    token, or -1. `excluded` [vocabulary] is true for rows to leave out for all. With `compiled`, the work between a
    slice's two matmuls is fused, so its logits never exist in float32.
    """
    wants_grad = torch.is_grad_enabled() and hidden.requires_grad
    return _LogSumExp.apply(hidden, weight, bias, label, excluded, rule, compiled, wants_grad)


class _LogSumExp(torch.autograd.Function):
    """An online softmax that also sums the softmax-weighted mean of the head's rows, which is the gradient."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, label: Tensor, *rest: Any) -> Tensor:
        excluded, rule, compiled, wants_grad = rest
        hidden = hidden.to(matmul_dtype(weight))
        tokens, width = len(hidden), slice_width(hidden)
        peak = hidden.new_full((tokens, 1), NOTHING, dtype=torch.float32)
        total = torch.zeros_like(peak)
        mean_row = torch.zeros_like(hidden, dtype=torch.float32) if wants_grad else None
        softmax = _compiled_softmax if compiled else _online_softmax
        for start in range(0, len(weight) if tokens else 0, width):
            part = slice(start, min(start + width, len(weight)))
            rows = weight[part].to(hidden.dtype)
            raw = linear(hidden, rows, None if bias is None else bias[part].to(hidden.dtype))
            left_out = (label - start, None if excluded is None else excluded[part].clone())
            weights, shrink, peak, total = softmax(raw, *left_out, peak, total, rule)
            if mean_row is not None:
                mean_row.mul_(shrink).add_(weights @ rows)
        total = total.clamp_min(1e-30)
        if mean_row is not None:
            ctx.save_for_backward(mean_row.mul_(rule.scale / total))
        return (peak + total.log()).squeeze(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad[:, None] * ctx.saved_tensors[0], *[None] * 7


def _online_softmax(
    raw: Tensor, label: Tensor, excluded: Tensor | None, peak: Tensor, total: Tensor, rule: LogitRule
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Add one slice of raw logits [tokens, columns] to the running maximum and sum, which are [tokens, 1].

    Returns the slice's unnormalised gradient in the dtype of `raw`, the factor by which earlier slices' shrink, and
    the new maximum and sum. Uncompiled, it may overwrite `raw`.
    """
    compiling = torch.compiler.is_compiling()
    logits = rule.apply(raw.to(torch.float32, copy=compiling))
    slope = None if rule.cap is None else 1 - (logits / rule.cap).square()
    if compiling:  # a comparison fuses with the rest, and a scatter does not
        logits.masked_fill_(torch.arange(raw.shape[1], device=raw.device) == label[:, None], -torch.inf)
    else:
        column = label.clamp(0, raw.shape[1] - 1)[:, None]
        logits.scatter_(1, column, logits.gather(1, column).masked_fill_(column == label[:, None], -torch.inf))
    if excluded is not None:
        logits.masked_fill_(excluded, -torch.inf)
    new_peak = torch.maximum(peak, logits.amax(1, keepdim=True))
    shrink, weights = (peak - new_peak).exp(), logits.sub_(new_peak).exp_()
    total = total * shrink + weights.sum(1, keepdim=True)
    return (weights if slope is None else weights.mul_(slope)).to(raw.dtype), shrink, new_peak, total


def _compiled_softmax(
    raw: Tensor, label: Tensor, excluded: Tensor | None, peak: Tensor, total: Tensor, rule: Any
) -> Any:
    """Run `_online_softmax` compiled, with one graph for any numbers of tokens and columns."""
    if 1 in raw.shape:  # Dynamo would compile again for a size of 1, where there is nothing to gain
        return _online_softmax(raw, label, excluded, peak, total, rule)
    torch._dynamo.maybe_mark_dynamic(raw, 1)
    for tensor in (raw, label, peak, total, *([] if excluded is None else [excluded])):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return _compiled()(raw, label, excluded, peak, total, rule)


@functools.cache
def _compiled() -> Any:
    return compile_function(_online_softmax)
