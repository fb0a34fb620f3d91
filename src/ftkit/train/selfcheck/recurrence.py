"""Checking a kernel for the recurrence against its definition, token by token in float32."""

from types import ModuleType

import torch
from torch import Tensor

from ftkit.batch import Segment
from ftkit.train.selfcheck.attention import first_difference

# A prefix with two branches, then a lone example, across the edges of a kernel's chunks.
_SEGMENTS = (Segment(0, 70, None), Segment(70, 150, 0), Segment(150, 153, 0), Segment(153, 170, None))


def scan_mismatch(
    kernel: ModuleType, device: torch.device, dtype: torch.dtype, key_size: int, value_size: int, delta_rule: bool
) -> str | None:
    """Describe how the kernel's output or gradients are wrong, or return None."""
    generator, tokens = torch.Generator().manual_seed(0), _SEGMENTS[-1].stop
    shapes = [(1, key_size), (1, key_size), (2, value_size), (2,), (2,), (2, value_size)]
    query, key, value, decay, beta, grad = (torch.randn(tokens, *shape, generator=generator) for shape in shapes)
    query, key = (torch.nn.functional.normalize(each, dim=-1) for each in (query, key))
    inputs = [query.to(dtype), key.to(dtype), value.to(dtype), -0.1 * decay.sigmoid(), beta.sigmoid().to(dtype)]
    inputs = inputs if delta_rule else inputs[:4]
    exact = [each.float().clone().requires_grad_() for each in inputs]
    given = [each.to(device, copy=True).requires_grad_() for each in inputs]
    expected = token_by_token(_SEGMENTS, *exact)[0]
    output = kernel.scan(*given[:4], given[4] if delta_rule else None, kernel.prepare(_SEGMENTS, device))[0]
    ours = [output, *torch.autograd.grad(output, given, grad.to(device, dtype))]
    theirs = [expected, *torch.autograd.grad(expected, exact, grad.to(dtype).float())]
    names = ["output", *(f"gradient of the {name}" for name in ("queries", "keys", "values", "decay", "beta"))]
    return first_difference(names[: len(ours)], [each.to(dtype) for each in ours], theirs)


def token_by_token(
    segments: tuple[Segment, ...],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute the recurrence in a loop, and return the outputs and the state at the end of each segment.

    The shapes are those of `linear_attention.scan`.
    """
    query, key = (each.repeat_interleave(value.shape[1] // key.shape[1], 1) for each in (query, key))
    outputs, states = [], list[Tensor]()
    for start, stop, parent in segments:
        state = value.new_zeros(*key.shape[1:], value.shape[2]) if parent is None else states[parent]
        for token in range(start, stop):
            state, update = state * log_decay[token].exp()[:, None, None], value[token]
            if beta is not None:
                update = beta[token, :, None] * (update - (key[token, :, None] @ state)[:, 0])
            state = state + key[token, :, :, None] * update[:, None]
            outputs.append((query[token, :, None] @ state)[:, 0])
        states.append(state)
    return torch.stack(outputs), torch.stack(states)
