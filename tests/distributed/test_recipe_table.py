"""Every cell of the table in docs/recipes.md."""

import functools
import math
from pathlib import Path

import PIL.Image
import pytest
import torch
import transformers

from ftkit.errors import UserError
from ftkit.runtime import log
from tests.data.tiny import byte_tokenizer
from tests.support import heads, oracle, pictures
from tests.support.cases import SETTINGS, Result, assert_same, run_ftkit, write_rows
from tests.support.zoo import tiny_model

RECIPES = ("lora", "qlora", "lora_dpo", "lora_mlm", "lora_kd", "lora_grpo", "lora_classifier", "lora_reward")
_HEAD_OUTPUTS = {"lora_classifier": 3, "lora_reward": 1}
_WITH_VISION = ("idefics3", "gemma3")  # transformers has a classifier of the second only
_REWARD = f"{Path(__file__).parents[2] / 'benchmarks/peers/reward.py'}:checksum"
_ANSWERS = {"Red?": "Ahoy, yes", "Really?": "Ahoy", "Blue, or is it green?": "No, no"}


def cells(wanted):
    page = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
    section = page.partition("## What combines")[2].partition("\n## ")[0]
    rows = [line.strip("| ").split(" | ") for line in section.splitlines() if "| `" in line]
    assert len(rows) > 10 and {cell for row in rows for cell in row[2:]} == {"yes", "refused", "-"}
    return [
        pytest.param(recipe, subject, overrides.strip("`"), id=f"{recipe}: {subject}")
        for subject, overrides, *verdicts in rows
        for recipe, verdict in zip(RECIPES, verdicts, strict=True)
        if verdict == wanted
    ]


def family_of(recipe, subject):
    special = {"routed experts": "mixtral", "vision encoder": "gemma3" if recipe in _HEAD_OUTPUTS else "idefics3"}
    return next((family for words, family in special.items() if words in subject), None) or (
        "modernbert" if recipe == "lora_mlm" else "llama_tied" if "tied" in subject else "llama"
    )


@functools.cache
def model(cases, family, weights):
    folder = cases.fresh_path()
    if family in _WITH_VISION:
        pictures.write_model(family, folder)
    else:
        tiny_model(family, vocab_size=264).save_pretrained(folder)
        byte_tokenizer(mask_token="<mask>").save_pretrained(folder)
    if not weights:
        (folder / "model.safetensors").unlink()
    return folder


def words(cases, recipe, family, overrides, weights=True):
    PIL.Image.new("RGB", (20, 20), "red").save(image := cases.fresh_path(".png"))
    shapes = {
        "lora_dpo": lambda question, answer: {"prompt": question, "chosen": answer, "rejected": answer[::-1]},
        "lora_mlm": lambda question, answer: {"text": f"{question} {answer}"},
        "lora_classifier": lambda question, answer: {"text": f"Ahoy. {question}", "label": answer},
    }
    shapes["lora_reward"] = shapes["lora_dpo"]
    shape = shapes.get(recipe, lambda question, answer: {"prompt": question, "completion": answer})
    rows = [shape(*pair) | ({"image": str(image)} if family in _WITH_VISION else {}) for pair in _ANSWERS.items()]
    base = model(cases, family, weights)
    head = "score" if recipe in _HEAD_OUTPUTS else "decoder" if family == "modernbert" else "lm_head"
    return [
        *SETTINGS,
        f"recipe={recipe}_distributed",
        f"model.path={base}",
        f"dataset.path={write_rows(cases.fresh_path('.jsonl'), rows)}",
        *([f"kd.teacher={base}"] if recipe == "lora_kd" else []),
        *([f"grpo.rewards=[{_REWARD}]", "grpo.samples=3", "grpo.max_new_tokens=4"] if recipe == "lora_grpo" else []),
        "train.max_steps=2",
        "train.self_check=off",
        *overrides.replace("HEAD", head).split(),
        f"output_dir={cases.fresh_path()}",
    ]


def refusal(overrides):
    with pytest.raises(UserError) as refused:
        run_ftkit(overrides)
    return str(refused.value)


@pytest.mark.parametrize(("recipe", "subject", "overrides"), cells("refused"))
def test_a_refusal_comes_before_the_weights_and_names_a_key(cases, recipe, subject, overrides):
    given = words(cases, recipe, family_of(recipe, subject), overrides, weights=False)
    message = cases.ranks.run(2, refusal, given)[0]
    assert any(word.partition("=")[0] in message for word in overrides.split()) or "an image" in message, message


def run_without_inductor(overrides):
    torch._dynamo.reset()
    with torch.compiler.set_stance(force_backend="eager"), pytest.MonkeyPatch.context() as patch:
        warnings = []
        patch.setattr(log, "warn", warnings.append)
        run_ftkit(overrides)
    assert not [each for each in warnings if "compiled again" in each]


@functools.cache
def trained(cases, recipe, family, overrides, size):
    cases.ranks.run(size, run_without_inductor, given := words(cases, recipe, family, overrides))
    return Result(Path(given[-1].partition("=")[2]))


@pytest.mark.full
@pytest.mark.parametrize(("recipe", "subject", "overrides"), cells("yes"))
def test_a_combination_trains_and_loads_in_peft(cases, recipe, subject, overrides):
    family = family_of(recipe, subject)
    result = trained(cases, recipe, family, overrides, 2)
    assert all(0 < norm < math.inf for norm in result.column("grad_norm"))
    assert len(set(result.column("compiled_graphs"))) == 1
    if subject.startswith(("Layout", "Shared")):
        assert_same(result.outcome, trained(cases, recipe, family, "dataset.packing=false", 1).outcome)
    base = model(cases, family, True)
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(result.folder / "adapter").encode("Ahoy, Red?")])
    if recipe in _HEAD_OUTPUTS:
        logits = heads.load_adapted(base, result.folder / "adapter", _HEAD_OUTPUTS[recipe])(input_ids=ids).logits
        assert logits.isfinite().all() and logits.any()  # the head started at zero
        return
    before, after = (
        each(input_ids=ids).logits
        for each in (oracle.load_base(base), oracle.load_adapted(base, result.folder / "adapter"))
    )
    assert after.isfinite().all() and not torch.allclose(before, after, atol=1e-4)
