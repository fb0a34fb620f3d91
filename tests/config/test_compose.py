import json

import pytest

from ftkit.config.compose import compose, to_yaml
from ftkit.config.overrides import GROUPS
from ftkit.config.presets import BUNDLED, preset_names
from ftkit.config.reference import markdown_table
from ftkit.config.schema import Config
from ftkit.errors import UserError


def test_the_default_presets_are_the_defaults():
    assert compose(["recipe=lora_distributed", "model=smollm2_135m", "dataset=sample"]).config == Config()


@pytest.mark.parametrize("preset", [f"{group}={name}" for group in GROUPS for name in preset_names(group)])
def test_every_preset_composes(preset):
    assert preset in compose([preset]).origins.values()


def test_later_layers_win_and_are_named(tmp_path):
    (file := tmp_path / "mine.yaml").write_text(
        "model: llama4_scout\nlora: {rank: 8, alpha: 4}\noptimizer:\n  eps: 1e-6\n"
    )
    composed = compose(["lora.alpha=2", "output_dir=runs/r${lora.rank}"], str(file))
    config, origins = composed.config, composed.origins
    assert (config.optimizer.lr, config.lora.rank, config.lora.alpha) == (2e-5, 8, 2.0)
    assert (config.optimizer.eps, config.output_dir) == (1e-6, "runs/r8")
    assert [origins[key] for key in ("optimizer.lr", "lora.rank", "lora.alpha")] == [
        "model=llama4_scout",
        f"--config {file}",
        "command line",
    ]


def test_a_path_drops_the_data_that_a_model_brought_but_not_the_data_that_the_user_chose():
    brought = compose(["model=llama4_scout"]).config.dataset
    assert (brought.path, brought.split, brought.val_split) == ("yahma/alpaca-cleaned", "train[:95%]", "train[95%:]")
    dropped = compose(["model=llama4_scout", "dataset.path=mine.jsonl"]).config.dataset
    assert (dropped.path, dropped.split, dropped.val_split) == ("mine.jsonl", None, None)
    assert compose(["model=llama4_scout", "dataset=sample"]).config.dataset.split is None
    assert compose(["dataset=alpaca_cleaned", "dataset.path=copy"]).config.dataset.split == "train[:95%]"


@pytest.mark.parametrize(
    ("words", "warmup"),
    [
        ([], 100),
        (["dataset=alpaca_cleaned"], 100),
        (["dataset.path=mine.jsonl"], "auto"),
        (["dataset.mix=[{path:mine.jsonl}]"], "auto"),
        (["recipe=lora_dpo_distributed"], "auto"),
        (["dataset=sample", "lr_scheduler.warmup_steps=7"], 7),
    ],
)
def test_a_presets_warm_up_goes_with_the_data_set_that_it_brought(words, warmup):
    config = compose(["model=llama4_scout", *words]).config
    assert config.lr_scheduler.warmup_steps == warmup
    assert (config.dataset.split is None) == (warmup != 100)


@pytest.mark.parametrize(
    "text", ["007", "Be brief, kind (and [bold]true[/]): a=b", "1e5", "true", "naïve 日本語", "it's", "???"]
)
def test_text_needs_no_quoting_and_survives_the_saved_config(text, tmp_path):
    config = compose([f"dataset.system_prompt={text}"]).config
    assert config.dataset.system_prompt == text
    (file := tmp_path / "config.yaml").write_text(to_yaml(config), encoding="utf-8")
    assert compose([], str(file)).config == config


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_file_as_windows_saves_it(encoding, tmp_path):
    (file := tmp_path / "mine.yaml").write_bytes("train:\r\n  self_check: off\r\nseed: 3\r\n".encode(encoding))
    config = compose([], str(file)).config
    assert (config.seed, config.train.self_check) == (3, "off")


def test_an_escaped_interpolation_stays_text(tmp_path):
    config = compose([r"dataset.system_prompt=Pay \${amount}"]).config
    (file := tmp_path / "config.yaml").write_text(to_yaml(config))
    assert compose([], str(file)).config.dataset.system_prompt == config.dataset.system_prompt == "Pay ${amount}"


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("lora.rnak=8", "Did you mean lora.rank?"),
        ("+lora.rnak=8", "Did you mean lora.rank?"),
        ("lr=1e-4", "Did you mean optimizer.lr?"),
        ("model.dtype=bf16", "Did you mean bfloat16?"),
        ("optimizer.name=adam", "Did you mean adamw?"),
        ("model=lama4_scout", "Did you mean llama4_scout?"),
        ("model=org/name", "use model.path=org/name"),
        ("lora.rank=0", "at least 1"),
        ("lora.rank=1.5", "a whole number"),
        ("lora.rank=true", "a whole number"),
        ("optimizer.lr=nan", "a number"),
        ("lora.dropout=1", "below 1"),
        ("lora.rank=8,16", "several values"),
        ("lora=8", "is a section"),
        ("lora.rank", "KEY=VALUE"),
        ("output_dir=${nothing}", "Cannot resolve output_dir"),
        ("lora.init_from=nowhere", "no adapter in nowhere"),
    ],
)
def test_a_mistake_is_refused_with_the_nearest_right_thing(word, message):
    with pytest.raises(UserError) as raised:
        compose([word])
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"), [("lora: {rnak: 8}", "lora.rank"), ("lora: [", "line 1"), ("- 1", "not a list")]
)
def test_a_mistake_in_a_file_or_an_own_preset(text, message, tmp_path):
    (tmp_path / "model").mkdir()
    (file := tmp_path / "model" / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        compose([], str(file))
    file.write_text(f"# @package _global_\n{text}")
    with pytest.raises(UserError):
        compose(["model=mine"], config_dir=str(tmp_path))


def test_an_own_preset_can_build_on_a_bundled_one(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "mine.yaml").write_text("# @package _global_\ndefaults: [qwen3_8b, _self_]\nlora: {rank: 4}")
    config = compose(["model=mine"], config_dir=str(tmp_path)).config
    assert (config.model.path, config.lora.rank) == ("Qwen/Qwen3-8B", 4)


def test_an_adapter_replaces_defaults_but_not_what_the_user_typed(tmp_path):
    peft = {
        "peft_type": "LORA",
        "base_model_name_or_path": "a/b",
        "r": 4,
        "lora_alpha": 6,
        "target_modules": ["q_proj"],
    }
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter" / "adapter_config.json").write_text(json.dumps(peft))
    config = compose([f"lora.init_from={tmp_path}"]).config
    assert (config.model.path, config.lora.rank, config.lora.alpha, config.lora.target_modules) == (
        "a/b",
        4,
        6,
        ("q_proj",),
    )
    assert compose([f"lora.init_from={tmp_path}", "model.path=copy"]).config.model.path == "copy"


def test_the_manual_lists_todays_keys():
    assert markdown_table() in (BUNDLED / "docs" / "configuration.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("word", ["dpo.beta=0.3", "mlm.mask_probability=0.3", "kd.teacher=big"])
def test_a_key_of_another_recipe_is_refused(word):
    with pytest.raises(UserError, match=f"{word}.*Add recipe=lora_{word.partition('.')[0]}_distributed"):
        compose([word])


def test_a_mapping_takes_quoted_names():
    switches = compose([r"""dataset.chat_template_kwargs={"a": 8, 'b\.[01]': 4}"""]).config.dataset.chat_template_kwargs
    assert switches == {"a": 8, r"b\.[01]": 4}
    with pytest.raises(UserError, match="Write a mapping"):
        compose(["dataset.chat_template_kwargs={'a"])


def test_a_typed_preset_that_the_file_overrules_is_reported(tmp_path):
    (file := tmp_path / "config.yaml").write_text(to_yaml(compose().config))
    (note,) = compose(["recipe=qlora_distributed", "model=smollm2_135m"], str(file)).notes
    assert "recipe=qlora_distributed in: model.quantization." in note
    assert not compose(["recipe=qlora_distributed", "model.quantization=nf4"], str(file)).notes


def test_an_empty_name_for_the_file_is_no_run_with_the_defaults():
    with pytest.raises(UserError, match="--config is empty"):
        compose([], "")
