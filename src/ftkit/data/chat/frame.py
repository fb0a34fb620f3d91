"""What a template writes around an answer, learned by rendering small probe chats."""

import re
from dataclasses import dataclass
from itertools import takewhile

from ftkit.data.chat.markers import TAG, mark, unmark
from ftkit.data.chat.messages import Message
from ftkit.data.chat.template import PROBE_TOOLS, Template, probe_call
from ftkit.data.rows import BadRow
from ftkit.errors import UserError

_ATOM = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
_ARGUMENT = "2468"


@dataclass(frozen=True)
class Closing:
    """The text that ends an answer, through its end-of-turn token."""

    within: str  # when another turn follows
    last: str  # at the end of the chat; empty where the template writes nothing there


@dataclass(frozen=True)
class Frame:
    """What a template writes before and after an answer, and after a tool call."""

    header: str  # opens every answer
    answer: Closing
    call: Closing
    prompt_goes_on: bool  # the generation prompt has more after the header, such as `<think>`


def shared_start(one: str, other: str) -> str:
    """Return the common prefix in whole tags and words, so that `<think>` and `</think>` share nothing."""
    pairs = zip(_ATOM.finditer(one), _ATOM.finditer(other), strict=False)
    return "".join(left[0] for left, _ in takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))


def learn_frame(template: Template, end_token: str | None) -> Frame:
    """Find the template's `Frame` by comparing its renderings of one, two and four messages."""
    chat = mark([{"role": role, "content": "x"} for role in ("user", "assistant") * 2])
    try:
        whole, single = unmark(template.render(chat)), unmark(template.render(chat[:2]))
        bare, asking = (unmark(template.render(chat[:1], ask=ask)) for ask in (False, True))
        opening = whole.text[whole.ends[0] : whole.starts[1]]
        within, last = whole.text[whole.ends[1] : whole.starts[2]], single.text[single.ends[1] :]
        closed, prompt = bare.text[bare.ends[0] :], asking.text[asking.ends[0] :]
    except (BadRow, KeyError) as error:
        cause = error if isinstance(error, BadRow) else "it leaves out some of the messages."
        raise UserError(
            f"Cannot find the assistant's turns in a plain chat of two questions and answers: {cause} "
            "Choose another template with dataset.chat_template."
        ) from error
    if prompt == closed:  # it never writes a generation prompt, or always does
        header = opening[len(shared_start(opening, closed)) :]
        unasked = _unasked_prompt(last, closed)
    else:
        header, unasked = shared_start(opening, prompt)[len(shared_start(opening, closed)) :], ""
    answer = _closing(within, last.removesuffix(unasked), end_token)
    call = _call_closing(template, chat[0], answer, unasked, end_token)
    return Frame(header, answer, call, prompt != closed and not (header and prompt.endswith(header)))


def _unasked_prompt(after_answer: str, after_question: str) -> str:
    """Return the assistant's header if the template ends every chat with it, whoever spoke last."""
    ending = "".join(_common_ending(after_answer, after_question))
    first_tag = re.search(TAG, after_answer)
    if first_tag is None or not re.search(r"assistant|model", ending, re.IGNORECASE):
        return ""
    return min(ending, after_answer[first_tag.end() :], key=len)


def _common_ending(one: str, other: str) -> list[str]:
    """Return the tags, words and characters with which both texts end."""
    pairs = zip(reversed(_ATOM.findall(one)), reversed(_ATOM.findall(other)), strict=False)
    return [left for left, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1]


def _closing(within: str, last: str, end_token: str | None) -> Closing:
    """Find the end of an answer's turn in what follows its text, `within` a chat and as its `last` turn."""
    if shared := shared_start(within, last).rstrip():
        return Closing(*[_through(shared, end_token)] * 2)
    # The two differ, or the model ends its turn by opening the next one, as with GLM's <|user|>.
    return Closing(_next_tag(within, end_token), _through(last.rstrip(), end_token))


def _through(text: str, end_token: str | None) -> str:
    """Cut a text after its first end token."""
    return "".join(text.partition(end_token)[:2]) if end_token else text


def _next_tag(text: str, end_token: str | None) -> str:
    """Return the tag or end token with which a text begins, if any."""
    found = re.match(rf"\s*(?:{TAG}|{re.escape(end_token or '</s>')})", text)
    return found[0] if found else ""


def _call_closing(
    template: Template, question: Message, answer: Closing, unasked: str, end_token: str | None
) -> Closing:
    """Find what ends a tool call. Only the last tag counts, since what precedes it depends on the arguments."""
    result = {"role": "tool", "content": "x", "name": "probe", "tool_call_id": "probe0001"}
    chat = [question, probe_call({"key": _ARGUMENT}), mark([result] * 3)[2]]
    try:
        answered, alone = unmark(template.render(chat, PROBE_TOOLS)), unmark(template.render(chat[:2], PROBE_TOOLS))
        within = answered.text[answered.text.rindex(_ARGUMENT) : answered.starts[2]]
        last = alone.text[alone.text.rindex(_ARGUMENT) :].removesuffix(unasked)
    except (BadRow, ValueError, KeyError):
        return answer  # rows with calls are checked one by one
    shared = shared_start(within, last).rstrip()
    if _last_tag(answer.within) and _last_tag(answer.within) in shared:
        return Closing(*[_last_tag(answer.within)] * 2)
    ends_alike = not last[len(shared) :].strip()
    if ends_alike and answer.last:
        return Closing(*[_last_tag(shared)] * 2)
    return Closing(_next_tag(within[len(shared) :], end_token).strip(), _last_tag(last) if answer.last else "")


def _last_tag(text: str) -> str:
    return "".join(re.findall(TAG, text)[-1:]) or text.strip()[-8:]
