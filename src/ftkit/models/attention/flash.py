"""One variable-length flash kernel for the whole micro-batch: flash-attn where it is installed, else torch's."""

import importlib.util
import inspect

from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from ftkit.models.attention.spans import Reach, Scores, Situation, Spans, index_spans

HAS_FLASH_ATTN = importlib.util.find_spec("flash_attn") is not None
_GROUPS_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters


def prepare(situation: Situation, reach: Reach) -> Spans:
    return index_spans(situation, reach, ends_on=situation.device)


def attend(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scores: Scores) -> Tensor:
    """Both kernels align their causal mask at the bottom right, which a span with ancestors needs."""
    key, value = spans.gather(key), spans.gather(value)
    # The bound on the lengths is the same for the whole run, so that it compiles nothing.
    lengths = (spans.query_ends, spans.key_ends, spans.longest, spans.longest)
    back = -1 if scores.window is None else scores.window - 1
    window = (back, back if scores.both_ways else 0)
    if HAS_FLASH_ATTN:
        from flash_attn import flash_attn_varlen_func

        options = {"dropout_p": scores.dropout, "softcap": scores.softcap or 0.0, "window_size": window}
        options |= {"softmax_scale": scores.scale, "causal": not scores.both_ways}
        return flash_attn_varlen_func(query, key, value, *lengths, **options)
    grouping = {"enable_gqa": True} if _GROUPS_HEADS else {}
    if not _GROUPS_HEADS:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    return varlen_attn(query, key, value, *lengths, scale=scores.scale, window_size=window, **grouping)  # type: ignore
