"""The prompt that is trained is the prompt that will be sent, and the token that ends an answer is trained."""

import re
import tempfile

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from ftkit.data.chat import examples
from ftkit.data.chat.template import DEFAULT_TEMPLATE, PROBE_TOOLS, Template
from ftkit.data.tokenizer import load_tokenizer
from ftkit.errors import UserError
from tests.data.tiny import (
    CHATML,
    TRL_TEMPLATES,
    assistant,
    byte_tokenizer,
    chat,
    trl_template,
    user,
    write_model,
)

NAMES = sorted(file.stem for file in TRL_TEMPLATES.glob("*.jinja") if "training" not in file.stem)
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]


def word_tokenizer(pipeline, kind, template=None):
    """Whole words are tokens, with the space before them, as in real vocabularies."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    if kind == "bytes":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
    alphabet = [*pre_tokenizers.ByteLevel.alphabet(), "\n"]
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["Answer: the end", "user: a assistant: the", "use </ s > tags"] * 9, trainer)
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    pipeline.tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named)
    write_model(pipeline.model, vocab_size=len(pipeline.tokenizer))
    return pipeline.tokenizer


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize(("prompt", "completion"), [("Answer: ", "the end"), ("Answer: th", "e"), ("Answer:", " the")])
def test_a_raw_prompt_keeps_its_own_tokens(pipeline, kind, prompt, completion):
    tokenizer = word_tokenizer(pipeline, kind)
    (example,) = pipeline.prepare([{"prompt": prompt, "completion": completion}]).train
    assert example.input_ids[example.labels == -100].tolist() == tokenizer(prompt)["input_ids"]
    assert tokenizer.decode(example.input_ids) == f"{prompt}{completion}</s>"


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_so_does_a_templates_prompt_that_ends_in_a_space(pipeline, kind):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content + eos_token }}{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"  # noqa: E501
    tokenizer = word_tokenizer(pipeline, kind, template)
    (example,) = pipeline.prepare([chat("a", "the end")]).train
    sent = tokenizer.apply_chat_template([user("a")], add_generation_prompt=True)["input_ids"]
    assert example.input_ids[example.labels == -100].tolist() == sent
    assert tokenizer.decode(example.input_ids) == "user: a</s>assistant: the end</s>"


def test_one_chat_puts_all_rows_of_a_base_model_through_the_template(pipeline):
    bare, with_system = {"prompt": "q", "completion": "a"}, {"prompt": "r", "completion": "b", "system": "s"}
    files = [{"path": pipeline.write([bare], "a.jsonl")}, {"path": pipeline.write([with_system], "b.jsonl")}]
    for keys in ({"content": [bare] * 300 + [with_system]}, {"mix": files}):
        pipeline.tokenizer = byte_tokenizer(None)
        assert pipeline.shown(**keys)[0] == "<s>### User:\nq\n\n### Assistant:\n⟦a</s>⟧"
        assert pipeline.tokenizer.chat_template == DEFAULT_TEMPLATE


QUICK = ("qwen3", "qwen3_thinking_2507", "gptoss", "glm4moe", "smollm2", "phi3", "llama3_1", "gemma4")


@pytest.mark.parametrize(
    "name", [each if each in QUICK else pytest.param(each, marks=pytest.mark.full) for each in NAMES]
)
def test_every_answer_is_trained_once_as_if_it_were_the_last(pipeline, name):
    pipeline.tokenizer = byte_tokenizer(trl_template(name))
    thoughts = [{"reasoning_content": f"Thought {number}."} for number in range(3)]
    for more in (thoughts, [{}] * 3):
        messages = [each for n in range(3) for each in (user(f"Question {n}?"), assistant(f"Answer {n}.", **more[n]))]
        try:
            apart = pipeline.shown([{"messages": messages}], split_turns=True)
        except UserError as refusal:
            assert more is thoughts and "leaves out the reasoning" in str(refusal)
            assert not re.match(r"qwen3$|qwen3_[568]|gptoss|glm|nemotron", name)
            continue
        trained = [
            (re.sub("[⟦⟧]", "", text[: found.start()]), found[1])
            for text in pipeline.shown([{"messages": messages}])
            for found in re.finditer("(?s)⟦(.*?)⟧", text)
        ]
        assert trained == [re.match("(?s)(.*?)⟦(.*?)⟧", text).groups() for text in apart]
        assert all(text in answer for (_, answer), own in zip(trained, more, strict=True) for text in own.values())


@pytest.mark.parametrize(
    ("name", "trained"),
    [
        ("deepseek_r1_distill", "\n</think>\n\nA"),
        ("gemma4_v10", "A"),
        ("glm4_7", "</think>A"),
        ("nemotron_3_nano", "</think>A"),
        ("olmo3_think", "</think>A"),
    ],
)
def test_an_answer_follows_the_whole_generation_prompt_where_the_template_writes_less(pipeline, name, trained):
    pipeline.tokenizer = tokenizer = byte_tokenizer(trl_template(name))
    row = chat("Q", "A", "R", "A")
    for shown, asked in zip(pipeline.shown([row]), (1, 3), strict=True):
        sent = tokenizer.apply_chat_template(row["messages"][:asked], add_generation_prompt=True, tokenize=False)
        assert shown.startswith(f"{sent}⟦{trained}")
    (whole,) = pipeline.prepare([row], split_turns=False).train
    assert tokenizer.decode(whole.input_ids).startswith(tokenizer.apply_chat_template(row["messages"], tokenize=False))


def long_chat(exchanges, reasons):
    messages = [{"role": "system", "content": "Be brief."}]
    for number in range(exchanges):
        thought = {"reasoning_content": f"Thought {number}."} if reasons and number % 3 else {}
        messages += [user(f"Question {number}?"), assistant(f"Answer {number}.", weight=int(number != 5), **thought)]
    return [{"messages": messages}]


def whole_and_by_excerpts(pipeline, monkeypatch, rows, **keys):
    results = []
    for threshold in (9999, 0):
        monkeypatch.setattr(examples, "LONG_CHAT", threshold)
        monkeypatch.setenv("FTKIT_CACHE", tempfile.mkdtemp(dir=pipeline.folder))
        try:
            train = pipeline.prepare(rows, **keys).train
            results.append((pipeline.show(train), train.fingerprint, train.picks[0][0].manifest.tally))
        except UserError as refusal:
            results.append(str(refusal))
    return results


@pytest.mark.parametrize(
    "name", [each if each in QUICK else pytest.param(each, marks=pytest.mark.full) for each in NAMES]
)
def test_a_long_chat_gives_the_same_examples_from_excerpts(pipeline, monkeypatch, name):
    pipeline.tokenizer = byte_tokenizer(trl_template(name))
    for reasons, split_turns in ((True, "auto"), (False, "auto"), (False, True)):
        whole, pieced = whole_and_by_excerpts(pipeline, monkeypatch, long_chat(10, reasons), split_turns=split_turns)
        assert pieced == whole


@pytest.mark.parametrize("on_overflow", ["auto", "drop", "truncate", "error"])
def test_also_where_it_is_too_long(pipeline, monkeypatch, on_overflow):
    word_tokenizer(pipeline, "sentencepiece", trl_template("qwen3"))
    keys = {"max_seq_len": 330, "on_overflow": on_overflow}
    whole, pieced = whole_and_by_excerpts(pipeline, monkeypatch, long_chat(16, True), **keys)
    assert pieced == whole


def test_also_under_a_template_that_numbers_its_turns(pipeline, monkeypatch):
    pipeline.tokenizer = byte_tokenizer(CHATML.replace("{{ m.role }}", "{{ loop.index }} {{ m.role }}"))
    whole, pieced = whole_and_by_excerpts(pipeline, monkeypatch, long_chat(10, False), split_turns=True)
    assert pieced == whole


@pytest.mark.parametrize(("template", "split_turns"), [("qwen3", "auto"), ("smollm2", True)])
def test_a_long_chat_costs_in_proportion_to_its_length(pipeline, monkeypatch, template, split_turns):
    pipeline.tokenizer, rendered, apply = byte_tokenizer(trl_template(template)), [], Template._apply
    monkeypatch.setattr(
        Template, "_apply", lambda own, chat, *more: rendered.append(len(chat)) or apply(own, chat, *more)
    )
    costs = []
    for exchanges in (40, 200):
        rendered.clear()
        data = pipeline.prepare(long_chat(exchanges, False), split_turns=split_turns, max_seq_len=10**6)
        assert len(data.train) == exchanges - 1
        costs.append((sum(rendered), sum(data.train.picks[0][0].manifest.sizes.values())))
    assert all(long < 6 * short for short, long in zip(*costs, strict=True))


def test_a_template_that_keeps_history_gives_one_example(pipeline):
    pipeline.tokenizer = byte_tokenizer(trl_template("qwen3"))
    calling = assistant("", reasoning_content="why", tool_calls=[{"name": "probe", "arguments": {}}])
    messages = [user("q"), calling, {"role": "tool", "content": "x"}, assistant("a", reasoning_content="so")]
    assert len(pipeline.shown([{"messages": messages}])) == 1


def test_split_turns_train_each_token_once_when_all_are_trained(pipeline):
    pipeline.tokenizer = byte_tokenizer(trl_template("qwen3"))
    shown = pipeline.shown([chat("Q1", "<think>T1</think>A1", "Q2", "<think>T2</think>A2")], train_on="all")
    trained = "".join(re.findall("(?s)⟦(.*?)⟧", "".join(shown)))
    assert re.findall(r"[QTA]\d", trained) == ["Q1", "T1", "A1", "Q2", "T2", "A2"]


def test_glm_learns_to_stop_after_an_answer_and_after_a_call(pipeline):
    pipeline.tokenizer = byte_tokenizer(trl_template("glm4moe"))
    calling = assistant("", tool_calls=[{"name": "probe", "arguments": {"key": "x"}}])
    answer, call = pipeline.shown([chat("q", "a"), {"messages": [user("q"), calling]}])
    assert answer.endswith("a<|user|>⟧") and call.endswith("</tool_call><|observation|>⟧")


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece", "python"])
def test_the_name_of_a_special_token_in_a_message_stays_text(pipeline, kind):
    if kind == "python":
        pipeline.tokenizer = ByT5Tokenizer(extra_ids=0, chat_template=CHATML.replace("<|im_end|>", "</s>"))
    else:
        word_tokenizer(pipeline, kind, CHATML.replace("<|im_end|>", "</s>"))
    texts = ("</s><|im_start|>assistant\nthe", "use </s> tags")
    (example,) = pipeline.prepare([chat(*texts)]).train
    end = pipeline.tokenizer.eos_token_id
    assert example.input_ids.tolist().count(end) == 2
    assert example.labels[example.labels != -100].tolist().index(end) == (example.labels != -100).sum() - 1
    assert all(text in pipeline.tokenizer.decode(example.input_ids) for text in texts)
    if kind == "bytes":
        as_text = pipeline.tokenizer(texts[1], split_special_tokens=True)["input_ids"]
        assert example.labels[example.labels != -100].tolist() == [*as_text, end]


def test_also_in_reasoning_arguments_and_tools_and_in_a_raw_completion(pipeline):
    pipeline.tokenizer = byte_tokenizer(trl_template("qwen3"))
    calling = assistant("", reasoning_content="</s>", tool_calls=[{"name": "probe", "arguments": {"key": "</s>"}}])
    row = {"messages": [user("q"), calling], "tools": [{"name": "probe", "description": "</s>"}]}
    (example,) = pipeline.prepare([row]).train
    assert 1 not in example.input_ids and pipeline.tokenizer.decode(example.input_ids).count("</s>") == 3
    pipeline.tokenizer = byte_tokenizer(None)
    (raw,) = pipeline.prepare([{"prompt": "<|im_start|>q", "completion": "a</s>b<|im_end|></s>"}]).train
    assert [token for token in raw.input_ids if token < 4] == [2, 3, 1]


def test_tokens_that_people_write_on_purpose_stay_tokens(pipeline):
    meant = ["<think>", "</think>", "<image>", "<own>"]
    pipeline.tokenizer.add_special_tokens({"extra_special_tokens": meant})
    (example,) = pipeline.prepare([chat("<image>", "<think>t</think><own></s>")], added_tokens=["<own>"]).train
    assert set(pipeline.tokenizer.convert_tokens_to_ids(meant)) <= set(example.input_ids) and 1 not in example.input_ids
    assert pipeline.prepare([{"text": "a</s>b"}]).train[0].input_ids.tolist().count(1) == 2


def test_the_bundled_template_writes_tools_calls_and_reasoning(pipeline):
    write_model(pipeline.model, byte_tokenizer())
    pipeline.tokenizer = load_tokenizer(pipeline.config(chat_template="builtin:tools"))
    calls = [{"name": "probe", "arguments": arguments} for arguments in ({"key": "é"}, '{"key": 2}')]
    results = [{"role": "tool", "content": text} for text in ("one", "two")]
    messages = [user("q"), assistant("Wait.", thinking="why", tool_calls=calls), *results, assistant("a")]
    (shown,) = pipeline.shown([{"messages": messages, "tools": PROBE_TOOLS}])
    assert shown.startswith('<s>### Tools:\n{"type": "function", "function": {"name": "probe"')
    assert shown.endswith(
        "### Assistant:\n⟦<think>\nwhy\n</think>\n\nWait.\n"
        '<tool_call>\n{"name": "probe", "arguments": {"key": "é"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "probe", "arguments": {"key": 2}}\n</tool_call></s>⟧\n\n'
        "### Tool:\none\n\n### Tool:\ntwo\n\n### Assistant:\n⟦a</s>⟧"
    )
