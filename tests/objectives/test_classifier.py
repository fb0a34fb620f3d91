"""Classifiers against transformers' own models and PEFT, from an adapter and a head that are not zero."""

import csv
import functools
import json
import math
import re

import pytest
import torch
import transformers

from ftkit.cli import eval as eval_command
from ftkit.cli import merge
from ftkit.errors import UserError
from tests.support import heads
from tests.support.cases import BATCH_SIZE, STEPS, Result, assert_same, run_ftkit, write_rows
from tests.support.compiled import train_compiled
from tests.support.heads import LABELS, ROWS
from tests.support.resuming import SCHEDULE, assert_identical, auto, checkpoint, died_after

full = pytest.mark.full
RECIPE = "recipe=lora_classifier_distributed"


class Classifiers:
    def __init__(self, cases):
        self.cases = cases
        self.base, self.adapter, self.data, self.expected = map(
            functools.cache, (self._base, self._adapter, self._data, self._expected)
        )

    def _base(self, family):
        return heads.write_base(self.cases.fresh_path(), family)

    def _adapter(self, family, outputs):
        return heads.write_random_adapter(self.base(family), self.cases.fresh_path(), outputs)

    def _data(self, kind):
        return write_rows(self.cases.fresh_path(".jsonl"), ROWS[kind])

    def _expected(self, family, kind):
        start = (self.base(family), self.adapter(family, outputs(kind)), outputs(kind))
        return heads.train(*start, ROWS[kind], STEPS, BATCH_SIZE)

    def keys(self, family, kind):
        start = f"lora.init_from={self.adapter(family, outputs(kind))}"
        return RECIPE, f"model.path={self.base(family)}", start, f"dataset.path={self.data(kind)}"

    def train(self, family, kind, size, *overrides):
        return self.cases.train("llama", size, *self.keys(family, kind), *overrides)

    @torch.no_grad()
    def logits(self, family, kind, adapter):
        model = heads.load_adapted(self.base(family), adapter, outputs(kind))
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.base(family))
        found = [heads.classify(model, tokenizer, row) for row in ROWS[kind]]
        return torch.cat([each.logits for each in found]), sum(each.loss.item() for each in found) / len(found)


def outputs(kind):
    return 1 if kind == "regression" else len(LABELS)


def macro_f1(expected, answers):
    scores = []
    for label in {*expected, *answers}:
        hits = sum(one == other == label for one, other in zip(expected, answers, strict=True))
        scores.append(2 * hits / (expected.count(label) + answers.count(label)))
    return sum(scores) / len(scores)


@pytest.fixture(scope="module")
def classifiers(cases):
    return Classifiers(cases)


@pytest.fixture
def evaluate(capsys):
    def run(*words):
        capsys.readouterr()
        eval_command.main([*map(str, words), "device=cpu", "train.self_check=off", "--json"])
        return json.loads(capsys.readouterr().out)

    return run


CHECKED, SMALL = "train.self_check=error", "train.micro_batch_tokens=30"


@pytest.mark.parametrize(
    ("family", "kind", "size", "path", "overrides"),
    [
        ("modernbert", "single_label", 2, "fast", [CHECKED, SMALL, "parallel.keep_gathered=false"]),
        ("bert", "pairs", 1, "fast", []),
        ("llama", "multi_label", 2, "fast", ["parallel.tp=2"]),
        ("llama", "regression", 2, "fast", ["parallel.cp=2"]),
        pytest.param("llama_tied", "pairs", 4, "fast", ["parallel.tp=2", "parallel.cp=2", CHECKED], marks=full),
        pytest.param("llama", "single_label", 3, "fast", ["parallel.cpu_offload=true", SMALL], marks=full),
        pytest.param("roberta", "multi_label", 2, "fast", [CHECKED, "parallel.dp_replicate=2"], marks=full),
        pytest.param("bert", "regression", 2, "fast", [CHECKED, "train.activation_checkpointing=true"], marks=full),
        pytest.param("distilbert", "single_label", 1, "fast", [CHECKED], marks=full),
        pytest.param("mixtral", "single_label", 2, "fast", [CHECKED, "parallel.ep=2"], marks=full),
        pytest.param("qwen3_5_text", "single_label", 2, "fast", [CHECKED, "parallel.tp=2"], marks=full),
        pytest.param("gpt2", "single_label", 1, "fast", [CHECKED], marks=full),
        pytest.param("bloom", "single_label", 3, "plain", [CHECKED, "parallel.keep_gathered=false"], marks=full),
    ],
)
def test_it_follows_the_oracle_and_loads_in_peft(classifiers, family, kind, size, path, overrides):
    result = classifiers.train(family, kind, size, f"dataset.val_path={classifiers.data(kind)}", *overrides)
    assert result.plan["path"]["value"] == path
    assert_same(result.outcome, classifiers.expected(family, kind))
    logits, loss = classifiers.logits(family, kind, result.folder / "adapter")
    assert result.column("eval_loss")[-1] == pytest.approx(loss, rel=1e-4)
    expected = [row["label"] for row in ROWS[kind]]
    if kind == "regression":
        pearson = torch.corrcoef(torch.stack([logits[:, 0], torch.tensor(expected)]))[0, 1]
        assert result.column("eval_pearson")[-1] == pytest.approx(pearson.item(), abs=1e-4)
    elif kind != "multi_label":
        answers = [LABELS[index] for index in logits.argmax(1)]
        assert result.column("eval_accuracy")[-1] == pytest.approx(sum(map(str.__eq__, answers, expected)) / 7)
        assert result.column("eval_macro_f1")[-1] == pytest.approx(macro_f1(expected, answers))


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("modernbert", "pairs"),
        pytest.param("llama", "single_label", marks=full),
        pytest.param("roberta", "multi_label", marks=full),
        pytest.param("bert", "regression", marks=full),
        pytest.param("deberta", "pairs", marks=full),  # its files have no pooler, and it takes the plain path
    ],
)
def test_a_new_head_learns_from_a_csv_and_serves_in_a_pipeline(classifiers, cases, evaluate, tmp_path, family, kind):
    with (table := tmp_path / "rows.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["Message", *(["Reply"] if kind == "pairs" else []), "Topic"])
        writer.writerows(
            [row["text"], *([row["text_pair"]] if kind == "pairs" else []), row["label"]] for row in ROWS[kind]
        )
    keys = ["lora.init_from=null", f"dataset.path={table}", "train.self_check=fallback"]
    run = classifiers.train(family, kind, 1, *keys, *(["dataset.columns.text_pair=Reply"] if kind == "pairs" else []))
    first = {"regression": 0.5, "multi_label": math.log(2)}.get(kind, math.log(3))  # the head starts at zero
    assert run.column("loss")[0] == pytest.approx(first)
    assert all(tensor.any() for tensor in run.outcome.adapter.values())  # every B and the head have left zero
    logits, loss = classifiers.logits(family, kind, run.folder / "adapter")

    merge.main([str(run.folder), str(merged := tmp_path / "merged")])
    _, loading = transformers.AutoModelForSequenceClassification.from_pretrained(merged, output_loading_info=True)
    assert not any(loading.values())
    texts = [{name: row[name] for name in row if name != "label"} for row in ROWS[kind]]
    served = transformers.pipeline("text-classification", str(merged), device="cpu")(texts, top_k=None, batch_size=4)
    scores = {"regression": logits, "multi_label": logits.sigmoid()}.get(kind, logits.softmax(1))
    for answer, own in zip(served, scores.tolist(), strict=True):
        names = ["value"] if kind == "regression" else LABELS
        assert {each["label"]: each["score"] for each in answer} == pytest.approx(
            dict(zip(names, own, strict=True)), abs=1e-4
        )

    figures = evaluate(run.folder, f"dataset.path={table}", "--predictions", predictions := tmp_path / "lines.jsonl")
    lines = list(map(json.loads, predictions.read_text().splitlines()))
    assert figures["loss"] == pytest.approx(loss, rel=1e-4) and figures["rows"] == 7
    assert [line["expected"] for line in lines] == [row["label"] for row in ROWS[kind]]
    pair = ["dataset.columns.text_pair=Reply"] * (kind == "pairs")
    assert evaluate(merged, f"dataset.path={table}", *pair)["loss"] == pytest.approx(loss, rel=1e-4)
    if kind == "multi_label":
        assert [line["answer"] for line in lines] == [[LABELS[i] for i in own.nonzero()] for own in logits > 0]
    elif kind != "regression":
        expected, answers = [row["label"] for row in ROWS[kind]], [LABELS[index] for index in logits.argmax(1)]
        assert [line["answer"] for line in lines] == answers
        assert figures["accuracy"] == pytest.approx(sum(map(str.__eq__, answers, expected)) / 7)
        assert figures["macro_f1"] == pytest.approx(macro_f1(expected, answers))
        assert all(figures[f"{name}_low"] < figures[f"{name}_high"] for name in ("accuracy", "macro_f1"))
        mistakes = [pair for pair in zip(expected, answers, strict=True) if pair[0] != pair[1]]
        confused = {(each["expected"], each["answer"]): each["count"] for each in figures["most_confused"]}
        assert confused == {pair: mistakes.count(pair) for pair in mistakes}
        other = write_rows(tmp_path / "other.jsonl", [{"Message": "a", "Reply": "b", "Topic": "fees"}])
        with pytest.raises(UserError, match=r"other\.jsonl:1: the label 'fees' is not among the 3 .* Did you mean fee"):
            evaluate(run.folder, f"dataset.path={other}")


def test_it_resumes_exactly_and_keeps_the_best_by_accuracy(classifiers, cases):
    options = (*SCHEDULE, "checkpoint.every_steps=2", "lora.init_from=null", "eval.select=macro_f1")
    options += (f"dataset.val_path={classifiers.data('pairs')}", "eval.every_steps=2")
    whole = classifiers.train("bert", "pairs", 2, *options)
    assert (whole.folder / "best").is_dir()
    assert_identical(classifiers.train("bert", "pairs", 2, *options, *auto(died_after(cases, whole, 2))), whole)
    moved = cases.fresh_path()
    cases.ranks.run(1, run_ftkit, [f"resume={checkpoint(whole, 2)}", f"output_dir={moved}", "train.self_check=off"])
    assert_same(Result(moved).outcome, whole.outcome, tolerance=1e-3)

    renamed = write_rows(cases.fresh_path(".jsonl"), [row | {"label": row["label"][::-1]} for row in ROWS["pairs"]])
    changes = (f"dataset.path={renamed}", f"dataset.val_path={renamed}", "dataset.allow_change=true")
    with pytest.raises(UserError, match="labels"):
        classifiers.train("bert", "pairs", 1, *options, *changes, *auto(died_after(cases, whole, 2)))


@full
def test_a_merged_classifier_keeps_its_head_for_the_same_labels_only(classifiers, cases):
    validation = f"dataset.val_path={classifiers.data('single_label')}"
    first = classifiers.train("modernbert", "single_label", 1, validation)
    merge.main([str(first.folder), str(merged := cases.fresh_path())])
    again = (f"model.path={merged}", "lora.init_from=null", "train.global_batch_size=7")
    same = classifiers.train("modernbert", "single_label", 1, *again)
    assert same.column("loss")[0] == pytest.approx(first.column("eval_loss")[-1], rel=1e-4)
    other = write_rows(
        cases.fresh_path(".jsonl"), [row | {"label": row["label"][::-1]} for row in ROWS["single_label"]]
    )
    renamed = classifiers.train("modernbert", "single_label", 1, *again, f"dataset.path={other}")
    assert renamed.column("loss")[0] == pytest.approx(math.log(3))


@full
@pytest.mark.parametrize("family", ["modernbert", "llama"])
def test_bfloat16_trains_compiled_with_no_recompile(classifiers, cases, family):
    keys = (*classifiers.keys(family, "single_label"), f"dataset.val_path={classifiers.data('single_label')}")
    result, breaks = train_compiled(cases, "llama", 1, *keys, "model.dtype=bfloat16")
    assert result.outcome.grad_norms == pytest.approx(classifiers.expected(family, "single_label").grad_norms, rel=0.1)
    assert not breaks


def test_what_cannot_work_is_refused(classifiers, cases):
    def refused(message, *overrides):
        with pytest.raises(UserError, match=re.escape(message)):
            classifiers.train("llama", "single_label", 1, *overrides)

    refused("has no sequence classifier", f"model.path={cases.model('granitemoe')}", "lora.init_from=null")
    refused("eval.select=pearson is not measured", "eval.select=pearson")
    refused("holds a classifier's head", "recipe=lora_distributed", f"dataset.path={cases.data}")
