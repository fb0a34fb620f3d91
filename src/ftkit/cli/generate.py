"""`ftkit generate`: one answer from an adapter, a chat with it, or its answers to a file of prompts."""

import contextlib
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ftkit.cli.adapter_arguments import BASE_MODEL_KEYS, AdapterParser, at_least_one
from ftkit.errors import UserError
from ftkit.evaluate.lines_file import new_file
from ftkit.runtime import log

if TYPE_CHECKING:
    from ftkit.evaluate.answering import Answerer
    from ftkit.runtime.world import World

_KEYS = (
    *BASE_MODEL_KEYS,
    "dataset.system_prompt",
    "dataset.chat_template",
    "dataset.transform",
    "dataset.processor_kwargs",
    "model.attention",
    "parallel.",
    "train.self_check",
    "device",
    "seed",
)


def main(argv: list[str]) -> None:
    """Check the arguments, and answer a prompt, a file of prompts or a chat."""
    about = "Answer with an adapter, or a merged model. Without --prompt or --input, chat with it."
    parser = AdapterParser("ftkit generate", about, _KEYS)
    parser.takes_whole_model, add = True, parser.add_argument
    add("--prompt", metavar="TEXT", help="answer this, and stop")
    add("--input", metavar="FILE", help="answer each row of this file, which has a prompt or messages")
    add("--output", metavar="FILE", help="write those rows to this new JSON Lines file, with their answers")
    add("--tools", metavar="FILE", help="offer the tools in this JSON file, a list of their schemas")
    add("--image", action="append", default=[], metavar="FILE", help="show it with the first question; may repeat")
    add("--max-new-tokens", type=at_least_one, default=512, metavar="N", help="of each answer (default: 512)")
    add("--temperature", type=float, default=0.0, metavar="T", help="sample at this temperature (default: 0, greedy)")
    add("--top-p", type=float, default=1.0, metavar="P", help="sample from the likeliest tokens that add up to this")
    add("--batch-size", type=at_least_one, metavar="N", help="most rows of --input answered at a time on a rank")
    add("--raw", action="store_true", help="continue the text as it is, without the chat template")
    add("--base", action="store_true", help="answer with the base model instead, to compare")
    arguments, settings = parser.parse_settings(argv)
    has_input = arguments.input is not None
    mistakes = {
        "--temperature must be 0 or more": not 0 <= arguments.temperature < float("inf"),
        "--top-p must be above 0 and at most 1": not 0 < arguments.top_p <= 1,
        "--top-p needs a --temperature above 0": arguments.top_p < 1 and not arguments.temperature,
        "--image and --tools need the chat template, which --raw leaves out": arguments.raw
        and (arguments.image or arguments.tools),
        "--prompt is empty": arguments.prompt is not None and not arguments.prompt.strip(),
        "--input and --output go together": has_input != (arguments.output is not None),
        "--input cannot go with --prompt or --image. Its rows may have images": has_input
        and (arguments.prompt or arguments.image),
        "--batch-size applies to --input": arguments.batch_size and not has_input,
    }
    for mistake in (text for text, is_made in mistakes.items() if is_made):
        parser.error(mistake)
    output, tools = new_file(arguments.output, "--output"), _read_tools(arguments.tools)
    # torch comes in only now, so that help and mistakes in the arguments answer at once.
    from ftkit.evaluate.answering import Answerer, AnswerOptions
    from ftkit.evaluate.trained_model import open_trained_model

    sampling = (arguments.max_new_tokens, arguments.temperature, arguments.top_p)
    with open_trained_model(settings) as model:
        answerer = Answerer(model, AnswerOptions(*sampling, tools, arguments.raw, arguments.base))
        if output is not None:
            answerer.answer_file(arguments.input, output, arguments.batch_size)
        elif arguments.prompt is not None:
            answerer.stream({"prompt": arguments.prompt, "images": arguments.image or None}, _show)
        else:
            answerer.load(arguments.image)
            _chat(answerer, arguments.image, model.world)


def _read_tools(path: str | None) -> list[Any] | None:
    """Read `--tools`: a list of schemas, one schema, or an object with such a list in `tools`."""
    if path is None:
        return None
    try:
        tools = json.loads(Path(path).expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read --tools {path} as JSON: {error}") from error
    tools = tools.get("tools", [tools]) if isinstance(tools, dict) else tools
    if not (isinstance(tools, list) and tools and all(isinstance(each, dict) for each in tools)):
        raise UserError(f"--tools {path} must hold a list of tools, each an object with a name and its parameters.")
    return tools


def _chat(answerer: "Answerer", images: list[str], world: "World") -> None:
    """Take each line of rank 0's input as the next question. The `images` go with the first one of each chat."""
    from ftkit.scorers.scorer import on_first_rank

    typing = sys.stdin.isatty() and world.size == 1
    if typing:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` editing and a history)
        log.info("/new starts again, Ctrl-C stops an answer, and /exit or Ctrl-D ends the chat.")
    messages: list[dict[str, str]] = []
    while (question := on_first_rank(world, _read_line)).strip() != "/exit":
        if question.strip() == "/new":
            messages = []
        elif question.strip():
            asked = [*messages, {"role": "user", "content": answerer.prompter.worded(question)}]
            try:
                answer = answerer.stream({"messages": asked, "images": images or None}, _show)
                messages = [*asked, {"role": "assistant", "content": answer}]
            except (KeyboardInterrupt, UserError) as error:
                if not typing:
                    raise
                _show("\n")
                log.warn(f"{str(error) or 'Stopped.'} That question is not kept in the chat.")


def _read_line() -> str:
    """Return the next line of the input. Its end counts as /exit."""
    try:
        return input("> " if sys.stdin.isatty() and sys.stdout.isatty() else "")
    except EOFError:
        return "/exit"
    except UnicodeDecodeError as error:
        raise UserError(f"The input is not {error.encoding} text. Save it so, or set PYTHONIOENCODING.") from error


def _show(piece: str) -> None:
    """Print a piece of an answer at once. A terminal gets its control characters spelled out."""
    text = log.printable(piece) if sys.stdout.isatty() else piece
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
