"""Running the MLPs and norms of a long micro-batch a tile of tokens at a time.

They treat each token alone, and their intermediates are the widest tensors of a block. Each tile is recomputed in the
backward pass, so only one tile's intermediates ever exist.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ftkit.models.anatomy import is_attention
from ftkit.models.experts import Experts
from ftkit.models.recurrent.layer import RecurrentLayer


def tileable(module: nn.Module, within_attention: bool = True) -> Iterator[nn.Module]:
    """Yield the outermost dense MLPs and norms within a module."""
    name, has_experts = type(module).__name__, any(isinstance(each, Experts) for each in module.modules())
    if name.endswith("Norm") or (name.upper().endswith("MLP") and not has_experts):
        yield module
    elif not isinstance(module, Experts | RecurrentLayer) and (within_attention or not is_attention(module)):
        for child in module.children():
            yield from tileable(child, within_attention)


def tile(module: nn.Module, tokens: int) -> None:
    """Have a module that treats each token alone take at most `tokens` at a time."""
    module.forward = partial(_in_tiles, module.forward, tokens)


def _in_tiles(forward: Callable[..., Any], tokens: int, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` on even tiles of at most `tokens` tokens, each checkpointed, and concatenate the results."""
    # Of [1, tokens, heads, size] or [1, heads, tokens, size], only the axis of the tokens can be that long.
    axis = max(range(hidden.ndim - 1), key=hidden.size)
    if args or kwargs:
        return forward(hidden, *args, **kwargs)

    def run(tile: Tensor) -> Tensor:
        return forward(tile.clone(memory_format=torch.contiguous_format))  # a view's strides would be compiled anew

    if hidden.shape[axis] <= tokens:
        return run(hidden)
    tiles = hidden.split(_even_sizes(hidden.shape[axis], tokens), axis)
    recomputed = partial(checkpoint, run, use_reentrant=False) if torch.is_grad_enabled() else run
    return torch.cat([recomputed(each) for each in tiles], axis)


def _even_sizes(total: int, most: int) -> list[int]:
    """Split `total` into nearly equal sizes of at most `most`. A last tile of one token would be compiled anew."""
    count = -(-total // most)
    return [total // count + (index < total % count) for index in range(count)]
