"""Finding the tool calls in an answer's text, in the syntaxes that chat templates write."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

Call = tuple[str, object]  # the tool's name, and its arguments as `frozen_json`

_NAME = r"[\w.\-]+"
_DECODER = json.JSONDecoder()
# A call and a parameter in tags: Qwen3.5 and Nemotron; GLM; DeepSeek V4 and MiniMax.
_TAGGED = [
    (re.compile(call, re.DOTALL), re.compile(parameter, re.DOTALL))
    for call, parameter in (
        (rf"<function=({_NAME})>(.*?)</function>", r"<parameter=([^>]+)>(.*?)</parameter>"),
        (
            rf"<tool_call>\s*({_NAME})\s*((?:<arg_key>.*?)?)</tool_call>",
            r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",
        ),
        (
            rf'invoke name="({_NAME})">(.*?)</[^<>]*invoke>',
            r'<[^<>]*parameter name="([^"]+)"[^<>]*>(.*?)</[^<>]*parameter>',
        ),
    )
]
# A name that a JSON object of arguments follows: Mistral; DeepSeek V3.1; DeepSeek V3; gpt-oss and Kimi.
_BEFORE_ARGUMENTS = re.compile(
    rf"\[TOOL_CALLS\]({_NAME})(?:\[CALL_ID\]\w*)?\[ARGS\]\s*"
    rf"|(?<![\w.\-])({_NAME})<\uff5ctool\u2581sep\uff5c>\s*(?=[{{\"])"
    rf"|<\uff5ctool\u2581sep\uff5c>({_NAME})\s*```json\s*"
    rf"|(?:to=|<\|tool_call_begin\|>\s*)functions\.({_NAME})[^{{\"]{{0,100}}"
)
# What opens one call or several, whether or not they are well formed.
_OPENINGS = (
    *("<tool_call>", "<|tool_call>", "<|tool_call_start|>", "<|tool_call_begin|>", "<|tool_call|>", "<|python_tag|>"),
    *("<|python_start|>", "[TOOL_CALLS]", "<function=", "<function_calls>", 'invoke name="', "to=functions."),
    "<\uff5ctool\u2581call\u2581begin\uff5c>",
)
_GEMMA_CALL = re.compile(rf"<\|tool_call>call:({_NAME})(.*?)<tool_call\|>", re.DOTALL)
_GEMMA_QUOTE = '<|"|>'
_TAG = re.compile(r"<\|\w+\|?>|</?\w*(?:call|tool)\w*>")  # around calls, and no HTML in an argument
_CONSTANTS = {"true": True, "false": False, "null": None}
_PYTHON_CONSTANTS = {str(value): value for value in _CONSTANTS.values()}


def find_calls(text: str) -> list[Call]:
    """Return the calls in a text. If one cannot be read, the whole text stands for it, and equals only itself."""
    calls = _readable_calls(text)
    is_one_unread = max(map(text.count, _OPENINGS)) > len(calls)
    return [*calls, ("", " ".join(text.split()))] if is_one_unread else calls


def _readable_calls(text: str) -> list[Call]:
    """Return the calls that the first syntax to match finds."""
    for syntax in (_tagged_calls, _gemma_calls, _calls_after_names, _python_calls, _json_calls):
        with contextlib.suppress(RecursionError):
            if calls := [(name, frozen_json(arguments)) for name, arguments in syntax(text)]:
                return calls
    return []


def frozen_json(value: Any) -> object:
    """Return a JSON value in a hashable form, in which 1 equals 1.0 and not true, and keys have no order."""
    if isinstance(value, dict):
        return frozenset((key, frozen_json(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return ("list", *map(frozen_json, value))
    return (isinstance(value, bool), value if isinstance(value, str | int | float | None) else repr(value))


def _parsed(value: Any) -> Any:
    """Return the value of a text that is JSON, and anything else as it is."""
    with contextlib.suppress(ValueError, TypeError):
        return json.loads(value)
    return value


def _tagged_calls(text: str) -> Iterator[tuple[str, Any]]:
    """Each parameter has tags of its own. A body that holds more is taken whole, such as Llama 3.1's JSON object."""
    for call, parameter in _TAGGED:
        for name, body in call.findall(text):
            values = {key.strip(): value.strip() for key, value in parameter.findall(body)}
            arguments = {key: _PYTHON_CONSTANTS.get(value, _parsed(value)) for key, value in values.items()}
            yield name, _parsed(body.strip()) if parameter.sub("", body).strip() else arguments


def _gemma_calls(text: str) -> Iterator[tuple[str, Any]]:
    """Gemma 4 writes JSON with bare keys, and with a token in the place of each quotation mark."""
    for name, body in _GEMMA_CALL.findall(text):
        pieces = body.split(_GEMMA_QUOTE)
        pieces[::2] = [re.sub(rf"([{{,])\s*({_NAME})\s*:", r'\1"\2":', piece) for piece in pieces[::2]]
        pieces[1::2] = map(json.dumps, pieces[1::2])
        yield name, _parsed("".join(pieces))


def _calls_after_names(text: str) -> Iterator[tuple[str, Any]]:
    for found in _BEFORE_ARGUMENTS.finditer(text):
        with contextlib.suppress(ValueError):
            yield next(filter(None, found.groups())), _parsed(_DECODER.raw_decode(text, found.end())[0])


def _python_calls(text: str) -> Iterator[tuple[str, Any]]:
    """Llama 4 and LFM2 write `[f(x=1), g()]`, and OLMo writes a call on each line."""
    for piece in _TAG.split(text):
        try:
            values = [statement.value for statement in ast.parse(piece.strip()).body]  # type: ignore[attr-defined]
            calls = [call for each in values for call in (each.elts if isinstance(each, ast.List) else [each])]
            yield from [_python_call(call) for call in calls]
        except (SyntaxError, ValueError, TypeError, AttributeError, MemoryError):
            continue


def _python_call(call: Any) -> tuple[str, Any]:
    arguments = {each.arg: each.value for each in call.keywords} | dict(enumerate(call.args))
    return ast.unparse(call.func), {
        key: ast.literal_eval(_JsonConstants().visit(own)) for key, own in arguments.items()
    }


class _JsonConstants(ast.NodeTransformer):
    """Reads `true`, `false` and `null` as Python's constants. Some templates write them inside a Python call."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def _json_calls(text: str) -> Iterator[tuple[str, Any]]:
    """Most templates write `{"name": ..., "arguments": ...}`, between any tags."""
    end = 0
    for opening in re.finditer(r'\{\s*"', text):
        if opening.start() < end:
            continue
        with contextlib.suppress(ValueError):
            value, end = _DECODER.raw_decode(text, opening.start())
            yield from _calls_in(value)


def _calls_in(value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        return
    name = value.get("name", value.get("tool_name"))
    arguments = next((value[key] for key in ("arguments", "parameters", "args") if key in value), None)
    if isinstance(name, str) and (arguments is not None or value.keys() <= {"name", "id", "type"}):
        yield name, _parsed(arguments) or {}
        return
    for inner in (value.get("function"), *(listed if isinstance(listed := value.get("tool_calls"), list) else ())):
        yield from _calls_in(inner)
