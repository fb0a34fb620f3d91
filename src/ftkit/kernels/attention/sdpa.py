"""torch's scaled dot-product attention, called once for each span."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ftkit.kernels.attention.inputs import AttentionInputs, MaskPattern, ScoreOptions, Spans, hidden_keys, index_spans
from ftkit.runtime.device import matmul_dtype

_MASKED_QUERIES = 512  # a span that needs a mask goes in blocks, so that a window's cost is linear


class Metadata(NamedTuple):
    """The spans of one kind of layer, and the masks that its calls have built so far."""

    spans: Spans
    masks: dict[tuple[int, int, int], Tensor]  # by shape: every layer keeps the same tensor for its backward pass


def prepare(inputs: AttentionInputs, pattern: MaskPattern) -> Metadata:
    """Build the spans for one kind of layer. Their cumulative lengths stay on the host."""
    return Metadata(index_spans(inputs, pattern, ends_on=torch.device("cpu")), {})


def without_cudnn(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Keep SDPA off cuDNN, which it prefers on an H100, and which builds a plan for each new sequence length."""
    if device.type != "cuda":
        return contextlib.nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def attend(query: Tensor, key: Tensor, value: Tensor, metadata: Metadata, scores: ScoreOptions) -> Tensor:
    """Attend over a micro-batch. Inputs are [1, heads, tokens, size], and the output [1, tokens, heads, size]."""
    spans, dtype = metadata.spans, matmul_dtype(query)
    # On an accelerator, only the flash kernel takes grouped heads; with a mask or float32 the slow one would run.
    repeats = 1 if query.is_cpu else query.shape[1] // key.shape[1]
    key, value = (spans.gather(each, 2).to(dtype) for each in (key, value))
    if repeats > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    queries, keys = spans.cu_seqlens_q.diff().tolist(), spans.cu_seqlens_k.diff().tolist()
    aheads = [-1] * len(queries) if spans.ahead is None else spans.ahead.tolist()[:-1]
    pieces = zip(query.to(dtype).split(queries, 2), key.split(keys, 2), value.split(keys, 2), strict=True)
    with without_cudnn(query.device):
        outputs = []
        for (q, k, v), ahead in zip(pieces, aheads, strict=True):
            outputs += _attend_span(q, k, v, metadata, scores) if ahead < 0 else [_attend_image(q, k, v, ahead, scores)]
    return torch.cat(outputs, 1).to(query.dtype)


def _attend_span(query: Tensor, key: Tensor, value: Tensor, metadata: Metadata, scores: ScoreOptions) -> list[Tensor]:
    """Attend within one span, and return the output in pieces. Only a plain causal span needs no mask."""
    queries, keys = query.shape[2], key.shape[2]
    window = scores.window if scores.window is not None and scores.window < keys else None
    if window is None and queries == keys:
        return [_kernel(query, key, value, None, scores)]
    outputs, stop = [], keys - queries
    for block in query.split(_MASKED_QUERIES, 2):
        start, stop = 0 if window is None else max(0, stop - window + 1), stop + block.shape[2]
        ahead = min(keys - stop, window - 1) if scores.bidirectional and window else 0
        shape = (block.shape[2], stop + ahead - start, ahead)
        if shape not in metadata.masks:
            hidden = hidden_keys(*shape[:2], window, block.device, ahead if scores.bidirectional else None)
            metadata.masks[shape] = block.new_zeros(shape[:2]).masked_fill_(hidden, -torch.inf)
        seen = slice(start, stop + ahead)
        outputs.append(_kernel(block, key[:, :, seen], value[:, :, seen], metadata.masks[shape], scores))
    return outputs


def _attend_image(query: Tensor, key: Tensor, value: Tensor, ahead: int, scores: ScoreOptions) -> Tensor:
    """Attend from an image's tokens, which `ahead` more keys follow. Only the window hides anything from them."""
    queries, keys = query.shape[2], key.shape[2]
    mask = None
    if scores.window is not None and scores.window < keys - ahead:
        mask = query.new_full((queries, keys), -torch.inf).tril_(keys - ahead - queries - scores.window)
    return _kernel(query, key, value, mask, scores._replace(bidirectional=True))


def _kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scores: ScoreOptions) -> Tensor:
    """Call SDPA, which is causal unless there is a mask or the layer is bidirectional."""
    output = scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=mask,
        dropout_p=scores.dropout,
        is_causal=mask is None and not scores.bidirectional,
        scale=scores.scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return output.transpose(1, 2)
