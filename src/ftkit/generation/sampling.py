"""Choosing the next token, greedily or by the Gumbel-max trick.

Adding independent Gumbel noise to the logits and taking the largest is an exact sample from their softmax. Here the
noise is a hash of the seed, the step, the row, the sample's number, the position in the answer and the token's id. So
an answer depends neither on the batch that it is in, nor on the rank or the layout.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import TopPLogitsWarper

from ftkit.errors import UserError
from ftkit.generation.requests import Generation, SamplingOptions
from ftkit.runtime.seeds import derive_seed

# Two odd multipliers of a 32-bit integer hash, as signed numbers. Products of int32 tensors wrap around.
_MULTIPLIERS = (0x7FEB352D, 0x846CA68B - 2**32)


def noise_keys(generations: Sequence[Generation], options: SamplingOptions) -> list[list[int]]:
    """Return two 31-bit keys for the next token of each generation, as [2, generations]."""
    if not options.temperature:
        return [[0] * len(generations)] * 2
    places = ((each.request.row, each.request.sample, len(each.answer)) for each in generations)
    seeds = [derive_seed(options.seed, "sampling", options.step, *place) for place in places]
    return [[seed % 2**31 for seed in seeds], [seed >> 32 for seed in seeds]]


def gumbel_noise(keys: Tensor, vocabulary: int) -> Tensor:
    """Return standard Gumbel noise [rows, vocabulary] in float32, for `keys` [2, rows]."""
    first, second = keys.int()[:, :, None]
    ids = torch.arange(vocabulary, dtype=torch.int32, device=keys.device)
    bits = _mixed(_mixed(ids, 0) ^ first, 1).add_(second)
    bits = _mixed(bits, 0)
    # The largest noise decides, and comes from the smallest uniforms. Near 0 a float32 keeps all 31 bits.
    uniform = bits.bitwise_and_(2**31 - 1).float().add_(0.5).mul_(-(2.0**-31))
    return uniform.log1p_().neg_().log_().neg_()


def _mixed(bits: Tensor, round: int) -> Tensor:
    """One round of the hash, in place: a product moves low bits up, and a shift brings the high ones down."""
    bits *= _MULTIPLIERS[round]
    return bits.bitwise_xor_((bits >> 16).bitwise_and_(0xFFFF))


def sample(logits: Tensor, keys: Tensor, options: SamplingOptions) -> Tensor:
    """Choose a token for each row of `logits` [rows, vocabulary], without waiting for the device.

    The result is [rows, 2] in float32: the token and its score. With `options.statistics`, the token's log-probability
    and the distribution's entropy follow.
    """
    if options.temperature not in (0, 1):
        logits = (logits - logits.amax(1, keepdim=True)).div_(options.temperature)  # a tiny one must not overflow
    scores = logits if options.top_p == 1 else TopPLogitsWarper(options.top_p)(None, logits)
    if options.temperature:
        scores = gumbel_noise(keys, logits.shape[1]).add_(scores)
    best, tokens = scores.max(1)
    columns = [tokens.float(), best]
    if options.statistics:
        log_probs = logits.log_softmax(1)
        own = log_probs.gather(1, tokens[:, None])[:, 0]
        columns += [own, log_probs.exp().mul_(log_probs.clamp_(min=-1e4)).sum(1).neg()]
    return torch.stack(columns, 1)


def append_tokens(generations: Sequence[Generation], sampled: Sequence[Sequence[float]]) -> None:
    """Give each generation its row of `sample`'s result."""
    for generation, (token, score, *statistics) in zip(generations, sampled, strict=True):
        if not math.isfinite(score):
            raise UserError("The model's logits are not finite, so it cannot generate. Try model.dtype=float32.")
        generation.append(int(token), statistics)
