"""The twin of a full-size model is small, and has everything in it that the fast path could get wrong."""

import pytest
import transformers

from ftkit.models.description import describe
from ftkit.models.twin import describe_twin
from tests.support.zoo import model_class, tiny_config


def described(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **settings)
    return describe(model_class(config), config)


@pytest.mark.parametrize(
    ("kind", "settings", "layers"),
    [
        ("llama", {}, 2),
        ("llama4_text", {}, 4),  # every fourth layer has no RoPE
        ("qwen3_moe", {"decoder_sparse_step": 3}, 3),  # no list in its config says which layers have experts
        ("helium", {}, 2),
    ],
)
def test_the_twin_has_every_kind_of_layer_and_the_real_head_size(kind, settings, layers):
    model = described(kind, num_hidden_layers=8, **settings)
    twin = describe_twin(model, tp=2, ep=2)
    assert twin.block_kinds == model.block_kinds[:layers] and set(twin.block_kinds) == set(model.block_kinds)
    assert twin.sizes.head_size == model.sizes.head_size and twin.sizes.parameters < 3e6


def test_layers_that_are_counted_from_the_end_keep_their_kinds():
    config = tiny_config("gemma4")
    model = describe(model_class(config), config)
    twin = describe_twin(model, tp=1, ep=1)
    assert twin.block_kinds == model.block_kinds == (0, 1, 2, 3)
    assert [layer.head_dim for layer in twin.config.per_layer_config] == [8, 16, 8, 16]


def test_windows_and_caps_are_shrunk_under_any_name():
    twin = describe_twin(described("recurrent_gemma", num_hidden_layers=3), tp=1, ep=1)
    assert twin.config.attention_window_size < 20 and twin.config.logits_soft_cap == 2


def test_a_wrapper_that_drops_its_language_models_cap_is_not_trusted():
    config = tiny_config("gemma3_vision")
    assert describe(model_class(config), config).plain_because is None
    config.text_config.final_logit_softcapping = 30.0
    assert "multimodal" in describe(model_class(config), config).plain_because
