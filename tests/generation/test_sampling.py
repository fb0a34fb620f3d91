"""The hashed noise gives true samples."""

import pytest
import torch

from ftkit.errors import UserError
from ftkit.generation.requests import Generation, Request, SamplingOptions
from ftkit.generation.sampling import append_tokens, gumbel_noise, noise_keys, sample

ROWS = 20_000


def keys_for(options, rows=ROWS):
    generations = [Generation(Request([1], 1, bool, row=row // 8, sample=row % 8)) for row in range(rows)]
    return torch.tensor(noise_keys(generations, options))


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.5, 1.0), (2.0, 0.8)])
def test_tokens_come_as_often_as_their_probability(temperature, top_p):
    logits = torch.randn(60, generator=torch.Generator().manual_seed(0))
    options = SamplingOptions(temperature, top_p)
    counts = sample(logits.repeat(ROWS, 1), keys_for(options), options)[:, 0].long().bincount(minlength=60)
    probabilities, order = (logits / temperature).softmax(0).sort(descending=True)
    kept = probabilities.cumsum(0) - probabilities < top_p
    expected = ROWS * probabilities[kept] / probabilities[kept].sum()
    assert counts[order[~kept]].sum() == 0
    chi_squared, freedom = ((counts[order[kept]] - expected) ** 2 / expected).sum(), kept.sum() - 1
    assert chi_squared < freedom + 4 * (2 * freedom) ** 0.5


def test_the_noise_of_a_large_vocabulary_is_independent_and_has_a_gumbel_tail():
    noise = gumbel_noise(keys_for(SamplingOptions(1.0), 200), 50_000)
    assert noise.isfinite().all() and noise.mean() == pytest.approx(0.5772, abs=2e-3)
    assert (noise > 10).sum() == pytest.approx(noise.numel() * torch.e**-10, rel=0.2)
    assert (noise.corrcoef() - torch.eye(200)).abs().max() < 0.025
    for distance in (1, 2, 256, 32768):
        pairs = torch.stack([noise[:, distance:].flatten(), noise[:, :-distance].flatten()])
        assert pairs.corrcoef()[0, 1].abs() < 2.5e-3
    assert len(noise.argmax(1).unique()) > 195


def test_a_tokens_noise_does_not_depend_on_the_size_of_the_vocabulary():
    keys = keys_for(SamplingOptions(1.0), 3)
    torch.testing.assert_close(gumbel_noise(keys, 1000)[:, :77], gumbel_noise(keys, 77))


def test_logits_that_are_not_finite_are_refused():
    sampled = sample(torch.tensor([[0.0, torch.nan]]), torch.zeros(2, 1), SamplingOptions())
    with pytest.raises(UserError, match="not finite"):
        append_tokens([Generation(Request([1], 1, bool))], sampled.tolist())
