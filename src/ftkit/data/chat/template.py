"""A chat template with its switches, and the spelling of messages that it understands."""

import inspect
import json
import re
from functools import cached_property
from typing import Any

import jinja2

from ftkit.data.chat.messages import IMAGE, Message
from ftkit.data.rows import BadRow
from ftkit.data.values import as_object
from ftkit.errors import UserError

Tools = list[dict[str, Any]] | None

# The fewest tokens around a message, for short examples of which a model's own headings would be a large part.
BARE_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
)

# For a base model. It writes only tokens that the model has seen, so no embedding needs training.
DEFAULT_TEMPLATE = """\
{{- bos_token if bos_token is defined else '' }}
{%- for message in messages %}
    {{- '### ' + message.role | capitalize + ':\\n' + message.content }}
    {{- eos_token if message.role == 'assistant' and eos_token is defined else '' }}
    {{- '\\n\\n' if message.role != 'assistant' or not loop.last or add_generation_prompt else '' }}
{%- endfor %}
{{- '### Assistant:\\n' if add_generation_prompt else '' }}"""

PROBE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "probe",
            "description": "Probes.",
            "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
        },
    }
]


def probe_call(arguments: Any) -> Message:
    call = {"id": "probe0001", "type": "function", "function": {"name": "probe", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def check_switches(tokenizer: Any, switches: dict[str, Any]) -> None:
    """A switch that the template never reads is a typing mistake, or meant for another model."""
    for name in switches:
        if name in _own_arguments(tokenizer) or not re.search(rf"\b{re.escape(name)}\b", _source(tokenizer)):
            raise UserError(f"dataset.chat_template_kwargs.{name} is not a switch of this chat template. Remove it.")


def _own_arguments(tokenizer: Any) -> set[str]:
    return {"messages", "conversations", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}


def _source(tokenizer: Any) -> str:
    template = tokenizer.chat_template or DEFAULT_TEMPLATE
    return "\n".join(template.values()) if isinstance(template, dict) else template


class Template:
    def __init__(self, tokenizer: Any, switches: dict[str, Any], image_token: str | None = None) -> None:
        if reserved := sorted(_own_arguments(tokenizer) & set(switches)):
            raise BadRow(f"{reserved[0]} in chat_template_kwargs is not a switch of the chat template.")
        self._tokenizer, self._switches, self._image_token = tokenizer, switches, image_token
        self._default = None if tokenizer.chat_template else DEFAULT_TEMPLATE
        self._knows_developer = "developer" in _source(tokenizer)

    def render(self, messages: list[Message], tools: Tools = None, *, ask: bool = False) -> str:
        """`ask` adds the generation prompt."""
        return self._apply([self._spelled(message) for message in messages], tools, ask)

    def _apply(self, messages: list[Message], tools: Tools = None, ask: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools,
                chat_template=self._default,
                add_generation_prompt=ask,
                tokenize=False,
                **self._switches,
            )
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"Line {error.lineno} of dataset.chat_template is not valid Jinja: {error}") from error
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise BadRow(f"the chat template refuses this chat: {str(error).rstrip('.')}.") from error

    def _spelled(self, message: Message) -> Message:
        """The message as it is where the template can take it so, else in the spelling that it can take."""
        content = message["content"]
        if self._image_token and isinstance(content, str) and IMAGE in content:
            written = content.replace(IMAGE, self._image_token)
            without_parts = written if self._takes_text else _as_parts([written])
            message = message | {"content": _with_image_parts(content) if self._takes_images else without_parts}
        elif isinstance(content, list) and self._takes_parts:
            message = message | {"content": _as_parts(content)}
        elif not self._takes_text:
            message = message | {"content": _as_parts(["".join(content)] if isinstance(content, list) else [content])}
        elif isinstance(content, list):
            message = message | {"content": "".join(content)}
        if message["role"] == "developer" and not self._knows_developer:
            message = message | {"role": "system"}
        if "tool_calls" in message:
            message = message | {"tool_calls": [self._spelled_call(call) for call in message["tool_calls"]]}
        return message

    def _spelled_call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str) and not self._takes_json_arguments:
            arguments = as_object(arguments, "the arguments of a tool call")
        elif not isinstance(arguments, str) and self._takes_json_arguments and not self._takes_object_arguments:
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _try(self, question: Any, answer: Message, tools: Tools = None) -> str:
        try:
            return self._apply([{"role": "user", "content": question}, answer], tools)
        except BadRow:
            return ""

    @cached_property
    def _takes_text(self) -> bool:
        """Templates of vision models want even a single text as a list of parts."""
        as_text = self._try("1357", {"role": "assistant", "content": "2468"})
        if "1357" in as_text and "2468" in as_text:
            return True
        return "2468" not in self._try(_as_parts(["1357"]), {"role": "assistant", "content": _as_parts(["2468"])})

    @cached_property
    def _takes_parts(self) -> bool:
        text = self._try(_as_parts(["1357", "9753"]), {"role": "assistant", "content": _as_parts(["2468", "8642"])})
        written = all(part in text for part in ("1357", "9753", "2468", "8642"))
        return written and not re.search(r"""["'](1357|2468)""", text)

    @cached_property
    def _takes_images(self) -> bool:
        text = self._try(_with_image_parts(f"{IMAGE}1357"), {"role": "assistant", "content": _as_parts(["2468"])})
        return str(self._image_token) in text and "1357" in text

    @cached_property
    def _takes_json_arguments(self) -> bool:
        """Many templates would quote the text a second time, or print it where they write objects their own way."""
        text = '{"key": "2468"}'
        as_text, as_object = (self._try("1357", probe_call(value), PROBE_TOOLS) for value in (text, {"key": "2468"}))
        return text in as_text and (text in as_object or not self._takes_object_arguments)

    @cached_property
    def _takes_object_arguments(self) -> bool:
        text = self._try("1357", probe_call({"key": "2468"}), PROBE_TOOLS)
        return "2468" in text and "{'key'" not in text


def _with_image_parts(text: str) -> list[dict[str, str]]:
    """An image alone gets an empty text, so that markers add no part."""
    pieces = [piece for piece in re.split(f"({IMAGE})", text) if piece] + [""] * (not text.replace(IMAGE, ""))
    return [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]


def _as_parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]
