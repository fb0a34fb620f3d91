"""OpenAI and ShareGPT messages in the one shape that chat templates read."""

import json
from dataclasses import dataclass, field
from typing import Any

from ftkit.data.images.files import Reference, reference_in, references_in
from ftkit.data.rows import MAX_MESSAGES, BadRow, excerpt, plain_name
from ftkit.data.values import as_list, as_object, as_text, is_missing, with_plain_names
from ftkit.errors import nearest

Message = dict[str, Any]  # `content` is text, or a list of texts where the row gave it in several parts
# Stands for an image in a message's text. Markers stay clear of it as of any tag, and no template writes a shorter one.
IMAGE = "<\ufffc>"

_IMAGE_PARTS = ("image", "image_url", "input_image")
_SPELLINGS = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bing", "bard"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
    "call": ("function_call", "tool_call"),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CONSUMED = {*_ROLE_KEYS, *_CONTENT_KEYS, *_REASONING_KEYS, "weight", "tool_calls", "function_call", "images"}


@dataclass
class Chat:
    messages: list[Message]
    trained: list[int]  # the assistant's messages that may be supervised
    tools: list[dict[str, Any]] | None = None
    switches: dict[str, Any] = field(default_factory=dict)
    train_from: int | None = None  # from this message on, every token is supervised
    images: list[Reference | None] = field(default_factory=list)  # one for each `IMAGE`; None takes the column's next


def text_of(message: Message) -> str:
    return message["content"] if isinstance(message["content"], str) else "".join(message["content"])


def could_be_message(value: Any) -> bool:
    return isinstance(value, dict) and any(plain_name(str(key)) in _ROLE_KEYS for key in value)


def read_messages(value: Any, column: str) -> list[Message]:
    """A message with the weight 0 keeps it, for `make_chat`."""
    items = as_list(value, column)
    if len(items) > MAX_MESSAGES:
        raise BadRow(f"the chat has more than {MAX_MESSAGES:,} messages. Split it.")
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        messages.append(_message(item, f"message {number}", messages))
    return messages


def make_chat(messages: list[Message], first_trained: int, tools: Any, switches: Any) -> Chat:
    trained = [
        index
        for index, message in enumerate(messages)
        if message.get("weight", 1) and message["role"] == "assistant" and index >= first_trained
    ]
    return Chat(
        [{key: value for key, value in message.items() if key not in ("weight", "images")} for message in messages],
        trained,
        [_tool(tool) for tool in as_list(tools, "tools")] or None,
        {} if is_missing(switches) else as_object(switches, "chat_template_kwargs"),
        images=[image for message in messages for image in message.get("images", ())],
    )


def _tool(value: Any) -> dict[str, Any]:
    tool = as_object(value, "a tool")
    return tool if "function" in tool or "type" in tool else {"type": "function", "function": tool}


def _message(item: Any, subject: str, earlier: list[Message]) -> Message:
    if isinstance(item, str) and not item.lstrip().startswith("{"):
        raise BadRow(f"{subject} must be an object with a role and a content, and is {excerpt(item)}.")
    fields = with_plain_names(as_object(item, subject))
    spelled = _first(fields, _ROLE_KEYS)
    if not isinstance(spelled, str):
        raise BadRow(f"{subject} has no role; its keys are {excerpt(list(fields))}.")
    role = _ROLES.get(plain_name(spelled))
    if role is None:
        advice = nearest(spelled, ("system", "user", "assistant", "tool"))
        raise BadRow(f"{subject} has the unknown role {excerpt(spelled)}. {advice}")
    content = _first(fields, _CONTENT_KEYS)
    if len(fields) == 2 and isinstance(content, str) and role not in ("call", "tool"):
        return {"role": role, "content": content}

    calls = fields.get("tool_calls") or fields.get("function_call")
    if role == "call":
        role, calls, content = "assistant", content, ""
    reasoning = as_text(_first(fields, _REASONING_KEYS), f"the reasoning of {subject}")
    if content is None and not calls and not reasoning:
        raise BadRow(f"{subject} has no content.")
    texts, thoughts, images = _content(content, role, subject)
    if beside := references_in(fields.get("images"), f"the images of {subject}"):  # as Ollama writes them
        texts, images = IMAGE * len(beside) + "".join(texts), [*beside, *images]
    message: Message = {"role": role, "content": texts} | ({"images": images} if images else {})
    message |= {key: value for key, value in fields.items() if key not in _CONSUMED and value is not None}
    if reasoning or thoughts:
        message["reasoning_content"] = reasoning or thoughts
    if calls:
        message["tool_calls"] = _calls(calls, subject, len(earlier), numbered=not fields.get("tool_calls"))
    if role == "tool" and plain_name(spelled) != "tool":
        message = _answered_call(earlier) | message
    if not is_missing(weight := fields.get("weight")):
        if weight not in (0, 1):
            raise BadRow(f"{subject} has the weight {excerpt(weight)}. It must be 0 (not trained) or 1.")
        message["weight"] = weight
    return message


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if fields.get(key) is not None:
            return fields[key]
    return None


def _content(value: Any, role: str, subject: str) -> tuple[str | list[str], str, list[Reference | None]]:
    """The message's text, and the reasoning and the images that stood among its parts."""
    in_parts = isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)
    if role == "tool" and isinstance(value, dict | list) and not (value and in_parts):
        return json.dumps(value, ensure_ascii=False, default=str), "", []
    if not isinstance(value, list):
        return as_text(value, f"the content of {subject}"), "", []
    texts: list[str] = []
    thoughts: list[str] = []
    images: list[Reference | None] = []
    for part in value:
        fields = {"text": part} if isinstance(part, str) else with_plain_names(as_object(part, f"a part of {subject}"))
        kind = fields.get("type", "text")
        if kind in _IMAGE_PARTS:
            texts.append(IMAGE)
            images.append(reference_in(fields, f"an image of {subject}"))
            continue
        text = _first(fields, ("text", "content", *_REASONING_KEYS))
        if kind not in ("text", "input_text", "output_text", "thinking", "reasoning") or text is None:
            raise BadRow(f"{subject} has a part of type {excerpt(kind)} that is neither text nor an image.")
        (thoughts if kind in ("thinking", "reasoning") else texts).append(as_text(text, f"a part of {subject}"))
    return (texts if len(texts) > 1 and not images else "".join(texts)), "".join(thoughts), images


def _calls(value: Any, subject: str, position: int, numbered: bool) -> list[dict[str, Any]]:
    subject = f"a tool call of {subject}"
    listed = isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))
    calls = []
    for index, item in enumerate(as_list(value, subject) if listed else [value]):
        call = with_plain_names(as_object(item, subject))
        if "function" not in call:
            identity = {"id": call.pop("id")} if "id" in call else {}
            call = identity | {"type": call.pop("type", "function"), "function": call}
        function = with_plain_names(as_object(call["function"], subject))
        if not isinstance(function.get("name"), str) or not function["name"]:
            raise BadRow(f"{subject} has no name.")
        if is_missing(function.get("arguments")):
            function["arguments"] = function.pop("parameters", None) or {}
        if numbered:  # older spellings have no ids, and some templates insist on nine letters and digits
            call.setdefault("id", f"c{position:04}{index:04}")
        calls.append(call | {"function": function})
    return calls


def _answered_call(earlier: list[Message]) -> Message:
    for results, message in enumerate(reversed(earlier)):
        if message["role"] != "tool":
            for call in message.get("tool_calls", [])[results : results + 1]:
                return {"name": call["function"]["name"]} | ({"tool_call_id": call["id"]} if "id" in call else {})
            break
    return {}
