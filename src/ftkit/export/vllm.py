"""An adapter in the layout that vLLM's LoRA loader reads, and the command that serves it.

This follows the source of vLLM 0.36: `vllm/lora`, and the file of each model in `vllm/model_executor/models`.
"""

import json
import math
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ftkit.checkpoint.merged.adaptation import read_adaptation
from ftkit.checkpoint.new_folder import new_folder, refuse_taken
from ftkit.config.schema import ModelConfig
from ftkit.data.tokenizer import load_tokenizer
from ftkit.errors import UserError
from ftkit.evaluate.settings import Settings
from ftkit.export.check.checker import Checker, generates
from ftkit.export.check.comparison import Precision
from ftkit.export.check.servers import vllm_engine
from ftkit.export.low_rank import Factors, rank_of, read_factors, write_factors
from ftkit.export.model_card import Usage, hub_id, write_card
from ftkit.export.model_files import copy_licence, default_template, write_tokenizer_and_rest
from ftkit.models.description import ModelDescription
from ftkit.runtime import log
from ftkit.runtime.device import GIB
from ftkit.runtime.hub import model_commit, model_folder

_MERGE = "`ftkit merge`, whose model vLLM serves"
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that --max-lora-rank takes
_USUAL_GPU = 80 * GIB  # assumed where this machine has none
_TOWERS = "vLLM takes LoRA on a vision encoder or a projector for some models only, as an experiment."
# With the router's score s, Llama 4 computes (W + BA)(s x), and vLLM W(s x) + BA x. For `down_proj` it has s BA h in
# the place of BA h. The score differs for each token, so no factors make up for it.
_ROUTER_SCORE = (
    "vLLM 0.36 gives other answers than the trained model: it applies the router's score to the LoRA of Llama 4's "
    f"experts in another place than to their weights. Use {_MERGE}, or train with lora.experts=false."
)


@dataclass(frozen=True)
class ExpertLayout:
    """How vLLM reads the factors of one model's routed experts."""

    # Of each expert's own layers: those that `gate_up_proj` holds, and then that of `down_proj`. None is one pair of
    # tensors for all experts, as PEFT stores it for weights of [experts, outputs, inputs].
    names: tuple[str, ...] | None = ("gate_proj", "up_proj", "down_proj")
    block: str | None = None  # the name of the experts' parent, where it is not transformers'


_BY_EXPERT = (
    *("llama4", "llama4_text", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "granitemoe"),
    *("granitemoehybrid", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "ernie4_5_moe"),
)
# By the `model_type` in the base model's config.json, which decides on vLLM's class.
EXPERT_LAYOUTS = {
    **dict.fromkeys(_BY_EXPERT, ExpertLayout()),
    **dict.fromkeys(("gpt_oss", "gemma4", "gemma4_text", "qwen3_vl_moe", "qwen3_5_moe"), ExpertLayout(None)),
    "mixtral": ExpertLayout(("w1", "w3", "w2"), "block_sparse_moe"),
    "lfm2_moe": ExpertLayout(("w1", "w3", "w2")),
    "nemotron_h": ExpertLayout(("up_proj", "down_proj")),
}


def export_vllm(settings: Settings, out: Path, check: bool = True) -> list[str]:
    """Write the adapter for vLLM as the new folder `out`, and return the command that serves it."""
    refuse_taken(out)
    settings = settings.with_trained_prompt()
    model = settings.config.model
    adaptation = read_adaptation(settings.folder, model)
    description, base = adaptation.adapted, model_folder(model)
    if not generates(description):
        raise UserError("This model generates nothing, and --format vllm is for models that do. Use `ftkit merge`.")
    factors = read_factors(adaptation, model, "vLLM", _MERGE)
    if model.quantization:
        raise UserError(
            "vLLM would give other answers than the trained model: it adds the adapter to the unrounded weights, and "
            f"training rounded them to {model.quantization}. Use {_MERGE}, or accept the unrounded weights with "
            "model.quantization=null."
        )
    if (rank := rank_of(factors)) > _RANKS[-1]:
        raise UserError(f"vLLM takes ranks up to {_RANKS[-1]}, and the adapter has {rank}. Use {_MERGE}.")
    model_type = json.loads((base / "config.json").read_bytes())["model_type"]
    stored, checker = _vllm_layout(factors, description, model_type), Checker(settings, adaptation, check)
    limits = [_TOWERS] if _adapts_towers(factors, description) else []
    if description.family.dense_moe_block and any(each.kind == "experts" for each in factors.values()):
        # The check cannot be left to find it: no Llama 4 fits the one device on which answers are compared.
        if check and shutil.which("vllm"):
            raise UserError(f"{_ROUTER_SCORE} For a later vLLM that has mended this, --no-check writes the files.")
        limits.append(_ROUTER_SCORE)
    name, flags = re.sub(r"[^\w.-]+", "-", out.name), _flags(factors, description, model)

    def command(base_model: str, adapter: Path, files: Path) -> list[str]:
        return ["vllm", "serve", base_model, *flags, *_adapter_flags(name, adapter, files)]

    with new_folder(out) as folder:
        write_factors(folder, stored, rank, hub_id(model.path) or str(base.absolute()))
        _write_request_defaults(folder, base, settings)
        public = shlex.join(command(hub_id(model.path) or "BASE_MODEL", Path("THIS_FOLDER"), folder))
        write_card(folder, settings, Usage("LoRA adapter for vLLM", "adapter", "sh", public, limits))
    words = command(str(base.absolute()) if Path(model.path).expanduser().is_dir() else model.path, out, out)
    checker.run(out, [vllm_engine(words, name)], Precision())
    for limit in limits:
        log.warn(limit)
    log.info(f"The adapter for vLLM is in {out}. Requests name it as the model {name}. Serve it with:")
    return [shlex.join(words)]


def _vllm_layout(factors: Mapping[str, Factors], description: ModelDescription, model_type: str) -> dict[str, Factors]:
    """Return the factors under the paths, and in the shapes and row order, that vLLM expects."""
    stored, config = {}, description.text_config
    for path, each in factors.items():
        leaf = path.rpartition(".")[2]
        if each.kind == "experts":
            continue
        if description.family.complex_rope and leaf in ("q_proj", "k_proj") and path in description.candidates.language:
            # Llama 4 rotates neighbouring channels, and vLLM each head's halves. It reorders only the base's rows.
            each = replace(each, b=each.b.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2))
        stored[path] = each
    for bank in dict.fromkeys(path.rpartition(".")[0] for path, each in factors.items() if each.kind == "experts"):
        if model_type not in EXPERT_LAYOUTS:
            raise UserError(f"ftkit knows of no layout in which vLLM reads the experts of {model_type}. Use {_MERGE}.")
        first, second = (factors.get(f"{bank}.{name}") for name in description.candidates.expert_matrices)
        stored |= _expert_factors(bank, first, second, EXPERT_LAYOUTS[model_type])
    return stored


def _expert_factors(
    bank: str, gate_up: Factors | None, down: Factors | None, layout: ExpertLayout
) -> Iterator[tuple[str, Factors]]:
    """Yield the factors of one layer's experts. vLLM needs both matrices, so one without an adapter gets zeros."""
    parts = 2 if layout.names is None else len(layout.names) - 1  # that `gate_up` holds
    if gate_up is None:
        assert down is not None
        gate_up = Factors(torch.zeros_like(down.b.mT), torch.zeros_like(down.a.mT).repeat(1, parts, 1))
    if down is None:
        down = Factors(torch.zeros_like(gate_up.b.chunk(parts, 1)[0].mT), torch.zeros_like(gate_up.a.mT))
    if layout.block:
        bank = f"{bank.rsplit('.', 2)[0]}.{layout.block}.experts"
    if layout.names is None:
        for path, each in ((f"{bank}.base_layer", gate_up), (bank, down)):
            yield path, Factors(each.a.flatten(0, 1), each.b.permute(1, 2, 0).flatten(1))
        return
    matrices = [*(Factors(gate_up.a, rows) for rows in gate_up.b.chunk(parts, 1)), down]
    for expert in range(len(down.a)):
        for name, each in zip(layout.names, matrices, strict=True):
            yield f"{bank}.{expert}.{name}", Factors(each.a[expert], each.b[expert])


def _write_request_defaults(folder: Path, base: Path, settings: Settings) -> None:
    """Write the chat template with its defaults, the stop tokens and the licence. vLLM would take the base's."""
    tokenizer = load_tokenizer(settings.config)
    copy_licence(base, folder)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        write_tokenizer_and_rest(files := Path(scratch), base, settings, tokenizer)
        if (files / "generation_config.json").is_file():
            (files / "generation_config.json").rename(folder / "generation_config.json")
    if template := default_template(tokenizer):
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")


def _flags(factors: Mapping[str, Factors], description: ModelDescription, model: ModelConfig) -> list[str]:
    """Return the options of `vllm serve` that do not name the adapter's folder."""
    commit, rank = model_commit(model), next(each for each in _RANKS if each >= rank_of(factors))
    flags = [*(["--revision", commit] if commit else []), "--enable-lora", "--max-lora-rank", str(rank)]
    if any(each.kind in ("embedding", "head") for each in factors.values()):
        flags.append("--enable-lora-embedding-modules")
    if _adapts_towers(factors, description):
        flags.append("--enable-tower-connector-lora")
    weights = sum(file.stat().st_size for file in model_folder(model, weights=True).glob("*.safetensors"))
    memory = torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else _USUAL_GPU
    if (gpus := weights / (0.8 * memory)) > 1:
        flags += ["--tensor-parallel-size", str(2 ** math.ceil(math.log2(gpus)))]
    return [*flags, "--max-model-len", "auto"]  # or it refuses to start where the model's whole context does not fit


def _adapter_flags(name: str, adapter: Path, files: Path) -> list[str]:
    """Return the options that name the folder `adapter`, whose files are for now in `files`."""
    # With a comma in it, vLLM reads the value as JSON.
    module = json.dumps({"name": name, "path": str(adapter)}) if "," in str(adapter) else f"{name}={adapter}"
    flags = ["--lora-modules", module]
    if (files / "chat_template.jinja").is_file():
        flags += ["--chat-template", str(adapter / "chat_template.jinja")]
    if (files / "generation_config.json").is_file():
        flags += ["--generation-config", str(adapter)]
    return flags


def _adapts_towers(factors: Mapping[str, Factors], description: ModelDescription) -> bool:
    return any(f"{path}.".startswith(f"{tower}.") for path in factors for tower in description.candidates.towers)
