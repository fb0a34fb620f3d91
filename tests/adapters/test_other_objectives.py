"""A four-bit base and the adapter's variants under DPO, distillation and masked language modelling."""

import math

import pytest
import torch
import transformers

from tests.objectives import test_kd, test_mlm
from tests.objectives.test_dpo import Dpo
from tests.support import oracle, preferences, variants
from tests.support.cases import assert_same

pytest.importorskip("bitsandbytes")
pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

NF4 = "model.quantization=nf4"
EVERY_VARIANT = {
    "use_dora": True,
    "target_modules": [*variants.PROJECTIONS, "lm_head"],
    "modules_to_save": ["embed_tokens", "norm"],
}


def test_dpo(cases):
    dpo = Dpo(cases)
    base = variants.write_dequantised(stored := dpo.start("llama")[0], cases.fresh_path())
    transformers.AutoTokenizer.from_pretrained(stored).save_pretrained(base)
    adapter = variants.write_adapter(base, cases.fresh_path(), **EVERY_VARIANT)
    result = dpo.train(2, NF4, f"lora.init_from={adapter}", "dpo.beta=0.1")
    loss = preferences.smoothed_loss(base, adapter, beta=0.1, smoothing=0.0)
    assert result.column("loss")[0] == pytest.approx(math.log(2))
    assert_same(result.outcome, variants.expected(base, adapter, preferences.PAIRS, step_loss=loss))


def test_distillation(cases):
    base = variants.write_dequantised(cases.model("llama"), cases.fresh_path())
    adapter = variants.write_adapter(base, cases.fresh_path(), **EVERY_VARIANT)
    result = cases.train("llama", 2, *test_kd.keys(cases, "gemma2"), NF4, f"lora.init_from={adapter}", "parallel.tp=2")
    teacher = oracle.load_base(cases.model("gemma2")).requires_grad_(False)

    def divergence(model, row):
        ids, labelled = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"][1:]) != -100
        ours, theirs = (each(input_ids=ids).logits[0, :-1][labelled] / test_kd.TEMPERATURE for each in (model, teacher))
        return (theirs.softmax(1) * (theirs.log_softmax(1) - ours.log_softmax(1))).sum()

    def loss(model, rows):
        soft = test_kd.TEMPERATURE**2 * sum(divergence(model, row) for row in rows) / oracle.label_count(rows)
        return test_kd.RATIO * soft + (1 - test_kd.RATIO) * oracle.next_token_loss(model, rows)

    assert_same(result.outcome, variants.expected(base, adapter, cases.rows, step_loss=loss))


def test_masked_language_modelling_with_the_whole_head_trained(cases):
    base = variants.write_dequantised(cases.model("bert"), cases.fresh_path(), but=["cls."])
    options = {"use_dora": True, "target_modules": ["query", "value", "word_embeddings"], "modules_to_save": ["cls"]}
    adapter = variants.write_adapter(base, cases.fresh_path(), **options)
    result = cases.train("bert", 2, test_mlm.RECIPE, NF4, f"lora.init_from={adapter}", rows=test_mlm.ROWS)
    assert_same(result.outcome, variants.expected(base, adapter, test_mlm.ROWS, step_loss=test_mlm.masked_loss))
