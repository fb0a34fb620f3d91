"""The trace beside real ranks, whose memory the C library counts."""

import pytest

from ftkit.config.compose import compose
from ftkit.dry_run.job import describe_job, planned_world
from ftkit.dry_run.predict import predict
from tests.support import allocated
from tests.support.cases import make_row, write_rows
from tests.support.zoo import tiny_model

SIZES = {"hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8, "vocab_size": 8192, "head_dim": 64}
MODELS = {
    "llama": SIZES | {"intermediate_size": 2048, "max_position_embeddings": 1024},
    "mixtral": SIZES | {"intermediate_size": 1024, "max_position_embeddings": 1024, "num_local_experts": 8},
}
RECOMPUTE, SHARDED = "train.activation_checkpointing=true", "parallel.keep_gathered=false"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("measured")
    for name, sizes in MODELS.items():
        tiny_model(name, **sizes).save_pretrained(folder / name)
    write_rows(folder / "rows.jsonl", [make_row(512, 400, seed) for seed in range(4)])
    return folder


@pytest.mark.full
@pytest.mark.skipif(not allocated.AVAILABLE, reason="needs glibc's mallinfo2")
@pytest.mark.parametrize(
    ("name", "size", "overrides"),
    [
        ("llama", 1, []),
        ("llama", 2, [RECOMPUTE, SHARDED]),
        ("llama", 4, ["parallel.tp=2", SHARDED]),
        ("mixtral", 2, ["parallel.ep=2", SHARDED]),
    ],
    ids=["one rank", "fsdp 2, recomputed", "fsdp 2 x tp 2", "ep 2"],
)
def test_the_prediction_is_within_15_percent_of_a_real_run(cases, folder, name, size, overrides):
    cases.train("llama", size, "train.max_steps=1")  # a process's first run also imports and caches
    words = [f"model.path={folder / name}", f"dataset.path={folder / 'rows.jsonl'}", "device=cpu", *overrides]
    words += ["train.max_steps=2", "train.global_batch_size=2", "train.self_check=off"]
    real = max(cases.ranks.run(size, allocated.peak_of_run, [*words, f"output_dir={cases.fresh_path()}"]))
    predicted = predict(describe_job(compose(words).config, planned_world("cpu", size, None)))
    print(
        f"real {real / 2**20:.0f} MiB, traced {predicted.peak / 2**20:.0f}, quick {predicted.plan.memory / 2**20:.0f}"
    )
    assert predicted.peak == pytest.approx(real, rel=0.15)


@pytest.mark.full
@pytest.mark.skipif(not allocated.AVAILABLE, reason="needs glibc's mallinfo2")
@pytest.mark.parametrize("tile", ["null", 256])
def test_the_memory_for_each_token_of_a_long_example_is_as_predicted(cases, folder, tile):
    cases.train("llama", 1, "train.max_steps=1")

    def peaks(length):
        rows = write_rows(cases.fresh_path(".jsonl"), [make_row(length, 200, 0)])
        words = [f"model.path={folder / 'llama'}", f"dataset.path={rows}", f"dataset.max_seq_len={length}", RECOMPUTE]
        words += ["device=cpu", "train.max_steps=1", "train.self_check=off", f"train.tile_tokens={tile}"]
        (real,) = cases.ranks.run(1, allocated.peak_of_run, [*words, f"output_dir={cases.fresh_path()}"])
        return real, predict(describe_job(compose(words).config, planned_world("cpu", 1, None))).peak

    real, predicted = ((long - short) / 4096 for short, long in zip(peaks(4096), peaks(8192), strict=True))
    print(f"tile {tile}: real {real / 1024:.1f} KiB a token, traced {predicted / 1024:.1f}")
    assert predicted == pytest.approx(real, rel=0.15)
