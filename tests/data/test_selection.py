"""Which rows make the training and validation sets, how long they may be, and what the user is told."""

import json
import re
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ftkit.data.prepare import prepare_data
from ftkit.data.sources import hub_layout
from ftkit.errors import UserError
from tests.data.tiny import VOCABULARY, chat, turn, user, write_model


def numbered(numbers):
    return [chat("q", str(number)) for number in numbers]


def numbers(pipeline, examples):
    return [int(re.search(r"⟦(\d+)", text)[1]) for text in pipeline.show(examples)]


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("train[:95%]", range(19)),
        ("train[95%:]", [19]),
        ("train[3:5]", [3, 4]),
        ("[:2]", [0, 1]),
        ("train[-10%:]", [18, 19]),
        ("train[:-18]", [0, 1]),
        ("train[:1]+train[9:11]", [0, 9, 10]),
    ],
)
def test_slices_run_across_files_in_natural_order(pipeline, split, expected):
    pipeline.write(numbered(range(10)), "parts/part2.jsonl")
    pipeline.write(numbered(range(10, 20)), "parts/part10.jsonl")
    for path in ("parts", "parts/*.jsonl"):
        assert numbers(pipeline, pipeline.prepare(path=str(pipeline.folder / path), split=split).train) == list(
            expected
        )


def test_folder_with_files_named_after_splits(pipeline, told):
    pipeline.write(numbered([1]), "set/data/train-00000-of-00001.jsonl")
    pipeline.write(numbered([2]), "set/data/dev.jsonl")
    pipeline.write(numbered([3]), "set/test/0.jsonl")
    pipeline.write("About this set", "set/README.md")
    data = pipeline.prepare(path=str(pipeline.folder / "set"), val_split="validation")
    assert (numbers(pipeline, data.train), numbers(pipeline, data.validation)) == ([1], [2])
    assert re.search(r"Not read.*test/0.jsonl\.$", told(data), re.MULTILINE)


def test_folder_in_the_hubs_layout_with_subsets(pipeline, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", pipeline.folder / "datasets")
    subsets = "".join(f"- config_name: {n}\n  data_files:\n  - split: train_sft\n    path: {n}/*.csv\n" for n in "ab")
    pipeline.write(f"---\nconfigs:\n{subsets}---\n", "set/README.md")
    pipeline.write("prompt,completion\nq,1\n", "set/a/0.csv")
    pipeline.write("prompt,completion\nq,007\nq,8\n", "set/b/0.csv")
    assert pipeline.shown(path=str(pipeline.folder / "set"), name="b", split="train_sft[:50%]") == [turn("q", "007")]
    with pytest.raises(UserError, match=r"(?s)'a', 'b'.*dataset\.name"):
        pipeline.prepare(path=str(pipeline.folder / "set"))


LABELS = """dataset_info:
  features:
  - {name: text, dtype: string}
  - name: label
    dtype:
      class_label:
        names: {'0': negative, '1': positive}
"""
LABELLED = [{"text": "007", "label": 0}, {"text": "NA", "label": 1}]


@pytest.mark.parametrize(
    ("file", "content", "options"),
    [
        ("train.jsonl", LABELLED, None),
        ("train.csv", "text,label\n007,0\nNA,1\n", None),
        ("train.parquet", None, None),
        ("train.csv", "007|0\nNA|1\n", "sep: '|', column_names: [text, label]"),
        ("train.json", json.dumps({"other": [{"a": 1}], "rows": LABELLED}), "field: rows"),
    ],
    ids=["labels", "labels in a table", "labels that the file lacks", "no header", "one list of several"],
)
def test_class_labels_and_reader_options_of_a_card(pipeline, monkeypatch, file, content, options):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", pipeline.folder / "datasets")
    configs = f"configs:\n- {{config_name: default, data_files: {file}, {options}}}\n" if options else ""
    pipeline.write(f"---\n{LABELS}{configs}---\n", "set/README.md")
    if content is None:
        pq.write_table(pa.Table.from_pylist(LABELLED), pipeline.folder / "set" / file)
    else:
        pipeline.write(content, f"set/{file}")
    data = pipeline.prepare(path=str(pipeline.folder / "set"), columns={"prompt": "text", "completion": "label"})
    assert pipeline.show(data.train) == [turn("007", "negative"), turn("NA", "positive")]
    assert data.train.origin(1).endswith(f"set/{file} (row 2)")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"path": "dta.jsonl"}, r"dataset.path=dta.jsonl does not exist. Did you mean (./)?data.jsonl"),
        ({"path": ""}, "dataset.path is empty"),
        ({"path": "none/*.csv"}, "matches no file"),
        ({"val_path": "none/val.jsonl"}, "dataset.val_path=none/val.jsonl does not exist"),
        ({"split": "test"}, "has no split test"),
        ({"split": "train[:200%]"}, "Cannot read dataset.split"),
        ({"split": "train[5:]"}, "selects no rows"),
        ({"name": "main"}, "has none"),
        ({"encoding": "rot13"}, "dataset.encoding=rot13 is unknown"),
        ({"val_fraction": 0.5}, "at least two rows"),
        ({"val_fraction": 0.5, "val_split": "train"}, "Choose one"),
        ({"mix": [{"path": "data.jsonl"}]}, "both set"),
        ({"split_turns": True, "train_on": "all"}, "Choose one"),
    ],
)
def test_wrong_keys(pipeline, monkeypatch, keys, message):
    monkeypatch.chdir(pipeline.folder)
    pipeline.write(numbered([1]))
    with pytest.raises(UserError, match=message):
        pipeline.prepare(**{"path": "data.jsonl"} | keys)


def test_val_fraction_is_seeded_and_keeps_a_chats_turns_together(pipeline):
    rows = [chat("q", str(number), "r", str(number)) for number in range(20)]
    first, again, other = (pipeline.prepare(rows, val_fraction=0.2, split_turns=True, seed=seed) for seed in (1, 1, 2))
    train, held = numbers(pipeline, first.train), numbers(pipeline, first.validation)
    assert (len(train), len(held), set(train) & set(held)) == (32, 8, set())
    assert train == sorted(train)
    assert first.train.fingerprint == again.train.fingerprint != other.train.fingerprint


def test_mix_has_its_weights_shares_and_leaves_nothing_out(pipeline, told):
    big = {"path": pipeline.write(numbered(range(10)))}
    small = {
        "path": pipeline.write("q,a\nq,100\nq,101\nq,102\nq,103\n", "b.csv"),
        "columns": {"prompt": "q", "completion": "a"},
    }
    assert numbers(pipeline, pipeline.prepare(mix=[big, small]).train) == [*range(10), *range(100, 104)]
    data = pipeline.prepare(mix=[big | {"weight": 1}, small | {"weight": 3}])
    counts = Counter(numbers(pipeline, data.train))
    assert sorted(counts.values()) == [1] * 10 + [7, 7, 8, 8]
    assert "75% of an epoch, each example 7.5 times" in told(data)
    assert "0 duplicates" in told(data)

    held = pipeline.prepare(mix=[big, small | {"weight": 3}], val_fraction=0.25)
    assert not set(numbers(pipeline, held.train)) & set(numbers(pipeline, held.validation))
    with pytest.raises(UserError, match=r"dataset.mix\[1\].weight would repeat"):
        pipeline.prepare(mix=[big, small | {"weight": 1e9}])


def test_mix_entries_inherit_and_override_keys(pipeline):
    path = pipeline.write([chat("q", "a")])
    first, second = pipeline.shown(mix=[{"path": path}, {"path": path, "system_prompt": "own"}], system_prompt="all")
    assert (first, second) == tuple(
        f"<|im_start|>system\n{text}<|im_end|>\n" + turn("q", "a") for text in ("all", "own")
    )


def test_overflow_is_truncated_dropped_or_refused_and_counted(pipeline, told):
    rows = [chat("q", "a"), chat("q", "b" * 50), chat("q" * 50, "c")]
    cut = pipeline.prepare(rows, max_seq_len=30, on_overflow="truncate")
    assert cut.train.lengths.tolist() == [23, 30, 30]
    assert re.search(r"2 rows truncated to dataset.max_seq_len=30.*data.jsonl:2", told(cut))
    assert re.search(r"1 row cut off .* before any supervised token.*data.jsonl:3", told(cut))
    dropped = pipeline.prepare(rows, max_seq_len=30, on_overflow="drop")
    assert pipeline.show(dropped.train) == [turn("q", "a")]
    assert "2 rows dropped" in told(dropped)
    with pytest.raises(UserError, match=r"data.jsonl:2: the example has 72 tokens"):
        pipeline.prepare(rows, max_seq_len=30, on_overflow="error", on_error="skip")


@pytest.mark.parametrize(
    ("rows", "keys", "cause"),
    [
        ([chat("q" * 50, "a")], {"max_seq_len": 30}, "every answer would be cut off by dataset.max_seq_len=30"),
        ([chat("q" * 50, "a")], {"max_seq_len": 30, "on_overflow": "truncate"}, "every answer is cut off by"),
        ([chat("q", " ")], {}, "every answer is empty"),
        ([chat("q", "a") | {"label": False}], {}, "every row is marked not to be trained"),
        ([chat("q" * 50, "a")], {"max_seq_len": 30, "on_overflow": "drop"}, "was dropped"),
        ([chat("q")], {}, "no chat has an assistant message"),
        ([{"messages": 1}], {"on_error": "skip"}, "every row is bad"),
        ([{"input_ids": [1, 2], "labels": [1, -100]}], {}, "every label is -100"),
    ],
)
def test_nothing_to_train_on_says_why(pipeline, rows, keys, cause):
    with pytest.raises(UserError, match=cause):
        pipeline.prepare(rows, **keys)


def test_text_is_split_into_windows(pipeline, told):
    data = pipeline.prepare("abcde\r\nfghi\r\n", "book.txt", max_seq_len=4)
    assert pipeline.show(data.train) == ["⟦abcd⟧", "⟦e\nfg⟧", "⟦hi</s>⟧"]
    assert "1 row split into windows" in told(data)


def test_length_limit_and_vocabulary_come_from_the_models_config(pipeline, told):
    rows = [chat("q", "a" * 50)]
    for config in ({"n_positions": 32, "vocab_size": VOCABULARY}, {"text_config": {"max_position_embeddings": 32}}):
        write_model(pipeline.model, **config)
        assert pipeline.prepare(rows, on_overflow="truncate").train.lengths.tolist() == [32]
    with pytest.raises(UserError, match="the model was made for 32"):
        pipeline.prepare(rows, max_seq_len=99)
    write_model(pipeline.model, max_position_embeddings=32, rope_theta=1e4, vocab_size=VOCABULARY)
    assert "the model was made for 32" in told(pipeline.prepare(rows, max_seq_len=99))
    write_model(pipeline.model, vocab_size=10)
    with pytest.raises(UserError, match="outside the model's vocabulary of 10"):
        pipeline.prepare(rows)


def test_summary(pipeline, told):
    validation = pipeline.write([chat("r", "b"), chat("q", "a")], "val.jsonl")
    summary = told(pipeline.prepare([chat("q", "a"), chat("q", "a"), {"messages": [user("q")]}], val_path=validation))
    assert (
        "Training: 3 examples, 55 tokens, 7% supervised; length median 23, p90 23, p99 23, max 23; 1 duplicate"
        in summary
    )
    assert re.search(r"1 row with no token to supervise .*data.jsonl:3", summary)
    assert re.search(r"overlaps the training set in 1 example.*val.jsonl:2", summary)


def test_bundled_sample_is_the_default(pipeline):
    data = prepare_data(pipeline.config(), pipeline.tokenizer)
    rows = (Path(hub_layout.__file__).parents[1] / "sample.jsonl").read_text().splitlines()
    assert pipeline.show(data.train) == [turn(*(m["content"] for m in json.loads(row)["messages"])) for row in rows]
    assert len(rows) == len(set(rows)) == 96
