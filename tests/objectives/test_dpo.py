"""DPO against TRL, from an adapter that is not zero."""

import functools
import math
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml

from ftkit.config.compose import compose
from ftkit.config.manifest import read_manifest
from ftkit.errors import UserError
from ftkit.objectives.reference import Reference
from ftkit.runtime import log
from ftkit.train.reporting import Reporter
from tests.data.tiny import VOCABULARY, byte_tokenizer
from tests.support import oracle, preferences
from tests.support.cases import BATCH_SIZE, STEPS, Result, assert_same, run_ftkit, write_rows
from tests.support.compiled import train_compiled
from tests.support.preferences import PAIRS
from tests.support.resuming import SCHEDULE, assert_identical, auto, checkpoint, died_after
from tests.support.zoo import tiny_model

full = pytest.mark.full


class Dpo:
    def __init__(self, cases):
        self.cases, self.data = cases, write_rows(cases.fresh_path(".jsonl"), PAIRS)
        self.start, self.trl = functools.cache(self._start), functools.cache(self._trl)

    def _start(self, family):
        base, adapter = self.cases.fresh_path(), self.cases.fresh_path()
        tiny_model(family, vocab_size=VOCABULARY).save_pretrained(base)
        byte_tokenizer(preferences.TEMPLATE, pad_token="<s>").save_pretrained(base)
        oracle.write_random_adapter(base, adapter)
        return base, adapter

    def _trl(self, family="llama", **options):
        options = {name: list(value) if isinstance(value, tuple) else value for name, value in options.items()}
        return preferences.trl_outcome(*self.start(family), self.cases.fresh_path(), STEPS, BATCH_SIZE, **options)

    def keys(self, family="llama"):
        base, adapter = self.start(family)
        paths = (f"model.path={base}", f"lora.init_from={adapter}", f"dataset.path={self.data}")
        return "recipe=lora_dpo_distributed", *paths

    def train(self, size, *overrides, family="llama"):
        return self.cases.train("llama", size, *self.keys(family), *overrides)


@pytest.fixture(scope="module")
def dpo(cases):
    return Dpo(cases)


@pytest.mark.parametrize(
    ("size", "overrides"),
    [
        pytest.param(1, [], marks=full),
        (2, ["train.micro_batch_tokens=70", "parallel.keep_gathered=true"]),
        (2, ["parallel.tp=2"]),
        pytest.param(2, ["parallel.cp=2", "train.activation_checkpointing=true"], marks=full),
        pytest.param(3, ["dataset.packing=false", "parallel.cpu_offload=true"], marks=full),
        pytest.param(4, ["parallel.tp=2", "train.self_check=error"], marks=full),
    ],
)
def test_it_follows_trl_on_every_layout(dpo, size, overrides):
    result, (expected, lines) = dpo.train(size, *overrides), dpo.trl()
    assert_same(result.outcome, expected)
    assert result.column("loss")[0] == pytest.approx(math.log(2), rel=1e-6)
    names = {"chosen": "chosen", "rejected": "rejected", "margin": "margins", "accuracy": "accuracies"}
    for ours, theirs in names.items():
        logged = [line[f"rewards/{theirs}"] for line in lines]
        assert result.column(f"reward_{ours}")[1:] == pytest.approx(logged[1:], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(
    ("overrides", "options"),
    [
        (["dpo.loss=ipo", "dpo.beta=0.5"], {"loss_type": ("ipo",), "beta": 0.5}),
        pytest.param(["dpo.loss=hinge", "dpo.beta=0.5"], {"loss_type": ("hinge",), "beta": 0.5}, marks=full),
        pytest.param(["dpo.sft_weight=0.3"], {"loss_type": ("sigmoid", "sft"), "loss_weights": (1, 0.3)}, marks=full),
    ],
)
def test_the_other_losses_follow_trl(dpo, overrides, options):
    assert_same(dpo.train(2, "train.micro_batch_tokens=70", *overrides).outcome, dpo.trl(**options)[0])


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("bloom", []), pytest.param("mixtral", ["parallel.ep=2"], marks=full)],  # the first takes the plain path
)
def test_label_smoothing_follows_its_formula(dpo, family, overrides):
    loss = preferences.smoothed_loss(*dpo.start(family), beta=0.1, smoothing=0.2)
    expected = oracle.train(*dpo.start(family), PAIRS, STEPS, BATCH_SIZE, step_loss=loss)
    assert_same(dpo.train(2, "dpo.label_smoothing=0.2", *overrides, family=family).outcome, expected)


@pytest.mark.parametrize(
    ("overrides", "options"),
    [
        (["dpo.loss=orpo"], {"kind": "orpo", "beta": 0.1, "on_prompt": True}),
        (["dpo.loss=simpo", "parallel.tp=2"], {"kind": "simpo", "beta": 2.0}),
        pytest.param(["dpo.loss=orpo", "dpo.sft_on_prompt=false", "parallel.cp=2"], {"kind": "orpo"}, marks=full),
        pytest.param(
            ["dpo.loss=simpo", "dpo.beta=3", "dpo.simpo_gamma=1", "dpo.label_smoothing=0.1"],
            {"kind": "simpo", "beta": 3.0, "gamma": 1.0, "smoothing": 0.1},
            marks=full,
        ),
    ],
)
def test_orpo_and_simpo_follow_trls_formulas_and_run_no_reference(dpo, cases, overrides, options):
    loss = preferences.reference_free_loss(dpo.start("llama")[0], **options)
    expected = oracle.train(*dpo.start("llama"), PAIRS, STEPS, BATCH_SIZE, step_loss=loss)
    words = [*dpo.keys(), "train.micro_batch_tokens=70", *overrides, f"output_dir={(folder := cases.fresh_path())}"]
    assert cases.ranks.run(2, pairs_through_the_reference, cases.overrides("llama", *words)) == [[], []]
    assert_same(Result(folder).outcome, expected)


def test_each_loss_has_its_own_defaults_under_any_recipe(tmp_path):
    declaration = 'import ftkit\nrecipe = ftkit.Recipe(data="preference", objective=ftkit.PreferenceLoss)'
    (own := tmp_path / "mine.py").write_text(declaration)
    for recipe in ("lora_dpo_distributed", own):
        settled = [compose([f"recipe={recipe}", f"dpo.loss={loss}"]).config.dpo for loss in ("ipo", "orpo", "simpo")]
        assert [(each.beta, each.sft_weight) for each in settled] == [(0.1, 0), (0.1, 1), (2, 0)]


def test_a_step_line_shows_the_margin_and_the_accuracy(monkeypatch):
    shown = []
    monkeypatch.setattr(log, "info", shown.append)
    usual = {"step": 1, "loss": 0.5, "step_seconds": 1, "tokens_per_second": 9, "peak_memory_gib": 1}
    Reporter(Mock(), 2).step(usual | {"reward_margin": 0.25, "reward_accuracy": 0.75})
    assert "loss 0.5000  margin 0.250  accuracy 75%" in shown[0]


def pairs_through_the_reference(overrides):
    seen = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Reference, "_run", lambda self, new, run=Reference._run: seen.extend(new) or run(self, new))
        run_ftkit(overrides)
    return seen


def test_a_prompt_is_computed_once_and_the_reference_once_a_pair(dpo, cases):
    folder = cases.fresh_path()
    options = ("train.global_batch_size=1", "train.max_steps=9", "dataset.shuffle=true", f"output_dir={folder}")
    (seen,) = cases.ranks.run(1, pairs_through_the_reference, cases.overrides("llama", *dpo.keys(), *options))
    assert sorted(seen) == list(range(len(PAIRS)))
    for line in Result(folder).lines:
        prompt = (line["tokens"] - line["supervised_tokens"]) // 2
        assert line["computed_tokens"] <= line["tokens"] - prompt


def test_it_resumes_exactly_after_the_first_adapter_is_gone(dpo, cases):
    first = shutil.copytree(dpo.start("llama")[1], cases.fresh_path())
    options = (*SCHEDULE, "checkpoint.every_steps=1", f"lora.init_from={first}", f"dataset.val_path={dpo.data}")
    whole = dpo.train(2, *options, "train.max_steps=4")
    shutil.rmtree(first)
    assert_identical(dpo.train(2, *options, "train.max_steps=4", *auto(died_after(cases, whole, 1))), whole)
    moved = cases.fresh_path()
    cases.ranks.run(1, run_ftkit, [f"resume={checkpoint(whole, 1)}", f"output_dir={moved}", "train.self_check=off"])
    assert_same(Result(moved).outcome, whole.outcome)
    assert yaml.safe_load((moved / "config.yaml").read_text())["lora"]["init_from"] == str(first)


def test_a_resume_forgets_what_no_longer_compares(dpo, cases):
    options = ("train.global_batch_size=99", "train.max_steps=1", f"dataset.val_path={dpo.data}")
    first = dpo.train(1, *options, "checkpoint.keep_best=true")

    def resumed(*changes):
        words = [f"resume={first.folder}", f"output_dir={cases.fresh_path()}", "train.self_check=off", *changes]
        (seen,) = cases.ranks.run(1, pairs_through_the_reference, [*words, "train.max_steps=2"])
        return len(seen), read_manifest(checkpoint(Result(Path(words[1].partition("=")[2])), 2)).progress.best_step

    assert resumed("model.dtype=bfloat16")[0] == len(PAIRS)
    assert resumed("dpo.loss=ipo") == (0, 2)  # its losses are some 30 times as large


@full
@pytest.mark.parametrize(("size", "mode"), [(2, "true"), (1, "reduce-overhead")])
def test_it_compiles_nothing_after_the_warm_up(dpo, cases, size, mode):
    result, breaks = train_compiled(cases, "llama", size, *dpo.keys(), f"train.compile={mode}")
    assert_same(result.outcome, dpo.trl()[0])
    assert not breaks


@full
def test_the_first_loss_is_ln_2_in_bfloat16_and_from_a_new_adapter(dpo):
    for overrides in (["model.dtype=bfloat16"], ["lora.init_from=null"]):
        assert dpo.train(2, *overrides).column("loss")[0] == pytest.approx(math.log(2), rel=1e-6)


@pytest.mark.parametrize("word", ["dpo.label_smoothing=0.1", "dpo.simpo_gamma=1", "dpo.sft_on_prompt=true"])
def test_a_key_that_the_loss_does_not_read_is_refused(dpo, word):
    with pytest.raises(UserError, match=f"{word.partition('=')[0]} applies to"):
        dpo.train(1, "dpo.loss=ipo", word)


def test_orpo_without_its_supervised_term_is_refused(dpo):
    with pytest.raises(UserError, match="orpo needs its supervised term"):
        dpo.train(1, "dpo.loss=orpo", "dpo.sft_weight=0", "dpo.sft_on_prompt=false")
