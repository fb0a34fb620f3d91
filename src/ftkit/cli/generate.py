"""`ftkit generate`: one answer from an adapter, or a chat with it."""

import contextlib
import sys
from typing import TYPE_CHECKING

from ftkit.cli.adapter_arguments import BASE_MODEL_KEYS, AdapterParser, at_least_one
from ftkit.errors import UserError
from ftkit.runtime import log

if TYPE_CHECKING:
    from ftkit.inference.conversation import Conversation

_KEYS = (
    *BASE_MODEL_KEYS,
    "dataset.system_prompt",
    "dataset.chat_template",
    "dataset.processor_kwargs",
    "device",
    "seed",
)


def main(argv: list[str]) -> None:
    parser = AdapterParser("ftkit generate", "Answer with an adapter. Without --prompt, chat with it.", _KEYS)
    add = parser.add_argument
    add("--prompt", metavar="TEXT", help="answer this, and stop")
    add("--image", action="append", default=[], metavar="FILE", help="show it with the first question; may repeat")
    add("--max-new-tokens", type=at_least_one, default=512, metavar="N", help="of each answer (default: 512)")
    add("--temperature", type=float, default=0.0, metavar="T", help="sample at this temperature (default: 0, greedy)")
    add("--top-p", type=float, default=1.0, metavar="P", help="sample from the likeliest tokens that add up to this")
    add("--raw", action="store_true", help="continue the text as it is, without the chat template")
    add("--base", action="store_true", help="answer with the base model instead, to compare")
    arguments, settings = parser.parse_settings(argv)
    if not 0 <= arguments.temperature < float("inf") or not 0 < arguments.top_p <= 1:
        parser.error("--temperature must be 0 or more, and --top-p above 0 and at most 1")
    if arguments.top_p < 1 and not arguments.temperature:
        parser.error("--top-p needs a --temperature above 0")
    if arguments.image and arguments.raw:
        parser.error("--image needs the chat template, which --raw leaves out")
    if arguments.prompt is not None and not arguments.prompt.strip():
        parser.error("--prompt is empty")
    # torch comes in only now, so that help and mistakes in the arguments answer at once.
    from ftkit.inference.conversation import Conversation, Manner

    manner = Manner(arguments.max_new_tokens, arguments.temperature, arguments.top_p, arguments.raw, arguments.base)
    conversation = Conversation(settings, manner, arguments.image)
    if arguments.prompt is None:
        _chat(conversation)
    else:
        conversation.answer(arguments.prompt, _show)


def _chat(conversation: "Conversation") -> None:
    """Each line of the input is a question."""
    typing = sys.stdin.isatty()
    if typing:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` editing and a history)
        log.info("/new starts again, Ctrl-C stops an answer, and /exit or Ctrl-D ends the chat.")
    while True:
        try:
            question = input("> " if typing and sys.stdout.isatty() else "")
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise UserError(f"The input is not {error.encoding} text. Save it so, or set PYTHONIOENCODING.") from error
        if question.strip() == "/exit":
            return
        if question.strip() == "/new":
            conversation.forget()
        elif question.strip():
            try:
                conversation.answer(question, _show)
            except (KeyboardInterrupt, UserError) as error:
                if not typing:
                    raise
                _show("\n")
                log.warn(f"{str(error) or 'Stopped.'} That question is not kept in the chat.")


def _show(piece: str) -> None:
    text = log.printable(piece) if sys.stdout.isatty() else piece
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
