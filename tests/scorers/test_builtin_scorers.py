"""The built-in scorers, and the intervals around their means."""

import json
import random

import pytest

from ftkit.data.chat.template import Template
from ftkit.evaluate.intervals import difference_estimate, ratio_estimate, score_estimate
from ftkit.scorers.builtin import final_number, json_match, token_f1, tool_calls
from ftkit.scorers.tool_calls import find_calls, frozen_json
from tests.data.tiny import byte_tokenizer, trl_template


@pytest.mark.parametrize(
    ("answer", "reference", "score"),
    [
        ("So she has 1,250 dollars.", "5 * 250 = <<5*250=1250>>1250\n#### 1250", 1),
        ("It is $18.00", "#### 18", 1),
        ("#### 18 (after 3 days)", "18", 1),
        ("#### Step 1\nAdd them.\nThat makes 7.", "7", 1),
        (r"\boxed{\frac{1}{2}} of 9", "0.5", 1),
        ("10 - 3 = 7, and 7-12", "-12", 0),
        ("It falls by -$12", "\u221212", 1),
        ("1,2,345", "2345", 1),
        ("<think>It is 4</think> I do not know", "4", 0),
        ("18, or is it 180", "18", 0),
        ("9" * 5000, "9", 0),
        ("4", "four", None),
    ],
)
def test_the_final_number(answer, reference, score):
    assert final_number(answer, reference) == score


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        ('{ "b":[1.0, true],\n"a":"é" }', 1),
        ('```json\n{"a": "\\u00e9", "b": [1, true]}\n```', 1),
        ('{"a": "é", "b": [1, 1]}', 0),
        ('{"a": "é", "b": [true, 1]}', 0),
        ('{"a": "é", "b": [1, true]} and more', 0),
        ("[" * 100_000, 0),
    ],
    ids=range(6),
)
def test_json_is_compared_by_its_value(answer, score):
    assert json_match(answer, '{"a": "é", "b": [1, true]}') == score and json_match(answer, "no JSON") is None


def test_token_f1_counts_each_word_as_often_as_both_have_it():
    assert token_f1("The cat, the CAT!", "the black cat") == pytest.approx(2 * 2 / 7)
    assert (token_f1("A", "the"), token_f1("", "yes"), token_f1("?", "!"), token_f1("北京市", "北京")) == (0, 0, 0, 0.8)


ARGUMENTS = {"city": "São Paulo, {SP}", "days": 3, "metric": True, "hours": [6, 18]}
TEMPLATES = [
    "qwen2_5",
    "qwen3_5_nothink",
    "llama3_1",
    "gemma4",
    "glm4moe",
    "glm5",
    "gptoss",
    "deepseekv3",
    "deepseekv3_v5",
]
TEMPLATES += ["mistral_medium_3_5", "lfm2_2_5_v4", "nemotron_3_nano", "olmo3_instruct", "deepseekv4_1_flash"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_is_read_as_each_template_writes_it(name):
    template = Template(byte_tokenizer(trl_template(name)), {})
    asked = [{"role": "user", "content": "Rain?"}]

    def written(arguments):
        call = {"id": "abcdefghi", "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
        return template.render([*asked, {"role": "assistant", "content": "", "tool_calls": [call]}]).rpartition(
            "Rain?"
        )[2]

    assert find_calls(written(ARGUMENTS)) == [("get_weather", frozen_json(ARGUMENTS))], written(ARGUMENTS)
    assert tool_calls(written(dict(reversed(ARGUMENTS.items()))), written(ARGUMENTS)) == 1
    assert tool_calls(written(ARGUMENTS | {"days": 4}), written(ARGUMENTS)) == 0


def test_calls_count_in_any_order_and_none_may_be_missing_or_added():
    one, two = (f"<tool_call>{json.dumps({'name': name, 'arguments': {'x': 1}})}</tool_call>" for name in "fg")
    assert tool_calls(two + one, one + two) == tool_calls("[g(x=1), f(x=1.0)]", one + two) == 1
    assert tool_calls(one, one + two) == tool_calls(one + one, one) == tool_calls(one[:-15], one) == 0
    assert (tool_calls(one, "It rains."), tool_calls("It pours.", "It rains.")) == (0, 1)


def test_the_intervals_have_their_textbook_values():
    assert score_estimate([1] * 81 + [0] * 182, range(263)) == pytest.approx((81 / 263, 0.2553, 0.3662), abs=1e-4)
    assert score_estimate([1] * 20, range(20)) == pytest.approx((1, 0.8389, 1), abs=1e-4)
    assert ratio_estimate(range(1, 11), [1] * 10, range(10)) == pytest.approx((5.5, 3.3341, 7.6659), abs=1e-3)
    assert ratio_estimate([3.0], [2], ["a"]).named("loss") == {"loss": 1.5}
    mean, low, high = difference_estimate([1] * 5, [1] * 5, range(5))
    assert low < mean == 0 < high


def test_the_intervals_hold_the_truth_also_where_a_rows_turns_agree():
    draw, held = random.Random(0), [0, 0]
    rows = [row for row in range(60) for _ in range(5)]
    for _ in range(400):
        ours, theirs = ([draw.random() < share for _ in range(60)] for share in (0.7, 0.5))
        ours, theirs = [ours[row] for row in rows], [theirs[row] for row in rows]
        for place, (estimate, truth) in enumerate(
            [(score_estimate(ours, rows), 0.7), (difference_estimate(ours, theirs, rows), 0.2)]
        ):
            held[place] += estimate.low <= truth <= estimate.high
    assert all(0.92 < count / 400 < 0.985 for count in held)
