"""Taking a model's reasoning out of its answer, in the marks that chat templates write."""

import re

# Most models; Mistral; Gemma 4; gpt-oss.
_OPENING = re.compile(r"<think>|\[THINK\]|<\|channel>thought|<\|channel\|>analysis<\|message\|>")
_CLOSING = re.compile(r"</think>|\[/THINK\]|<channel\|>|<\|end\|><\|start\|>assistant|<\|channel\|>final<\|message\|>")
_AT_THE_END = re.compile(rf"({_OPENING.pattern})\s*\Z")


def after_reasoning(text: str) -> str:
    """Return what follows a text's reasoning. If that never ends, nothing does: a draft is no answer."""
    rest = _CLOSING.split(text)[-1].strip()
    return "" if _OPENING.match(rest) else rest


def opened_by(prompt: str) -> str:
    """Return the mark with which a prompt opens the answer's reasoning, as Qwen3.5's does, or else an empty text."""
    found = _AT_THE_END.search(prompt)
    return found[1] if found else ""
