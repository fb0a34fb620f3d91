"""Base weights are read in slices, under the model's names, whatever their form on disk."""

import json
import shutil

import pytest
import transformers
from safetensors.torch import load_file, save_file

from ftkit.checkpoint.stored_weights import StoredWeights
from ftkit.config.schema import ModelConfig
from ftkit.errors import UserError
from ftkit.models.description import describe_model
from ftkit.runtime.safetensors_files import StoredTensor
from tests.support.building import trainer_for
from tests.support.zoo import tiny_model


def open_weights(folder):
    return StoredWeights(folder, describe_model(ModelConfig(path=str(folder))))


def assert_slices_equal(weights, expected):
    for name, tensor in expected.items():
        box = tuple(slice(size // 3, size) for size in tensor.shape)
        assert weights.read(name, box).float().equal(tensor[box].float()), name


@pytest.mark.parametrize("family", ["llama4", "mixtral", "qwen3_moe", "granitemoe", "gpt_neox"])
def test_a_checkpoint_in_several_files(family, tmp_path):
    (model := tiny_model(family)).save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_slices_equal(open_weights(tmp_path), dict(model.named_parameters()))


def elements_read(overrides):
    sizes = []
    with pytest.MonkeyPatch.context() as patch:
        read = StoredTensor.read
        patch.setattr(StoredTensor, "read", lambda *args: (part := read(*args), sizes.append(part.numel()))[0])
        with trainer_for(overrides):
            return sum(sizes)


@pytest.mark.parametrize("tp", [1, 2])
def test_each_rank_reads_only_its_share(cases, tp):
    """The embeddings and the head are not sharded by FSDP, only cut by TP."""
    model = tiny_model("mixtral")
    whole, blocks = (sum(each.numel() for each in part.parameters()) for part in (model, model.model.layers))
    words = cases.overrides("mixtral", f"parallel.tp={tp}", "parallel.keep_gathered=false")
    assert cases.ranks.run(4, elements_read, words) == pytest.approx([blocks / 4 + (whole - blocks) / tp] * 4, rel=0.03)


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def drop_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {name: each for name, each in tensors.items() if "1.self_attn.k_proj" not in name}, folder / "model.safetensors"
    )


DAMAGE = {
    "no model.layers.1.self_attn.k_proj.weight": drop_a_tensor,
    "do not fit its config.json": lambda folder: edit_config(folder, vocab_size=120),
    "is quantised with gptq": lambda folder: edit_config(folder, quantization_config={"quant_method": "gptq"}),
    "runs no code from a model's repository": lambda folder: edit_config(folder, model_type="their_own"),
    "not a causal language model": lambda folder: transformers.BertConfig().save_pretrained(folder),
    "reads no pickled weights": lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
    "Cannot read the weights": lambda folder: (folder / "model.safetensors").write_bytes(b"version https://git-lfs"),
    "Cannot read .*config.json": lambda folder: (folder / "config.json").write_text("{"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_model_is_refused(cases, message):
    DAMAGE[message](folder := shutil.copytree(cases.model("llama"), cases.fresh_path()))
    with pytest.raises(UserError, match=message):
        cases.train("llama", 1, f"model.path={folder}")
