"""Applying a chat template, with each message converted to the spelling that the template understands."""

import inspect
import json
import re
from functools import cached_property
from typing import Any

import jinja2

from ftkit.data.chat.messages import IMAGE, Message
from ftkit.data.formats.values import as_object
from ftkit.data.rows import BadRow
from ftkit.errors import UserError

Tools = list[dict[str, Any]] | None

# The fewest tokens around a message, for short examples of which a model's own headings would be a large part.
BARE_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
)

# For a base model, and as `builtin:tools` for any model whose own template lacks tools or reasoning. It writes only
# ordinary text and the tokenizer's own start and end tokens, so no embedding needs training.
DEFAULT_TEMPLATE = """\
{{- bos_token if bos_token is defined else '' }}
{%- if tools %}
    {{- '### Tools:\\n' }}
    {%- for tool in tools %}{{ tool | tojson + '\\n' }}{% endfor %}
    {{- '\\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '### ' + message.role | capitalize + ':\\n' }}
    {{- '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' if message.reasoning_content else '' }}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {%- set arguments = call.function.arguments %}
        {{- '\\n' if message.content or not loop.first else '' }}
        {{- '<tool_call>\\n{"name": ' + call.function.name | tojson + ', "arguments": ' }}
        {{- (arguments if arguments is string else arguments | tojson) + '}\\n</tool_call>' }}
    {%- endfor %}
    {{- eos_token if message.role == 'assistant' and eos_token is defined else '' }}
    {{- '\\n\\n' if message.role != 'assistant' or not loop.last or add_generation_prompt else '' }}
{%- endfor %}
{{- '### Assistant:\\n' if add_generation_prompt else '' }}"""
BUILTIN_TEMPLATES = {"builtin:bare": BARE_TEMPLATE, "builtin:tools": DEFAULT_TEMPLATE}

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
    """Return an assistant's message that calls the tool in `PROBE_TOOLS`."""
    call = {"id": "probe0001", "type": "function", "function": {"name": "probe", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def check_switches(tokenizer: Any, switches: dict[str, Any]) -> None:
    """Refuse a key of `chat_template_kwargs` that the template never reads: a typing mistake, or another model's."""
    for name in switches:
        if name in _own_arguments(tokenizer) or not re.search(rf"\b{re.escape(name)}\b", _source(tokenizer)):
            raise UserError(f"dataset.chat_template_kwargs.{name} is not a switch of this chat template. Remove it.")


def _own_arguments(tokenizer: Any) -> set[str]:
    """Return the arguments of `apply_chat_template` itself, which a switch must not override."""
    return {"messages", "conversations", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}


def _source(tokenizer: Any) -> str:
    template = tokenizer.chat_template or DEFAULT_TEMPLATE
    return "\n".join(template.values()) if isinstance(template, dict) else template


class Template:
    """A tokenizer's chat template with fixed switches. What it can take is learned by rendering probe chats."""

    def __init__(self, tokenizer: Any, switches: dict[str, Any], image_token: str | None = None) -> None:
        if reserved := sorted(_own_arguments(tokenizer) & set(switches)):
            raise BadRow(f"{reserved[0]} in chat_template_kwargs is not a switch of the chat template.")
        self._tokenizer, self._switches, self._image_token = tokenizer, switches, image_token
        self._default = None if tokenizer.chat_template else DEFAULT_TEMPLATE
        self._knows_developer = "developer" in _source(tokenizer)

    def render(self, messages: list[Message], tools: Tools = None, *, ask: bool = False) -> str:
        """Return the chat as text. `ask` adds the generation prompt."""
        return self._apply([self._spelled(message) for message in messages], tools, ask)

    def _apply(self, messages: list[Message], tools: Tools = None, ask: bool = False) -> str:
        """Call `apply_chat_template`. A chat that the template refuses raises `BadRow`."""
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
        """Return the message in a spelling that the template takes, which is its own where possible."""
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
        if "reasoning_content" in message and self._reasoning_key != "reasoning_content":
            message = message | {self._reasoning_key: message["reasoning_content"]}
        if "tool_calls" in message:
            message = message | {"tool_calls": [self._spelled_call(call) for call in message["tool_calls"]]}
        return message

    def _spelled_call(self, call: dict[str, Any]) -> dict[str, Any]:
        """Return a call with its arguments as an object or as JSON text, whichever the template takes."""
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str) and not self._takes_json_arguments:
            arguments = as_object(arguments, "the arguments of a tool call")
        elif not isinstance(arguments, str) and self._takes_json_arguments and not self._takes_object_arguments:
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _try(self, question: Any, answer: Message, tools: Tools = None) -> str:
        """Render one exchange, or return an empty text if the template refuses it."""
        try:
            return self._apply([{"role": "user", "content": question}, answer], tools)
        except BadRow:
            return ""

    @cached_property
    def writes_arguments(self) -> bool:
        return "2468" in self._try_calls("2468")

    @cached_property
    def writes_parallel_calls(self) -> bool:
        """Whether it writes every call of a message. gpt-oss's writes only the first."""
        text = self._try_calls("2468", "8642")
        return "2468" in text and "8642" in text

    def _try_calls(self, *values: str) -> str:
        """Render a probe answer that has one tool call for each value."""
        calls = [call for value in values for call in probe_call({"key": value})["tool_calls"]]
        calls = [call | {"id": f"probe000{number}"} for number, call in enumerate(calls, 1)]
        try:
            return self.render(
                [{"role": "user", "content": "1357"}, probe_call({}) | {"tool_calls": calls}], PROBE_TOOLS
            )
        except BadRow:  # it does not drop them without a word, so each row shows what it makes of them
            return "".join(values)

    @cached_property
    def _reasoning_key(self) -> str:
        """The key under which the template reads an answer's reasoning. gpt-oss's is `thinking`."""
        question, answer = (text if self._takes_text else _as_parts([text]) for text in ("1357", "2468"))
        for key in ("reasoning_content", "thinking", "reasoning", "thought"):
            if "9753" in self._try(question, {"role": "assistant", "content": answer, key: "9753"}):
                return key
        return "reasoning_content"

    @cached_property
    def _takes_text(self) -> bool:
        """Whether content may be a text. Templates of vision models want a list of parts."""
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
        """Whether a call's arguments may be JSON text. Many templates would quote that a second time."""
        text = '{"key": "2468"}'
        as_text, as_object = (self._try("1357", probe_call(value), PROBE_TOOLS) for value in (text, {"key": "2468"}))
        return text in as_text and (text in as_object or not self._takes_object_arguments)

    @cached_property
    def _takes_object_arguments(self) -> bool:
        text = self._try("1357", probe_call({"key": "2468"}), PROBE_TOOLS)
        return "2468" in text and "{'key'" not in text


def _with_image_parts(text: str) -> list[dict[str, str]]:
    """Split a text into parts at its images. An image alone gets an empty text, so that markers add no part."""
    pieces = [piece for piece in re.split(f"({IMAGE})", text) if piece] + [""] * (not text.replace(IMAGE, ""))
    return [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]


def _as_parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]
