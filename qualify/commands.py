"""Checks of the commands other than `run`. They start from a random adapter, and compare with transformers + PEFT."""

import json
import math
from pathlib import Path

from qualify.context import Context, expect, ftkit
from qualify.models import Reference, model_folder, write_random_adapter
from qualify.rows import write_rows

_NEW_TOKENS = 8
_EXACT = "model.dtype=float32"  # a random model's likeliest tokens lie so close that bfloat16 would pick others


def _base_and_adapter(context: Context, shape: str) -> tuple[Path, Path]:
    base = model_folder(context, shape)
    return base, write_random_adapter(base, context.folder / "adapter")


def doctor(context: Context) -> str:
    report = ftkit("doctor", *(["--quick"] if context.device == "cpu" else []))
    return f"no row failed\n\n```\n{report}```"


def evaluate(context: Context, shape: str) -> str:
    """`ftkit eval` finds PEFT's loss, and its batched answers are those that PEFT gives one by one."""
    base, adapter = _base_and_adapter(context, shape)
    chats, wrong = write_rows(data := context.folder / "rows.jsonl", "chats", 4), context.folder / "wrong.jsonl"
    options = ("--json", f"--wrong={wrong}", f"--max-new-tokens={_NEW_TOKENS}")
    loss = json.loads(ftkit("eval", adapter, f"dataset.path={data}", f"device={context.device}", _EXACT, *options))[
        "loss"
    ]
    reference = Reference(base, adapter)
    expected_loss = reference.loss(chats)
    expect(math.isclose(loss, expected_loss, rel_tol=1e-4), f"the loss is {loss}, and PEFT finds {expected_loss}")
    answers = sorted(json.loads(line)["answer"].strip() for line in wrong.read_text("utf-8").splitlines())
    expected = sorted(reference.answer(chat["messages"][0]["content"], _NEW_TOKENS) for chat in chats)
    expect(answers == expected, f"the answers are {answers}, and PEFT gives {expected}")
    return f"the loss of {loss:.4f} and all {len(answers)} answers are PEFT's"


def generate(context: Context, shape: str) -> str:
    """`ftkit generate` gives PEFT's answer in float32, and an answer in the default dtype."""
    base, adapter = _base_and_adapter(context, shape)
    question = "Which colours?"
    words = (adapter, f"--prompt={question}", f"--max-new-tokens={_NEW_TOKENS}", f"device={context.device}")
    answer, expected = ftkit("generate", *words, _EXACT).strip(), Reference(base, adapter).answer(question, _NEW_TOKENS)
    expect(expected != Reference(base).answer(question, _NEW_TOKENS), "the adapter changes nothing, so this is no test")
    expect(answer == expected, f"the answer is {answer!r}, and PEFT gives {expected!r}")
    if context.device != "cpu":
        expect(ftkit("generate", *words).strip(), "there is no answer in bfloat16")
    return "the answer is PEFT's"


def merge(context: Context, shape: str) -> str:
    """Plain transformers finds the same loss with the merged model as PEFT does with the adapter.

    The command's own check generates on the device, with the trained model and with the merged one.
    """
    base, adapter = _base_and_adapter(context, shape)
    chats = write_rows(context.folder / "rows.jsonl", "chats", 2)
    ftkit("merge", adapter, merged := context.folder / "merged", _EXACT, f"device={context.device}")
    expect(
        "greedy answers are the same" in (merged / "README.md").read_text(), "the merged model's answers are unchecked"
    )
    loss, expected = Reference(merged).loss(chats), Reference(base, adapter).loss(chats)
    detail = f"the merged model's loss is {loss:.5f}, and PEFT finds {expected:.5f}"
    expect(math.isclose(loss, expected, rel_tol=1e-5), detail)
    return detail
