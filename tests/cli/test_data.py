import json

import pytest

from ftkit.cli.data import main
from tests.data.tiny import Pipeline, chat, write_model


@pytest.fixture
def pipeline(tmp_path, monkeypatch):
    monkeypatch.setenv("FTKIT_CACHE", str(tmp_path / "cache"))
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    pipeline = Pipeline(tmp_path)
    write_model(pipeline.model, pipeline.tokenizer)
    return pipeline


@pytest.fixture
def run(pipeline, capsys):
    def run(rows, *words):
        main([f"model.path={pipeline.model}", f"dataset.path={pipeline.write(rows)}", *words])
        return capsys.readouterr()

    return run


def test_json_is_every_example_in_file_order_and_nothing_else(pipeline, run):
    rows = [chat("q", str(number)) for number in range(5)]
    printed = run(rows, "--json")
    lines = [json.loads(line) for line in printed.out.splitlines()]
    assert [line["input_ids"] for line in lines] == [
        pipeline.tokenizer.apply_chat_template(row["messages"])["input_ids"] for row in rows
    ]
    assert lines[0]["labels"] == [-100] * 20 + lines[0]["input_ids"][20:22] + [-100]
    assert "5 examples" in printed.err


def test_histogram_and_marked_examples(run):
    shown = run([chat("q", "a"), chat("q", "b"), chat("q", "c" * 30)], "--examples", "2").out
    bars = [line.split() for line in shown.splitlines() if "█" in line]
    assert [(bar[0], bar[-1]) for bar in bars] == [("23-25", "2"), ("50-52", "1")]
    assert "data.jsonl:1: 23 tokens, 2 trained" in shown
    assert "[[a<|im_end|>]]" in shown and "[[b" not in shown


def test_colour_marks_the_trained_tokens_and_data_stays_text(run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    shown = run([chat("[red]:smile:\x1b[2J\r", "[/b]")]).out
    assert "[red]:smile:\\x1b[2J\\r" in shown
    assert "\x1b[1;32m[/b]<|im_end|>\x1b[0m" in shown


def test_pairs(run):
    rows = [{"prompt": "q", "chosen": "a", "rejected": "bb"}]
    assert "[[bb<|im_end|>]]" in run(rows, "--pairs").out
    assert "--pairs" in run(rows).out
    line = json.loads(run(rows, "--pairs", "--json").out)
    assert len(line["rejected_input_ids"]) == len(line["rejected_labels"]) == len(line["input_ids"]) + 1


def test_mix_on_the_command_line(pipeline, capsys):
    first, second = pipeline.write([chat("q", "a")], "a.jsonl"), pipeline.write("q,a\nr,b\n", "b.csv")
    mix = f"[{{path:{first},weight:2}},{{path:{second},columns:{{prompt:q,completion:a}}}}]"
    main([f"model.path={pipeline.model}", f"dataset.mix={mix}", "--json"])
    assert len(capsys.readouterr().out.splitlines()) == 3
