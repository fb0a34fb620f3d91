"""Every real template that trl ships, and the faults that other tools have had with templates."""

import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ftkit.data.chat.spans import SpanFinder
from ftkit.data.chat.template import PROBE_TOOLS, Template
from ftkit.data.rows import BadRow
from ftkit.errors import UserError
from tests.data.tiny import CHATML, TRL_TEMPLATES, assistant, byte_tokenizer, chat, trl_template, turn, user

NAMES = sorted(file.stem for file in TRL_TEMPLATES.glob("*.jinja"))
PLAIN = chat("First question?", "First answer.", "Second question?", "Second answer.")["messages"]
TAGS = r"(?:\s*<[^<>]+>)+"


def call(value, number=1):
    function = {"name": "probe", "arguments": {"key": value}}
    return assistant("", tool_calls=[{"id": f"call0000{number}", "type": "function", "function": function}])


def result(text):
    return {"role": "tool", "content": text, "name": "probe", "tool_call_id": "call00001"}


@cache
def finder_for(name):
    return SpanFinder(Template(byte_tokenizer(trl_template(name)), {}), "</s>")


def answers(rendered):
    return [rendered.text[start:end] for start, end in rendered.spans.values()]


def reference(tokenizer, messages, **options):
    """transformers' own rendering; templates of vision models need each text as a list of parts."""
    parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    needs_parts = (
        re.search(r"\['type'\]|selectattr\('type'", tokenizer.chat_template) and "string" not in tokenizer.chat_template
    )
    needs_parts = needs_parts and "image" in tokenizer.chat_template
    return tokenizer.apply_chat_template(parts if needs_parts else messages, **options)


def test_trl_ships_the_templates_that_these_tests_rely_on():
    assert len(NAMES) > 100


@pytest.mark.parametrize("name", NAMES)
def test_real_template(name):
    tokenizer, finder = byte_tokenizer(trl_template(name)), finder_for(name)
    rendered = finder.render(PLAIN, None)
    own = reference(tokenizer, PLAIN, tokenize=False)
    if name.startswith("glm") and not own.rstrip().endswith("<|user|>"):  # it leaves the last answer open
        assert rendered.text.removesuffix("<|user|>").rstrip() == own.rstrip()
    else:
        assert rendered.text == own
        assert rendered == finder.by_markers(PLAIN, None, rendered.text)

    first, second = answers(rendered)
    assert re.search(rf"First answer\.{TAGS}\Z", first)
    assert re.search(rf"Second answer\.{TAGS}\Z", second)
    for answer in (first, second):
        assert "question" not in answer
        assert not re.search("assistant|model|chatbot", answer.partition("answer")[0], re.IGNORECASE)
    asked = reference(tokenizer, PLAIN[:3], add_generation_prompt=True, tokenize=False)
    if rendered.text.startswith(asked):
        assert rendered.spans[3][0] == len(asked)

    # A user who quotes a whole chat, in the template's own tokens, moves nothing.
    quoting = [user(rendered.text), PLAIN[1], user(f"{asked} and "), PLAIN[3]]
    assert answers(finder.render(quoting, None)) == [first, second]


@pytest.mark.parametrize("name", NAMES)
def test_real_template_with_tools_is_right_or_refuses(name):
    messages = [user("Question?"), call("Oslo"), result("Sunny"), assistant("Answer.")]
    try:
        calling, answering = answers(finder_for(name).render(messages, PROBE_TOOLS))
    except BadRow as refusal:
        assert "chat template" in str(refusal)
        assert not re.match(r"qwen3(_training)?$|llama3_2|gptoss|glm|gemma4|nemotron|mistral_large", name)
        return
    assert re.search(rf"Oslo.*{TAGS}\Z", calling, re.DOTALL)
    assert re.search(r"Answer\.(\s*<[^<>]+>)*\Z", answering)
    assert not re.search("Question|Sunny|Answer", calling)
    assert not re.search("Sunny|Oslo", answering)


@pytest.mark.parametrize("name", ["smollm2", "llama3", "gemma3", "phi4", "qwen2_5", "cohere", "olmo3_instruct"])
def test_spans_agree_with_generation_marks(pipeline, name):
    pipeline.tokenizer = tokenizer = byte_tokenizer(trl_template(f"{name}_training"))
    marked = tokenizer.apply_chat_template(PLAIN, return_assistant_tokens_mask=True)
    example = pipeline.prepare([{"messages": PLAIN}]).train[0]
    assert example.input_ids.tolist() == marked["input_ids"]
    differing = example.input_ids[(example.labels != -100) != marked["assistant_masks"]]
    assert tokenizer.decode(differing).strip() == ""  # some marks include the line break after the turn


TEXTS = st.lists(
    st.sampled_from(["a", " ", "\n", "é", "7", "<|im_end|>", "<|im_start|>assistant\n", "[/INST]", "</s>", "/nothink"]),
    max_size=6,
).map("".join)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["smollm2", "llama3_1", "qwen3", "mistral", "glm4moe", "gemma3"]), TEXTS, TEXTS, TEXTS)
def test_no_prompt_moves_the_spans(name, first, second, answer):
    finder = finder_for(name)
    replies = [assistant(f"A{answer}"), assistant(f"B{answer}")]
    expected = answers(finder.render([user("q"), replies[0], user("q"), replies[1]], None))
    assert answers(finder.render([user(first), replies[0], user(second), replies[1]], None)) == expected
    assert all(reply["content"].strip() in span for reply, span in zip(replies, expected, strict=True))


def test_real_end_tokens_are_supervised_when_they_are_also_the_pad_token(pipeline):
    pipeline.tokenizer = byte_tokenizer(eos_token="<|im_end|>", pad_token="<|im_end|>")
    assert pipeline.shown([chat("q", "a", "r", "b")]) == [turn("q", "a") + turn("r", "b")]


def test_one_start_token_when_template_and_tokenizer_both_add_it(pipeline):
    pipeline.tokenizer = byte_tokenizer("{{ bos_token }}" + CHATML, adds_start=True)
    assert pipeline.shown([chat("q", "a")]) == ["<s>" + turn("q", "a")]
    assert pipeline.shown([{"text": "<s>t</s>"}, {"text": "t"}]) == ["⟦<s>t</s>⟧"] * 2


def test_end_token_outside_the_generation_marks_is_supervised(pipeline):
    content = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    template = CHATML.replace("{{ m.content }}", content + "{% else %}{{ m.content }}{% endif %}")
    pipeline.tokenizer = byte_tokenizer(template)
    assert pipeline.shown([chat("q", "a")]) == [turn("q", "a")]


@pytest.mark.parametrize("thought", [assistant("a", reasoning="why"), assistant("<think>\nwhy\n</think>\n\na")])
def test_template_that_drops_earlier_reasoning(pipeline, told, thought):
    pipeline.tokenizer = byte_tokenizer(trl_template("qwen3"))
    rows = [{"messages": [user("q"), thought, user("r"), thought]}]
    reasoned = "<think>\nwhy\n</think>\n\na"
    apart = [turn("q", reasoned), re.sub("[⟦⟧]", "", turn("q", "a")) + turn("r", reasoned)]
    assert pipeline.shown(rows) == pipeline.shown(rows, split_turns=True) == apart
    assert "1 row split into several examples" in told(pipeline.prepare(rows))

    whole = pipeline.prepare(rows, split_turns=False)
    assert whole.train[0].input_ids.tolist() == pipeline.tokenizer.apply_chat_template(rows[0]["messages"])["input_ids"]
    assert pipeline.show(whole.train) == [turn("q", "a") + turn("r", reasoned)]
    assert "dataset.split_turns=auto" in told(whole)


def test_switches_reach_the_template_from_the_config_and_the_row(pipeline):
    pipeline.tokenizer = byte_tokenizer(trl_template("qwen3"))
    rows = [chat("q", "a"), chat("q", "a") | {"chat_template_kwargs": {"enable_thinking": True}}]
    off, on = pipeline.shown(rows, chat_template_kwargs={"enable_thinking": False})
    assert off.endswith("<think>\n\n</think>\n\n⟦a<|im_end|>⟧\n")
    assert on.endswith("⟦<think>\n\n</think>\n\na<|im_end|>⟧\n")
    with pytest.raises(UserError, match="enable_thinkng is not a switch"):
        pipeline.prepare(rows, chat_template_kwargs={"enable_thinkng": False})


def test_tool_arguments_keep_their_types_and_json_text_is_not_quoted_twice(pipeline):
    pipeline.tokenizer = byte_tokenizer(trl_template("qwen2_5"))
    as_json = assistant(None, tool_calls=[{"function": {"name": "probe", "arguments": '{"key": [1]}'}}])
    shown = pipeline.shown([{"messages": [user("q"), message]} for message in (call("7"), call(7), call(7.5), as_json)])
    assert [re.search('"arguments": (.*)}', text)[1] for text in shown] == [
        '{"key": "7"}', '{"key": 7}', '{"key": 7.5}', '{"key": [1]}'
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        (CHATML, {"messages": [user("q"), call("x")]}, "the call of probe.*dataset.chat_template=builtin:tools"),
        (CHATML, chat("q", "a") | {"tools": PROBE_TOOLS}, r"the tools.*ignore_columns=\[tools\]"),
        (CHATML, {"messages": [user("q"), assistant("a", thinking="why")]}, r"reasoning.*ignore_columns=\[reasoning"),
        (
            CHATML.replace("in messages", "in messages[-4:] if m.role != 'system'"),
            chat("q", "a") | {"system": "s"},
            "system",
        ),
        (
            trl_template("llama3_1"),
            {"messages": [user("q"), call("x") | {"content": "Wait."}]},
            "the text of message 2",
        ),
        (
            trl_template("gptoss"),
            {"messages": [user("q"), assistant("probe, probe", tool_calls=call("x")["tool_calls"] * 2)]},
            "only one of the calls",
        ),
    ],
    ids=["call", "tools", "reasoning", "system", "text beside a call", "second call"],
)
def test_content_that_the_template_leaves_out_makes_a_bad_row(pipeline, template, row, cause):
    pipeline.tokenizer = byte_tokenizer(template)
    with pytest.raises(UserError, match=f"data.jsonl:1: the chat template .*{cause}"):
        pipeline.prepare([row])


def test_reasoning_and_tools_can_be_set_aside(pipeline):
    row = {"messages": [user("q"), assistant("a", thinking="why")], "tools": PROBE_TOOLS}
    assert pipeline.shown([row], ignore_columns=["reasoning", "Tools"]) == [turn("q", "a")]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHATML.partition("{% if add")[0], [turn("q", "a") + turn("r", "b")]),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token if m.role == 'assistant' }}\n"
            "{% endfor %}",
            ["user: q\nassistant: ⟦a</s>⟧\nuser: r\nassistant: ⟦b</s>⟧\n"],
        ),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
            "{{ 'assistant: ' if add_generation_prompt else eos_token }}",
            ["user: q\nassistant: ⟦a\n</s>⟧", "user: q\nassistant: a\nuser: r\nassistant: ⟦b\n</s>⟧"],
        ),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
            "{{ 'assistant: ' * add_generation_prompt }}",
            ["user: q\nassistant: ⟦a</s>⟧", "user: q\nassistant: a\nuser: r\nassistant: ⟦b</s>⟧"],
        ),
    ],
    ids=["no generation prompt", "plain words", "one end token for the chat", "no end token"],
)
def test_templates_of_users(pipeline, template, expected):
    pipeline.tokenizer = byte_tokenizer(template)
    assert pipeline.shown([chat("q", "a", "r", "b")]) == expected


def test_unusual_orders_of_turns(pipeline):
    messages = [
        assistant("hi"),
        user("q"),
        assistant("a", weight=0),
        assistant("b"),
        user("r"),
        assistant("", weight=0),
        user("s"),
    ]
    supervised = re.findall("⟦(.*?)⟧", pipeline.shown([{"messages": messages}])[0], re.DOTALL)
    assert supervised == ["hi<|im_end|>", "b<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for m in messages %}", "not valid Jinja"),
        ("{{ messages[-1].content }}", "Cannot find the assistant's turns"),
    ],
)
def test_unusable_template_is_refused_even_when_bad_rows_are_skipped(pipeline, template, message):
    pipeline.tokenizer = byte_tokenizer(template)
    with pytest.raises(UserError, match=message):
        pipeline.prepare([chat("q", "a")], on_error="skip")


def test_tokenizer_without_offsets(pipeline):
    from transformers import ByT5Tokenizer

    pipeline.tokenizer = ByT5Tokenizer(extra_ids=0, chat_template=CHATML)
    assert pipeline.shown([chat("q", "é", "r", "b")]) == [turn("q", "é") + turn("r", "b")]
