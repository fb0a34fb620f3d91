"""Converting the tool calls of other data formats to OpenAI's."""

from typing import Any

from ftkit.data.formats.values import as_list, as_object, is_missing, with_plain_names
from ftkit.data.rows import BadRow


def read_calls(value: Any, subject: str) -> list[dict[str, Any]]:
    """Return one call or a list of them, given as objects or as JSON text, as OpenAI's `tool_calls`."""
    subject = f"a tool call of {subject}"
    listed = isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))
    calls = []
    for item in as_list(value, subject) if listed else [value]:
        call = with_plain_names(as_object(item, subject))
        if "function" not in call:
            identity = {"id": call.pop("id")} if "id" in call else {}
            call = identity | {"type": call.pop("type", "function"), "function": call}
        function = with_plain_names(as_object(call["function"], subject))
        if not isinstance(function.get("name"), str) or not function["name"]:
            raise BadRow(f"{subject} has no name.")
        if is_missing(function.get("arguments")):
            spelled = next((key for key in ("parameters", "args", "input") if function.get(key)), "parameters")
            function["arguments"] = function.pop(spelled, None) or {}
        calls.append(call | {"function": function})
    return calls


def number_calls(calls: list[dict[str, Any]], position: int) -> None:
    """Give the calls of the message at `position` ids. Some templates insist on nine letters and digits."""
    for index, call in enumerate(calls):
        call.setdefault("id", f"c{position:04}{index:04}")


def answered_call(earlier: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the `name` and `tool_call_id` for a tool's result after these messages, by its place among the results."""
    for results, message in enumerate(reversed(earlier)):
        if message["role"] != "tool":
            for call in message.get("tool_calls", [])[results : results + 1]:
                return {"name": call["function"]["name"]} | ({"tool_call_id": call["id"]} if "id" in call else {})
            break
    return {}
