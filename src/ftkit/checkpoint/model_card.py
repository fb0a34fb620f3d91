"""The README of an adapter folder."""

import re
from pathlib import Path

import yaml

from ftkit.config.compose import to_yaml
from ftkit.config.schema import Config

_QUANTISED = (
    "It was trained on the base quantised to NF4, in blocks of 64 and without double quantisation. "
    "`ftkit merge` merges it into those dequantised weights.\n\n"
)
_SHARED_BASE = (
    "It adapts embeddings that the model ties to its output head. Merge it with `ftkit merge`, which parts the two: "
    "`merge_and_unload` would change both.\n\n"
)


def model_card(config: Config, base: str, model_class: str, generates: bool = True, shares_base: bool = False) -> str:
    """`shares_base`: there is an adapter on one of two layers that share their frozen weight."""
    task = "text-generation" if generates else "fill-mask"
    header = {"library_name": "peft", "pipeline_tag": task, "tags": ["lora", "ftkit"]}
    if not Path(base).is_dir():  # the hub refuses a card whose base is no hub id
        header["base_model"] = base
    revision = "" if config.model.revision is None else f", revision={config.model.revision!r}"
    grow = "model.resize_token_embeddings(max(len(tokenizer), model.get_input_embeddings().num_embeddings))\n"
    usage = (
        f"from peft import PeftModel\nfrom transformers import AutoTokenizer, {model_class}\n\n"
        'tokenizer = AutoTokenizer.from_pretrained("THIS_FOLDER")\n'
        f"model = {model_class}.from_pretrained({base!r}{revision})\n"
        f"{grow if config.dataset.added_tokens else ''}"
        'model = PeftModel.from_pretrained(model, "THIS_FOLDER")\n'
    )
    notes = (_QUANTISED if config.model.quantization else "") + (_SHARED_BASE if shares_base else "")
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# LoRA adapter\n\nTrained with ftkit.\n\n"
        f"## Loading\n\n{_fenced(usage, 'python')}\n{notes}## Settings\n\n{_fenced(to_yaml(config), 'yaml')}"
    )


def _fenced(text: str, language: str) -> str:
    """With a fence that nothing in a user's text can close."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}{fence}\n"
