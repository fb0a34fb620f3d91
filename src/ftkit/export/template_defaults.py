"""A chat template in which the training's system prompt and switches are the defaults.

A model's files have no other place for them, and a client that leaves them out gets worse answers with no error.
"""

import copy
import json
from collections.abc import Mapping
from typing import Any

from ftkit.data.chat.template import DEFAULT_TEMPLATE, Template, check_switches
from ftkit.data.rows import BadRow
from ftkit.errors import UserError

_QUESTION = [{"role": "user", "content": "Hello"}]


def template_with_defaults(tokenizer: Any, system_prompt: str | None, switches: dict[str, Any]) -> Any:
    """Return the tokenizer's template, or its dict of named templates, with the defaults written in front.

    A request overrides them by starting with a system message of its own, or by giving a switch.
    """
    if not system_prompt and not switches:
        return tokenizer.chat_template
    check_switches(tokenizer, switches)
    templates = tokenizer.chat_template or DEFAULT_TEMPLATE
    system = [{"role": "system", "content": system_prompt}] if system_prompt else []
    try:
        trained = Template(tokenizer, switches).render(system + _QUESTION, ask=True)
    except BadRow as fault:
        raise UserError(f"Cannot ship dataset.system_prompt and dataset.chat_template_kwargs: {fault}") from fault

    # The templates of vision models take a message's content only as a list of parts.
    for content in (system_prompt, [{"type": "text", "text": system_prompt}]):
        preamble = _switch_defaults(switches) + (_system_default(content) if system_prompt else "")
        shipped = copy.copy(tokenizer)
        if isinstance(templates, dict):
            shipped.chat_template = {name: preamble + text for name, text in templates.items()}
        else:
            shipped.chat_template = preamble + templates
        if _prompt(shipped) == trained:
            return shipped.chat_template
    raise UserError(
        "The chat template gives another prompt when the system prompt and switches are written into it. Merge with "
        "dataset.system_prompt=null dataset.chat_template_kwargs={}, and send them with each request."
    )


def _prompt(tokenizer: Any) -> str | None:
    try:
        return Template(tokenizer, {}).render(_QUESTION, ask=True)
    except BadRow:
        return None


# Chat templates are rendered with `trim_blocks`, which drops the newline after each of these tags.
def _switch_defaults(switches: Mapping[str, Any]) -> str:
    return "".join(
        f"{{%- if {name} is not defined %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}\n"
        for name, value in switches.items()
    )


def _system_default(content: Any) -> str:
    message = _literal({"role": "system", "content": content})
    return (
        "{%- if messages and messages[0]['role'] not in ['system', 'developer'] %}\n"
        f"    {{%- set messages = [{message}] + messages %}}\n"
        "{%- endif %}\n"
    )


def _literal(value: Any) -> str:
    """Spell a value in Jinja. Text becomes a string literal, so nothing in it is read as a tag."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
