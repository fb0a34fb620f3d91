"""The twin of a full-size model is small, and has everything in it that the fast path could get wrong."""

import dataclasses
import json
from datetime import timedelta

import pytest
import transformers

from ftkit.config.compose import compose
from ftkit.dry_run.model_files import architectures
from ftkit.models.description import describe, describe_model
from ftkit.parallel.mesh import build_meshes
from ftkit.plan.planner import make_plan
from ftkit.plan.workload import Workload
from ftkit.runtime.world import join_world
from ftkit.train.selfcheck.twin import describe_twin
from ftkit.train.selfcheck.twin_step import twin_mismatch
from tests.support.shipping import everyday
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
    assert describe(model_class(config), config).listed
    config.text_config.final_logit_softcapping = 30.0
    unlisted = describe(model_class(config), config)
    twin = describe_twin(unlisted, tp=1, ep=1)  # it has the wrapper's own head, so the self-check sees the difference
    assert not unlisted.listed and twin.model_class is unlisted.model_class and not twin.candidates.towers


def self_check_of(folder):
    """Plan for a machine with any amount of memory, since only the twin is built."""
    config = compose([f"model.path={folder}", "model.dtype=float32", "train.compile=false"]).config
    model = describe_model(config.model)
    with join_world("cpu", timedelta(minutes=1)) as world:
        plan = make_plan(config, model, Workload(3, 20, 32), dataclasses.replace(world, memory=2**44))
        meshes = build_meshes(plan.layout, "cpu", timedelta(minutes=1))
        return plan.fast, twin_mismatch(describe_twin(model, 1, 1), plan, meshes, world.device)


CAUSAL_PRESETS = [name for name in architectures() if "BERT" not in name]


@pytest.mark.parametrize("hub_id", everyday(CAUSAL_PRESETS, CAUSAL_PRESETS.index("google/gemma-4-E2B-it")))
def test_a_presets_real_sizes_pass_the_self_check(cases, tmp_path, hub_id):
    """A twin has the real heads and may be deep, so it can magnify rounding where a tiny model does not."""
    (tmp_path / "config.json").write_text(json.dumps(architectures()[hub_id]))
    assert cases.ranks.run(1, self_check_of, tmp_path) == [(True, None)]
