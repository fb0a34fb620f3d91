"""The trace against sizes worked out by hand, and the quick estimate against the trace."""

import json

import pytest

from ftkit.config.compose import compose
from ftkit.dry_run.job import describe_job, planned_world
from ftkit.dry_run.model_files import architectures
from ftkit.dry_run.predict import dry_run, predict
from tests.support.pictures import PictureCases
from tests.support.zoo import tiny_config

LLAMA, SCOUT = "meta-llama/Llama-3.1-8B-Instruct", "meta-llama/Llama-4-Scout-17B-16E-Instruct"
QWEN_MOE, ENCODER = "Qwen/Qwen3-30B-A3B", "answerdotai/ModernBERT-base"
SHARDED, KEPT, CHECKPOINTING = (
    "parallel.keep_gathered=false",
    "parallel.keep_gathered=true",
    "train.activation_checkpointing",
)
ONE_AT_A_TIME = "train.micro_batch_tokens=4096"
LAYERS = 3


def shallow(folder, hub_id, layers=LAYERS):
    """A preset's model at its real widths, with a few layers and no vision tower."""
    whole = architectures()[hub_id]
    text = {"model_type": "llama4_text"} | whole["text_config"] if "text_config" in whole else whole
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(text | {"num_hidden_layers": layers}))
    return folder


def predicted(folder, size, *overrides):
    config = compose([f"model.path={folder}", "dataset.max_seq_len=4096", *overrides]).config
    return predict(describe_job(config, planned_world(config.device, size, 80)))


def test_memory_and_traffic_are_what_the_sizes_give(tmp_path):
    trace = predicted(shallow(tmp_path, LLAMA, 2), 4, SHARDED, ONE_AT_A_TIME, "lora.target_modules=[o_proj]").trace
    block, ends = 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336), 2 * 4096 * 128256
    adapters = 2 * 16 * (4096 + 4096)
    assert trace.trainable_parameters == adapters
    assert trace.memory["weights"] == pytest.approx(2 * (2 * block / 4 + ends), rel=1e-3)
    assert trace.memory["optimizer"] == pytest.approx(8 * adapters / 4, rel=1e-3)
    # Each of four micro-batches gathers the blocks twice. The gradients and the stepped values are all-reduced once.
    assert trace.sent["weights"] == pytest.approx(4 * 2 * 2 * 2 * block * 3 / 4, rel=1e-3)
    assert trace.sent["gradients"] == 2 * 2 * 4 * adapters * 3 / 4
    assert trace.sent["activations"] == 0


def test_offloading_pins_the_blocks_shards_on_the_host_in_powers_of_two(tmp_path):
    trace = predicted(shallow(tmp_path, LLAMA, 1), 2, "parallel.cpu_offload=true").trace
    assert trace.memory["weights"] == pytest.approx(2 * 2 * 4096 * 128256, rel=1e-3)  # the embeddings and the head
    assert trace.memory["optimizer"] == 0
    # Half of qkv, o, gate-up and down is 24, 16, 112 and 56 MiB. The adapters' float32 state is about 15 MiB.
    assert trace.on_host == pytest.approx((32 + 16 + 128 + 64 + 15) * 2**20, rel=0.01)


def test_resident_weights_are_never_sent(tmp_path):
    prediction = predicted(shallow(tmp_path, LLAMA, 2), 8)
    assert prediction.plan.keep_gathered and prediction.trace.sent["weights"] == 0


@pytest.mark.full
def test_scout_on_eight_gpus_sends_little_and_has_room_for_uneven_routing():
    answer = dry_run(describe_job(compose(["model=llama4_scout"]).config, planned_world("auto", 8, 80)))
    prediction = answer.configured
    assert answer.recommended is prediction and (prediction.plan.layout.ep, prediction.plan.keep_gathered) == (8, True)
    assert sum(prediction.trace.sent.values()) < 35 * 2**30
    assert prediction.peak < prediction.worst_peak < 72 * 2**30


def full(*case):
    return pytest.param(*case, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("hub_id", "size", "overrides"),
    [
        (LLAMA, 8, f"{KEPT} {CHECKPOINTING}=false"),
        (SCOUT, 8, f"{SHARDED} {CHECKPOINTING}=true"),
        (SCOUT, 1, f"model.quantization=nf4 {CHECKPOINTING}=true train.global_batch_size=2"),
        full(LLAMA, 8, f"{SHARDED} {CHECKPOINTING}=selective"),
        full(LLAMA, 8, f"{SHARDED} parallel.tp=2 parallel.cp=2"),
        full(LLAMA, 1, f"{CHECKPOINTING}=offload"),
        full(LLAMA, 1, f"{CHECKPOINTING}=offload train.tile_tokens=4096 dataset.max_seq_len=32768"),
        full(LLAMA, 8, "lora.use_dora=true"),
        full(LLAMA, 2, f"lora.modules_to_save=[lm_head] {ONE_AT_A_TIME}"),
        full(LLAMA, 8, "recipe=lora_dpo_distributed"),
        full(LLAMA, 8, f"recipe=lora_kd_distributed kd.teacher=${{model.path}} {SHARDED}"),
        full(LLAMA, 1, "device=cpu model.dtype=bfloat16 train.global_batch_size=1"),
        full(SCOUT, 8, f"{SHARDED} parallel.ep=8"),
        full(SCOUT, 64, f"{SHARDED} {CHECKPOINTING}=true"),
        full(QWEN_MOE, 8, "parallel.tp=2"),
        full(ENCODER, 2, "recipe=lora_mlm_distributed"),
    ],
)
def test_the_quick_estimate_is_close_to_the_trace(tmp_path, hub_id, size, overrides):
    prediction = predicted(shallow(tmp_path, hub_id), size, *overrides.split())
    assert 0.9 < prediction.plan.memory / prediction.trace.peak < 1.2


@pytest.mark.full
@pytest.mark.parametrize("family", ["gpt2", "mamba", "gemma2", "gpt_oss"])
def test_other_kinds_of_model_get_an_answer(tmp_path, family):
    tiny_config(family).save_pretrained(tmp_path)
    prediction = predicted(tmp_path, 2, "dataset.max_seq_len=16")
    assert prediction.fits and prediction.trace.memory["weights"] > 0


@pytest.mark.full
def test_a_vision_encoder_that_learns_adds_activations(cases):
    pictures = PictureCases(cases)
    words = (f"dataset.path={pictures.data}", "dataset.max_seq_len=200", "device=cpu")
    frozen, learning = (
        predicted(pictures.model("llama4"), 1, *words, f"model.vision_encoder={mode}").trace
        for mode in ("frozen", "full")
    )
    assert learning.memory["activations"] > frozen.memory["activations"]
    assert learning.trainable_parameters > frozen.trainable_parameters
