"""A chat template in Go's template language, for Ollama.

Ollama before 0.30 cannot run Jinja, and silently sends the bare question in place of a template that it does not know.
Jinja cannot be translated in general. But nearly every chat template writes a fixed text between one message and the
next, which depends only on their roles. Those texts are read off the rendered template, and then tested on other chats.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

Messages = Sequence[Mapping[str, Any]]
Render = Callable[[Messages], str | None]  # a chat's prompt, or None if the template refuses the chat

_START, _END = "start", "end"
_ROLES = {"s": "system", "u": "user", "a": "assistant"}
_LEARNED_FROM = ("u", "su", "uau", "uasu")
_MARKER = re.compile(r"Qx\dxQ")
_BLANKS = "".join(map(chr, range(33)))
# Go's templates have no function that trims, and no arithmetic: `len (slice $text 1)` is the last byte's index.
_TRIM = (
    "{{ range len $text }}{{ if le (index $text 0) 32 }}{{ $text = slice $text 1 }}{{ else }}{{ break }}{{ end }}"
    "{{ end }}{{ range len $text }}{{ $last := len (slice $text 1) }}{{ if le (index $text $last) 32 }}"
    "{{ $text = slice $text 0 $last }}{{ else }}{{ break }}{{ end }}{{ end }}"
)
_SITUATIONS = {
    "a system message of the request's own": [("system", "Be brief."), ("user", "Hi")],
    "several turns": [("user", "A"), ("assistant", "B"), ("user", "C"), ("assistant", "D"), ("user", "E")],
    "a system message and several turns": [("system", "S"), ("user", "A"), ("assistant", "B"), ("user", "C")],
    "reasoning in an earlier answer": [("user", "A"), ("assistant", "<think>\nB\n</think>\n\nC"), ("user", "D")],
    "white space around a message": [("user", "\n A \n"), ("assistant", "\n B \n"), ("user", " C ")],
}


@dataclass(frozen=True)
class GoTemplate:
    """`between` has the text between two messages, by their roles. `trimmed` roles lose their outer white space."""

    between: Mapping[tuple[str, str], str]
    trimmed: frozenset[str]

    def render(self, messages: Messages) -> str | None:
        """Return the prompt that Ollama makes of a chat with this template, or None if it refuses the chat."""
        roles = [_START, *(each["role"] for each in messages), _END]
        if any(pair not in self.between for pair in pairwise(roles)):
            return None
        if not all(isinstance(each.get("content"), str) for each in messages):
            return None
        texts = (each["content"].strip(_BLANKS if each["role"] in self.trimmed else "") for each in messages)
        return "".join(self.between[pair] + text for pair, text in zip(pairwise(roles), [*texts, ""], strict=True))

    def differences(self, render: Render) -> list[str]:
        """Name the kinds of chat for which this template gives another prompt than the original."""
        chats = {name: [{"role": role, "content": text} for role, text in chat] for name, chat in _SITUATIONS.items()}
        return [name for name, chat in chats.items() if render(chat) not in (None, self.render(chat))]

    def source(self, without: str = "") -> str:
        """Return the Go template, in ASCII and without triple quotes. `without` is cut from the prompt's start."""
        lines = [f'{{{{- $previous := "{_START}" }}}}', "{{- range .Messages }}"]
        lines.append('{{- $roles := printf "%s %s" $previous .Role }}')
        for number, (pair, text) in enumerate(each for each in self.between.items() if each[0][1] != _END):
            literal = go_string(text.removeprefix(without) if pair[0] == _START else text)
            lines.append(f'{{{{- {"else if" if number else "if"} eq $roles "{" ".join(pair)}" }}}}{{{{ {literal} }}}}')
        # Calling a template that does not exist is the only way to raise an error.
        lines += ['{{- else }}{{ template "This model takes no messages in this order of roles" . }}', "{{- end }}"]
        lines.append("{{- $text := .Content }}")
        if self.trimmed:
            lines.append(f"{{{{- if eq .Role {' '.join(map(go_string, sorted(self.trimmed)))} }}}}{_TRIM}{{{{ end }}}}")
        lines += ["{{- $text }}{{ $previous = .Role }}", "{{- end }}"]
        lines.append(f'{{{{- if eq $previous "user" }}}}{{{{ {go_string(self.between["user", _END])} }}}}{{{{ end }}}}')
        return "\n".join(lines)


def learn_template(render: Render) -> GoTemplate | None:
    """Return the Go template for a chat template, or None if even a single question would get another prompt."""
    between: dict[tuple[str, str], str] = {}
    trimmed = set()
    for letters in _LEARNED_FROM:
        roles = [_ROLES[letter] for letter in letters]
        markers = [f"Qx{number}xQ" for number in range(len(roles))]
        prompt = render([{"role": role, "content": text} for role, text in zip(roles, markers, strict=True)])
        if prompt is None or _MARKER.findall(prompt) != markers:
            continue
        for pair, text in zip(pairwise([_START, *roles, _END]), _MARKER.split(prompt), strict=True):
            between.setdefault(pair, text)
        padded = render([{"role": role, "content": f"\t{text}\t"} for role, text in zip(roles, markers, strict=True)])
        trimmed |= {role for role, text in zip(roles, markers, strict=True) if f"{text}\t" not in (padded or "")}
    if (_START, "user") not in between:
        return None
    # Ollama drops the first messages of a chat that is too long, so an answer may come first.
    for first in (_START, "system"):
        if (first, "user") in between and ("user", "assistant") in between:
            between[first, "assistant"] = between[first, "user"] + between["user", "assistant"]
    template = GoTemplate(between, frozenset(trimmed))
    question = [{"role": "user", "content": 'Is "1 < 2" & é\ntrue?'}]
    return template if template.render(question) == render(question) else None


def go_string(text: str) -> str:
    """Spell a text as a Go string literal that is safe in a Modelfile, whose parser drops unprintable characters."""

    def spelled(character: str) -> str:
        if character == "\n":
            return "\\n"
        if " " <= character <= "~" and character not in '"\\':
            return character
        return f"\\u{ord(character):04x}" if ord(character) < 0x10000 else f"\\U{ord(character):08x}"

    return f'"{"".join(map(spelled, text))}"'
