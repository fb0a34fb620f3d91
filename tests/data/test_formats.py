"""Each format and its spellings, from the columns to the supervised tokens."""

import json

import pytest

from ftkit.data.chat.template import DEFAULT_TEMPLATE, PROBE_TOOLS
from ftkit.data.pairs import refuse_equal_answers
from ftkit.data.prepare import prepare_data
from ftkit.errors import UserError
from tests.data.tiny import VOCABULARY, assistant, byte_tokenizer, chat, trl_template, turn, user

SYSTEM = "<|im_start|>system\ns<|im_end|>\n"


def untrained(text):
    return text.replace("⟦", "").replace("⟧", "")


def sharegpt(*turns):
    return {"conversations": [{"from": role, "value": text} for role, text in turns]}


@pytest.mark.parametrize(
    ("row", "name", "expected"),
    [
        (chat("q", "a"), "messages", turn("q", "a")),
        (chat("q", "a")["messages"], "messages", turn("q", "a")),
        (
            {" Messages": [{"Role": " USER ", "Content": "q"}, {"role": "Assistant", "content": "a"}]},
            "messages",
            turn("q", "a"),
        ),
        ({"messages": json.dumps(chat("q", "a")["messages"])}, "messages", turn("q", "a")),
        ({"messages": repr(chat("q", "a")["messages"])}, "messages", turn("q", "a")),
        (chat([{"type": "text", "text": "q"}, {"type": "text", "text": "r"}], "a"), "messages", turn("qr", "a")),
        (
            {"messages": [{"role": "developer", "content": "s"}, user("q"), assistant("a")]},
            "messages",
            SYSTEM + turn("q", "a"),
        ),
        (
            {"messages": [user("q"), assistant("a", weight=0), user("r"), assistant("b", weight=1)]},
            "messages",
            untrained(turn("q", "a")) + turn("r", "b"),
        ),
        (sharegpt(("human", "q"), ("gpt", "a")) | {"system": "s"}, "sharegpt", SYSTEM + turn("q", "a")),
        ({"instruction": "q", "input": "", "output": "a", "text": "both"}, "alpaca", turn("q", "a")),
        ({"instruction": "q", "context": "c", "response": "a"}, "alpaca", turn("q\n\nc", "a")),
        (
            {"instruction": "r", "input": "i", "output": "b", "system": "s", "history": [["q", "a"]]},
            "alpaca",
            SYSTEM + turn("q", "a") + turn("r\n\ni", "b"),
        ),
        ({"prompt": "q", "completion": "a"}, "prompt_completion", turn("q", "a")),
        ({"Question": "q", "Answer": 42}, "prompt_completion", turn("q", "42")),
        ({"input": "q", "output": "a"}, "prompt_completion", turn("q", "a")),
        (
            {"prompt": chat("q", "a", "r")["messages"], "completion": [assistant("b")]},
            "prompt_completion",
            untrained(turn("q", "a")) + turn("r", "b"),
        ),
        ({"text": "t", "url": "u"}, "text", "⟦t</s>⟧"),
    ],
)
def test_detected_format(pipeline, told, row, name, expected):
    data = pipeline.prepare([row, row])
    assert pipeline.show(data.train) == [expected] * 2
    assert f"2 rows of {name} (reads " in told(data)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"question": "q", "chosen_response": "a", "rejected_response": "b"},
        {"prompt": [user("q")], "chosen": [assistant("a")], "rejected": [assistant("b")]},
        {"chosen": chat("q", "a")["messages"], "rejected": chat("q", "b")["messages"]},
        {"prompt": "q", "chosen": chat("q", "a")["messages"], "rejected": chat("q", "b")["messages"], **chat("q", "a")},
        {"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"},
        sharegpt(("human", "q")) | {"chosen": {"from": "gpt", "value": "a"}, "rejected": {"from": "gpt", "value": "b"}},
        {"input": chat("q"), "preferred_output": [assistant("a")], "non_preferred_output": [assistant("b")]},
    ],
)
def test_preference_spellings(pipeline, told, row):
    both = pipeline.prepare([row], pairs=True)
    assert (pipeline.show(both.train), pipeline.show(both.train_rejected)) == ([turn("q", "a")], [turn("q", "b")])
    supervised = pipeline.prepare([row])
    assert (pipeline.show(supervised.train), supervised.train_rejected) == ([turn("q", "a")], None)
    assert "takes the chosen answers" in told(supervised)


def test_pairs_are_dropped_and_held_out_whole(pipeline):
    rows = [{"prompt": f"q{n}", "chosen": "a", "rejected": "b" * (99 if n == 0 else 1)} for n in range(9)]
    data = pipeline.prepare(rows, pairs=True, max_seq_len=60, on_overflow="drop", val_fraction=0.25)
    assert (len(data.train), len(data.validation)) == (6, 2)
    for chosen, rejected in ((data.train, data.train_rejected), (data.validation, data.validation_rejected)):
        assert [text.replace("⟦a", "⟦b") for text in pipeline.show(chosen)] == pipeline.show(rejected)
    with pytest.raises(UserError, match="pairs are needed"):
        pipeline.prepare([chat("q", "a")], pairs=True)


def test_sharegpt_function_calls_equal_openai_tool_calls(pipeline):
    pipeline.tokenizer = byte_tokenizer(trl_template("qwen2_5"))
    function = {"name": "probe", "arguments": {"key": "x"}}
    row = sharegpt(("human", "q"), ("function_call", json.dumps(function)), ("observation", "seen"), ("gpt", "a"))
    data = pipeline.prepare([row | {"tools": json.dumps([PROBE_TOOLS[0]["function"]])}])
    calling = assistant("", tool_calls=[{"type": "function", "function": function}])
    messages = [user("q"), calling, {"role": "tool", "content": "seen"}, assistant("a")]
    assert (
        data.train[0].input_ids.tolist() == pipeline.tokenizer.apply_chat_template(messages, PROBE_TOOLS)["input_ids"]
    )
    assert f"⟦<tool_call>\n{json.dumps(function)}\n</tool_call><|im_end|>⟧" in pipeline.show(data.train)[0]


def test_train_on_and_system_prompt(pipeline):
    rows, whole = [chat("q", "a", "r", "b")], turn("q", "a") + turn("r", "b")
    assert pipeline.shown(rows, train_on="last") == [untrained(turn("q", "a")) + turn("r", "b")]
    assert pipeline.shown(rows, train_on="all") == [f"⟦{untrained(whole)}⟧"]
    own = {"messages": [{"role": "system", "content": "s"}, user("q"), assistant("a")]}
    assert pipeline.shown([*rows, own], system_prompt="x") == [
        SYSTEM.replace("\ns", "\nx") + whole,
        SYSTEM + turn("q", "a"),
    ]


def test_base_model_continues_prompts_and_gets_a_template_only_for_chats(pipeline):
    pipeline.tokenizer = byte_tokenizer(None, adds_start=True)
    assert pipeline.shown([{"prompt": "2+2=", "completion": "4"}]) == ["<s>2+2=⟦4</s>⟧"]
    assert pipeline.shown([{"chosen": "It is blue", "rejected": "It is black"}]) == ["<s>It is⟦ blue</s>⟧"]
    assert pipeline.tokenizer.chat_template is None
    for _ in range(2):  # the second time from the cache
        pipeline.tokenizer = byte_tokenizer(None, adds_start=True)
        assert pipeline.shown([chat("q", "a", "r", "b")]) == [
            "<s>### User:\nq\n\n### Assistant:\n⟦a</s>⟧\n\n### User:\nr\n\n### Assistant:\n⟦b</s>⟧"
        ]
        assert pipeline.tokenizer.chat_template == DEFAULT_TEMPLATE


def test_tokens_are_used_as_they_are_without_a_tokenizer(pipeline):
    rows = [{"input_ids": [5, 6, 7], "labels": [-100, 9, 7]}, {"input_ids": [5, 0], "labels": [-100, -100]}]
    data = prepare_data(pipeline.config(path=pipeline.write(rows)), None)
    assert [{"input_ids": e.input_ids.tolist(), "labels": e.labels.tolist()} for e in data.train] == rows
    padded = {"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0], "completion_mask": [0, 0, 1, 1]}
    assert pipeline.prepare([padded]).train[0].labels.tolist() == [-100, -100, 7]
    with pytest.raises(UserError, match="no tokenizer files"):
        prepare_data(pipeline.config(path=pipeline.write([chat("q", "a")])), None)


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        (
            {"text": "t", "category": "c"},
            {},
            "text, category.*dataset.columns.prompt=text dataset.columns.completion=category",
        ),
        ({"prompt": "q", "answer": "a", "solution": "b"}, {}, "dataset.columns.completion=answer or .*=solution"),
        ({"prompt": "q", "completion": "a", **chat("q", "a")}, {}, "dataset.format=messages or"),
        ({"text": "t"}, {"format": "alpaca"}, "None of them is known as the prompt"),
        ({"text": "t", "label": "c"}, {"columns": {"prompt": "txt"}}, "no column txt .* Did you mean text"),
        ({"text": "t", "label": "c"}, {"columns": {"prompt": "text"}}, "dataset.columns.completion=label"),
        ({"text": "t", "a": "c"}, {"format": "text", "columns": {"chosen": "a"}}, "chosen does not apply"),
    ],
)
def test_unclear_columns_are_listed_with_the_override(pipeline, row, keys, message):
    with pytest.raises(UserError, match=message):
        pipeline.prepare([row], **keys)


def test_optional_columns_that_only_late_rows_have_are_read(pipeline):
    row = {"instruction": "q", "output": "a"}
    assert pipeline.shown([row] * 70 + [row | {"input": "i", "System": "s"}])[-1] == SYSTEM + turn("q\n\ni", "a")


def test_named_columns(pipeline, told):
    data = pipeline.prepare(
        [{"Text": "q", "category": "a", "context": "x"}], columns={"prompt": "text", "completion": "category"}
    )
    assert pipeline.show(data.train) == [turn("q", "a")]
    assert "reads Text as prompt, category as completion; ignores context" in told(data)


@pytest.mark.parametrize(
    ("good", "bad", "cause"),
    [
        (chat("q", "a"), {"messages": [user("q"), {"role": "asistant", "content": "a"}]}, "Did you mean assistant"),
        (chat("q", "a"), {"messages": [user("q"), {"role": "assistant"}]}, "message 2 has no content"),
        (chat("q", "a"), {"messages": [user("q"), assistant("a", weight=0.5)]}, "weight 0.5"),
        (chat("q", "a"), {"messages": ["q", "a"]}, "must be an object"),
        (chat("q", "a"), {"messages": [user("q")] * 4097}, "more than 4,096 messages"),
        (chat("q", "a"), chat([{"type": "input_audio", "input_audio": {}}], "a"), "input_audio"),
        (chat("q", "a"), {"messages": []}, "empty or missing"),
        (chat("q", "a"), 7, "must be an object"),
        ({"prompt": "q", "completion": "a"}, {"prompt": "q", "compeltion": "a"}, "completion is empty"),
        ({"prompt": "q", "completion": "a"}, {"prompt": "q", "completion": {"x": 1}}, "completion must be text"),
        ({"input_ids": [1, 2]}, {"input_ids": [1, VOCABULARY]}, "outside the model's vocabulary"),
        ({"input_ids": [1, 2]}, {"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [1, 2], "labels": [1, 2]}, {"input_ids": [1, 2], "labels": [1, -1]}, "labels holds -1"),
        ({"input_ids": [1, 2], "labels": [1, 2]}, {"input_ids": [1, 2], "labels": [2]}, "2 input_ids and 1 labels"),
    ],
)
def test_bad_row_is_named_or_skipped_and_counted(pipeline, told, good, bad, cause):
    with pytest.raises(UserError, match=rf"data\.jsonl:2: .*{cause}.*dataset.on_error=skip"):
        pipeline.prepare([good, bad, good])
    data = pipeline.prepare([good, bad, good], on_error="skip")
    assert [data.train.origin(index)[-2:] for index in range(len(data.train))] == [":1", ":3"]
    assert "1 row skipped as bad" in told(data)


def test_pairs_whose_answers_are_equal_after_truncation(pipeline, told):
    rows = [{"prompt": "q", "chosen": "a" * 200 + "b", "rejected": "a" * length + "c"} for length in (200, 1)]
    refuse_equal_answers(data := pipeline.prepare(rows, pairs=True, max_seq_len=99, on_overflow="truncate"))
    assert "1 row whose chosen and rejected" in told(data)
    with pytest.raises(UserError, match="in every pair, the chosen and the rejected answer are equal"):
        refuse_equal_answers(pipeline.prepare(rows[:1], pairs=True, max_seq_len=99, on_overflow="truncate"))
