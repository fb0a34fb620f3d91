"""Real checkpoints from the hub, on the bundled sample."""

import warnings

import peft
import pytest
import torch
import transformers

from ftkit.config.compose import compose
from ftkit.data.prepare import prepare_data
from ftkit.data.tokenizer import load_tokenizer
from tests.support import oracle
from tests.support.cases import Result, run_ftkit

pytestmark = pytest.mark.full

SHORT = (
    "device=cpu",
    "model.dtype=float32",
    "dataset.val_fraction=0.05",
    "train.max_steps=3",
    "train.global_batch_size=4",
    "optimizer.lr=5e-4",
)


@pytest.mark.parametrize(
    "overrides",
    [["model=smollm2_135m"], ["model=granite3_1_1b_a400m", "parallel.ep=2", "lora.rank=4"]],
    ids=["SmolLM2", "Granite MoE at EP 2"],
)
def test_the_loss_falls_and_peft_reproduces_it(ranks, tmp_path, overrides):
    words = [*SHORT, *overrides, f"output_dir={tmp_path}"]
    ranks.run(2, run_ftkit, words)
    (ours,) = Result(tmp_path).column("eval_loss")

    config = compose(words).config
    held_out = prepare_data(config, load_tokenizer(config)).validation
    rows = [{"input_ids": each.input_ids.tolist(), "labels": each.labels.tolist()} for each in held_out]
    base = transformers.AutoModelForCausalLM.from_pretrained(config.model.path, dtype=torch.float32)
    before = oracle.mean_loss(base, rows)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys.*")
        after = oracle.mean_loss(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), rows)
    print(f"validation loss: {before:.5f} before, {ours:.5f} in ftkit, {after:.5f} in PEFT")
    assert ours == pytest.approx(after, rel=1e-4) and after < 0.9 * before
