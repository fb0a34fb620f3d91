"""Converting OpenAI's, ShareGPT's and other messages to the shape that chat templates read."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ftkit.data.chat.calls import answered_call, number_calls, read_calls
from ftkit.data.chat.flags import FLAG_KEYS, is_trained, partly_trained
from ftkit.data.formats.values import as_list, as_object, as_text, is_missing, with_plain_names
from ftkit.data.images.files import Reference, reference_in, references_in
from ftkit.data.rows import MAX_MESSAGES, BadRow, excerpt, plain_name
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
_CONTENT_KEYS = ("content", "value", "text", "refusal")
_CALL_KEYS = ("tool_calls", "function_call", "tool_call")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CONSUMED = {*_ROLE_KEYS, *_CONTENT_KEYS, *_REASONING_KEYS, *_CALL_KEYS, *FLAG_KEYS, "images"}


@dataclass
class Chat:
    """A row's messages and tools, and which of them are trained."""

    messages: list[Message]
    trained: list[int]  # the assistant's messages that may be supervised
    tools: list[dict[str, Any]] | None = None
    switches: dict[str, Any] = field(default_factory=dict)
    train_from: int | None = None  # from this message on, every token is supervised
    untrained: list[int] = field(default_factory=list)  # the assistant's messages that are marked as context only
    trains_prompts: bool = False  # a message other than an answer is marked to be trained
    images: list[Reference | None] = field(default_factory=list)  # one for each `IMAGE`; None takes the column's next


def text_of(message: Message) -> str:
    return message["content"] if isinstance(message["content"], str) else "".join(message["content"])


def could_be_message(value: Any) -> bool:
    """Return whether a value is an object with a key for a role."""
    return isinstance(value, dict) and any(plain_name(str(key)) in _ROLE_KEYS for key in value)


def is_message(value: Any, role: str) -> bool:
    """Return whether an object is certainly a message with this role, and not just one with a key named `role`."""
    fields = {plain_name(str(key)): item for key, item in value.items()} if isinstance(value, dict) else {}
    spelled = _ROLES.get(plain_name(str(_first(fields, _ROLE_KEYS))))
    return {"call": "assistant"}.get(str(spelled), spelled) == role and _first(
        fields, _CONTENT_KEYS + _CALL_KEYS
    ) is not None


def read_messages(value: Any, column: str, ignored: Collection[str] = ()) -> list[Message]:
    """Return a chat's messages, with one for each turn of the assistant, and without the `ignored` fields.

    A message that says whether it is trained keeps that as `weight`, for `make_chat`.
    """
    items = [message for item in as_list(value, column) for message in _exchange(item)]
    if len(items) > MAX_MESSAGES:
        raise BadRow(f"the chat has more than {MAX_MESSAGES:,} messages. Split it.")
    if set(ignored) & set(_REASONING_KEYS):
        ignored = {*ignored, *_REASONING_KEYS}
    messages: list[Message] = []
    numbered = False  # whether the latest calls came without ids
    for number, item in enumerate(items, 1):
        subject = f"message {number}"
        if _is_question(item):  # most messages, and nothing below applies to them
            messages.append({"role": item["role"], "content": item["content"]})
            continue
        if isinstance(item, str) and not item.lstrip().startswith("{"):
            raise BadRow(f"{subject} must be an object with a role and a content, and is {excerpt(item)}.")
        fields = with_plain_names(as_object(item, subject))
        fields = {key: own for key, own in fields.items() if key not in ignored} if ignored else fields
        message = _message(fields, subject)
        if messages and _continues(messages[-1], message):
            message = _one_turn(messages.pop(), message, subject)
        if "tool_calls" in message and (numbered := not fields.get("tool_calls")):
            number_calls(message["tool_calls"], len(messages))
        if message["role"] == "tool" and (numbered or plain_name(_first(fields, _ROLE_KEYS)) != "tool"):
            message = answered_call(messages) | message
        messages.append(message)
    return messages


def make_chat(messages: list[Message], first_trained: int, tools: Any, switches: Any) -> Chat:
    """Build a `Chat` from the result of `read_messages`. Answers before `first_trained` are only context."""
    answers = {index: each.get("weight", True) for index, each in enumerate(messages) if each["role"] == "assistant"}
    return Chat(
        [{key: value for key, value in message.items() if key not in ("weight", "images")} for message in messages],
        [index for index, trained in answers.items() if trained and index >= first_trained],
        [_tool(tool) for tool in as_list(tools, "tools")] or None,
        {} if is_missing(switches) else as_object(switches, "chat_template_kwargs"),
        untrained=[index for index, trained in answers.items() if not trained],
        trains_prompts=any(message.get("weight") for message in messages if message["role"] != "assistant"),
        images=[image for message in messages for image in message.get("images", ())],
    )


def _is_question(item: Any) -> bool:
    """Return whether an item is a user's or the system's message in the plainest spelling."""
    is_plain = isinstance(item, dict) and len(item) == 2 and isinstance(item.get("content"), str)
    return is_plain and item.get("role") in ("user", "system")


def _exchange(item: Any) -> list[Any]:
    """Split ms-swift's object of a question and its answer into two messages. Any other item stays one."""
    if isinstance(item, dict) and item.keys() == {"human", "assistant"}:
        return [{"role": role, "content": item[role]} for role in ("human", "assistant")]
    return [item]


def _continues(earlier: Message, later: Message) -> bool:
    """Return whether two messages are one turn. A model must not learn to stop before its call or its answer."""
    if earlier["role"] != "assistant" or later["role"] != "assistant" or "reasoning_content" in later:
        return False
    if "tool_calls" in later and not text_of(later).strip():
        return True
    thought = text_of(earlier).rstrip().endswith("</think>") or (
        "reasoning_content" in earlier and not text_of(earlier)
    )
    return thought and "tool_calls" not in earlier


def _one_turn(earlier: Message, later: Message, subject: str) -> Message:
    """Join an assistant's message with the one that continues it."""
    trained = earlier.get("weight", True)
    # Of several calls in a row, ms-swift marks only the first.
    if later.get("weight", trained if "tool_calls" in earlier else True) != trained:
        raise partly_trained(f"the turn that {subject} continues")
    turn = (
        later
        | earlier
        | {"content": text_of(earlier) + text_of(later) if text_of(later).strip() else earlier["content"]}
    )
    return turn | {key: earlier.get(key, []) + later[key] for key in ("tool_calls", "images") if key in later}


def _tool(value: Any) -> dict[str, Any]:
    """Return a tool's definition in OpenAI's shape."""
    tool = as_object(value, "a tool")
    return tool if "function" in tool or "type" in tool else {"type": "function", "function": tool}


def _message(fields: dict[str, Any], subject: str) -> Message:
    """Convert one message, with its calls, reasoning, images and training flag."""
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

    if media := next((key for key in ("audio", "audios", "video", "videos") if fields.get(key)), None):
        raise BadRow(f"{subject} has {media}, and ftkit trains on text and images only.")
    calls, thinking = next(filter(None, map(fields.get, _CALL_KEYS)), None), _first(fields, _REASONING_KEYS)
    if role == "call":
        role, calls, content = "assistant", calls or content, content if calls else ""
    elif role == "assistant" and fields.get("channel") == "analysis" and thinking is None:  # OpenAI's Harmony
        thinking, content = content, ""
    if content is None and not calls and not thinking and not (role == "assistant" and "content" in fields):
        raise BadRow(f"{subject} has no content.")
    texts, thoughts, images = _content(content, role, subject)
    reasoning = "".join(part for parts in _content(thinking, role, f"the reasoning of {subject}")[:2] for part in parts)
    if beside := references_in(fields.get("images"), f"the images of {subject}"):  # as Ollama writes them
        texts, images = IMAGE * len(beside) + "".join(texts), [*beside, *images]
    message: Message = {"role": role, "content": texts} | ({"images": images} if images else {})
    message |= {key: value for key, value in fields.items() if key not in _CONSUMED and value is not None}
    if reasoning or thoughts:
        message["reasoning_content"] = reasoning or thoughts
    if calls:
        message["tool_calls"] = read_calls(calls, subject)
    lists = [own for own in (content, thinking) if isinstance(own, list) and role != "tool"]
    parts: list[Any] = [with_plain_names(part) if isinstance(part, dict) else {} for own in lists for part in own]
    parts += [{} for own in (content, thinking) if own and isinstance(own, str)]
    if (trained := is_trained(fields, parts, role == "assistant", subject)) is not None:
        message["weight"] = trained
    return message


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Return the value of the first of the keys that has one."""
    for key in keys:
        if fields.get(key) is not None:
            return fields[key]
    return None


def _content(value: Any, role: str, subject: str) -> tuple[str | list[str], str, list[Reference | None]]:
    """Return a message's text, and the reasoning and the images that stood among its parts."""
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
        if kind in ("tool_use", "tool_result"):
            raise BadRow(
                f"{subject} has a part of type {kind}. Write it as OpenAI does: tool_calls, and the role tool."
            )
        text = _first(fields, (*_CONTENT_KEYS, *_REASONING_KEYS))
        if kind not in ("text", "input_text", "output_text", "refusal", "thinking", "reasoning") or text is None:
            raise BadRow(f"{subject} has a part of type {excerpt(kind)} that is neither text nor an image.")
        (thoughts if kind in ("thinking", "reasoning") else texts).append(as_text(text, f"a part of {subject}"))
    return (texts if len(texts) > 1 and not images else "".join(texts)), "".join(thoughts), images
