"""torch's scaled dot-product attention, called once for each span."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ftkit.models.attention.spans import Reach, Scores, Situation, Spans, hidden_keys, index_spans
from ftkit.runtime.device import matmul_dtype

_MASKED_QUERIES = 512  # a span that needs a mask goes in blocks, so that a window's cost is linear


class View(NamedTuple):
    spans: Spans
    masks: dict[tuple[int, int, int], Tensor]  # by shape: every layer keeps the same tensor for its backward pass


def prepare(situation: Situation, reach: Reach) -> View:
    return View(index_spans(situation, reach, ends_on=torch.device("cpu")), {})


def attend(query: Tensor, key: Tensor, value: Tensor, view: View, scores: Scores) -> Tensor:
    spans, dtype = view.spans, matmul_dtype(query)
    # On an accelerator, only the flash kernel takes grouped heads; with a mask or float32 the slow one would run.
    repeats = 1 if query.is_cpu else query.shape[1] // key.shape[1]
    key, value = (spans.gather(each).to(dtype) for each in (key, value))
    if repeats > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    query_counts, key_counts = spans.query_ends.diff().tolist(), spans.key_ends.diff().tolist()
    pieces = zip(query.to(dtype).split(query_counts), key.split(key_counts), value.split(key_counts), strict=True)
    return torch.cat([block for q, k, v in pieces for block in _attend_span(q, k, v, view, scores)]).to(query.dtype)


def _attend_span(query: Tensor, key: Tensor, value: Tensor, view: View, scores: Scores) -> list[Tensor]:
    window = scores.window if scores.window is not None and scores.window < len(key) else None
    if window is None and len(query) == len(key):
        return [_kernel(query, key, value, None, scores)]
    outputs, stop = [], len(key) - len(query)
    for block in query.split(_MASKED_QUERIES):
        start, stop = 0 if window is None else max(0, stop - window + 1), stop + len(block)
        ahead = min(len(key) - stop, window - 1) if scores.both_ways and window else 0
        shape = (len(block), stop + ahead - start, ahead)
        if shape not in view.masks:
            hidden = hidden_keys(*shape[:2], window, block.device, ahead if scores.both_ways else None)
            view.masks[shape] = block.new_zeros(shape[:2]).masked_fill_(hidden, -torch.inf)
        seen = slice(start, stop + ahead)
        outputs.append(_kernel(block, key[seen], value[seen], view.masks[shape], scores))
    return outputs


def _kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scores: Scores) -> Tensor:
    output = scaled_dot_product_attention(
        query.transpose(0, 1)[None],
        key.transpose(0, 1)[None],
        value.transpose(0, 1)[None],
        attn_mask=mask,
        dropout_p=scores.dropout,
        is_causal=mask is None and not scores.both_ways,
        scale=scores.scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return output[0].transpose(0, 1)
