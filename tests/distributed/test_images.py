"""Training on images, against plain transformers and PEFT with the model's own processor."""

import importlib.util

import pytest
import torch
import transformers

from ftkit.errors import UserError
from tests.support import oracle
from tests.support.cases import SETTINGS, SHARDED, Result, run_ftkit, write_rows
from tests.support.compiled import run_compiled
from tests.support.pictures import PictureCases, asked, summed_loss
from tests.support.resuming import assert_identical, auto, died_after

FROZEN, ADAPTED, WHOLE = ("frozen", "frozen"), ("lora", "lora"), ("full", "full")
# Several micro-batches a step, so that ranks with and without images meet, and a step's last one has none.
SMALL, RECOMPUTE = "train.micro_batch_tokens=48", "train.activation_checkpointing=true"
full = pytest.mark.full
with_torchvision = pytest.mark.skipif(not importlib.util.find_spec("torchvision"), reason="needs torchvision")


@pytest.fixture(scope="module")
def pictures(cases):
    return PictureCases(cases)


@pytest.mark.parametrize(
    ("family", "modes", "size", "overrides"),
    [
        pytest.param("idefics3", ADAPTED, 2, [SMALL, RECOMPUTE], marks=full),
        ("llama4", ("lora", "full"), 2, ["parallel.tp=2"]),
        ("qwen3_vl", ADAPTED, 2, ["parallel.tp=2", RECOMPUTE]),
        ("qwen3_5", ("frozen", "full"), 1, []),
        ("gemma3", ("lora", "full"), 2, ["parallel.cp=2"]),
        pytest.param("gemma4", ADAPTED, 2, [SMALL, SHARDED], marks=full),
        pytest.param("qwen3_vl", WHOLE, 1, [], marks=full),
        pytest.param("qwen3_vl", ("frozen", "lora"), 2, ["parallel.cp=2", SHARDED, RECOMPUTE], marks=full),
        pytest.param("qwen3_vl_moe", FROZEN, 2, [SMALL, "parallel.ep=2"], marks=full),
        pytest.param("qwen3_5", ADAPTED, 2, [SMALL, SHARDED, RECOMPUTE], marks=full),
        pytest.param("qwen3_5_moe", ADAPTED, 2, ["parallel.tp=2"], marks=full),
        pytest.param("qwen2_5_vl", ADAPTED, 1, [], marks=full),
        pytest.param("qwen2_5_vl", ("frozen", "full"), 2, [SMALL, SHARDED], marks=full),
        pytest.param("gemma3", FROZEN, 1, ["model.attention=sdpa"], marks=full),
        pytest.param("gemma3", WHOLE, 2, [SMALL, SHARDED, RECOMPUTE], marks=full),
        pytest.param("gemma4", ("lora", "full"), 2, ["parallel.tp=2", RECOMPUTE], marks=full),
        pytest.param("gemma4_unified", ("frozen", "lora"), 2, [SHARDED, "parallel.tp=2"], marks=full),
        pytest.param("gemma4_moe", WHOLE, 1, [], marks=full),
        pytest.param("gemma4_moe", ADAPTED, 2, ["parallel.cp=2", SHARDED], marks=full),
        pytest.param("idefics3", WHOLE, 1, [], marks=full),
        pytest.param("idefics3", WHOLE, 2, ["parallel.tp=2", SMALL], marks=full),
        pytest.param("idefics3", ("dora", "lora"), 2, ["parallel.cp=2"], marks=full),
        pytest.param("idefics3", FROZEN, 2, [SMALL, RECOMPUTE], marks=full),
        pytest.param("idefics3", ("frozen", "full"), 2, [SMALL, "parallel.keep_gathered=false"], marks=full),
        pytest.param("llama4", ADAPTED, 1, ["train.activation_checkpointing=selective"], marks=full),
        pytest.param("llama4", WHOLE, 2, [SMALL, RECOMPUTE, "parallel.keep_gathered=false"], marks=full),
        pytest.param("llama4", ADAPTED, 4, [SMALL, RECOMPUTE, "parallel.tp=2"], marks=full),
        pytest.param("llava", ADAPTED, 2, [SMALL, RECOMPUTE], marks=full),
        pytest.param("mistral3", ADAPTED, 2, [SMALL], marks=[full, with_torchvision]),
    ],
)
def test_every_layout_agrees_with_the_oracle(pictures, family, modes, size, overrides):
    pictures.check(family, modes, size, *overrides)


def run_on_the_plain_path(overrides):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ftkit.plan.planner._plain_because", lambda *_: "the test says so")
        run_ftkit(overrides)


@full
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma4_moe"])
def test_the_plain_path_takes_images_too(pictures, family):
    pictures.check(family, ADAPTED, 2, SHARDED, job=run_on_the_plain_path)


def run_without_recompiling(overrides):
    graphs, breaks, _ = run_compiled(overrides, inductor=False)
    assert graphs > 0 and not breaks


@full
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_nothing_compiles_after_the_warm_up(pictures, family):
    words = (SMALL, "train.compile=true", f"dataset.val_path={pictures.data}")
    pictures.check(family, ADAPTED, 2, *words, job=run_without_recompiling)


@full
def test_a_resumed_run_is_the_same_in_bfloat16_though_the_encoder_skipped_a_step(pictures):
    job = ("idefics3", ("full", "lora"), 2, "model.dtype=bfloat16", "checkpoint.every_steps=1", SMALL)
    unbroken = pictures.train(*job)
    assert unbroken.column("loss") == pytest.approx(pictures.expected(*job[:2]).losses, rel=2e-2)
    assert_identical(pictures.train(*job, *auto(died_after(pictures.cases, unbroken, 2))), unbroken)


def from_the_start(pictures, *overrides, data=None, family="idefics3"):
    output = pictures.cases.fresh_path()
    paths = (f"model.path={pictures.model(family)}", f"dataset.path={data or pictures.data}")
    pictures.cases.ranks.run(1, run_ftkit, [*SETTINGS, *paths, f"output_dir={output}", *overrides])
    return Result(output)


def test_peft_and_the_saved_processor_give_the_validation_loss(pictures):
    towers = ("model.vision_encoder=lora", "model.projector=full")
    run = from_the_start(pictures, *towers, f"dataset.val_path={pictures.data}", RECOMPUTE)
    model, rows = oracle.load_adapted(pictures.model("idefics3"), run.folder / "adapter"), pictures.inputs("idefics3")
    with torch.no_grad():
        loss = sum(summed_loss(model, row).item() for row in rows) / oracle.label_count(rows)
    assert run.column("eval_loss") == [pytest.approx(loss, rel=1e-4)]
    moved = [each.any() for key, each in run.outcome.adapter.items() if "vision" in key and "lora_B" in key]
    assert len(moved) == 12 and all(moved)
    saved = transformers.AutoProcessor.from_pretrained(run.folder / "adapter")
    assert saved.to_dict() == pictures.processor("idefics3").to_dict()


@full
def test_pairs_take_images_and_distillation_refuses_them(pictures):
    rows = [{"prompt": "What?", "chosen": "a", "rejected": "bb", "image": f"{seed}.png"} for seed in range(3)]
    data = write_rows(pictures.folder / "pairs.jsonl", rows)
    run = from_the_start(pictures, "recipe=lora_dpo_distributed", "model.projector=lora", data=data)
    assert run.column("loss")[0] == pytest.approx(0.693147, rel=1e-4) and run.column("loss")[-1] < 0.69
    assert all(each.any() for key, each in run.outcome.adapter.items() if "connector" in key)
    with pytest.raises(UserError, match=r"rows.jsonl:1 has an image, and distillation"):
        from_the_start(pictures, "recipe=lora_kd_distributed", f"kd.teacher={pictures.model('idefics3')}")


@full
def test_a_processor_that_does_not_fit_the_encoder_is_named(pictures):
    data = write_rows(pictures.folder / "one.jsonl", [asked("What?", "one", "0.png")])
    with pytest.raises(UserError, match="writes 3 tokens for a tile"):
        from_the_start(pictures, "dataset.processor_kwargs.image_seq_len=3", data=data)
    with pytest.raises(UserError, match=r"features for \d+ image tokens"):
        from_the_start(pictures, "dataset.processor_kwargs.patch_size=14", data=data, family="llava")
