"""`ftkit eval` with scorers, predictions and a server, and `ftkit generate` on a file."""

import contextlib
import json
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import ftkit
from ftkit.cli import eval as eval_command
from ftkit.cli import generate, merge
from ftkit.errors import UserError
from tests.evaluate.test_eval import QUICK, SYSTEM, answer_of, chat, figures  # noqa: F401
from tests.support import oracle
from tests.support.cases import write_rows

# ruff: noqa: F811

SCORERS = """
    import json, pathlib

    def seen(prompts, completions, completion_ids, references, **columns):
        found = {"prompts": prompts, "completions": completions, "ids": completion_ids, "references": references}
        pathlib.Path(__file__).with_suffix(".json").write_text(json.dumps(found | {"level": columns["level"]}))
        return [None if level is None else level / 2 for level in columns["level"]]

    async def length(completions):
        return [len(each) for each in completions]

    def fragile(level, **_):
        return [1 / (each - 2) for each in level]

    def unbounded(level, **_):
        return [float("nan") if each == 2 else 0 for each in level]

    def needy(completions, solution): ...
"""


@pytest.fixture
def scorers(tmp_path):
    (file := tmp_path / "scorers.py").write_text(textwrap.dedent(SCORERS))
    return file


def lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def data_of(tmp_path, rows):
    return f"dataset.path={write_rows(tmp_path / f'rows{len(list(tmp_path.iterdir()))}.jsonl', rows)}"


def turns(*texts):
    return [{"role": "assistant" if place % 2 else "user", "content": text} for place, text in enumerate(texts)]


def test_metrics_have_intervals_differences_and_a_line_for_each_answer(chat, figures, scorers, tmp_path):
    words = ("--metric", "token_f1", "--metric", f"{scorers}:length", "--max-new-tokens", 12)
    found = figures(chat.run.folder, chat.data, *words, "--base", "--predictions", file := tmp_path / "all.jsonl")
    lines = lines_of(file)
    assert [each["answer"] for each in lines] == ["one", "é", "one", "é", "one"]
    assert lines[0]["base_answer"] == answer_of(oracle.load_base(chat.base), chat.tokenizer, "1").strip()
    for name in ("token_f1", "length", "exact_match"):
        assert found[name] == pytest.approx(sum(each[name] for each in lines) / 5)
        assert found[f"{name}_difference"] == pytest.approx(found[name] - found[f"base_{name}"])
    assert (found["token_f1"], found["length"], found["cut_off"]) == (0.6, 2.2, 0)
    for name in ("loss", "perplexity", "token_f1", "base_loss", "loss_difference", "exact_match_difference"):
        assert found[f"{name}_low"] < found[name] < found[f"{name}_high"]
    table = eval_command._table(found).splitlines()
    assert [line.split()[0] for line in table] == ["adapter", "loss", "perplexity", "token", "length", "exact", "These"]


def test_a_users_scorer_is_called_as_trl_calls_it(chat, figures, scorers, tmp_path):
    rows = [{"messages": turns("1", "one", "22", "two"), "level": 1}, {"messages": turns("22", "é")}]
    found = figures(chat.run.folder, data_of(tmp_path, rows), "--metric", f"{scorers}:seen", "--max-new-tokens", 12)
    seen, system = json.loads(scorers.with_suffix(".json").read_text()), {"role": "system", "content": SYSTEM}
    assert seen["prompts"] == [[system, *turns(*texts)] for texts in (("1",), ("1", "one", "22"), ("22",))]
    assert seen["completions"][2] == [{"role": "assistant", "content": "é"}] and seen["ids"][2][-1] == 3
    assert (seen["references"], seen["level"]) == (["one", "two", "é"], [1, 1, None])
    assert (found["seen"], found["seen_turns"], found["turns"]) == (0.5, 2, 3)

    prompts = data_of(tmp_path, [{"prompt": "1", "level": 1}, {"prompt": "22", "level": 3}])
    found = figures(chat.run.folder, prompts, "--metric", f"{scorers}:seen")
    seen = json.loads(scorers.with_suffix(".json").read_text())
    assert (seen["prompts"], seen["completions"], seen["references"]) == (["1", "22"], ["one", "é"], [None, None])
    assert found["seen"] == 1 and "loss" not in found and "exact_match" not in found


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        (":fragile", r"jsonl:3: .*fragile raised ZeroDivisionError at .*scorers.py:\d+"),
        (":unbounded", "jsonl:3: .*finite number"),
        (":needy", "takes solution, and the rows have no such column"),
        ("token_fl", "Did you mean token_f1"),
        ("tool_calls", "looks for a tool call, and finds it in no reference"),
    ],
)
def test_a_scorer_that_cannot_judge_is_refused(chat, figures, scorers, tmp_path, scorer, message):
    data = data_of(tmp_path, [{"ask": "1", "say": "one", "level": level} for level in range(5)])
    with pytest.raises(UserError, match=message):
        figures(chat.run.folder, data, "--metric", f"{scorers}{scorer}" if ":" in scorer else scorer)


@pytest.mark.full
def test_a_file_of_prompts_the_python_api_and_a_merged_model(chat, figures, tmp_path):
    model = oracle.load_adapted(chat.base, chat.run.folder / "adapter")
    rows = [{"prompt": "22", "answer": "\u202e"}, {"messages": turns("1", "one", "and?"), "id": 7}, {"prompt": "1"}]
    expected = ["é", answer_of(model, chat.tokenizer, "1", "one", "and?"), "one"]
    files = ("--input", write_rows(tmp_path / "in.jsonl", rows), "--output", out := tmp_path / "out.jsonl")
    generate.main([*map(str, (chat.run.folder, *files, "--max-new-tokens", 12)), *QUICK])
    assert [each["answer"] for each in lines_of(out)] == expected and "\u202e" not in out.read_text()
    assert (lines_of(out)[0]["input_answer"], lines_of(out)[1]["id"]) == ("\u202e", 7)
    with pytest.raises(UserError, match="never overwritten"):
        generate.main([*map(str, (chat.run.folder, *files))])

    merge.main([str(chat.run.folder), str(merged := tmp_path / "merged")])
    for folder in (chat.run.folder, merged):
        assert ftkit.generate(folder, ["22", turns("1", "one", "and?"), rows[2]], *QUICK, max_new_tokens=12) == expected
    with ftkit.lora_model(f"lora.init_from={chat.run.folder}", *QUICK) as live:
        assert live.generate(["22", turns("1", "one", "and?"), rows[2]], max_new_tokens=12) == expected
    words = (chat.data, "dataset.columns.prompt=ask", "dataset.columns.completion=say", "--generate")
    assert figures(merged, *words) == pytest.approx(figures(chat.run.folder, *words), rel=1e-3)


def test_tools_reach_the_template_or_are_refused(chat, tmp_path, capsys):
    (file := tmp_path / "tools.json").write_text(json.dumps([tool := {"name": "f", "parameters": {"type": "object"}}]))
    (template := tmp_path / "own.jinja").write_text("{% for m in messages %}{{ m.content }};{% endfor %}")
    words = [str(chat.run.folder), "--prompt", "1", "--tools", str(file), "--max-new-tokens", "4", *QUICK]
    with pytest.raises(UserError, match="leaves the tools out"):
        generate.main([*words, f"dataset.chat_template={template}"])
    template.write_text("{% for m in messages %}{{ m.content }}{% endfor %}{% if tools %}2{% endif %}")
    key = f"dataset.chat_template={template}"
    generate.main([*words, key])
    offered = capsys.readouterr().out[:-1]
    with_tools = ftkit.generate(
        chat.run.folder, [{"prompt": "1", "tools": [tool]}, "12", "1"], key, *QUICK, max_new_tokens=4
    )
    assert with_tools[0] == with_tools[1] == offered != with_tools[2]


@contextlib.contextmanager
def serving(reply):
    """A stand-in for an OpenAI-compatible server. Yields its address and the requests that it gets."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self, body):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.answer({"data": [{"id": "base", "parent": None}, {"id": "tuned", "parent": "base"}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(body | {"path": self.path, "key": self.headers["Authorization"]})
            self.answer({"choices": [{"message": reply(body["messages"][-1]["content"]), "finish_reason": "stop"}]})

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def test_a_server_is_scored_with_the_same_prompts_and_metrics(chat, figures, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "meant for another server")
    with serving(lambda question: {"content": "one" if question == "1" else "two"}) as (url, requests):
        found = figures(chat.run.folder, chat.data, "--server", url, "--metric", "token_f1")
    assert (found["exact_match"], found["token_f1"], found["turns"]) == (0.6, 0.6, 5) and "loss" not in found
    sent = {
        (each["path"], each["model"], each["temperature"], each["key"], each["messages"][0]["content"])
        for each in requests
    }
    assert sent == {("/v1/chat/completions", "tuned", 0, None, SYSTEM)}
    with pytest.raises(UserError, match="no usable answer"):
        figures(chat.run.folder, chat.data, "--server", url)


def test_a_local_server_is_asked_past_the_environments_proxy(chat, figures, monkeypatch):
    with serving(lambda _: {"content": "one"}) as (proxy, seen), serving(lambda _: {"content": "one"}) as (url, asked):
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        figures(chat.run.folder, chat.data, "--server", url)
    assert asked and not seen


def test_a_servers_parsed_tool_calls_count(chat, figures, tmp_path):
    def calling(arguments):
        return {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
        }

    rows = [{"messages": [*turns(str(x)), calling({"x": x, "y": 0})]} for x in (1, 2)]
    words = (data_of(tmp_path, rows), "dataset.chat_template=builtin:tools", "--metric", "tool_calls")
    with serving(lambda _: calling('{"y":0,"x":1}')) as (url, _):
        assert figures(chat.run.folder, *words, "--server", f"{url}/v1")["tool_calls"] == 0.5
