"""Masked language modelling against transformers and PEFT, one example at a time."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest

from ftkit.config.objectives import MlmConfig
from ftkit.config.schema import Config
from ftkit.data.example import IGNORED, MASK_LATER, Example
from ftkit.objectives.context import Setup
from ftkit.objectives.mlm import MaskedTokenLoss
from tests.data.tiny import byte_tokenizer
from tests.support import oracle
from tests.support.cases import BATCH_SIZE, STEPS, assert_same, write_rows
from tests.support.compiled import train_compiled
from tests.support.losses import masked_loss, masked_rows
from tests.support.resuming import SCHEDULE, assert_identical, auto, died_after
from tests.support.zoo import tiny_model

full = pytest.mark.full
RECIPE = "recipe=lora_mlm_distributed"
ROWS = masked_rows()


@functools.cache
def expected(cases, family):
    return oracle.train(cases.model(family), cases.adapter(family), ROWS, STEPS, BATCH_SIZE, step_loss=masked_loss)


@pytest.mark.parametrize(
    ("family", "size", "path", "overrides"),
    [
        ("modernbert", 2, "fast", ["train.self_check=error", "train.micro_batch_tokens=40"]),
        ("roberta", 1, "fast", []),
        pytest.param("modernbert", 1, "fast", ["model.attention=sdpa"], marks=full),
        pytest.param("bert", 2, "fast", ["train.self_check=error", "train.activation_checkpointing=true"], marks=full),
        pytest.param("roberta", 2, "fast", ["train.self_check=error", "parallel.dp_replicate=2"], marks=full),
        pytest.param("distilbert", 2, "fast", ["train.self_check=fallback"], marks=full),
        pytest.param("deberta", 2, "plain", ["train.self_check=fallback"], marks=full),
    ],
)
def test_it_follows_the_oracle_and_loads_in_peft(cases, family, size, path, overrides):
    validation = f"dataset.val_path={write_rows(cases.fresh_path('.jsonl'), ROWS)}"
    result = cases.train(family, size, RECIPE, validation, *overrides, rows=ROWS)
    assert result.plan["path"]["value"] == path
    assert_same(result.outcome, expected(cases, family))
    loaded = oracle.load_adapted(cases.model(family), result.folder / "adapter")
    assert result.column("eval_loss") == pytest.approx([masked_loss(loaded, ROWS).item()], rel=1e-4)
    assert sum(result.column("supervised_tokens")) == sum(label != -100 for row in ROWS for label in row["labels"])
    assert result.column("computed_tokens") == result.column("tokens") or size > 1


@full
@pytest.mark.parametrize(
    ("checkpointing", "inductor"), [("false", False), ("true", False), ("false", True), ("true", True)]
)
def test_bfloat16_trains_compiled_with_no_mixed_dtypes_and_no_recompile(cases, checkpointing, inductor):
    options = (RECIPE, "model.dtype=bfloat16", f"train.activation_checkpointing={checkpointing}")
    result, breaks = train_compiled(cases, "modernbert", 1, *options, rows=ROWS, inductor=inductor)
    assert result.outcome.grad_norms == pytest.approx(expected(cases, "modernbert").grad_norms, rel=0.05)
    assert not breaks


@pytest.fixture(scope="module")
def texts(cases):
    """The keys of a run on plain text, with BERT's usual dropout in the second model."""
    words = [
        "one",
        "two",
        "three",
        "four",
        "five",
        "six",
        "seven",
        "eight",
        "nine",
        "ten",
        "eleven",
        "twelve",
        "thirteen",
    ]
    data = write_rows(cases.fresh_path(".jsonl"), [{"text": " ".join(words[:count])} for count in range(1, 14)])
    keys = []
    for family, changes in (("modernbert", {}), ("bert", {"attention_probs_dropout_prob": 0.1})):
        tiny_model(family, vocab_size=261, **changes).save_pretrained(folder := cases.fresh_path())
        byte_tokenizer(None, adds_start=True, mask_token="<mask>").save_pretrained(folder)
        keys.append((RECIPE, f"model.path={folder}", "lora.init_from=null", f"dataset.path={data}"))
    return keys


@full
def test_masks_are_the_same_on_any_layout_and_after_a_resume(cases, texts):
    options = (*texts[0], *SCHEDULE, "checkpoint.every_steps=2")
    whole = cases.train("llama", 2, *options)
    assert_same(cases.train("llama", 1, *options).outcome, whole.outcome)
    assert_identical(cases.train("llama", 2, *options, *auto(died_after(cases, whole, 4))), whole)


@full
def test_it_resumes_exactly_with_berts_dropout(cases, texts):
    options = (*texts[1], *SCHEDULE, "checkpoint.every_steps=2")
    whole = cases.train("llama", 1, *options)
    assert_identical(cases.train("llama", 1, *options, *auto(died_after(cases, whole, 4))), whole)


def test_tied_tables_beside_a_bias_stay_tied_in_a_later_run(cases):
    keys = (RECIPE, "lora.init_from=null", "lora.modules_to_save=[decoder]", "lora.ensure_weight_tying=true")
    first = cases.train("modernbert", 1, *keys, rows=ROWS)
    later = cases.train("modernbert", 1, RECIPE, f"lora.init_from={first.folder}", rows=ROWS).outcome.adapter
    head, embeddings = (
        tensor for key, tensor in later.items() if key.endswith(("decoder.weight", "embeddings.weight"))
    )
    assert head.equal(embeddings)


def test_each_epoch_has_masks_of_its_own(cases, texts):
    result = cases.train("llama", 1, *texts[0], "train.global_batch_size=13", "train.max_steps=2", "optimizer.lr=0")
    assert result.column("loss")[0] != pytest.approx(result.column("loss")[1], rel=1e-4)


@full
def test_attention_dropout_compiles_and_repeats_its_masks_when_recomputed(cases, texts):
    kept, recomputed = (
        train_compiled(cases, "llama", 1, *texts[1], f"train.activation_checkpointing={mode}")[0].outcome
        for mode in ("false", "true")
    )
    assert_same(recomputed, kept)


class Tokenizer(SimpleNamespace):
    def __len__(self):
        return 1000


def test_masks_depend_on_the_seed_the_epoch_and_the_row_and_have_berts_shares():
    ids = np.arange(20_000) % 900 + 10
    example = Example(ids, np.where(ids == 10, IGNORED, MASK_LATER))

    def masked(seed=0, epoch=0, row=0):
        setup = Setup(Config(mlm=MlmConfig(0.3), seed=seed), None, Tokenizer(mask_token_id=4), None)
        return MaskedTokenLoss(setup).masked(example, epoch, row)

    first = masked()
    assert (masked().input_ids == first.input_ids).all()
    for other in (masked(seed=1), masked(epoch=1), masked(epoch=None), masked(row=1)):
        assert (other.labels != first.labels).any()
    predicted = first.labels != IGNORED
    assert predicted.mean() == pytest.approx(0.3, abs=0.001) and not predicted[ids == 10].any()
    assert (first.labels[predicted] == ids[predicted]).all() and (first.input_ids == ids)[~predicted].all()
    assert (first.input_ids[predicted] == 4).mean() == pytest.approx(0.8, abs=0.02)
    assert (first.input_ids == ids)[predicted].mean() == pytest.approx(0.1, abs=0.02)
