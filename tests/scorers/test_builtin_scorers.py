"""The built-in scorers, and the intervals around their means."""

import json
import random

import pytest

from ftkit.data.chat.template import Template
from ftkit.evaluate.intervals import difference_estimate, ratio_estimate, score_estimate
from ftkit.generation.stopping import Stop
from ftkit.scorers.builtin import final_number, json_match, token_f1, tool_calls
from ftkit.scorers.questions import Question
from ftkit.scorers.scorer import Answer, BuiltInScorer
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
        ("<think>It is 4", "4", 0),
        ("#### 18\nThat took 2 steps.", "18", 1),
        ("So \\boxed{7}.\n#### Check\nIt took 2 steps.", "7", 1),
        ("<answer>3 + 4 = 7</answer> in 1 step", "7", 1),
        (r"\boxed{2\frac{1}{2}}", "2.5", 1),
        ("It takes 3 1/2 hours", "1 1/2", 0),
        ("The area is 18 m^2.", "The area is 20 m^2.", 0),
        (r"The area is $18 \text{ cm}^{2}$.", "18", 1),
        ("It falls at 9.8 m/s^2", "9.8", 1),
        (r"\boxed{\$10,\!000}", "10000", 1),
        (r"\boxed{x = -\dfrac34 \text{ km}}", "-0.75", 1),
        (r"\boxed{90^\circ}", "90", 1),
        (r"\boxed{\textbf{25}\%}", "25", 1),
        (r"\boxed{18 dollars}", "18", 1),
        (r"about $1.5 \times 10^{3}$", "1500", 1),
        ("It is 2^10", "1024", 1),
        ("Es sind 3,5 Liter", "Es sind 7,5 Liter", 0),
        ("It is \u201312", "-12", 1),
        ("答案是18。", "#### 18", 1),
        (r"\boxed{2\sqrt{3}}", r"\boxed{2\sqrt{5}}", 0),
        (r"So it is $\boxed{2 \sqrt3}$.", r"2\sqrt{3}", 1),
        (r"\boxed{3}", r"2\sqrt{3}", 0),
        (r"\boxed{3\pi}", "3", 0),
        (r"\boxed{3\pi^2}", r"3\pi", 0),
        (r"\boxed{18 \text{ cm}^2}", "18 m^2", 1),
        (r"\boxed{(1, 2)}", "(3, 2)", 0),
        (r"\boxed{\left( 3, \frac{\pi}{2} \right)}", r"(3,\dfrac{\pi}{2})", 1),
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


def test_token_f1_keeps_numbers_and_words_with_vowel_signs_whole():
    assert token_f1("किताब", "कातिब") == token_f1("3.5", "5.3") == token_f1("-5", "5") == 0
    assert (
        token_f1("cafe\u0301 \uff21", "Café a") == token_f1("$1,000.", "1000") == token_f1("2nd-rate", "2nd rate") == 1
    )


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma4_v10", "mistral_medium_3_5", "glm4moe"])
def test_reasoning_and_its_marks_are_no_part_of_an_answer(name):
    template = Template(byte_tokenizer(trl_template(name)), {})
    reasoning = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "Perhaps 9")
    chat = [{"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "[1]", **reasoning}]
    text = template.render(chat).rpartition("Rain?")[2].rpartition("[1]")[0]
    assert "Perhaps 9" in text and json_match(text + "[1]", "[1]") == 1 and token_f1(text + "cat", text + "dog") == 0


def test_an_answer_that_is_cut_off_in_reasoning_which_its_prompt_opened_is_wrong():
    tokenizer = byte_tokenizer()
    stop = Stop(tokenizer, frozenset([end := tokenizer.eos_token_id]), "")

    def score(prompt, answer, *ending):
        prompt, reference, answer = (tokenizer.encode(each, add_special_tokens=False) for each in (prompt, "4", answer))
        return BuiltInScorer("final_number")([Answer(Question(0, prompt, [*reference, end], stop), [*answer, *ending])])

    assert score("Sum?<think>\n", "Perhaps 4") == [0]
    assert score("Sum?<think>\n", "Hm</think>4") == score("Sum?<think>\n", "4", end) == score("Sum?", "So 4") == [1]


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


def test_a_malformed_call_is_wrong_and_is_not_taken_for_none():
    good, bad = '<tool_call>{"name": "f", "arguments": {}}</tool_call>', '<tool_call>{"name": "f", "argu</tool_call>'
    assert tool_calls(bad, "It rains.") == tool_calls(good + bad, good) == tool_calls("<think>Hm", "It rains.") == 0
    unread = "<|tool_call_start|>[get-weather(city='L'Aquila')]<|tool_call_end|>"
    assert (tool_calls("It rains.", unread), tool_calls(unread, unread)) == (0, 1)


@pytest.mark.parametrize(
    "call",
    [
        '<tool_call>{"name": "open", "arguments": {"path": "src/functions.py", "mode": "MODE"}}</tool_call>',
        '<function=open>{"mode": "MODE"}</function>',
        '<function_calls>send(body={"html": "<b>MODE</b>"})</function_calls>',
    ],
)
def test_every_argument_counts(call):
    assert tool_calls(call.replace("MODE", "r"), call.replace("MODE", "w")) == 0
    assert tool_calls(call.replace('": ', '":'), call) == 1


def test_the_intervals_have_their_textbook_values():
    assert score_estimate([1] * 81 + [0] * 182, range(263)) == pytest.approx((81 / 263, 0.2553, 0.3662), abs=1e-4)
    assert score_estimate([1] * 20, range(20)) == pytest.approx((1, 0.8389, 1), abs=1e-4)
    assert ratio_estimate(range(1, 11), [1] * 10, range(10)) == pytest.approx((5.5, 3.3341, 7.6659), abs=1e-3)
    assert ratio_estimate([3.0], [2], ["a"]).named("loss") == {"loss": 1.5}
    mean, low, high = difference_estimate([1] * 5, [1] * 5, range(5))
    assert low < mean == 0 < high
    assert difference_estimate([1] * 50, [1] * 50, [*range(5)] * 10) == pytest.approx((mean, low, high))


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
