"""Planning needs no device, so a GPU's choices are tested here too."""

import dataclasses
import functools

import pytest
import torch
import transformers

from ftkit.config.compose import compose
from ftkit.errors import UserError
from ftkit.models.description import describe
from ftkit.plan.planner import FAST_PATH, make_plan
from ftkit.plan.workload import Workload
from ftkit.runtime.device import GIB
from ftkit.runtime.world import World
from tests.support.zoo import model_class, tiny_config

CPU = World(1, torch.device("cpu"), 24 * GIB, fast_bfloat16=False)
GPUS = World(8, torch.device("cuda"), 80 * GIB, fast_bfloat16=True)
WORK = Workload(examples=50_000, mean_length=200, longest=1000, shared=0.05)
REAL = {
    "scout": transformers.Llama4TextConfig,
    "llama 8b": lambda: transformers.LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8),
    "longrope": lambda: tiny_config(
        "phi3",
        original_max_position_embeddings=64,
        rope_parameters={"rope_type": "longrope", "long_factor": [2.0] * 4, "short_factor": [1.0] * 4},
    ),
}


@functools.cache
def description(name):
    config = REAL[name]() if name in REAL else tiny_config(name)
    return describe(model_class(config), config)


def plan(name, world, *overrides, distrusted=None, **work):
    config = compose(overrides).config
    return make_plan(config, description(name), dataclasses.replace(WORK, **work), world, distrusted or {})


def ranks(size):
    return dataclasses.replace(CPU, size=size)


def test_every_auto_is_settled_with_a_reason():
    def autos(section, prefix=""):
        for name, value in vars(section).items():
            yield from (
                autos(value, f"{name}.") if dataclasses.is_dataclass(value) else [prefix + name] * (value == "auto")
            )

    reasons = {choice.key: choice.reason for choice in plan("llama", CPU).choices if choice.value != "auto"}
    # The device is chosen on joining the world, and the others on reading the data.
    elsewhere = ("device", "dataset.format", "dataset.on_overflow", "dataset.split_turns", "classifier.problem_type")
    elsewhere += ("dpo.beta", "dpo.sft_weight", "dpo.sft_on_prompt")  # these follow dpo.loss
    assert not [key for key in autos(compose().config) if key not in elsewhere and not reasons.get(key)]


def test_scout_fits_eight_gpus_in_one_micro_batch_each():
    made = plan("scout", GPUS, "model=llama4_scout")
    assert description("scout").sizes.parameters == pytest.approx(107.77e9, rel=1e-3)
    assert (made.layout.dp_shard, made.dtype, made.attention) == (8, torch.bfloat16, "flash")
    assert made.packing.micro_batch_tokens >= 1000 and 40 * GIB < made.memory < 68 * GIB
    assert (made.layout.ep, made.keep_gathered, made.layout.tp) == (8, True, 1)


def test_experts_are_spread_only_where_that_is_faster():
    assert plan("mixtral", GPUS).layout.ep == 1
    smaller = plan("scout", dataclasses.replace(GPUS, memory=40 * GIB), "model=llama4_scout")
    assert (smaller.layout.ep, smaller.keep_gathered, smaller.shard_optimizer) == (8, False, True)


def test_only_large_optimizer_state_is_sharded_beside_resident_weights():
    assert [plan("llama 8b", GPUS, f"lora.rank={rank}").shard_optimizer for rank in (16, 128)] == [False, True]


def test_a_gpu_spends_spare_memory_and_saves_scarce_memory():
    roomy = plan("llama 8b", GPUS)
    assert roomy.keep_gathered and not roomy.recomputation
    tight = plan("llama 8b", dataclasses.replace(GPUS, memory=16 * GIB), mean_length=4000, longest=4096)
    assert tight.recomputation and not tight.keep_gathered


def test_a_gpu_shares_prefixes_only_where_it_pays():
    assert [plan("llama 8b", GPUS, shared=shared).packing.share_prefixes for shared in (0.14, 0.15)] == [False, True]
    assert plan("llama", CPU).packing.share_prefixes
    assert not plan("llama", CPU, "lora.dropout=0.1").packing.share_prefixes


def test_compile_is_on_where_it_pays_and_can_work():
    assert plan("llama 8b", GPUS, "train.epochs=3").compile is True
    assert not plan("llama 8b", GPUS, "train.max_steps=10").compile
    assert not plan("llama 8b", GPUS, "train.epochs=3", "model.attention=sdpa").compile
    lacking = plan("llama 8b", dataclasses.replace(GPUS, compiler_lacks="Triton"), "train.epochs=3")
    assert ("train.compile", False, "it needs Triton") in lacking.choices


def test_reduce_overhead_has_a_few_sizes_that_cover_the_longest_example():
    packing = plan("llama", CPU, "train.compile=reduce-overhead", "train.micro_batch_tokens=100").packing
    assert len({packing.padded_length(tokens) for tokens in range(1001)}) <= 4


def test_what_the_self_check_rules_out_is_not_chosen():
    assert plan("llama", CPU, distrusted={"eager": "it is wrong"}).attention == "sdpa"
    plain = plan("llama", CPU, distrusted={FAST_PATH: "it is wrong"})
    assert not plain.fast and not plain.packing.together


def test_examples_go_alone_where_rope_would_depend_on_their_neighbours():
    assert [plan("longrope", CPU, longest=longest).packing.together for longest in (64, 65)] == [True, False]


def test_all_linear_leaves_out_routers_heads_and_towers():
    leaves = {name.rpartition(".")[2] for name in plan("llama4", CPU).targets.linears}
    assert leaves == {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
    assert not any("vision" in name for name in plan("llama4", CPU).targets.linears)
    assert any("vision" in name for name in plan("llama4", CPU, "model.vision_encoder=lora").targets.linears)
    assert not plan("llama4", CPU, "lora.experts=false").targets.experts


def test_target_modules_are_read_as_in_peft():
    assert len(plan("llama", CPU, "lora.target_modules=[q_proj,layers.0.mlp.up_proj]").targets.linears) == 3
    assert len(plan("llama", CPU, r"lora.target_modules=.*\.1\.self_attn\.(q|v)_proj").targets.linears) == 2


@pytest.mark.parametrize(
    ("name", "world", "overrides", "message"),
    [
        ("llama", ranks(4), ["parallel.tp=4"], r"2 key-value heads. These degrees would work: 1, 2\."),
        ("llama", ranks(3), ["parallel.tp=2"], "product must be the number of ranks"),
        ("llama", ranks(2), ["parallel.ep=2"], "this model has none"),
        ("mixtral", ranks(6), ["parallel.ep=3"], r"4 experts.*would work: 1, 2 \(on other numbers of ranks: 1, 2, 4\)"),
        ("mamba", ranks(2), ["parallel.cp=2"], "carry a state"),
        ("mamba", CPU, ["dataset.packing=true"], "cannot keep this model's examples apart"),
        ("llama", CPU, ["model.attention=flash"], "only on cuda. These can: eager, sdpa"),
        ("gemma2", CPU, ["model.attention=sdpa"], "no softcap. These can: eager"),
        ("llama", CPU, ["model.attention=sdpa", "train.compile=true"], "Use model.attention=eager"),
        ("llama", dataclasses.replace(CPU, compiler_lacks="a C++ compiler"), ["train.compile=true"], "needs a C"),
        ("scout", GPUS, ["parallel.ep=8", "train.compile=reduce-overhead"], "dispatch"),
        ("llama", CPU, ["lora.dropout=0.1", "dataset.share_prefixes=true"], "with dropout"),
        ("llama", CPU, ["lora.target_modules=[q_proj,v_prj]"], "v_prj matches no linear layer.*Did you mean v_proj"),
        ("llama4", CPU, ["lora.target_modules=[router]"], "router stays frozen"),
        ("llama", CPU, ["lora.target_modules=(q"], "not a regular expression"),
        ("scout", GPUS, ["parallel.ep=1", "parallel.keep_gathered=true"], "Use parallel.keep_gathered=auto"),
        ("scout", GPUS, ["train.compile=reduce-overhead"], "cannot work.*Use train.compile=true"),
        ("scout", CPU, [], "Out of memory: the base weights take 200.7 GiB"),
    ],
)
def test_what_cannot_work_is_refused_with_what_would(name, world, overrides, message):
    with pytest.raises(UserError, match=message):
        plan(name, world, *overrides)
