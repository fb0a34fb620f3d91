"""The chunked head against the full logits."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from ftkit.models.vocabulary import OutputHead
from ftkit.runtime import device

CAPPED = SimpleNamespace(final_logit_softcapping=3.0, logits_scaling=0.5)


def compare(dtype, config, bias, confidence=0.0):
    """Relative errors of the summed loss and of the worst token's gradient, over a vocabulary of several chunks."""
    torch.manual_seed(0)
    linear = nn.Linear(32, 10_001, bias=bias).requires_grad_(False).to(dtype)
    labels = torch.cat([torch.tensor([0, 2047, 2048, 10_000]), torch.randint(10_001, (496,))])
    hidden = (torch.randn(500, 32) + confidence * linear.weight[labels]).to(dtype).requires_grad_()
    ours = OutputHead(linear, None, config)(hidden, labels)

    exact = hidden.detach().double().requires_grad_()
    logits = nn.functional.linear(exact, linear.weight.double(), linear.bias.double() if bias else None)
    logits = 3 * torch.tanh(2 * logits / 3) if config is CAPPED else logits
    expected = -nn.functional.cross_entropy(logits, labels, reduction="none")
    weights = torch.rand(500) + 0.5
    (grad,), (truth,) = (
        torch.autograd.grad(ours, hidden, weights),
        torch.autograd.grad(expected, exact, weights.double()),
    )
    return abs(ours.sum() / expected.sum() - 1), ((grad - truth).norm(dim=1) / truth.norm(dim=1)).max()


@pytest.mark.parametrize(("config", "bias"), [(None, False), (CAPPED, True)])
def test_float32(config, bias):
    assert max(compare(torch.float32, config, bias)) < 1e-5


@pytest.mark.parametrize("native", [False, True], ids=["widened", "bfloat16 matmuls"])
@pytest.mark.parametrize("confidence", [0, 80], ids=["unsure", "sure"])
def test_bfloat16_keeps_the_sum_and_small_gradients(native, confidence, monkeypatch):
    monkeypatch.setattr(device, "CPU_MULTIPLIES_BFLOAT16", native)
    loss, gradient = compare(torch.bfloat16, None, False, confidence)
    assert loss < (0.03 if confidence else 1e-4) and gradient < 0.1
