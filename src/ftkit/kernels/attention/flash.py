"""One variable-length flash kernel for the whole micro-batch: flash-attn where it is installed, else torch's."""

import importlib.util
import inspect

from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad

from ftkit.kernels.attention.inputs import AttentionInputs, MaskPattern, ScoreOptions, Spans, index_spans

HAS_FLASH_ATTN = importlib.util.find_spec("flash_attn") is not None
_GROUPS_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters


def prepare(inputs: AttentionInputs, pattern: MaskPattern) -> Spans:
    """Build `cu_seqlens` on the device, for one kind of layer."""
    if inputs.images_for(pattern):
        raise NotImplementedError("flash attention has no mask for images whose tokens attend in both directions")
    return index_spans(inputs, pattern._replace(bidirectional_images=False), ends_on=inputs.device)


def attend(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scores: ScoreOptions) -> Tensor:
    """Attend over a micro-batch. Inputs are [1, heads, tokens, size], and the output [1, tokens, heads, size].

    Both kernels align their causal mask at the bottom right, which a span after a shared prefix needs.
    """
    if (size := value.shape[3]) < query.shape[3]:  # latent attention; the kernels want one size for all three
        return attend(query, key, pad(value, (0, query.shape[3] - size)), spans, scores)[..., :size]
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    key, value = spans.gather(key, 0), spans.gather(value, 0)
    # The bound on the lengths is the same for the whole run, so that it compiles nothing.
    lengths = (spans.cu_seqlens_q, spans.cu_seqlens_k, spans.max_seqlen, spans.max_seqlen)
    back = -1 if scores.window is None else scores.window - 1
    window = (back, back if scores.bidirectional else 0)
    if HAS_FLASH_ATTN:
        from flash_attn import flash_attn_varlen_func

        options = {"dropout_p": scores.dropout, "softcap": scores.softcap or 0.0, "window_size": window}
        options |= {"softmax_scale": scores.scale, "causal": not scores.bidirectional}
        return flash_attn_varlen_func(query, key, value, *lengths, **options)[None]
    # Asked to group equal numbers of heads, torch 2.14 pairs a flash forward pass with a cuDNN backward pass.
    repeats = query.shape[1] // key.shape[1]
    grouping = {"enable_gqa": True} if repeats > 1 and _GROUPS_HEADS else {}
    if repeats > 1 and not _GROUPS_HEADS:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    return varlen_attn(query, key, value, *lengths, scale=scores.scale, window_size=window, **grouping)[None]  # type: ignore
