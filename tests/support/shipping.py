"""Adapters that PEFT itself wrote, and what PEFT and transformers compute with them. It imports no ftkit."""

import warnings

import peft
import pytest
import torch

from tests.support import oracle

ATTENTION = ["q_proj", "v_proj", "o_proj"]


def everyday(cases, *places):
    """As parameters, of which only those at `places` run outside the full tests."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*row, marks=() if place in places else pytest.mark.full) for place, row in enumerate(rows)]


def peft_adapter(model, folder, **options):
    """Adapts `model` with every trained tensor moved off its start, saves the adapter, and gives the adapted model."""
    with warnings.catch_warnings(action="ignore"):
        wrapped = peft.get_peft_model(model, peft.LoraConfig(**({"r": 4, "lora_alpha": 6} | options)))
        torch.manual_seed(2)
        with torch.no_grad():
            for parameter in wrapped.parameters():
                if parameter.requires_grad:
                    parameter.add_(0.08 * torch.randn_like(parameter))
        wrapped.save_pretrained(folder)
    return wrapped.eval()


@torch.no_grad()
def logits(model):
    """Of a sequence that holds the first and the last tokens of the vocabulary."""
    size = model.config.get_text_config().vocab_size
    return model.eval()(input_ids=torch.tensor([[*range(3, 16), *range(size - 6, size)]]), use_cache=False).logits


def assert_merged(folder, expected):
    torch.testing.assert_close(logits(oracle.load_base(folder)), logits(expected), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def greedy(model, prompt, count, stops=()):
    """Alone, and with no cache."""
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count and not (len(tokens) > len(prompt) and tokens[-1] in stops):
        tokens.append(int(model.eval()(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]
