"""Writing the token that ends a trained answer wherever a server looks for it.

transformers and vLLM read `generation_config.json`. llama.cpp's converter reads `tokenizer_config.json` and then
`config.json`, and takes a single token from them.
"""

import json
from pathlib import Path
from typing import Any

from ftkit.generation.stopping import end_of_call, end_of_turn, end_tokens


def write_stop_tokens(folder: Path, tokenizer: Any, has_chats: bool) -> None:
    """Edit the files of a merged model, so that it stops where a trained text, answer or tool call ends."""
    token, known = end_of_turn(tokenizer, {})[0] if has_chats else None, end_tokens(folder)
    of_chats = [] if token is None else [token, end_of_call(tokenizer)]
    stops = [each for each in dict.fromkeys([*known, *of_chats, tokenizer.eos_token_id]) if each is not None]
    if stops != known:
        generation = _read(folder / "generation_config.json")
        generation.pop("_from_model_config", None)  # or transformers takes the ids from config.json again
        _write(folder / "generation_config.json", generation | {"eos_token_id": stops})
    if token is None:
        return

    config = _read(folder / "config.json")
    text = config.get("text_config") or config
    for part in (config, text) if "eos_token_id" in config else (text,):
        own = part.get("eos_token_id")
        part["eos_token_id"] = list(dict.fromkeys([*own, token])) if isinstance(own, list) else token
    _write(folder / "config.json", config)

    if token != tokenizer.eos_token_id:
        _keep_end_token_in_templates(folder, tokenizer)
        for file in (folder / "tokenizer_config.json", folder / "special_tokens_map.json"):
            if file.is_file():
                _write(file, _read(file) | {"eos_token": tokenizer.convert_ids_to_tokens(token)})


def _keep_end_token_in_templates(folder: Path, tokenizer: Any) -> None:
    """A template that writes `eos_token` somewhere else must go on writing the token that it was trained with."""
    templates = tokenizer.chat_template
    if "eos_token" not in str(templates):
        return
    preamble = f"{{%- set eos_token = {json.dumps(tokenizer.eos_token or '', ensure_ascii=False)} %}}\n"
    is_named = isinstance(templates, dict)
    tokenizer.chat_template = (
        {name: preamble + text for name, text in templates.items()} if is_named else preamble + templates
    )
    tokenizer.save_chat_templates(folder, {}, filename_prefix=None, save_jinja_files=True)
    (folder / "chat_template.json").unlink(missing_ok=True)
    if "chat_template" in (settings := _read(folder / "tokenizer_config.json")):
        _write(folder / "tokenizer_config.json", settings | {"chat_template": tokenizer.chat_template})


def _read(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def _write(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")
