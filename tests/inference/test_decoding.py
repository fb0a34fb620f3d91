"""A prompt's answer in a batch is the one that it gets alone, from PEFT, with no cache."""

import pytest
import torch

from ftkit.config.schema import ModelConfig
from ftkit.inference.adaptation import read_adaptation
from ftkit.inference.decoding import Decoder, Request
from ftkit.inference.loading import load_merged
from tests.support import oracle
from tests.support.cases import make_row
from tests.support.shipping import everyday, greedy

FAMILIES = ("gemma2", "llama4", "mistral", "granitemoe", "gpt_oss", "gpt2", "mamba2", "jamba", "gemma4")
HEADER = make_row(7, 0, "header")["input_ids"]  # longer than the tiny windows
PROMPTS = [make_row(length, 0, seed, HEADER)["input_ids"] for seed, length in enumerate((9, 14, 9, 11, 8, 26))]
STOPS = range(0, 97, 5)


def decoder_of(cases, family):
    model = ModelConfig(path=str(cases.model(family)))
    adaptation = read_adaptation(cases.adapter(family), model)
    loaded = load_merged(adaptation, model, torch.device("cpu"), torch.float32)
    return loaded, Decoder(loaded, adaptation.adapted, 2**30)


@pytest.mark.parametrize("family", everyday(FAMILIES, 0))
def test_batches_answer_as_single_prompts_do(cases, family):
    expected = oracle.load_adapted(cases.model(family), cases.adapter(family))
    requests = [Request(prompt, 4, lambda answer: answer[-1] in STOPS) for prompt in PROMPTS]
    answers = dict(decoder_of(cases, family)[1].complete(requests, batch_size=8))
    assert answers == {index: greedy(expected, prompt, 4, STOPS) for index, prompt in enumerate(PROMPTS)}


def test_no_token_is_computed_twice_and_none_is_padding(cases):
    (model, decoder), fed = decoder_of(cases, "llama"), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].numel()))
    prompts = PROMPTS[:5]
    list(decoder.complete([Request(prompt, 3, lambda _: False) for prompt in prompts], batch_size=8))
    assert sum(fed) == len(HEADER) + sum(len(prompt) - len(HEADER) + 2 for prompt in prompts)
