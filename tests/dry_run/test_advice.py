"""What `ftkit plan` knows of the presets and the data, and what it proposes. Only the estimate runs here."""

import dataclasses

import pytest

from ftkit.config.compose import compose
from ftkit.config.presets import preset_names
from ftkit.config.schema import ModelConfig
from ftkit.dry_run import model_files
from ftkit.dry_run.job import describe_job, planned_world
from ftkit.dry_run.longest import longest_that_fits
from ftkit.dry_run.predict import predict
from ftkit.dry_run.search import alternatives, candidates
from ftkit.errors import UserError
from ftkit.models.description import describe_model
from tests.support.cases import make_row, write_rows
from tests.support.zoo import tiny_config

# Of the released checkpoints, with tied weights counted once, and without multi-token prediction layers.
PARAMETERS = {
    "deepseek_v3": 671_026_404_352,
    "gemma2_9b": 9_241_705_984,
    "gemma3_4b": 4_300_079_472,
    "gemma4_12b": 11_959_730_176,
    "gemma4_26b_a4b": 25_805_933_872,
    "gemma4_31b": 31_273_086_512,
    "gemma4_e2b": 5_104_297_504,
    "gemma4_e4b": 7_941_100_832,
    "glm4_5_air": 106_852_245_504,
    "glm4_7_flash": 29_943_390_976,
    "gpt_oss_20b": 20_914_757_184,
    "granite3_1_1b_a400m": 1_334_628_352,
    "lfm2_1_2b": 1_170_340_608,
    "lfm2_350m": 354_483_968,
    "llama3_1_70b": 70_553_706_496,
    "llama3_1_8b": 8_030_261_248,
    "llama4_scout": 108_641_793_536,
    "mistral_7b": 7_248_023_552,
    "mixtral_8x7b": 46_702_792_704,
    "modernbert_base": 149_655_232,
    "nemotron3_nano_30b_a3b": 31_577_937_344,
    "nemotron_nano_9b_v2": 8_888_227_328,
    "phi3_mini": 3_821_079_552,
    "qwen2_5_7b": 7_615_616_512,
    "qwen2_5_vl_7b": 8_292_166_656,
    "qwen3_30b_a3b": 30_532_122_624,
    "qwen3_5_0_8b": 852_985_920,
    "qwen3_5_122b_a10b": 122_562_817_776,  # from its config alone
    "qwen3_5_27b": 27_356_728_560,
    "qwen3_5_2b": 2_213_241_664,
    "qwen3_5_35b_a3b": 35_107_181_936,
    "qwen3_5_4b": 4_539_265_536,
    "qwen3_5_9b": 9_409_813_744,
    "qwen3_6_27b": 27_356_728_560,
    "qwen3_6_35b_a3b": 35_107_181_936,
    "qwen3_8b": 8_190_735_360,
    "qwen3_vl_2b": 2_127_532_032,
    "qwen3_vl_30b_a3b": 31_070_754_032,
    "qwen3_vl_4b": 4_437_815_808,
    "qwen3_vl_8b": 8_767_123_696,
    "smollm2_135m": 134_515_008,
    "smolvlm_256m": 256_484_928,
}


@pytest.fixture(autouse=True)
def _nothing_cached(monkeypatch):
    monkeypatch.setattr(model_files, "cached_folder", lambda _: None)


def job_of(size, memory, *overrides):
    return describe_job(compose(overrides).config, planned_world("auto", size, memory))


def hub_id(preset):
    return compose([f"model={preset}"]).config.model.path


def test_every_preset_has_its_sizes():
    assert {hub_id(name) for name in preset_names("model")} <= model_files.architectures().keys()


@pytest.mark.full
@pytest.mark.parametrize("preset", preset_names("model"))
def test_the_sizes_give_the_released_parameter_count(preset):
    with model_files.without_download(ModelConfig(hub_id(preset))) as (model, _):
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


def test_auto_tiles_and_offloads_a_long_context_only_where_the_host_has_the_memory():
    job = job_of(1, 24, "model=llama3_1_8b", "model.quantization=nf4", "dataset.max_seq_len=131072")
    plan, _ = job.plans()
    assert (plan.recomputation, plan.tile_tokens) == ("offload", 8192) and plan.memory < 0.9 * job.world.memory
    assert "32.0 GiB of host memory" in str(plan.choices)
    small_host = dataclasses.replace(job, world=dataclasses.replace(job.world, host_memory=16 * 2**30))
    assert small_host.plans()[0].recomputation is True
    roomy, _ = job_of(1, 80, "model=llama3_1_8b", "dataset.max_seq_len=16384").plans()
    assert (roomy.recomputation, roomy.tile_tokens) == (True, 0)


def test_the_longest_sequence_fits_and_a_sixth_more_does_not(tmp_path):
    tiny_config("llama", hidden_size=256, intermediate_size=1024).save_pretrained(tmp_path)
    words = (f"model.path={tmp_path}", "train.activation_checkpointing=false", "dataset.max_seq_len=16")
    job, prediction = longest_that_fits(job_of(1, 0.25, *words))
    length = job.lengths.work.longest_sequence
    assert prediction.fits and length > 4096
    assert not predict(job_of(1, 0.25, *words, f"dataset.max_seq_len={int(1.15 * length)}")).fits


def test_a_mistake_names_the_hub_id_and_no_folder_of_ours():
    with pytest.raises(UserError, match=r"model\.path=answerdotai/ModernBERT-base is a modernbert model"):
        job_of(1, 80, "model=modernbert_base")
