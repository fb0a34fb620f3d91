"""The layout changes speed and memory, never the result."""

import pytest

from tests.support import oracle
from tests.support.cases import BATCH_SIZE, SHARDED, STEPS, assert_same

full = pytest.mark.full

SETTINGS = {
    "defaults": ["train.self_check=error"],
    "unshared": ["dataset.share_prefixes=false", "optimizer.implementation=foreach"],
    "unpacked": ["dataset.packing=false", "optimizer.implementation=loop", "parallel.keep_gathered=false"],
    "small micro-batches": ["train.micro_batch_tokens=24", "train.activation_checkpointing=true"],
    "one token": ["train.micro_batch_tokens=1", "train.activation_checkpointing=selective"],
    "sdpa": ["model.attention=sdpa", "train.activation_checkpointing=offload", "parallel.keep_gathered=false"],
    "tiled": ["train.tile_tokens=7", "train.activation_checkpointing=true", "train.self_check=error"],
    "offload": ["parallel.cpu_offload=true", "train.micro_batch_tokens=40"],
    "only the optimizer offloaded": ["parallel.cpu_offload=true", "parallel.keep_gathered=true"],
}
QUICK_ON_SEVERAL_RANKS = {(2, "defaults"), (2, "unpacked"), (2, "offload"), (3, "small micro-batches")}
LAYOUTS = {
    "tp2": (2, "parallel.tp=2"),
    "cp2": (2, "parallel.cp=2"),
    "fsdp2-tp2": (4, "parallel.tp=2"),
    "hsdp2x2": (4, "parallel.dp_replicate=2"),
    "cp2-tp2": (4, "parallel.cp=2", "parallel.tp=2"),
}
EXPERT_LAYOUTS = {
    "fsdp2": (2, "parallel.ep=1"),
    "tp2-ep2": (2, "parallel.tp=2", "parallel.ep=2"),
    "ep2": (2, "parallel.ep=2"),
    "tp2-ep1": (2, "parallel.tp=2", "parallel.ep=1"),
    "fsdp4-ep2": (4, "parallel.ep=2"),
    "hsdp2x2-ep2": (4, "parallel.dp_replicate=2", "parallel.ep=2"),
}
QUICK_WITH_EXPERTS = ("fsdp2", "ep2", "tp2-ep2")
# Between them, the two cover both optimizer kernels on every layout, and accumulation with recomputation and tiles.
VARIANTS = {
    "fused": ["optimizer.implementation=fused", "train.self_check=error"],
    "foreach": [
        "optimizer.implementation=foreach",
        "train.micro_batch_tokens=24",
        "train.activation_checkpointing=true",
        "train.tile_tokens=10",
    ],
}


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        pytest.param(size, settings, marks=[full] * (size != 1 and (size, settings) not in QUICK_ON_SEVERAL_RANKS))
        for size in (1, 2, 3)
        for settings in SETTINGS
    ],
)
def test_fsdp_equals_the_oracle(cases, size, settings):
    cases.check("llama", size, *SETTINGS[settings])


@pytest.mark.parametrize("family", ["qwen3", "gemma4", "qwen3_5", "deepseek_v3", "nemotron_h"])
@pytest.mark.parametrize("size", [1, pytest.param(2, marks=full)])
def test_tiles_equal_the_oracle_in_every_kind_of_block(cases, family, size):
    cases.check(family, size, "train.tile_tokens=6", f"parallel.tp={size}")


@pytest.mark.parametrize("variant", ["fused", pytest.param("foreach", marks=full)])
@pytest.mark.parametrize("layout", [pytest.param(each, marks=[full] * (each == "cp2-tp2")) for each in LAYOUTS])
def test_llama_equals_the_oracle(cases, layout, variant):
    cases.check("llama", *LAYOUTS[layout], *VARIANTS[variant])


@pytest.mark.parametrize("variant", ["foreach", pytest.param("fused", marks=full)])
@pytest.mark.parametrize(
    "layout",
    [pytest.param(each, marks=[full] * (each not in QUICK_WITH_EXPERTS)) for each in LAYOUTS | EXPERT_LAYOUTS],
)
def test_llama4_equals_the_oracle(cases, layout, variant):
    cases.check("llama4", *(LAYOUTS | EXPERT_LAYOUTS)[layout], *VARIANTS[variant])


@full
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", ["parallel.tp=2"]),
        ("llama4", ["parallel.tp=2", "parallel.ep=4"]),
        ("llama4", ["parallel.dp_replicate=2", "parallel.cp=2", "parallel.tp=2", "parallel.ep=4"]),
        ("mixtral", []),
        ("mixtral", ["parallel.tp=2", "parallel.cpu_offload=true"]),
    ],
)
def test_eight_ranks_equal_the_oracle(cases, family, layout, variant):
    cases.check(family, 8, *layout, *VARIANTS[variant])


@pytest.mark.parametrize("layout", [(1,), (3,), pytest.param((4, "parallel.tp=2"), marks=full)])
def test_tied_embeddings_and_biases(cases, layout):
    cases.check("llama_tied", *layout)


@pytest.mark.parametrize("mode", ["selective", pytest.param("offload", marks=full)])
def test_recomputation_modes_with_experts_and_tp(cases, mode):
    cases.check("llama4", 2, "parallel.tp=2", "parallel.ep=2", f"train.activation_checkpointing={mode}")


@pytest.mark.parametrize(
    ("rank", "layout"), [(1, (2,)), *(pytest.param(rank, (4, "parallel.tp=2"), marks=full) for rank in (3, 1))]
)
def test_lora_ranks_that_leave_shards_uneven_or_empty(cases, rank, layout):
    adapter = cases.adapter("llama4", rank)
    expected = oracle.train(cases.model("llama4"), adapter, cases.rows, STEPS, BATCH_SIZE)
    assert_same(cases.train("llama4", *layout, SHARDED, f"lora.init_from={adapter}").outcome, expected)


def test_sgd_without_clipping(cases):
    expected = oracle.train(
        cases.model("llama"), cases.adapter("llama"), cases.rows, STEPS, BATCH_SIZE, "sgd", 0.3, None
    )
    result = cases.train("llama", 2, "optimizer.name=sgd", "optimizer.lr=0.3", "optimizer.max_grad_norm=null")
    assert_same(result.outcome, expected)


def test_the_oracles_runs_are_clipped(cases):
    assert min(cases.expected("llama").grad_norms + cases.expected("llama4").grad_norms) > 0.5


@pytest.mark.parametrize(
    "layout", [(2,), (2, "parallel.tp=2"), pytest.param((4, "parallel.tp=2", "parallel.ep=4"), marks=full)]
)
def test_a_new_adapter_depends_on_the_seed_alone(cases, layout):
    alone = cases.train("llama4", 1, "lora.init_from=null", "dataset.shuffle=true")
    assert_same(cases.train("llama4", *layout, "lora.init_from=null", "dataset.shuffle=true").outcome, alone.outcome)


@pytest.mark.parametrize("layout", [(1,), (2,), (2, "parallel.cp=2"), pytest.param((4, "parallel.tp=2"), marks=full)])
@pytest.mark.parametrize("family", ["llama_tied", "llama4"])
def test_bfloat16_with_several_micro_batches(cases, family, layout):
    result = cases.train(
        family, *layout, "model.dtype=bfloat16", "train.micro_batch_tokens=24", "model.projector=frozen"
    )
    ours, expected = result.outcome, cases.expected(family)
    # Rounding reroutes a few of Llama 4's tokens.
    assert ours.losses == pytest.approx(expected.losses, rel=0.02)
    assert ours.grad_norms == pytest.approx(expected.grad_norms, rel=0.25 if family == "llama4" else 0.03)
    assert {str(tensor.dtype) for tensor in ours.adapter.values()} == {"torch.float32"}
