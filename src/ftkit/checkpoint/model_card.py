"""The README of an adapter folder. It gets published, so it holds no path and none of the user's text."""

import re
from typing import Any

import yaml

from ftkit.adapters.peft_format import adapts_tied_weight, generates
from ftkit.adapters.quantisation.formats import BITSANDBYTES_KINDS
from ftkit.checkpoint.adapter_record import AdapterRecord
from ftkit.config.schema import Config
from ftkit.config.trust import public_settings

_SETTINGS = (
    *("recipe", "model.quantization", "lora.", "optimizer.name", "optimizer.lr", "optimizer.weight_decay"),
    *("lr_scheduler.", "train.epochs", "train.max_steps", "train.global_batch_size", "dataset.train_on", "seed"),
)
_SETTINGS_OF_RECIPE = {
    "lora_dpo_distributed": "dpo.",
    "lora_mlm_distributed": "mlm.",
    "lora_kd_distributed": "kd.",
    "lora_classifier_distributed": "classifier.",
    "lora_reward_distributed": "reward.",
}
_ROUNDING = """
# It was trained on these weights as NF4 rounds them, in blocks of 64, each expert alone.
for name, weight in model.named_parameters():
    if re.fullmatch({pattern!r}, name):
        for matrix in weight.data.view(-1, *weight.shape[-2:]):
            values = torch.nn.functional.pad(matrix.flatten().float(), (0, -matrix.numel() % 64))
            rounded = dequantize_4bit(*quantize_4bit(values, blocksize=64, quant_type="nf4"))
            matrix.copy_(rounded.flatten()[: matrix.numel()].view_as(matrix))
"""
# transformers' classes that can dequantise a checkpoint while loading it. PEFT adapts no experts in these formats.
_DEQUANTISERS = {"fp8": "FineGrainedFP8Config", "mxfp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}
_LABELS = 'labels = yaml.safe_load(open("THIS_FOLDER/ftkit.yaml", encoding="utf-8"))["head"]["labels"]'
_SHARED_BASE = (
    "It adapts embeddings that the model ties to its output head. Merge it with `ftkit merge`, which parts the two: "
    "`merge_and_unload` would change both.\n\n"
)
_PROMPT = (
    "It was trained with a system prompt, template switches or a prompt's wording that `ftkit.yaml` gives. Send the "
    "same with each request.\n\n"
)


def model_card(model: Any, config: Config, record: AdapterRecord, has_tokenizer: bool) -> str:
    """Return the text of an adapter's README."""
    public = public_settings(config)
    task = "text-classification" if record.head else "text-generation" if generates(model) else "fill-mask"
    header = {"library_name": "peft", "pipeline_tag": task, "tags": ["lora", "ftkit"]}
    if "model.path" in public:  # the hub refuses a card whose base is no hub id
        header["base_model"] = public["model.path"]
    wanted = (*_SETTINGS, _SETTINGS_OF_RECIPE.get(config.recipe, "recipe"))
    settings = {name: value for name, value in public.items() if name.startswith(wanted) and value not in (None, {})}
    has_prompt = any(each.system_prompt or each.chat_template_kwargs or each.transform for each in record.sets)
    notes = (_PROMPT if has_prompt else "") + (_SHARED_BASE if adapts_tied_weight(model) else "")
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# LoRA adapter\n\nTrained with ftkit.\n\n"
        f"## Loading\n\n{fenced(_loading_code(type(model).__name__, record, has_tokenizer), 'python')}\n{notes}"
        f"## Settings\n\n{fenced(yaml.safe_dump(settings, sort_keys=False), 'yaml')}"
    )


def _loading_code(model_class: str, record: AdapterRecord, has_tokenizer: bool) -> str:
    """Return Python that loads the trained model. It takes the base model's name from `adapter_config.json`."""
    # Four-bit codes come from the values in the files, so those must not be rounded on loading.
    dtype = "float32" if record.quantised and record.stored_dtype != record.dtype else record.dtype
    base = f"config.base_model_name_or_path, revision=config.revision, dtype=torch.{dtype}"
    if record.head is not None:
        base += ",\n    id2label=dict(enumerate(labels))"
    classes = [*(["AutoTokenizer"] if has_tokenizer else []), model_class]
    if dequantiser := _DEQUANTISERS.get(record.stored_format or ""):
        base += f",\n    quantization_config={dequantiser}(dequantize=True),"
        classes.append(dequantiser)
    lines = [
        *(["import re", ""] if record.quantised else []),
        "import torch",
        *(["import yaml"] if record.head else []),
        *(["from bitsandbytes.functional import dequantize_4bit, quantize_4bit"] if record.quantised else []),
        "from peft import PeftConfig, PeftModel",
        f"from transformers import {', '.join(classes)}",
        "",
        'config = PeftConfig.from_pretrained("THIS_FOLDER")',
        *([_LABELS] if record.head else []),
        *(['tokenizer = AutoTokenizer.from_pretrained("THIS_FOLDER")'] if has_tokenizer else []),
        f"model = {model_class}.from_pretrained(\n    {base}\n)",
    ]
    if record.stored_format in BITSANDBYTES_KINDS:
        lines.append("model.dequantize()  # leave this out to run in four bits, with bitsandbytes' own rounding")
    if record.quantised:
        lines.append(_ROUNDING.format(pattern=_pattern(record.quantised)))
    if record.vocabulary is not None:
        lines.append(f"model.resize_token_embeddings({record.vocabulary})")
    return "\n".join([*lines, 'model = PeftModel.from_pretrained(model, "THIS_FOLDER")\n'])


def _pattern(names: tuple[str, ...]) -> str:
    """Return a regular expression for exactly these parameters, with the layers' numbers as alternatives."""
    layers: dict[tuple[str, str], list[str]] = {}
    for name in names:
        before, number, after = [*re.split(r"(?<=\.)(\d+)(?=\.)", name, maxsplit=1), "", ""][:3]
        layers.setdefault((before, after), []).append(number)
    endings: dict[tuple[str, str], list[str]] = {}
    for (before, after), numbers in layers.items():
        endings.setdefault((before, "|".join(numbers)), []).append(re.escape(after))
    return "|".join(f"{re.escape(before)}({numbers})({'|'.join(own)})" for (before, numbers), own in endings.items())


def fenced(text: str, language: str) -> str:
    """With a fence that nothing in a user's text can close."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}{fence}\n"
