"""After an image, the engine's log-probabilities are those of one whole pass through transformers and PEFT."""

import pytest
import torch

from ftkit.config.compose import compose
from ftkit.config.recipes import recipe_named
from ftkit.generation.requests import Request, SamplingOptions
from ftkit.train.assembly import read_inputs
from tests.generation.test_engine import engine_for
from tests.support import oracle
from tests.support.cases import SETTINGS, SHARDED
from tests.support.pictures import PictureCases
from tests.support.shipping import everyday

ROWS, NEW_TOKENS = 5, 4


@pytest.fixture(scope="module")
def pictures(cases):
    return PictureCases(cases)


def continuations(overrides, plain):
    """Each row goes on after its answer, so that its prompt is the oracle's whole input."""
    config = compose(overrides).config
    examples = read_inputs(recipe_named(config.recipe), config).data.train
    requests = [
        Request(each.input_ids.tolist(), NEW_TOKENS, lambda answer: False, each.images)
        for each in map(examples.__getitem__, range(ROWS))
    ]
    with pytest.MonkeyPatch.context() as patch:
        if plain:
            patch.setattr("ftkit.plan.planner._plain_because", lambda *_: "the test says so")
        with engine_for(overrides) as engine:
            return engine.generate(requests, SamplingOptions(1.0, statistics=True), 3)


CASES = [
    ("qwen3_vl", 1, [], False),
    ("gemma4_moe", 1, [], False),
    ("qwen3_5", 2, ["parallel.tp=2"], False),
    ("qwen2_5_vl", 2, [SHARDED], False),
    ("gemma3", 2, [SHARDED], False),
    ("gemma4", 2, ["parallel.tp=2"], False),
    ("qwen3_vl", 2, [SHARDED], True),
    ("gemma3", 1, [], True),
]


@pytest.mark.parametrize(("family", "size", "overrides", "plain"), everyday(CASES, 0, 1))
def test_tokens_after_an_image_have_the_oracles_probabilities(pictures, family, size, overrides, plain):
    base, adapter = pictures.model(family), pictures.adapter(family, ("frozen", "frozen"))
    paths = {"model.path": base, "lora.init_from": adapter, "dataset.path": pictures.data}
    paths |= {"output_dir": pictures.cases.fresh_path(), "train.self_check": "off"}
    words = [*SETTINGS, *(f"{key}={value}" for key, value in paths.items()), *overrides]
    completions = pictures.cases.ranks.run(size, continuations, words, plain)[0]
    model = oracle.load_adapted(base, adapter).eval()
    for row, ours in zip(pictures.inputs(family), completions, strict=False):
        inputs = {name: each for name, each in row["inputs"].items() if name != "attention_mask"}
        inputs["input_ids"] = torch.tensor([row["input_ids"] + ours.tokens[:-1]])
        for name in (name for name in inputs if name.endswith("token_type_ids")):
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, NEW_TOKENS - 1))
        with torch.no_grad():
            log_probs = model(**inputs, use_cache=False).logits[0, -NEW_TOKENS:].log_softmax(1)
        assert ours.log_probs == pytest.approx(log_probs[range(NEW_TOKENS), ours.tokens].tolist(), abs=1e-4)
