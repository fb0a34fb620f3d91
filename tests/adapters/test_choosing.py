"""What is trained, and what is refused, from the config alone."""

import functools
import importlib.util

import pytest

from ftkit.adapters.targets import choose_targets, tower_surprises
from ftkit.config.compose import compose
from ftkit.errors import UserError
from ftkit.models.description import describe
from tests.support.zoo import model_class, tiny_config

ADDED = "dataset.added_tokens=['<a>']"


@functools.cache
def candidates(family):
    config = tiny_config(family)
    return describe(model_class(config), config).candidates


def chosen(family, *overrides):
    config = compose(overrides).config
    return choose_targets(config.lora, config.model, candidates(family), [97] * len(config.dataset.added_tokens))


def test_a_module_that_is_trained_whole_takes_no_adapter_and_is_not_quantised():
    targets = chosen("mixtral", "lora.modules_to_save=[layers.0.mlp,gate,o_proj]", "model.quantization=nf4")
    layer = "model.layers.{}.{}".format
    assert targets.saved == tuple(
        layer(*each) for each in ((0, "self_attn.o_proj"), (0, "mlp"), (1, "self_attn.o_proj"), (1, "mlp.gate"))
    )
    assert targets.experts == (layer(1, "mlp.experts"),) and len(targets.linears) == 6
    assert targets.quantised == targets.linears + targets.experts


def test_the_layers_of_an_encoders_head_are_trained_only_by_name():
    dense = "cls.predictions.transform.dense"
    assert dense not in chosen("bert", "model.quantization=nf4").quantised + chosen("bert").linears
    assert dense in chosen("bert", "lora.target_modules=[dense]").linears
    assert chosen("bert", "lora.modules_to_save=[transform.dense]").saved == (dense,)


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("mixtral", ["lora.use_dora=true"], "Set lora.experts=false"),
        ("llama_tied", ["lora.target_modules=[lm_head]", "lora.ensure_weight_tying=true"], "cannot tie the adapter"),
        ("llama", ["lora.target_modules=[embed_tokens]", ADDED], "beside an adapter on model.embed_tokens"),
        ("llama_tied", ["lora.modules_to_save=[lm_head]", ADDED], r"modules_to_save=\[embed_tokens,lm_head\]"),
        ("llama", ["lora.modules_to_save=[lm_haed]"], "lm_haed matches no module.*Did you mean lm_head"),
        ("llama", ["lora.modules_to_save=[layers]"], "leaves nothing"),
        ("llama", ["model.projector=full"], "has no separate projector"),
        ("opt", ["lora.target_modules=[embed_positions]"], "more than a plain table"),
        ("llama", ["lora.rank_pattern={q_prj:2}"], "q_prj matches the end of no.*Did you mean q_proj"),
        ("llama", ["lora.rank_pattern={q_proj:2.5}"], "q_proj cannot be 2.5. It takes a whole number"),
        ("llama", ["lora.alpha_pattern.(q=2"], r"\(q is not a regular expression"),
    ],
)
def test_refusals(family, overrides, message):
    with pytest.raises(UserError, match=message):
        chosen(family, *overrides)


@pytest.mark.parametrize(
    ("family", "overrides", "cause"),
    [
        ("llama4", ["model.vision_encoder=lora", "model.projector=lora"], None),
        ("llama4", ["lora.modules_to_save=[vision_model]"], None),
        ("llama4", ["model.vision_encoder=lora", "lora.target_modules=[up_proj]"], "names no layer of the vision"),
        ("llama4", ["model.vision_encoder=frozen", "lora.modules_to_save=[vision_model]"], "trained whole"),
        ("llama", ["model.projector=lora"], "this model has no projector"),
    ],
)
def test_a_towers_key_without_effect_is_named(family, overrides, cause):
    job = (compose(overrides).config.model, [word.partition("=")[0] for word in overrides], candidates(family))
    warnings = tower_surprises(*job, chosen(family, *overrides))
    assert [cause in each for each in warnings] == ([True] if cause else [])


def test_four_bits_without_bitsandbytes_name_the_extra(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if "bitsand" in name else find(name, *rest)
    )
    with pytest.raises(UserError, match=r"pip install 'ftkit\[qlora\]'"):
        chosen("llama", "recipe=qlora_distributed")
