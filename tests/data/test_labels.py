"""A classifier's data: its columns, the kind of its labels, and each example's targets."""

import pytest

from ftkit.config.compose import compose
from ftkit.data.labelled import read_labelled
from ftkit.data.tokenizer import load_tokenizer
from ftkit.errors import UserError
from tests.data.tiny import byte_tokenizer, write_model


@pytest.fixture
def read(tmp_path):
    model = write_model(tmp_path / "model", byte_tokenizer(None, adds_start=True))

    def run(content, *keys, name="rows.csv"):
        (tmp_path / name).write_text(content)
        words = ["recipe=lora_classifier_distributed", f"model.path={model}", f"dataset.path={tmp_path / name}", *keys]
        config = compose(words).config
        return read_labelled(config, load_tokenizer(config))

    return run


def table(*labels):
    return "text,label\n" + "".join(f'text {number},"{label}"\n' for number, label in enumerate(labels))


@pytest.mark.parametrize(
    ("cells", "keys", "kind", "labels", "targets"),
    [
        (["b", "a", " b "], [], "single_label", ("a", "b"), [[0, 1], [1, 0], [0, 1]]),
        (["10", "9", "-1"], [], "single_label", ("-1", "9", "10"), [[0, 0, 1], [0, 1, 0], [1, 0, 0]]),
        (["1.0", "0", "1"], [], "single_label", ("0", "1"), [[0, 1], [1, 0], [0, 1]]),
        (["a, b", "c", "[d]"], [], "single_label", ("[d]", "a, b", "c"), [[0, 1, 0], [0, 0, 1], [1, 0, 0]]),
        (
            ["1", "0"],
            ["classifier.labels=[bad,good,odd]"],
            "single_label",
            ("bad", "good", "odd"),
            [[0, 1, 0], [1, 0, 0]],
        ),
        (["0.5", "2", "-1e1"], [], "regression", ("value",), [[0.5], [2], [-10]]),
        (["1", "5"], ["classifier.problem_type=regression"], "regression", ("value",), [[1], [5]]),
        (["a;b", "a", "b"], [], "multi_label", ("a", "b"), [[1, 1], [1, 0], [0, 1]]),
        (["a|b", ""], ["classifier.problem_type=multi_label"], "multi_label", ("a", "b"), [[1, 1], [0, 0]]),
        (["a+b", "b"], ["classifier.label_separator=+"], "multi_label", ("a", "b"), [[1, 1], [0, 1]]),
        (["['b', 'a']", "[]"], [], "multi_label", ("a", "b"), [[1, 1], [0, 0]]),
        (["[0, 0, 1]", "[1.0, 0.0, 1.0]"], [], "multi_label", ("0", "1", "2"), [[0, 0, 1], [1, 0, 1]]),
        (["0.0", "2.0", "1.0"], [], "single_label", ("0", "1", "2"), [[1, 0, 0], [0, 0, 1], [0, 1, 0]]),
        (["A  b", "a b", "a b", "c"], [], "single_label", ("a b", "c"), [[1, 0], [1, 0], [1, 0], [0, 1]]),
        (["a", "A"], ["classifier.labels=[a,A]"], "single_label", ("a", "A"), [[1, 0], [0, 1]]),
        (
            ["TRUE", "False"],
            ["classifier.labels=[no,'false','true']"],
            "single_label",
            ("no", "false", "true"),
            [[0, 0, 1], [0, 1, 0]],
        ),
        (["x|a", "x|b", "y|a"], [], "single_label", ("x|a", "x|b", "y|a"), [[1, 0, 0], [0, 1, 0], [0, 0, 1]]),
        (["a; b", "b;c", "a;c"], [], "multi_label", ("a", "b", "c"), [[1, 1, 0], [0, 1, 1], [1, 0, 1]]),
        (["['b' 'a c']", "{'b'}", "('a c',)"], [], "multi_label", ("a c", "b"), [[1, 1], [0, 1], [1, 0]]),
        (["[ 8 20]", "[8]"], [], "multi_label", ("8", "20"), [[1, 1], [1, 0]]),
        (["[0. 0. 1.]", "1,0,1"], [], "multi_label", ("0", "1", "2"), [[0, 0, 1], [1, 0, 1]]),
        (["[0, 1]", "[1]", "[]"], [], "multi_label", ("0", "1"), [[1, 1], [0, 1], [0, 0]]),
    ],
)
def test_the_labels_settle_the_head_and_the_targets(read, cells, keys, kind, labels, targets):
    data = read(table(*cells), *keys)
    assert (data.head.problem_type, data.head.labels) == (kind, labels)
    assert [data.train[index].target.tolist() for index in range(len(cells))] == targets


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (table("a", "", "b"), [], r"rows\.csv:3: the row's label is empty"),
        (table("a", "a"), [], "only the label 'a'"),
        (table("0", "1", "NA"), [], "apart from 'NA', which looks like a missing one"),
        (table("0", "0,5", "1", "1,5", "5"), [], "'0,5' may be one number or two labels"),
        (table("0.5", "1.5", "high"), [], r"rows\.csv:4: the label 'high' is no finite number"),
        (table("a", "c"), ["classifier.labels=[a,b]"], r"rows\.csv:3: the label 'c' is not among the 2"),
        (table(*range(0, 5000, 7)), [], "may be classes or quantities"),
        (table("a", "b"), ["dataset.system_prompt=Hi"], "does not apply to a classifier"),
        (table("a", "b"), ["dataset.columns.label=lable"], "There is no column lable .* Did you mean label"),
        (table("a", "b"), ["dataset.max_seq_len=4", "dataset.on_overflow=error"], r"rows\.csv:2: the example has 7"),
        ("text,colour,size\na,red,big\n", [], "dataset.columns.label=colour"),
    ],
)
def test_bad_data_is_refused_with_its_cause(read, content, keys, message):
    with pytest.raises(UserError, match=message):
        read(content, *keys)


def test_a_validation_label_that_training_never_saw_names_its_row(read, tmp_path):
    (tmp_path / "held.csv").write_text("text,label\nx,card\ny,cards\n")
    with pytest.raises(UserError, match=r"held\.csv:3: the label 'cards' is not among the 2 .* Did you mean card"):
        read(table("card", "fee"), f"dataset.val_path={tmp_path / 'held.csv'}")


def test_columns_are_found_and_texts_are_tokenised_as_a_pipeline_does(read):
    tokenizer = byte_tokenizer(None, adds_start=True)
    pairs = read("id,Premise,Hypothesis,gold\n1,one two three,b,yes\n2,c,d,no\n", "dataset.max_seq_len=6").train
    assert pairs[0].input_ids.tolist() == tokenizer("one two three", "b", truncation=True, max_length=6)["input_ids"]
    assert pairs.shown(0) == "yes"
    saved_by_pandas = read("Unnamed: 0,sentence_A,sentence_B,gold\n0,a,b,yes\n1,c,d,no\n").train
    assert saved_by_pandas[0].input_ids.tolist() == tokenizer("a", "b")["input_ids"]
    rows = '{"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0], "token_type_ids": [0, 1, 0], "labels": 0.5}\n'
    given = read(rows, name="rows.jsonl").train[0]
    assert (given.input_ids.tolist(), given.token_types.tolist()) == ([5, 6], [0, 1])


def test_the_fingerprint_covers_the_labels(read):
    assert read(table("a", "b", "a")).train.fingerprint != read(table("a", "b", "b")).train.fingerprint
