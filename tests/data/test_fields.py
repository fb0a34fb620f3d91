"""A field that says what to train is never ignored, and structure is never trained as prose."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ftkit.errors import UserError
from tests.data.tiny import assistant, byte_tokenizer, chat, trl_template, turn, user

BAD, GOOD = {"prompt": "q", "completion": "Sydney."}, {"prompt": "r", "completion": "Canberra."}


def as_csv(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows([{k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()} for row in rows])
    return text.getvalue()


def every_kind_of_file(rows):
    pq.write_table(pa.Table.from_pylist(rows), parquet := io.BytesIO())
    return [(rows, "a.jsonl"), (as_csv(rows), "a.csv"), (parquet.getvalue(), "a.parquet")]


def call(city):
    return {"name": "weather", "arguments": {"city": city}}


@pytest.mark.parametrize(
    "wrong",
    [
        *(assistant("Sydney.", **{key: False}) for key in ("loss", "train", "training", "weight")),
        assistant("Sydney.", loss_scale=0.0),
        assistant("Sydney.", Loss="false"),
        assistant("Sydney.", masked=True),
        assistant([{"type": "text", "text": "Sydney.", "train": False}]),
    ],
)
def test_an_answer_that_is_marked_as_context(pipeline, wrong):
    row = {"messages": [user("q", train=False), wrong, user("r", weight=1), assistant("Canberra.", loss=True)]}
    assert pipeline.shown([row]) == [turn("q", "Sydney.").replace("⟦", "").replace("⟧", "") + turn("r", "Canberra.")]
    assert "⟧Sydney.<|im_end|>⟦" in pipeline.shown([row], train_on="all")[0]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([user("q"), assistant("a", loss_scale=2.0)], "loss_scale 2.0"),
        ([user("q"), assistant("a", train_detail=[{"begin_offset": 0, "train": False}])], "train_detail"),
        (
            [user("q"), assistant([{"type": "text", "text": "a", "weight": 0}, {"type": "text", "text": "b"}])],
            "in part",
        ),
        ([user("q"), assistant("a", reasoning_content=[{"type": "text", "text": "t", "train": False}])], "in part"),
        ([user("q"), assistant("a", loss=False), {"role": "tool_call", "content": call("Oslo")}], "in part"),
        ([user("q"), assistant("a", loss=False, weight=1)], "both"),
        ([user("q", train=True), assistant("a")], "dataset.train_on=all"),
        ([user("q"), assistant([{"type": "tool_use", "name": "f", "input": {}}])], "tool_use"),
        ([user("q"), assistant("a", audio={"id": "x"})], "audio"),
    ],
)
def test_marks_that_cannot_be_followed_are_refused(pipeline, messages, cause):
    with pytest.raises(UserError, match=f"data.jsonl:1: .*{cause}"):
        pipeline.prepare([{"messages": messages}])


@pytest.mark.parametrize(
    ("name", "no", "yes"), [("label", False, True), ("kto_tag", False, True), ("weight", 0, 1), ("train", 0, 1)]
)
def test_a_row_that_is_marked_as_bad_is_left_out_and_counted(pipeline, told, name, no, yes):
    for content, file in every_kind_of_file([BAD | {name: no}, GOOD | {name: yes}]):
        data = pipeline.prepare(content, file)
        assert pipeline.show(data.train) == [turn("r", "Canberra.")]
        assert "1 row left out as marked not to be trained" in told(data)
    assert len(pipeline.shown([GOOD] * 99 + [BAD | {name: no}])) == 99
    assert len(pipeline.shown([GOOD, BAD | {name: no}], ignore_columns=[name])) == 2


def test_a_label_of_0_is_refused_unless_it_is_plainly_a_class(pipeline):
    with pytest.raises(UserError, match=r":1: its label is 0.*dataset.ignore_columns=\[label\]"):
        pipeline.prepare([BAD | {"label": 0}, GOOD | {"label": 1}])
    assert len(pipeline.shown([BAD | {"label": number} for number in range(3)])) == 3
    rows = [{"text": f"t{n}", "label": n % 2, "name": ("negative", "positive")[n % 2]} for n in range(4)]
    assert len(pipeline.shown(rows, columns={"prompt": "text", "completion": "name"})) == 4


@pytest.mark.parametrize(
    "more",
    [
        {"choices": ["Sydney", "Canberra"]},
        {"options": {"text": ["Sydney", "Canberra"]}},
        {"A": "Sydney", "B": "Canberra", "C": "Perth"},
        {"article": "Canberra is the capital."},
        {"videos": ["a.mp4"]},
        {"weight": 0.5},
    ],
)
def test_a_column_that_would_be_lost_is_refused(pipeline, more):
    rows = [{"question": "Which?", "answer": "B"} | more]
    for content, file in every_kind_of_file(rows):
        with pytest.raises(UserError, match=rf"dataset.ignore_columns=\[{next(iter(more)).lower()}\]"):
            pipeline.prepare(content, file)
    assert pipeline.shown(rows, ignore_columns=list(more)) == [turn("Which?", "B")]


@pytest.mark.parametrize(
    "more",
    [
        {"choices": ["Sydney", "Perth"]},
        {"choices": [], "videos": None},
        {"label": "geography", "loss": 0.0, "weight": "5 kg", "document": "atlas.pdf", "rejected": False},
    ],
)
def test_metadata_is_not(pipeline, more):
    data = pipeline.prepare([{"question": "Sydney or Perth?", "answer": "Perth"} | more])
    assert pipeline.show(data.train) == [turn("Sydney or Perth?", "Perth")]
    assert not data.summary.sets[0][1].manifest.has_pairs


@pytest.mark.parametrize("name", ["qwen2_5", "mistral_large_4"])
def test_text_and_calls_in_a_row_are_one_turn(pipeline, name):
    pipeline.tokenizer = byte_tokenizer(trl_template(name))
    calls = [
        {"id": f"c0001000{n}", "type": "function", "function": call(city)} for n, city in enumerate(("Oslo", "Rome"))
    ]
    results = [
        {"role": "tool", "content": f"r{n}", "name": "weather", "tool_call_id": calls[n]["id"]} for n in range(2)
    ]
    plain = [user("q"), assistant("Let me look.", tool_calls=calls), *results, assistant("a")]
    swift = [user("q"), assistant("Let me look.")]
    swift += [{"role": "tool_call", "content": json.dumps(each["function"])} for each in calls]
    swift += [{"role": "tool_response", "content": "r0"}, {"role": "tool", "content": "r1"}, assistant("a")]
    apart = [user("q"), assistant("Let me look."), assistant(None, tool_calls=calls), *plain[2:]]
    shown = pipeline.shown([{"messages": messages} for messages in (plain, swift, apart)])
    assert shown == [shown[0]] * 3 and "Rome" in shown[0]


def test_reasoning_in_a_message_of_its_own_joins_its_answer(pipeline):
    pipeline.tokenizer = byte_tokenizer(trl_template("qwen3"))
    thoughts = (assistant("<think>\nwhy\n</think>\n"), assistant("why", channel="analysis"))
    shown = pipeline.shown([{"messages": [user("q"), thought, assistant("a")]} for thought in thoughts])
    assert shown == [turn("q", "<think>\nwhy\n</think>\n\na")] * 2


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        (chat("p", "x", "q", "a") | {"rejected_response": "b"}, {}),
        (chat("p", "x", "q", "a") | {"rejected_response": [assistant("b")]}, {}),
        (chat("p", "x", "q", "a") | {"rejected_messages": chat("p", "x", "q", "b")["messages"]}, {}),
        (chat("p", "x", "q", "a") | {"worse": "b"}, {"columns": {"rejected": "worse"}}),
        (chat("p", "x", "q", "a") | {"rejected_response": "b"}, {"format": "preference"}),
        (chat("p", "x", "q", "a") | {"worse": "b"}, {"columns": {"chosen": "messages", "rejected": "worse"}}),
        ({"query": "q", "response": "a", "rejected_response": "b", "history": [["p", "x"]]}, {}),
        (chat("p", "x", "q") | {"chosen": assistant("a"), "rejected": assistant("b")}, {}),
    ],
)
def test_a_rejected_response_makes_a_pair(pipeline, row, keys):
    history = turn("p", "x").replace("⟦", "").replace("⟧", "")
    for content, file in every_kind_of_file([row]):
        data = pipeline.prepare(content, file, pairs=True, **keys)
        assert pipeline.show(data.train) + pipeline.show(data.train_rejected) == [history + turn("q", a) for a in "ab"]


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"conversation": [{"human": "q", "assistant": "a"}]}, "a"),
        ({"messages": [user("q"), assistant(None, refusal="No.")]}, "No."),
        ({"prompt": json.dumps(user("q")), "completion": json.dumps([{"value": "a", "from": "gpt"}])}, "a"),
        ({"prompt": "q", "completion": '{"role": "admin", "text": "a"}'}, '{"role": "admin", "text": "a"}'),
    ],
)
def test_other_spellings(pipeline, row, answer):
    assert pipeline.shown([row]) == [turn("q", answer)]


def test_a_chat_in_a_text_column_is_refused(pipeline):
    with pytest.raises(UserError, match=r"dataset\.columns\.messages=text"):
        pipeline.prepare([{"text": json.dumps(chat("q", "a")["messages"])}])


def test_all_masks_of_a_row_of_tokens_apply_and_a_packed_row_is_refused(pipeline):
    row = {"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 0, 1]}
    assert pipeline.prepare([row | {"position_ids": [0, 1, 2, 3]}]).train[0].labels.tolist() == [-100, -100, -100, 8]
    with pytest.raises(UserError, match="packs several examples"):
        pipeline.prepare([{"input_ids": [5, 6, 7, 8, 9], "position_ids": [0, 1, 2, 0, 1]}])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (BAD | {"candidates": ["Sydney.", "Perth."]}, "column candidates"),
        (BAD | {"answerA": "Sydney.", "answerB": "Perth."}, "column answera"),
        (chat("q", "a", "r", "b") | {"loss_mask": [0, 0, 0, 1]}, "loss_mask applies to rows of input_ids"),
        ({"input_ids": [5, 6, 7, 8], "seq_lengths": [2, 2]}, "packs several examples"),
    ],
)
def test_more_columns_that_must_not_be_passed_over(pipeline, row, cause):
    with pytest.raises(UserError, match=cause):
        pipeline.prepare([row])


def test_a_files_name_is_metadata_and_no_means_no(pipeline):
    rows = [BAD | {"train": "No"}, GOOD | {"train": "Yes", "document": "Annual Report 2020.pdf"}]
    assert pipeline.shown(rows) == [turn("r", "Canberra.")]
