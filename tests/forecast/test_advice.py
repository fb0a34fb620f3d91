"""What `ftkit plan` knows of the presets and the data, and what it proposes. Only the estimate runs here."""

import dataclasses

import pytest

from ftkit.config.compose import compose
from ftkit.config.presets import preset_names, read_preset
from ftkit.config.schema import ModelConfig
from ftkit.errors import UserError
from ftkit.forecast import model_files
from ftkit.forecast.job import describe_job, imagined_world
from ftkit.forecast.search import alternatives, candidates
from ftkit.models.description import describe_model
from tests.support.cases import make_row, write_rows
from tests.support.zoo import tiny_config

# Of the released checkpoints, with tied weights counted once.
PARAMETERS = {
    "gemma2_9b": 9_241_705_984,
    "gemma3_4b": 4_300_079_472,
    "gpt_oss_20b": 20_914_757_184,
    "granite3_1_1b_a400m": 1_334_628_352,
    "llama3_1_70b": 70_553_706_496,
    "llama3_1_8b": 8_030_261_248,
    "llama4_scout": 108_641_793_536,
    "mistral_7b": 7_248_023_552,
    "mixtral_8x7b": 46_702_792_704,
    "modernbert_base": 149_655_232,
    "phi3_mini": 3_821_079_552,
    "qwen2_5_7b": 7_615_616_512,
    "qwen3_30b_a3b": 30_532_122_624,
    "qwen3_8b": 8_190_735_360,
    "smollm2_135m": 134_515_008,
    "smolvlm_256m": 256_484_928,
}


@pytest.fixture(autouse=True)
def _nothing_cached(monkeypatch):
    monkeypatch.setattr(model_files, "cached_folder", lambda _: None)


def job_of(size, memory, *overrides):
    return describe_job(compose(overrides).config, imagined_world("auto", size, memory))


def hub_id(preset):
    return read_preset("model", preset, None)["model"]["path"]


def test_every_preset_has_its_sizes():
    assert {hub_id(name) for name in preset_names("model")} <= model_files.architectures().keys()


@pytest.mark.full
@pytest.mark.parametrize("preset", preset_names("model"))
def test_the_sizes_give_the_released_parameter_count(preset):
    with model_files.at_hand(ModelConfig(hub_id(preset))) as (model, _):
        assert describe_model(model, masked="bert" in preset).sizes.parameters == PARAMETERS[preset]


def test_another_path_drops_the_presets_sizes(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    job = job_of(1, 80, "model=llama3_1_70b", f"model.path={tmp_path}")
    assert job.model.sizes.hidden == 32 and job.model_source == "its config.json"


def test_lengths_are_measured_where_they_can_be(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path / "model")
    rows = write_rows(tmp_path / "rows.jsonl", [make_row(length, 2, length) for length in (10, 20, 60)])

    def lengths(*overrides):
        return job_of(1, 80, f"model.path={tmp_path / 'model'}", *overrides).lengths

    measured = lengths(f"dataset.path={rows}", "dataset.max_seq_len=100")
    assert (measured.work.mean_length, measured.work.longest) == (30, 60) and "rows.jsonl" in measured.source
    assert lengths().work.longest == 256 and "tokenizer" in lengths().source
    remote = lengths("dataset=alpaca_cleaned", "dataset.max_seq_len=100")
    assert remote.work.longest == 100 and "yahma/alpaca-cleaned is not a local file" in remote.source
    with pytest.raises(UserError, match=r"missing\.jsonl does not exist"):
        lengths(f"dataset.path={tmp_path / 'missing.jsonl'}")


def test_pasted_overrides_give_the_plan_that_was_proposed():
    words = ["model=llama3_1_8b", "parallel.tp=4", "parallel.keep_gathered=true", "dataset.max_seq_len=8192"]
    job = job_of(4, 16, *words)
    best = candidates(job)[0]
    pasted = [f"{key}={str(value).lower()}" for key, value in best.keys.items()]
    plan, _ = dataclasses.replace(job, config=compose([*words, *pasted]).config).plans()
    assert (plan.layout, plan.packing, plan.memory) == (best.plan.layout, best.plan.packing, best.plan.memory)
    assert plan.recomputation and plan.memory < job.world.memory


def test_weights_that_are_too_large_lead_to_offloading_four_bits_or_more_ranks():
    job = job_of(1, 14, "model=llama3_1_8b", "dataset.max_seq_len=2048")
    assert job.plans()[0].memory > job.world.memory
    assert candidates(job)[0].keys["parallel.cpu_offload"] is True
    four_bits, more = alternatives(job)
    assert four_bits.keys["model.quantization"] == "nf4" and four_bits.world_size == 1
    assert more.world_size in (2, 4) and more.memory < job.world.memory


def test_a_mistake_names_the_hub_id_and_no_folder_of_ours():
    with pytest.raises(UserError, match=r"model\.path=answerdotai/ModernBERT-base is a modernbert model"):
        job_of(1, 80, "model=modernbert_base")
