"""What vLLM 0.36 makes of an adapter's folder, as updates of transformers' weights. It imports no ftkit.

It restates `from_local_checkpoint` in vllm/lora/lora_model.py, `pack_moe` in lora_weights.py,
`_stack_moe_lora_weights` in model_manager.py, and the names and row order in each model's own file.
"""

import json
import math
import re

import torch
from safetensors.torch import load_file

USUAL, NUMBERED = ("gate_proj", "down_proj", "up_proj"), ("w1", "w2", "w3")
# By vLLM's class: the experts' parent, and their `ckpt_names`, or None where `is_3d_moe_weight` is set.
EXPERTS = {
    "Llama4ForConditionalGeneration": ("feed_forward.", USUAL),
    "Llama4ForCausalLM": ("feed_forward.", USUAL),
    "MixtralForCausalLM": ("block_sparse_moe.", NUMBERED),
    "Lfm2MoeForCausalLM": ("feed_forward.", NUMBERED),
    "GraniteMoeForCausalLM": ("block_sparse_moe.", USUAL),
    "GraniteMoeHybridForCausalLM": ("block_sparse_moe.", USUAL),
    "NemotronHForCausalLM": ("mixer.", ("up_proj", "down_proj")),
    "GptOssForCausalLM": ("mlp.", None),
    "Gemma4ForConditionalGeneration": ("", None),
    "Gemma4ForCausalLM": ("", None),
    "Qwen3_5MoeForCausalLM": ("mlp.", USUAL),
    "Qwen3_5MoeForConditionalGeneration": ("mlp.", None),
    "Qwen3VLMoeForConditionalGeneration": ("mlp.", None),
    **{
        f"{name}ForCausalLM": ("mlp.", USUAL)
        for name in ("Qwen2Moe", "Qwen3Moe", "Qwen3Next", "DeepseekV3", "Glm4Moe", "Glm4MoeLite", "Ernie4_5_Moe")
    },
}
RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


def read(folder, max_lora_rank):
    """Return each module's A and its scaled B, or fail where the loader would."""
    config = json.loads((folder / "adapter_config.json").read_text())
    assert max_lora_rank in RANKS and config["r"] <= max_lora_rank and config["target_modules"]
    assert not (config.get("use_dora") or config.get("modules_to_save")) and config["bias"] == "none"
    scale = config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"])
    modules = {}
    for key, tensor in load_file(folder / "adapter_model.safetensors").items():
        module, factor = key.removeprefix("base_model.model.").removesuffix(".weight").rsplit(".", 1)
        assert factor in ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B") and tensor.ndim == 2, key
        modules.setdefault(module, {})[factor[-1]] = tensor
    return {module: (pair["A"], scale * pair["B"]) for module, pair in modules.items()}


@torch.no_grad()
def add_to(model, folder, max_lora_rank):
    """Add to a transformers model what vLLM would add to its own. Every tensor of the folder must be used."""
    loras, architecture = read(folder, max_lora_rank), type(model).__name__
    for path, module in model.named_modules():
        if path.endswith(".experts"):
            _add_to_experts(module, path, loras, architecture)
        elif path in loras:
            a, b = loras.pop(path)
            update = (b @ a).T if isinstance(module, torch.nn.Embedding) else b @ a
            if architecture.startswith("Llama4") and path.endswith(("q_proj", "k_proj")):
                update = update[_rotary_order(len(update), model.config.get_text_config().head_dim).argsort()]
            assert update.shape == module.weight.shape, path
            module.weight += update
    assert not loras, f"vLLM would ignore or refuse {list(loras)[:3]}"
    return model


def _rotary_order(rows, head_size):
    """For each row of vLLM's q or k weight, the row of the checkpoint that it is: a head's even ones, then its odd."""
    in_head = [*range(0, head_size, 2), *range(1, head_size, 2)]
    return torch.tensor([first + row for first in range(0, rows, head_size) for row in in_head])


def _add_to_experts(bank, path, loras, architecture):
    parent, names = EXPERTS[architecture]
    path, count = re.sub(r"(?<=\d\.)(\w+\.)?experts$", f"{parent}experts", path), len(bank.down_proj)
    if not any(module.startswith(path) for module in loras):
        return
    if names is None:
        stacks = [loras.pop(f"{path}.base_layer"), loras.pop(path)]
        w13, w2 = (b.reshape(len(b), -1, count).permute(2, 0, 1) @ a.reshape(count, -1, a.shape[-1]) for a, b in stacks)
    else:
        w1, w2, *w3 = (
            torch.stack([b @ a for a, b in (loras.pop(f"{path}.{expert}.{name}") for expert in range(count))])
            for name in names
        )
        w13 = torch.cat([w1, *w3], 1)
    # vLLM holds [experts, outputs, inputs].
    is_transposed = architecture.startswith(("Llama4", "GptOss"))
    for weight, update in (
        (bank.up_proj if names and len(names) == 2 else bank.gate_up_proj, w13),
        (bank.down_proj, w2),
    ):
        update = update.mT if is_transposed else update
        assert update.shape == weight.shape, path
        weight += update
