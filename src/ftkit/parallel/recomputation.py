"""Activation checkpointing (gradient checkpointing) for any module."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from ftkit.models.anatomy import block_paths
from ftkit.parallel.offloading import ActivationOffloader
from ftkit.parallel.selective import selective_contexts
from ftkit.runtime import log


def enable_activation_checkpointing(
    model: nn.Module,
    mode: Literal["full", "selective", "offload"] = "full",
    *,
    blocks: Sequence[nn.Module] | None = None,
    reentrant: bool = False,
) -> None:
    """Recompute each block in the backward pass. Names and types of modules do not change.

    `blocks` defaults to the repeated layers of every tower. `offload` also keeps each block's input in host memory.
    """
    if mode not in ("full", "selective", "offload"):
        raise ValueError(f"mode must be full, selective or offload, not {mode!r}")
    if reentrant and mode == "selective":
        raise ValueError("selective checkpointing cannot be reentrant")
    offloader = ActivationOffloader() if mode == "offload" else None
    for block in [model.get_submodule(path) for path in block_paths(model)] if blocks is None else blocks:
        block.forward = partial(_recomputed, block.forward, mode, reentrant, offloader)
    if not require_embedding_gradients(model):
        log.warn(
            f"{type(model).__name__} has no embeddings that ftkit can find. With reentrant checkpointing, adapters get "
            "gradients only if the first block's input requires them: define get_input_embeddings, or call "
            "requires_grad_() on that input."
        )


def _recomputed(
    forward: Callable[..., Any],
    mode: str,
    reentrant: bool,
    offloader: ActivationOffloader | None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call a block's `forward` under `torch.utils.checkpoint`, if gradients are enabled."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Checkpointing tracks positional tensors only.
    named = [name for name, value in kwargs.items() if isinstance(value, Tensor)]
    inputs, count = (*args, *(kwargs.pop(name) for name in named)), len(args)

    def run(*values: Any) -> Any:
        return forward(*values[:count], **kwargs, **dict(zip(named, values[count:], strict=True)))

    options: dict[str, Any] = {"context_fn": selective_contexts} if mode == "selective" else {}
    with saved_tensors_hooks(offloader.pack, offloader.unpack) if offloader else contextlib.nullcontext():
        return checkpoint(run, *inputs, use_reentrant=reentrant, **options)


def require_embedding_gradients(model: nn.Module) -> bool:
    """Make every embedding's output require a gradient, though its weights are frozen. Return whether there is one."""
    embeddings = dict.fromkeys(_embeddings(model))
    for embedding in embeddings:
        if _with_gradient not in embedding._forward_hooks.values():
            embedding.register_forward_hook(_with_gradient)
    return bool(embeddings)


def _embeddings(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules that turn a model's inputs into hidden states. Some come twice."""
    for path, module in model.named_modules():
        named_so = "embed" in path.rpartition(".")[2] or "embed" in type(module).__name__.lower()
        # Patch and audio embeddings are convolutions that no getter returns. A rotary one has nothing to learn from.
        if isinstance(module, nn.Embedding) or (named_so and next(module.parameters(), None) is not None):
            yield module
        with contextlib.suppress(NotImplementedError, AttributeError):
            if isinstance(declared := module.get_input_embeddings(), nn.Module):
                yield declared


def _with_gradient(_: nn.Module, __: Any, output: Any) -> Any:
    """A forward hook that makes a module's floating-point outputs require a gradient."""

    def tracked(tensor: Tensor) -> Tensor:
        if tensor.requires_grad or not tensor.is_floating_point():
            return tensor
        # A copy, since models add to their embeddings in place, which a leaf does not allow.
        return tensor.detach().requires_grad_().clone()

    return tree_map_only(Tensor, tracked, output) if torch.is_grad_enabled() else output
