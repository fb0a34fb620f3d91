import json
import os
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ftkit.config.compose import compose
from ftkit.config.manifest import Manifest, Progress
from ftkit.data.encoding import tokenise, workers
from ftkit.data.sources.transform import Transform
from ftkit.errors import UserError
from tests.data.tiny import turn

ROWS = [{"Left": number, "Right": 2} for number in range(4)]
SUMS = """
def sums(row):
    print("noise")
    if row["Left"] != 1:
        return {"prompt": f"{row['Left']}+{row['Right']}", "completion": str(row["Left"] + row["Right"])}
"""
SUMMED = [turn("0+2", "2"), turn("2+2", "4"), turn("3+2", "5")]


def test_rows_are_rewritten_or_dropped(pipeline, told, capsys):
    data = pipeline.prepare(ROWS, transform=pipeline.write(SUMS, "own.py") + ":sums")
    assert capsys.readouterr().out == ""
    assert pipeline.show(data.train) == SUMMED
    assert data.train.origin(1).endswith("data.jsonl:3")
    assert "1 row dropped by dataset.transform" in told(data)


def test_a_module_sees_every_parquet_column(pipeline, monkeypatch):
    pq.write_table(pa.Table.from_pylist(ROWS), pipeline.folder / "rows.parquet")
    pipeline.write(SUMS, "summing_module.py")
    monkeypatch.chdir(pipeline.folder)
    assert pipeline.shown(path="rows.parquet", transform="summing_module:sums") == SUMMED


def test_the_source_and_its_own_imports_are_in_the_cache_key(pipeline):
    code = "import own_words\ndef f(row):\n    return {'text': own_words.WORD + 'END'}\n"
    pipeline.write("WORD = 'a'", "own_words.py")
    name = pipeline.write(code.replace("END", "1"), "own.py") + ":f"
    assert pipeline.shown(ROWS[:1], transform=name) == ["⟦a1</s>⟧"]
    pipeline.write(code.replace("END", "2"), "own.py")
    assert pipeline.shown(ROWS[:1], transform=name) == ["⟦a2</s>⟧"]
    before = Transform(name, "dataset.transform").digest
    pipeline.write("WORD = 'b'", "own_words.py")
    assert Transform(name, "dataset.transform").digest != before


def test_an_imported_constant_is_in_the_cache_key(pipeline):
    pipeline.write("WORD = 'a'", "own_constants.py")
    name = pipeline.write("from own_constants import WORD\ndef f(row):\n    return {'text': WORD}\n", "own.py") + ":f"
    before = Transform(name, "dataset.transform").digest
    pipeline.write("WORD = 'b'", "own_constants.py")
    assert Transform(name, "dataset.transform").digest != before


def test_workers_transform_each_row_once(pipeline, monkeypatch):
    monkeypatch.setattr(tokenise, "TASK_ROWS", 4)
    monkeypatch.setattr(workers, "_worker_count", lambda: 2)
    code = (
        "import os\nseen = set()\ndef f(row):\n    assert row['n'] not in seen\n    seen.add(row['n'])\n"
        "    return {'prompt': str(row['n']), 'completion': str(os.getpid())} if row['n'] >= 70 else None\n"
    )
    name = pipeline.write(code, "own.py") + ":f"
    shown = pipeline.shown([{"n": n} for n in range(120)], transform=name)
    assert [text.split("\n")[1] for text in shown] == [f"{n}<|im_end|>" for n in range(70, 120)]
    assert f"⟦{os.getpid()}<" not in shown[-1]
    assert pickle.loads(pickle.dumps(Transform(name, "dataset.transform")))({"n": 70})["prompt"] == "70"


def test_an_exception_names_the_row_and_the_line_of_code(pipeline):
    name = pipeline.write("def f(row):\n    return {'text': str(6 // (row['Left'] - 2))}\n", "own.py") + ":f"
    with pytest.raises(UserError, match=r"data.jsonl:3: dataset.transform=.* raised ZeroDivisionError at .*own.py:2"):
        pipeline.prepare(ROWS, transform=name)
    assert len(pipeline.prepare(ROWS, transform=name, on_error="skip").train) == 3


@pytest.mark.parametrize(
    ("code", "name", "message"),
    [
        ("", "own.py", "FILE.py:function"),
        ("", "absent.py:f", "there is no file"),
        ("", "absent_module:f", "No module named"),
        ("def clean(row): ...", "own.py:claen", "Did you mean clean"),
        ("def f(row)", "own.py:f", "SyntaxError.*line 1"),
        ("def f(row): ...", "own.py:f", "returned None for every row"),
        ("def f(row): return 'text'", "own.py:f", "data.jsonl:1: .* must return a dict"),
        ("def f(row): return row", "own.py:f", "after dataset.transform, has the columns: Left, Right"),
    ],
)
def test_mistakes(pipeline, monkeypatch, code, name, message):
    pipeline.write(code, "own.py")
    monkeypatch.chdir(pipeline.folder)
    with pytest.raises(UserError, match=message):
        pipeline.prepare(ROWS, transform=name)


def test_neither_a_checkpoint_nor_an_adapter_can_name_it(tmp_path, monkeypatch):
    saved = {"dataset.transform": "x.py:f", "dataset.mix": [{"path": "a.jsonl", "transform": "x.py:f"}], "seed": 5}
    manifest = Manifest(Progress(), saved, {}, {})
    monkeypatch.setattr("ftkit.config.resume_defaults.read_manifest", lambda folder: manifest)
    config = compose(["resume=tests/fixtures/format_1/step_000002"]).config
    assert (config.seed, config.dataset.transform, config.dataset.mix[0].transform) == (5, None, None)

    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "target_modules": ["q_proj"]}))
    (tmp_path / "ftkit.yaml").write_text("dataset: {transform: 'x.py:f', system_prompt: Hi}")
    dataset = compose([f"lora.init_from={tmp_path}"]).config.dataset
    assert (dataset.system_prompt, dataset.transform) == ("Hi", None)
