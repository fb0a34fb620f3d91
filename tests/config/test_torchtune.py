import re
import sys

import pytest
import yaml

from ftkit.cli.from_torchtune import main as from_torchtune
from ftkit.config.compose import compose
from ftkit.config.torchtune.convert import convert
from ftkit.config.yaml_files import read_config_file
from ftkit.errors import UserError
from tests.support.torchtune_configs import RECIPES, changed, write_config

SHIPPED = RECIPES / "configs"


def keys_of(changes):
    return convert(changed(changes), "tune.yaml").keys


def shipped(name, *overrides):
    return compose(overrides, str(SHIPPED / f"{name}.yaml"), world_size=2).config


@pytest.mark.full
def test_the_lora_configs_that_torchtune_ships():
    files = [file for file in SHIPPED.rglob("*.yaml") if re.search("lora|dora", file.name)]
    refused = {}
    for file in files:
        try:
            config, theirs = compose([], str(file), world_size=3).config, read_config_file(str(file))
        except UserError as error:
            refused[file.stem] = str(error).splitlines()[1].split(":")[0].strip()
            continue
        assert (config.lora.rank, config.optimizer.lr) == (theirs["model"]["lora_rank"], theirs["optimizer"]["lr"])
        assert config.train.global_batch_size == 3 * theirs["batch_size"] * theirs["gradient_accumulation_steps"]
        assert (config.model.quantization == "nf4") == bool(re.search("qlora|qdora", file.name))
    assert len(files) == 90  # 87 of LoRA, 3 of DoRA
    assert refused == {"11B_lora_multi_dataset": "datasets"} | {f"{size}B_qat_lora": "quantizer" for size in (1, 3, 8)}


def test_each_kind_of_recipe():
    dpo, kd = shipped("llama3_1/8B_lora_dpo"), shipped("qwen2/1.5_to_0.5B_KD_lora_distributed")
    assert (dpo.recipe, dpo.dpo.beta, dpo.optimizer.lr) == ("lora_dpo_distributed", 0.1, 5e-4)
    assert (dpo.train.max_steps_per_epoch, dpo.dataset.path) == (1000, "torchtune:stack_exchange_paired_dataset")
    assert (kd.recipe, kd.kd.ratio, kd.kd.teacher[-19:]) == ("lora_kd_distributed", 0.5, "Qwen2-1.5B-Instruct")
    qdora = shipped("llama3/8B_qdora_single_device")
    assert (qdora.recipe, qdora.model.quantization, qdora.lora.use_dora) == ("qlora_distributed", "nf4", True)
    assert qdora.model.path.endswith("Meta-Llama-3-8B-Instruct")
    assert shipped("phi3/mini_lora").lora.target_modules == ("qkv_proj", "o_proj", "gate_up_proj", "down_proj")


def test_llama_vision_adapts_the_encoder_and_the_layers_that_see_it():
    pattern = re.compile(shipped("llama3_2_vision/11B_lora").lora.target_modules)
    text, vision = "model.language_model.layers", "model.vision_model"
    adapted = [f"{text}.3.cross_attn.q_proj", f"{text}.38.mlp.up_proj", f"{vision}.global_transformer.layers.0.mlp.fc1"]
    frozen = [f"{text}.3.cross_attn.k_proj", f"{text}.30.mlp.up_proj", f"{text}.4.self_attn.q_proj", "lm_head"]
    assert list(filter(pattern.fullmatch, adapted + frozen)) == adapted


def test_what_torchtune_leaves_unsaid_has_its_defaults_and_not_ours():
    bare = {"lr_scheduler": None, "optimizer.lr": None, "model.lora_rank": None, "model.apply_lora_to_mlp": None}
    expected = {
        "optimizer.lr": 1e-3,
        "optimizer.weight_decay": 0.01,
        "optimizer.max_grad_norm": None,
        "lr_scheduler.name": "constant",
        "lr_scheduler.warmup_steps": 0,
        "lora.rank": 8,
        "lora.target_modules": ["q_proj", "o_proj"],
        "lora.experts": False,
        "dataset.train_on": "all",
        "train.drop_last": True,
    }
    assert expected.items() <= keys_of(bare).items()


def data(builder, **arguments):
    return {"_component_": f"torchtune.datasets.{builder}_dataset", **arguments}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"run_val_every_n_steps": 5}, {"eval.every_steps": 5, "dataset.val_split": "train[80%:]"}),
        ({"run_val_every_n_steps": 5, "dataset_val.source": "a/b"}, {"dataset.val_path": "a/b"}),
        ({"tensor_parallel_dim": 2}, {"parallel.tp": 2, "train.global_batch_size": "${per_device:2,2}"}),
        ({"clip_grad_norm": "inf"}, {"optimizer.max_grad_norm": None}),
        ({"enable_activation_offloading": True}, {"train.activation_checkpointing": "offload"}),
        ({"compile": {"model": True, "loss": False}}, {"train.compile": True}),
        ({"lr": 0.5, "optimizer.lr": "${lr}"}, {"optimizer.lr": 0.5}),
        ({"dataset.masking_strategy": "train_on_last"}, {"dataset.train_on": "last"}),
        ({"dataset.train_on_input": False}, {"dataset.train_on": "assistant"}),
        ({"loss": {"_component_": "torchtune.rlhf.loss.RSOLoss", "gamma": 2}}, {"dpo.loss": "hinge", "dpo.beta": 2}),
        (
            {"metric_logger._component_": "torchtune.training.metric_logging.WandBLogger"},
            {"wandb.project": "torchtune"},
        ),
        (
            {"dataset": data("instruct", source="csv", data_files="a.csv", column_map={"input": "q", "output": "a"})},
            {"dataset.path": "a.csv", "dataset.columns": {"prompt": "q", "completion": "a"}},
        ),
        (
            {"dataset": data("chat", source="a/b", conversation_column="c", conversation_style="openai", name="x")},
            {"dataset.name": "x", "dataset.columns": {"messages": "c"}, "dataset.train_on": "assistant"},
        ),
        (
            {"dataset": data("slimorca", new_system_prompt="Hi")},
            {"dataset.path": "torchtune:slimorca_dataset", "dataset.builder_kwargs": {"new_system_prompt": "Hi"}},
        ),
    ],
)
def test_meanings(changes, expected):
    assert expected.items() <= keys_of(changes).items()


def test_what_the_config_says_of_its_data_set_goes_with_it(tmp_path):
    file = write_config(tmp_path, {"run_val_every_n_steps": 5})
    composed = compose(["dataset.path=mine.jsonl"], file)
    own = composed.config.dataset
    assert (own.split, own.val_split, own.transform, own.train_on) == (None, None, None, "assistant")
    assert any("dataset.split, dataset.train_on" in note for note in composed.notes)
    assert compose(["dataset.path=mine.jsonl", "dataset.train_on=all"], file).config.dataset.train_on == "all"
    same = compose(["dataset.path=yahma/alpaca-cleaned"], file).config.dataset
    assert (same.split, same.train_on) == ("train[:80%]", "all")


def test_a_list_of_data_sets_is_their_concatenation(tmp_path):
    config = compose([], write_config(tmp_path, {"dataset": [data("alpaca"), data("samsum")]})).config
    mix = [(each.path, each.weight, each.train_on) for each in config.dataset.mix]
    assert mix == [("tatsu-lab/alpaca", None, "all"), ("torchtune:samsum_dataset", None, None)]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((f"{part}._component_", "this.s") for part in ("model", "tokenizer", "dataset", "optimizer", "loss")),
        *((f"{part}._component_", "this.s") for part in ("checkpointer", "lr_scheduler", "metric_logger")),
        ("model._component_", "torchtune.models.llama3.llama3_8b"),
        ("model._component_", "torchtune.models.mistral.lora_mistral_reward_7b"),
        ("model.encoder_trainable", "full"),
        ("model.lora_attn_modules", ["wq"]),
        ("model.new_option", 3),
        ("new_option", True),
        ("dataset.packed", True),
        ("dataset.filter_fn", {"_component_": "this.s"}),
        ("tokenizer.prompt_template", "torchtune.data.SummarizeTemplate"),
        ("tokenizer.truncation_type", "left"),
        ("checkpointer.checkpoint_files", ["hf_model_0001_0.pt"]),
        ("checkpointer.adapter_checkpoint", "adapter_0.pt"),
        ("optimizer.amsgrad", True),
        ("lr_scheduler.num_cycles", 2),
        ("loss.label_smoothing", 0.1),
        ("resume_from_checkpoint", True),
        ("dtype", "fp16"),
        ("batch_size", "two"),
        ("batch_size", 0),
        ("output_dir", "${nothing}"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(key, value):
    with pytest.raises(UserError, match=rf"\n  {key}[: ]"):
        keys_of({key: value})
    assert "this" not in sys.modules


def test_keys_without_effect_are_reported_and_overrides_are_ours(tmp_path):
    composed = compose(["lora.rank=2"], file := write_config(tmp_path), world_size=8)
    assert (composed.config.lora.rank, composed.config.train.global_batch_size) == (2, 16)
    assert all(key in composed.notes[-1] for key in ("custom_sharded_layers", "optimizer.fused", "dataset_val"))
    with pytest.raises(UserError, match=r"Use train\.global_batch_size"):
        compose(["batch_size=4"], file)


def test_the_printed_config_is_the_same_config(tmp_path, capsys):
    changes = {"dataset": data("instruct", source="a/b", new_system_prompt=r"Pay \${sum}")}
    file, out = write_config(tmp_path, changes), tmp_path / "ours.yaml"
    from_torchtune([file, str(out), "seed=3"])
    for ranks in (1, 4):
        ours = compose([], str(out), world_size=ranks)
        assert ours.config == compose(["seed=3"], file, world_size=ranks).config and not ours.notes
    assert ours.config.dataset.system_prompt == "Pay ${sum}"
    from_torchtune([file, "--world-size", "4"])
    assert yaml.safe_load(capsys.readouterr().out)["train"]["global_batch_size"] == 8
    with pytest.raises(UserError, match="Name a new file"):
        from_torchtune([file, str(out)])
    with pytest.raises(UserError, match="not a torchtune config"):
        from_torchtune([str(out)])
