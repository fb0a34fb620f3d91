"""The `README.md` of a model or an adapter that is published. It holds no row of the data, and no local path."""

import contextlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import hf_hub_download
from huggingface_hub.utils import disable_progress_bars

from ftkit.checkpoint.model_card import fenced
from ftkit.config.adapter_defaults import read_peft_config
from ftkit.config.manifest import Damaged, checkpoints_in, read_manifest
from ftkit.config.schema import ModelConfig
from ftkit.config.trained_on import ALPACA
from ftkit.evaluate.settings import Settings
from ftkit.models.description import ModelDescription
from ftkit.runtime.retries import HUB_ERRORS
from ftkit.train.tracking.lines import METRICS_FILE, Follower

CARD = "README.md"
_EXPORTED = "Exported with ftkit from a LoRA adapter."
_HEADER = re.compile(r"\A\s*---\r?\n(.*?)\r?\n---\r?\n", re.DOTALL)
_SETTINGS_SECTION = re.compile(r"^## Settings\n\n(`{3,})yaml\n(.*?)^\1$", re.DOTALL | re.MULTILINE)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_IN_HUB_CACHE = re.compile(r".*/models--([\w.-]+)/snapshots/[0-9a-f]{40}/?")
_WORD = re.compile(r"[\w.+/ -]{1,80}")


@dataclass(frozen=True)
class Usage:
    """What a folder holds, and how to use it. THIS_FOLDER in the code stands for the folder."""

    title: str
    relation: str  # to the base model, in the hub's words: "adapter" or "finetune"
    language: str
    code: str
    limits: Sequence[str] = ()
    library: str | None = None
    task: str = "text-generation"


def merged_model_usage(model: ModelDescription) -> Usage:
    name = model.model_class.__name__
    code = (
        f"from transformers import AutoTokenizer, {name}\n\n"
        f'tokenizer = AutoTokenizer.from_pretrained("THIS_FOLDER")\nmodel = {name}.from_pretrained("THIS_FOLDER")'
    )
    task = "text-classification" if model.classifies else "fill-mask" if model.bidirectional else "text-generation"
    return Usage("Fine-tuned model", "finetune", "python", code, library="transformers", task=task)


def write_card(folder: Path, settings: Settings, usage: Usage) -> None:
    """Write the card of an export."""
    header = {"library_name": usage.library, "pipeline_tag": usage.task, "tags": ["lora", "ftkit"]}
    body = f"# {usage.title}\n\n{_EXPORTED}\n\n"
    body += f"## Use\n\n{fenced(usage.code + chr(10), usage.language)}\n"
    body += "".join(f"{limit}\n\n" for limit in usage.limits)
    body += f"## Settings\n\n{fenced(yaml.safe_dump(_hyperparameters(settings.folder), sort_keys=False), 'yaml')}"
    card = with_training_facts(header | {"base_model_relation": usage.relation}, body, settings, is_default=True)
    (folder / CARD).write_text(card, encoding="utf-8")


def add_checks(folder: Path, results: Sequence[str]) -> None:
    """Add the sentences that an export's check has printed to its card."""
    if results:
        with (folder / CARD).open("a", encoding="utf-8") as card:
            card.write("\n## Check against the trained model\n\n" + "".join(f"- {line}\n" for line in results))


def is_export_card(text: str | None) -> bool:
    return _EXPORTED in (text or "")


def with_training_facts(header: Mapping[str, Any], body: str, settings: Settings, is_default: bool) -> str:
    """Return a card with the base model, its licence, the prompt and the scores added.

    `is_default` is whether the folder's chat template adds the system prompt by itself.
    """
    base, licence = hub_id(settings.config.model.path), _licence(settings.config.model)
    own = {
        key: value for key, value in header.items() if key != "base_model" and (base or key != "base_model_relation")
    }
    own = {key: value for key, value in (own | {"base_model": base} | licence).items() if value is not None}
    named = f"[{base}](https://huggingface.co/{base})" if base else "a model from a local folder"
    name = licence.get("license_name") or licence.get("license")
    terms = (
        f"Its licence is `{name}`, and applies" if name else "Its card names no licence that was found. Its terms apply"
    )
    own_text = body.partition("\n## Base model\n")[0]  # an adapter that was downloaded has these sections already
    sections = [own_text.rstrip("\n") + "\n", f"## Base model\n\nThe base is {named}. {terms} to this work too.\n"]
    sections += [
        _prompt_section(settings, is_default),
        scores_section("Validation during training", _scores(settings.folder)),
    ]
    return join_card(own, "\n".join(filter(None, sections)))


def split_card(text: str) -> tuple[dict[str, Any], str]:
    """Return a card's YAML header and its body. A header that cannot be read counts as empty."""
    if (found := _HEADER.match(text)) is None:
        return {}, text
    try:
        header = yaml.safe_load(found[1])
    except yaml.YAMLError:
        header = None
    return header if isinstance(header, dict) else {}, text[found.end() :].lstrip("\n")


def join_card(header: Mapping[str, Any], body: str) -> str:
    return f"---\n{yaml.safe_dump(dict(header))}---\n\n{body}"


def hub_id(path: str) -> str | None:
    """Return the hub id that a `model.path` stands for. None for a folder, unless that lies in the hub's cache."""
    if cached := _IN_HUB_CACHE.fullmatch(path):
        return cached[1].replace("--", "/")
    return path if _HUB_ID.fullmatch(path) and not Path(path).exists() else None


def scores_section(title: str, scores: Mapping[str, Any]) -> str:
    """Return a table of those values that are numbers, or nothing. A name with a slash has a label of the user's."""
    rows = [
        f"| `{name}` | {value if isinstance(value, int) else format(value, '.4g')} |\n"
        for name, value in scores.items()
        if type(value) in (int, float) and math.isfinite(value) and re.fullmatch(r"\w{1,80}", name)
    ]
    return f"## {title}\n\n| Figure | Value |\n|---|---|\n{''.join(rows)}" if rows else ""


def _licence(model: ModelConfig) -> dict[str, Any]:
    """Return the licence's fields from the header of the base model's card, where that can be read."""
    file = Path(model.path).expanduser() / CARD
    with contextlib.suppress(*HUB_ERRORS), disable_progress_bars():
        if not file.is_file() and (name := hub_id(model.path)):
            file = Path(hf_hub_download(name, CARD, revision=model.revision))
        header = split_card(file.read_text(encoding="utf-8-sig"))[0]
        fields = {
            key: header[key] for key in ("license", "license_name") if _WORD.fullmatch(str(header.get(key) or ""))
        }
        link = header.get("license_link")
        return fields | ({"license_link": link} if str(link).startswith("https://") else {})
    return {}


def _hyperparameters(adapter: Path) -> dict[str, Any]:
    """Return the settings from the adapter's own card, which has only public ones. Else those of its PEFT config."""
    with contextlib.suppress(OSError, ValueError, TypeError, yaml.YAMLError):
        if found := _SETTINGS_SECTION.search((adapter / CARD).read_text(encoding="utf-8")):
            return dict(yaml.safe_load(found[2]))
    peft = read_peft_config(adapter)
    return {key: peft[key] for key in ("r", "lora_alpha", "use_rslora", "use_dora") if key in peft}


def _prompt_section(settings: Settings, is_default: bool) -> str:
    """Return what each request must have: the system prompts, the template's switches and Alpaca's wording."""
    dataset, sets = settings.config.dataset, settings.trained_on.sets
    sources: Sequence[Any] = [dataset] if is_default or not sets else sets
    how = "The chat template has this as its default." if is_default else "Send it with each request."
    parts = [
        f"It was trained with this system prompt. {how}\n\n{fenced(prompt + chr(10), 'text')}"
        for prompt in dict.fromkeys(each.system_prompt for each in sources if each.system_prompt)
    ]
    for switches in dict.fromkeys(
        json.dumps(each.chat_template_kwargs) for each in sources if each.chat_template_kwargs
    ):
        parts.append(f"It was trained with this `chat_template_kwargs`. {how}\n\n{fenced(switches + chr(10), 'json')}")
    if ALPACA in [each.transform for each in sets]:
        parts.append("It was trained on prompts in Alpaca's wording, which each request must have too.\n")
    return "## Prompt\n\n" + "\n".join(parts) if parts else ""


def _scores(adapter: Path) -> dict[str, Any]:
    """Return the validation's figures at the adapter's own step, if the adapter still lies in its run's folder."""
    in_checkpoint = re.fullmatch(r"step_(\d+)", adapter.parent.name)
    run = adapter.parents[2] if in_checkpoint and len(adapter.parents) > 2 else adapter.parent
    if adapter.name not in ("adapter", "best") or not (run / METRICS_FILE).is_file():
        return {}
    with contextlib.closing(Follower(run / METRICS_FILE)) as metrics:
        lines = [line for line in metrics.new_lines() if "step" in line]
    step = int(in_checkpoint[1]) if in_checkpoint else max((line["step"] for line in lines), default=None)
    if adapter.name == "best":
        step = None
        with contextlib.suppress(Damaged, StopIteration):
            holder = adapter.parent if in_checkpoint else next(iter(checkpoints_in(run).values()))
            step = read_manifest(holder).progress.best_step
    found = {name: value for line in lines if line["step"] == step for name, value in line.items()}
    scores = {name: value for name, value in found.items() if name.startswith("eval_") and "seconds" not in name}
    return {"step": step, **scores} if scores else {}
