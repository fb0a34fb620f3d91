"""Checking an attention backend's kernel against dense float32 attention on the same inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ftkit.batch import Forest, Segment, TokenShare
from ftkit.kernels.attention.backends import BACKENDS, IMAGE_MASK
from ftkit.kernels.attention.inputs import AttentionInputs, MaskPattern, ScoreOptions

# A prefix with two branches, then a lone example, across the edges of a kernel's blocks.
_FOREST = Forest((Segment(0, 70, None), Segment(70, 150, 0), Segment(150, 190, 0), Segment(190, 256, None)))
_POSITIONS = torch.cat([torch.arange(150), torch.arange(70, 110), torch.arange(66)])
_IMAGES = (range(10, 40), range(100, 140), range(190, 200))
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
    bidirectional: bool = False,
    group: int = 2,
) -> str | None:
    """Describe how the backend's output or gradients are wrong, or return None.

    `group` is the number of query heads for each key head.
    """
    generator = torch.Generator().manual_seed(0)
    tokens = len(_POSITIONS)
    shapes = [(tokens, heads, head_size) for heads in (2 * group, 2, 2, 2 * group)]
    *inputs, grad = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    sinks = torch.randn(2 * group, generator=generator).to(dtype) if "sinks" in features else None
    kernel = BACKENDS[backend].kernel
    forest, positions = _UNBRANCHED if bidirectional else (_FOREST, _POSITIONS)
    layout = AttentionInputs(forest, positions, TokenShare.of(tokens), device, dtype, 150, images=_IMAGES)
    for window in (None, 24):
        pattern = MaskPattern(window, bidirectional=bidirectional, bidirectional_images=IMAGE_MASK in features)
        scores = ScoreOptions(
            head_size**-0.5, pattern.window, 2.0 if "softcap" in features else None, sinks, 0.0, bidirectional
        )
        exact = [each.float().clone().requires_grad_() for each in inputs]
        visible = visibility(forest, positions, pattern, _IMAGES)
        expected = dense_attention(exact[0], exact[1], exact[2], visible, scores)
        given = [each.to(device, copy=True).requires_grad_() for each in inputs]
        view = kernel.prepare(layout, pattern)
        scores = scores._replace(sinks=None if sinks is None else sinks.to(device))
        output = kernel.attend(*(each.transpose(0, 1)[None] for each in given), view, scores)[0]
        ours = [output, *torch.autograd.grad(output, given, grad.to(device))]
        theirs = [expected, *torch.autograd.grad(expected, exact, grad.float())]
        names = ("output", "gradient of the queries", "gradient of the keys", "gradient of the values")
        if fault := first_difference(names, ours, theirs):
            return fault
    return None


def first_difference(names: Sequence[str], ours: Sequence[Tensor], exact: Sequence[Tensor]) -> str | None:
    """Describe the first of our tensors that differs from the exact one beyond its dtype's rounding, or is NaN."""
    for name, value, truth in zip(names, ours, exact, strict=True):
        error = float((value.detach().cpu() - truth.detach()).norm() / truth.detach().norm())
        if not error <= _TOLERANCES[value.dtype]:
            return f"its {name} is off by {error:.1%}"
    return None


def visibility(forest: Forest, positions: Tensor, pattern: MaskPattern, images: Sequence[range] = ()) -> Tensor:
    """Return the attention mask [queries, keys], straight from the definition. It is true where a query may look."""
    visible = torch.zeros(len(positions), len(positions), dtype=torch.bool)
    for start, stop, parent in forest.segments:
        if parent is not None:
            visible[start:stop] = visible[forest.segments[parent].stop - 1].clone()
        visible[start:stop, start:stop] = torch.ones(stop - start, stop - start, dtype=torch.bool).tril()
    for image in images if pattern.bidirectional_images else ():
        visible[image.start : image.stop, image.start : image.stop] = True
    if pattern.window:
        visible &= positions[:, None] - positions < pattern.window
    if pattern.chunk:
        visible &= positions[:, None] // pattern.chunk == positions // pattern.chunk
    return visible | visible.t() if pattern.bidirectional else visible


def dense_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scores: ScoreOptions) -> Tensor:
    """Compute attention with the whole score matrix. The tensors are [tokens, heads, size]."""
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    logits = torch.einsum("qhd,khd->hqk", query, key) * scores.scale
    if scores.softcap is not None:
        logits = torch.tanh(logits / scores.softcap) * scores.softcap
    logits = logits.masked_fill(~visible, -torch.inf)
    if scores.sinks is not None:
        logits = torch.cat([logits, scores.sinks.float()[:, None, None].expand(-1, len(query), 1)], dim=2)
    return torch.einsum("hqk,khd->qhd", logits.softmax(2)[..., : len(key)], value)
