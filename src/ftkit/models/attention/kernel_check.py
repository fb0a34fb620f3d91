"""One backend's kernel against float32 attention on the same inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ftkit.batch import Forest, Segment
from ftkit.models.attention.backends import BACKENDS
from ftkit.models.attention.spans import Reach, Scores, Situation

# A prefix with two branches, then a lone example, across the edges of a kernel's blocks.
_FOREST = Forest((Segment(0, 70, None), Segment(70, 150, 0), Segment(150, 190, 0), Segment(190, 256, None)))
_POSITIONS = torch.cat([torch.arange(150), torch.arange(70, 110), torch.arange(66)])
_UNBRANCHED = (
    Forest((Segment(0, 150, None), Segment(150, 190, None), Segment(190, 256, None))),
    torch.cat([torch.arange(150), torch.arange(40), torch.arange(66)]),
)
_TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 3e-2}


def kernel_mismatch(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
    features: frozenset[str],
    both_ways: bool = False,
) -> str | None:
    generator = torch.Generator().manual_seed(0)
    tokens = len(_POSITIONS)
    *inputs, grad = (torch.randn(tokens, heads, head_size, generator=generator).to(dtype) for heads in (4, 2, 2, 4))
    sinks = torch.randn(4, generator=generator).to(dtype) if "sinks" in features else None
    kernel = BACKENDS[backend].kernel
    forest, positions = _UNBRANCHED if both_ways else (_FOREST, _POSITIONS)
    for reach in (Reach(both_ways=both_ways), Reach(window=24, both_ways=both_ways)):
        scores = Scores(head_size**-0.5, reach.window, 2.0 if "softcap" in features else None, sinks, 0.0, both_ways)
        exact = [each.float().clone().requires_grad_() for each in inputs]
        expected = dense_attention(exact[0], exact[1], exact[2], visibility(forest, positions, reach), scores)
        given = [each.to(device, copy=True).requires_grad_() for each in inputs]
        view = kernel.prepare(Situation(forest, positions, range(tokens), device, dtype, 150), reach)
        output = kernel.attend(*given, view, scores._replace(sinks=None if sinks is None else sinks.to(device)))
        ours = [output, *torch.autograd.grad(output, given, grad.to(device))]
        theirs = [expected, *torch.autograd.grad(expected, exact, grad.float())]
        names = ("output", "gradient of the queries", "gradient of the keys", "gradient of the values")
        if fault := first_difference(names, ours, theirs):
            return fault
    return None


def first_difference(names: Sequence[str], ours: Sequence[Tensor], exact: Sequence[Tensor]) -> str | None:
    """Beyond the rounding of our results' dtype. A NaN is a difference too."""
    for name, value, truth in zip(names, ours, exact, strict=True):
        error = float((value.detach().cpu() - truth.detach()).norm() / truth.detach().norm())
        if not error <= _TOLERANCES[value.dtype]:
            return f"its {name} is off by {error:.1%}"
    return None


def visibility(forest: Forest, positions: Tensor, reach: Reach) -> Tensor:
    """[queries, keys], straight from the definition."""
    visible = torch.zeros(len(positions), len(positions), dtype=torch.bool)
    for start, stop, parent in forest.segments:
        if parent is not None:
            visible[start:stop] = visible[forest.segments[parent].stop - 1].clone()
        visible[start:stop, start:stop] = torch.ones(stop - start, stop - start, dtype=torch.bool).tril()
    if reach.window:
        visible &= positions[:, None] - positions < reach.window
    if reach.chunk:
        visible &= positions[:, None] // reach.chunk == positions // reach.chunk
    return visible | visible.t() if reach.both_ways else visible


def dense_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scores: Scores) -> Tensor:
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    logits = torch.einsum("qhd,khd->hqk", query, key) * scores.scale
    if scores.softcap is not None:
        logits = torch.tanh(logits / scores.softcap) * scores.softcap
    logits = logits.masked_fill(~visible, -torch.inf)
    if scores.sinks is not None:
        logits = torch.cat([logits, scores.sinks.float()[:, None, None].expand(-1, len(query), 1)], dim=2)
    return torch.einsum("hqk,khd->qhd", logits.softmax(2)[..., : len(key)], value)
