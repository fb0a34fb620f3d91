"""Checkpoints in FP8, bitsandbytes' four bits and MXFP4 train as they are stored, and equal the dequantised model."""

import functools
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from ftkit.adapters.quantisation import formats, matrix
from ftkit.adapters.quantisation.layers import held_formats
from ftkit.adapters.targets import Targets
from ftkit.checkpoint.stored_weights import StoredWeights
from ftkit.cli import eval as eval_command
from ftkit.cli import merge, plan
from ftkit.config.schema import ModelConfig
from ftkit.errors import UserError
from ftkit.models.description import describe_model
from ftkit.plan import planner
from ftkit.runtime.shards import local
from ftkit.train.selfcheck import dequantising
from tests.support import oracle, quantised, variants
from tests.support.building import trainer_for
from tests.support.cases import RESIDENT, SHARDED, Result, assert_same, run_ftkit
from tests.support.compiled import train_compiled
from tests.support.shipping import assert_merged, everyday, logits
from tests.support.zoo import tiny_model

pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TP, EP = "parallel.tp=2", "parallel.ep=2"
WRITERS = {
    "fp8": quantised.fp8,
    "fp8_ragged": functools.partial(quantised.fp8, block=(20, 12), spared=("k_proj", "in_proj_a", "in_proj_b")),
    "fp8_large_blocks": functools.partial(quantised.fp8, block=(128, 128)),
    "fp8_per_tensor": functools.partial(quantised.fp8, block=None),
    "mxfp8": functools.partial(quantised.fp8, block=(1, 32), powers_of_two=True),
    "mxfp4": quantised.mxfp4,
    "nf4": functools.partial(quantised.bitsandbytes, dtype=torch.bfloat16),
    "fp4": functools.partial(quantised.bitsandbytes, kind="fp4", double=False, bnb_4bit_quant_storage=torch.bfloat16),
    "nf4_dynamic": functools.partial(
        quantised.bitsandbytes, llm_int8_skip_modules=["lm_head", "v_proj", "model.layers.0.mlp"]
    ),
    "nf4_with_head": functools.partial(quantised.bitsandbytes, dtype=torch.float16, llm_int8_skip_modules=[]),
}


@functools.cache
def checkpoint(cases, family, format):
    return WRITERS[format](cases.model(family), cases.fresh_path())


@functools.cache
def expected(cases, family, format):
    return variants.expected(checkpoint(cases, family, format).dequantised, cases.adapter(family), cases.rows)


def run_in_small_pieces(overrides):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrix, "_VALUES_AT_A_TIME", 450)
        patch.setattr(formats, "_VALUES_AT_A_TIME", 700)
        run_ftkit(overrides)


@pytest.mark.parametrize(
    ("family", "format", "size", "overrides"),
    everyday(
        [
            ("deepseek_v3", "fp8_ragged", 2, [TP]),
            ("llama_tied", "nf4", 2, [SHARDED]),
            ("gpt_oss", "mxfp4", 2, [EP, "train.self_check=error"]),
            ("gpt_oss", "mxfp4", 3, [SHARDED, "parallel.ep=1"]),
            ("gpt_oss", "mxfp4", 4, [SHARDED, TP, EP, "train.activation_checkpointing=true"]),
            ("gpt_oss", "mxfp4", 1, []),
            ("qwen3_moe", "fp8", 4, [SHARDED, TP, EP, "train.self_check=error"]),
            ("mixtral", "fp8_ragged", 3, [SHARDED, "parallel.ep=1"]),
            ("mixtral", "fp8_per_tensor", 2, [TP, "parallel.cpu_offload=true"]),
            ("qwen2", "fp8_large_blocks", 4, [SHARDED, TP]),
            ("qwen3_5_moe", "fp8_ragged", 2, [TP]),
            ("nemotron_h", "fp8", 2, [TP, "train.activation_checkpointing=selective"]),
            ("gemma4_moe", "fp8", 2, [EP]),
            ("phi3", "mxfp8", 2, [TP]),
            ("qwen2", "fp4", 4, [SHARDED, TP, "train.self_check=error"]),
            ("qwen3", "nf4", 2, [TP, "recipe=qlora_distributed"]),
            ("llama", "nf4_dynamic", 2, [TP, "recipe=qlora_distributed"]),
            ("mixtral", "nf4_with_head", 2, [EP]),
            ("llama4", "nf4", 4, [SHARDED, TP, EP]),
            ("gemma3_vision", "nf4", 2, [RESIDENT]),
            ("gpt2", "nf4", 2, [SHARDED]),
        ],
        *range(3),
    ),
    ids=str,
)
def test_training_follows_the_dequantised_model(cases, family, format, size, overrides):
    result = Result(cases.fresh_path())
    keys = (f"model.path={checkpoint(cases, family, format).quantised}", f"output_dir={result.folder}", *overrides)
    cases.ranks.run(size, run_in_small_pieces, cases.overrides(family, *keys))
    assert_same(result.outcome, expected(cases, family, format))


@pytest.mark.full
@pytest.mark.parametrize(("family", "format"), [("qwen3_moe", "fp8"), ("gpt_oss", "mxfp4")])
def test_it_compiles_and_trains_in_bfloat16(cases, family, format):
    keys = (f"model.path={checkpoint(cases, family, format).quantised}", "model.dtype=bfloat16")
    result, breaks = train_compiled(cases, family, 1, *keys)
    assert not breaks and result.column("loss") == pytest.approx(expected(cases, family, format).losses, rel=2e-2)


@pytest.mark.full
@pytest.mark.parametrize(("family", "format"), [("qwen3_moe", "fp8"), ("gpt_oss", "mxfp4")])
def test_qlora_rounds_the_other_formats_again(cases, family, format):
    stored = checkpoint(cases, family, format)
    result = cases.train(family, 2, f"model.path={stored.quantised}", "recipe=qlora_distributed", TP)
    twice = variants.write_dequantised(stored.dequantised, cases.fresh_path())
    assert_same(result.outcome, variants.expected(twice, cases.adapter(family), cases.rows))


@pytest.mark.full
def test_a_quantised_layer_can_be_trained_whole_beside_dora(cases):
    stored = checkpoint(cases, "llama", "fp8")
    adapter = variants.write_adapter(stored.dequantised, cases.fresh_path(), use_dora=True, modules_to_save=["k_proj"])
    keys = (f"model.path={stored.quantised}", TP, "optimizer.name=sgd")
    result = cases.train("llama", 2, *keys, f"lora.init_from={adapter}")
    assert_same(result.outcome, variants.expected(stored.dequantised, adapter, cases.rows, optimizer="sgd"))
    new = cases.train("llama", 2, *keys, "lora.init_from=null", "lora.use_dora=true", "lora.modules_to_save=[k_proj]")
    first = oracle.mean_loss(oracle.load_base(stored.dequantised), cases.rows[:5])
    assert new.column("loss")[0] == pytest.approx(first, rel=1e-5)


def test_the_fp8_oracle_is_what_transformers_loads(cases):
    stored = checkpoint(cases, "qwen3_moe", "fp8")
    theirs, ours = (oracle.load_base(folder).state_dict() for folder in stored)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


SLICED = [("deepseek_v3", "fp8_ragged"), ("gpt_oss", "mxfp4"), ("llama4", "nf4"), ("qwen2", "fp4"), ("gpt2", "nf4")]


@pytest.mark.parametrize(("family", "format"), everyday([*SLICED, ("llama", "nf4_dynamic")], 0, 1, 2))
def test_any_slice_is_read_exactly_and_the_config_foretells_what_is_quantised(cases, family, format):
    stored = checkpoint(cases, family, format)
    foretold = describe_model(ModelConfig(str(stored.quantised)))
    weights = StoredWeights(stored.quantised, foretold)
    for name, tensor in oracle.load_base(stored.dequantised).state_dict().items():
        box = tuple(slice(size // 3, size - size // 5) for size in tensor.shape)
        assert name not in weights or weights.read(name, box).float().equal(tensor[box]), name
    held = [held_formats(each.candidates, Targets(())).keys() for each in (foretold, weights.description)]
    assert held[0] == held[1] and held[0]


def frozen_bytes(overrides):
    with trainer_for(overrides) as (trainer, _):
        return sum(local(each).nbytes for each in trainer.network.parameters() if not each.requires_grad)


@pytest.mark.parametrize(
    ("family", "format", "most"),
    everyday([("mixtral", "fp8_large_blocks", 1.01), ("gpt_oss", "mxfp4", 1.001), ("llama", "nf4", 1.09)], 0),
)
def test_it_takes_the_memory_of_its_files_and_plan_says_so(cases, capsys, family, format, most):
    wide = tiny_model(family, hidden_size=256, intermediate_size=512).bfloat16()
    wide.save_pretrained(base := cases.fresh_path())
    folder = WRITERS[format](base, cases.fresh_path()).quantised
    keys = [f"model.path={folder}", "lora.init_from=null", "model.dtype=bfloat16"]
    (held,) = cases.ranks.run(1, frozen_bytes, cases.overrides(family, *keys))
    assert 0.99 <= held / (folder / "model.safetensors").stat().st_size <= most
    shards = cases.ranks.run(2, frozen_bytes, cases.overrides(family, *keys, SHARDED))
    assert max(shards) < 0.6 * held
    capsys.readouterr()
    plan.main([*cases.overrides(family, *keys), "--json"])
    assert json.loads(capsys.readouterr().out)["memory_gib"]["weights"] * 2**30 == pytest.approx(held, rel=0.02)


def run_as_on_an_older_torch(overrides):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planner, "_fsdp_takes_bytes", lambda: False)
        run_ftkit(overrides)


@pytest.mark.full
def test_an_fsdp_that_takes_no_bytes_gets_the_dequantised_weights(cases):
    result = Result(cases.fresh_path())
    keys = (f"model.path={checkpoint(cases, 'gpt_oss', 'mxfp4').quantised}", f"output_dir={result.folder}", SHARDED)
    cases.ranks.run(2, run_as_on_an_older_torch, cases.overrides("gpt_oss", *keys))
    assert_same(result.outcome, expected(cases, "gpt_oss", "mxfp4"))
    assert "needs torch 2.13" in json.dumps(result.plan)


@pytest.mark.parametrize(("family", "format"), everyday([("qwen3_moe", "fp8"), *SLICED], 0))
def test_eval_merge_and_the_model_card_use_the_dequantised_model(cases, capsys, tmp_path, family, format):
    stored = checkpoint(cases, family, format)
    run = cases.train(family, 1, f"model.path={stored.quantised}", "train.max_steps=1").folder
    trained = oracle.load_adapted(stored.dequantised, run / "adapter")
    first = oracle.load_adapted(stored.dequantised, cases.adapter(family))
    for adapter, model in ((run, trained), (cases.adapter(family), first)):
        keys = [f"model.path={stored.quantised}", f"dataset.path={cases.data}", "device=cpu", "model.dtype=float32"]
        capsys.readouterr()
        eval_command.main([str(adapter), *keys, "train.self_check=off", "--json"])
        assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(oracle.mean_loss(model, cases.rows), 1e-5)

    merge.main([str(run), str(tmp_path / "exact"), "model.dtype=float32"])
    assert_merged(tmp_path / "exact", trained)
    capsys.readouterr()
    merge.main([str(run), str(tmp_path / "out")])
    assert "The merged model has 16-bit weights (bfloat16)" in capsys.readouterr().err
    assert "quantization_config" not in json.loads((tmp_path / "out" / "config.json").read_text())
    written, exact = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "exact"))
    assert written.keys() == load_file(stored.dequantised / "model.safetensors").keys()
    assert all(each.equal(exact[key].to(each.dtype)) for key, each in written.items())
    assert torch.bfloat16 in {each.dtype for each in written.values()}

    if family in ("qwen3_moe", "gpt_oss", "qwen2"):  # transformers reads no ragged FP8 blocks without a GPU
        code = re.search(r"```python\n(.*?)```", (run / "adapter" / "README.md").read_text(), re.DOTALL)[1]
        exec(code.replace("THIS_FOLDER", str(run / "adapter")), names := {})
        torch.testing.assert_close(logits(names["model"]), logits(trained), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"quant_method": "awq", "bits": 4}, "awq"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, r"compressed-tensors \(pack-quantized\)"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, r"modelopt \(NVFP4\)"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True, "load_in_4bit": False}, "bitsandbytes 8-bit"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "fp8, with experts in fp4"),
        ({"group_size": 64, "bits": 4}, "MLX"),
    ],
)
def test_other_formats_are_refused_by_name(cases, tmp_path, options, name):
    config = json.loads((cases.model("llama") / "config.json").read_text()) | {"quantization_config": options}
    (tmp_path / "config.json").write_text(json.dumps(config | ({"quantization": options} if name == "MLX" else {})))
    with pytest.raises(UserError, match=f"is quantised with {name}"):
        describe_model(ModelConfig(str(tmp_path)))


SCALES = "model.layers.0.mlp.up_proj.weight_scale_inv"


@pytest.mark.parametrize(
    ("message", "damage"),
    [
        ("without the scales", lambda tensors, config: tensors.pop(SCALES)),
        ("fit no blocks", lambda tensors, config: tensors.update({SCALES: torch.ones(5, 2)})),
        ("has no quantization_config", lambda tensors, config: config.pop("quantization_config")),
    ],
)
def test_codes_are_never_taken_for_values(cases, tmp_path, message, damage):
    folder = shutil.copytree(checkpoint(cases, "llama", "fp8").quantised, tmp_path / "model")
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    damage(tensors, config := json.loads((folder / "config.json").read_text()))
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        StoredWeights(folder, describe_model(ModelConfig(str(folder))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["nf4", "fp4", "fp8", "mxfp8", "mxfp4"])
def test_the_self_check_finds_a_wrong_kernel(monkeypatch, kind, dtype):
    assert dequantising.dequantising_mismatch(kind, torch.device("cpu"), dtype) is None
    monkeypatch.setattr(dequantising, "decode", lambda *inputs: formats.decode(*inputs).roll(1, 1))
    assert "off by" in dequantising.dequantising_mismatch(kind, torch.device("cpu"), dtype)
