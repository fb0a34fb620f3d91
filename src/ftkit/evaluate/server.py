"""A client for an OpenAI-compatible server, which `ftkit eval --server` puts its questions to."""

import json
import os
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from typing import Any, NamedTuple

from ftkit.data.rows import excerpt
from ftkit.errors import UserError
from ftkit.evaluate.progress import reporting_progress

# Not OPENAI_API_KEY, which would go to any server that the user scores.
KEY_VARIABLE = "FTKIT_SERVER_API_KEY"
_BUSY = (429, 502, 503, 504)
_WAITS = (1, 3, 9, 27)  # seconds before each further try
_TIMEOUT = 600
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


class Asked(NamedTuple):
    """A chat's messages, or a text to continue."""

    prompt: str | list[dict[str, Any]]
    max_new_tokens: int
    where: str = ""  # names it in an error
    tools: list[dict[str, Any]] | None = None
    switches: Mapping[str, Any] = {}  # of the chat template


class Reply(NamedTuple):
    text: str  # with any tool calls after it, as JSON
    finished: bool  # false if the limit on new tokens cut it off


class NotFound(UserError):
    """The server has no such endpoint or model."""


class Server:
    """Asks for greedy answers. `url` is the server's address, with or without `/v1`."""

    def __init__(self, url: str, model: str | None = None) -> None:
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.query:
            raise UserError(f"--server takes an address such as http://localhost:8000. A key goes in {KEY_VARIABLE}.")
        base = url.rstrip("/").removesuffix("/chat/completions")
        self._base = base if parts.path.strip("/") else f"{base}/v1"
        # A proxy from the environment cannot reach this machine's server, and would get the rows and the key.
        proxies: dict[str, str] | None = {} if parts.hostname in _THIS_MACHINE else None
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies))
        self.model = model or self._served_model()

    def answer_all(self, questions: Sequence[Asked], at_a_time: int) -> list[Reply]:
        """Return a reply to each question, in order."""
        replies: list[Reply] = []
        threads = ThreadPoolExecutor(at_a_time)
        try:
            with reporting_progress("Asking the server") as progress:
                for reply in threads.map(self.answer, questions):
                    replies.append(reply)
                    progress(len(replies) / len(questions))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return replies

    def answer(self, asked: Asked) -> Reply:
        # Servers have defaults of their own for sampling and penalties.
        body: dict[str, Any] = {"model": self.model, "max_tokens": asked.max_new_tokens, "temperature": 0, "top_p": 1}
        body |= {"frequency_penalty": 0, "presence_penalty": 0}
        if isinstance(asked.prompt, str):
            found = self._call("completions", body | {"prompt": asked.prompt}, asked.where)
        else:
            optional = {"tools": asked.tools, "chat_template_kwargs": dict(asked.switches)}
            body |= {"messages": list(map(as_sent, asked.prompt))} | {
                name: own for name, own in optional.items() if own
            }
            found = self._call("chat/completions", body, asked.where)
        try:
            choice = found["choices"][0]
            text = choice["text"] if isinstance(asked.prompt, str) else _text_of(choice["message"])
            return Reply("".join([text]), choice.get("finish_reason") != "length")
        except (LookupError, TypeError, AttributeError) as error:
            raise UserError(
                f"{asked.where}: {self._base} did not answer as OpenAI's API does: {excerpt(found)}"
            ) from error

    def _served_model(self) -> str:
        """Return the server's one model. vLLM also lists an adapter's base, which is not the one to score."""
        try:
            listed = self._call("models", None, "--server")["data"]
            names = [each["id"] for each in listed if each.get("parent")] or [each["id"] for each in listed]
        except NotFound:
            return "default"  # a server that lists no models has one
        except (LookupError, TypeError, AttributeError) as error:
            raise UserError(f"{self._base}/models is no list of models. Name one with --server-model.") from error
        if len(names) != 1:
            raise UserError(f"{self._base} serves {excerpt(names)}. Name the one to score with --server-model.")
        return str(names[0])

    def _call(self, path: str, body: Any, where: str) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self._base}/{path}", data, {"Content-Type": "application/json"})
        if key := os.environ.get(KEY_VARIABLE):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        waits = iter(_WAITS)
        while True:
            try:
                with self._opener.open(request, timeout=_TIMEOUT) as response:
                    return json.load(response)
            except urllib.error.HTTPError as error:
                if error.code not in _BUSY or (wait := next(waits, None)) is None:
                    said = error.read(300).decode(errors="replace")
                    hint = f" Its key goes in {KEY_VARIABLE}." if error.code in (401, 403) else ""
                    kind = NotFound if error.code in (404, 405, 501) else UserError
                    raise kind(f"{where}: {request.full_url} answered {error.code}: {said}{hint}") from error
                time.sleep(wait)
            except (OSError, ValueError, HTTPException) as error:
                raise UserError(f"{where}: no usable answer from {request.full_url}: {error}") from error


def as_sent(message: dict[str, Any]) -> dict[str, Any]:
    """The API takes a call's arguments as JSON text, where a chat template takes an object."""
    calls = [
        {"id": f"call_{number}", "type": "function", **call, "function": _with_text_arguments(call["function"])}
        for number, call in enumerate(message.get("tool_calls", ()))
    ]
    return message | {"tool_calls": calls} if calls else message


def _with_text_arguments(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments", {})
    return function | {"arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}


def _text_of(message: Mapping[str, Any]) -> str:
    """Return a message as one text. A server has taken its reasoning and its tool calls apart."""
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    calls = [
        json.dumps({name: call["function"].get(name) for name in ("name", "arguments")})
        for call in message.get("tool_calls") or ()
    ]
    text = "\n".join([message.get("content") or "", *calls])
    return f"<think>\n{reasoning.strip()}\n</think>\n\n{text}" if reasoning else text
