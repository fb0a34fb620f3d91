"""Held-out data stays held out."""

import re

import numpy as np
import pytest

from ftkit.data.sources.splits import named_splits
from ftkit.errors import UserError
from tests.data.tiny import assistant, chat, turn, user


def prompts(pipeline, examples):
    return [re.search(r"user\n(.*?)<", text)[1] for text in pipeline.show(examples)]


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        (lambda prompt, copy: chat(prompt, "a"), {}),
        (lambda prompt, copy: chat(prompt, f"a{copy}", f"r{copy}", "b"), {}),
        (lambda prompt, copy: {"messages": [assistant("Hi"), user(prompt), assistant(f"a{copy}")]}, {}),
        (lambda prompt, copy: {"prompt": prompt, "chosen": f"a{copy}", "rejected": "b"}, {"pairs": True}),
    ],
    ids=["copies", "other answers", "after a greeting", "pairs"],
)
def test_rows_with_one_prompt_stay_on_one_side(pipeline, row, keys):
    data = pipeline.prepare([row(f"q{n}", copy) for copy in range(5) for n in range(20)], val_fraction=0.2, **keys)
    trained, held = prompts(pipeline, data.train), prompts(pipeline, data.validation)
    assert (len(trained), len(held), set(trained) & set(held)) == (80, 20, set())


def test_distinct_rows_are_drawn_as_they_always_were(pipeline):
    expected = sorted(np.random.default_rng([3, 7001]).permutation(50)[:10])
    for rows in ([chat(f"q{n}", "a") for n in range(50)], [chat("Write a poem.", str(n)) for n in range(50)]):
        held = pipeline.prepare(rows, val_fraction=0.2, seed=3).validation
        assert [int(held.origin(index).rpartition(":")[2]) - 1 for index in range(len(held))] == expected


def test_a_documents_windows_stay_on_one_side_unless_it_is_the_only_one(pipeline):
    data = pipeline.prepare([{"text": letter * 39} for letter in "abcde"], max_seq_len=10, val_fraction=0.2)
    trained, held = ({text[1] for text in pipeline.show(side)} for side in (data.train, data.validation))
    assert (len(data.validation), len(held), trained & held) == (4, 1, set())
    book = pipeline.prepare("".join(f"line {n:04}\n" for n in range(10)), "a.txt", max_seq_len=10, val_fraction=0.2)
    assert (len(book.train), len(book.validation)) == (8, 2)


@pytest.mark.parametrize("seed", range(4))
def test_a_very_common_prompt_does_not_swell_the_validation_set(pipeline, seed):
    rows = [chat("Hi", str(n)) for n in range(50)] + [chat(f"q{n}", "a") for n in range(10)]
    assert len(pipeline.prepare(rows, val_fraction=0.1, seed=seed).validation) == 6


def test_a_prompt_stays_on_one_side_across_a_mix(pipeline):
    files = [
        pipeline.write([chat(f"q{n}", name) for n in range(at, at + 30)], name) for at, name in ((0, "a"), (9, "b"))
    ]
    data = pipeline.prepare(mix=[{"path": file} for file in files], val_fraction=0.3)
    assert not set(prompts(pipeline, data.train)) & set(prompts(pipeline, data.validation))
    assert len(data.validation) == 18


def test_validation_rows_that_are_trained_on_do_not_count(pipeline, told):
    rows, other = [chat("q", "a"), chat("r", "b")], pipeline.write([chat("r", "b"), chat("s", "c")], "other.jsonl")
    data = pipeline.prepare(rows, val_path=other)
    assert pipeline.show(data.validation) == [turn("s", "c")]
    assert re.search(r"in 1 example, which are left out of its loss .*other.jsonl:1", told(data))
    with pytest.raises(UserError, match=r"Every row of the validation data is also trained on.*allow_overlap=true"):
        pipeline.prepare(rows, val_split="train")
    allowed = pipeline.prepare(rows, val_path=other, allow_overlap=True)
    assert len(allowed.validation) == 2 and "flatters its loss" in told(allowed)


def test_a_validation_pair_differs_if_either_side_does(pipeline):
    pair = {"prompt": "q", "chosen": "a", "rejected": "b"}
    other = pipeline.write([pair, pair | {"rejected": "c"}], "other.jsonl")
    assert pipeline.show(pipeline.prepare([pair], pairs=True, val_path=other).validation_rejected) == [turn("q", "c")]


@pytest.mark.parametrize(
    "expected",
    [
        {"train.jsonl": "train", "held-out.jsonl": "holdout", "extra.jsonl": None, "test_drive_faq.jsonl": None},
        {"data/train-00000-of-00002-0123456789abcdef.parquet": "train", "data/dev-v2.0.json.gz": "validation"},
        {"test/a.csv": "test", "TrainingData.xlsx": "train"},
        {"trainset.jsonl": "train", "testdata.csv": "test", "devices.csv": None},
        {"gsm8k_test.jsonl": "test", "faq.jsonl": None},
        {"train_en_clean.csv": "train", "test_en_clean.csv": "test"},
        {"train_alpaca.json": "train", "test_gsm8k.json": "test"},
        {"test_drive.jsonl": None, "train_times_faq.jsonl": None, "dog_training.jsonl": None, "latest.csv": None},
    ],
)
def test_which_names_are_splits(expected):
    assert dict(zip(expected, named_splits(list(expected)), strict=True)) == expected


def test_folders_and_globs(pipeline, told):
    def read(names, pattern="", **keys):
        folder = "-".join(names)
        for name in names:
            pipeline.write([chat(name, "a")], f"{folder}/{name}.jsonl")
        return pipeline.prepare(path=str(pipeline.folder / folder / pattern), **keys)

    for pattern in ("", "*.jsonl"):
        assert prompts(pipeline, read(["faq", "test_drive_faq"], pattern).train) == ["faq", "test_drive_faq"]
        assert prompts(pipeline, (data := read(["train", "more"], pattern)).train) == ["train"]
        assert re.search(r"Not read.*more.jsonl", told(data))
    assert prompts(pipeline, read(["train", "holdout"]).train) == ["train"]
    assert prompts(pipeline, read(["test-0", "test-1"], "*.jsonl").train) == ["test-0", "test-1"]
    for names in (["train", "test"], ["faq", "val"]):
        with pytest.raises(UserError, match=r"several splits .*dataset.split=train"):
            read(names, "*.jsonl")
    data = read(["train", "test"], "*.jsonl", split="train", val_split="test")
    assert (prompts(pipeline, data.train), prompts(pipeline, data.validation)) == (["train"], ["test"])
