"""torch's variable-length flash kernel as an attention function of transformers.

It lets a peer train on packed examples with flash attention on a machine that has neither flash-attn nor the hub.
"""

from typing import Any

from torch import Tensor
from torch.nn.attention.varlen import varlen_attn


def varlen_attention(
    _module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, scaling: float, **batch: Any
) -> tuple[Tensor, None]:
    """Causal attention within each example. Takes [1, heads, tokens, size], and returns [1, tokens, heads, size].

    The examples' bounds come from TRL's padding-free collator.
    """
    query, key, value = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
    # torch 2.11's kernel needs as many heads of keys as of queries.
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    bounds = (batch[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
    window = (batch["sliding_window"] - 1 if batch.get("sliding_window") else -1, 0)
    return varlen_attn(query, key, value, *bounds, scale=scaling, window_size=window)[None], None
