"""Rows with images are scored and answered as plain transformers and PEFT do it, also after a merge."""

import json

import pytest
import torch
import transformers

from ftkit.cli import eval as eval_command
from ftkit.cli import generate, merge
from tests.support import oracle, pictures

pytestmark = pytest.mark.full


@torch.no_grad()
def answer_of(model, processor, row):
    """Three tokens, from the prompt as transformers' processor makes it."""
    inputs, start = dict(row["inputs"]), next(place for place, label in enumerate(row["labels"]) if label != -100)
    ids, _ = inputs.pop("input_ids")[:, :start], inputs.pop("attention_mask", None)
    types = {name: inputs.pop(name)[:, :start] for name in list(inputs) if name.endswith("token_type_ids")}
    for _ in range(3):
        ids = torch.cat([ids, model(input_ids=ids, **inputs, **types, use_cache=False).logits[:, -1:].argmax(-1)], 1)
        types = {name: torch.nn.functional.pad(each, (0, 1)) for name, each in types.items()}
    return processor.tokenizer.decode(ids[0, start:])


@pytest.mark.parametrize(
    "family", ["llama4", "idefics3", "qwen3_5", "qwen3_vl", "qwen2_5_vl", "gemma3", "gemma4", "gemma4_moe"]
)
def test_images(cases, capsys, tmp_path, family):
    made = pictures.PictureCases(cases)
    adapter, rows, processor = made.adapter(family, ("lora", "full")), made.inputs(family)[:5], made.processor(family)
    model = oracle.load_adapted(made.model(family), adapter).eval()
    answers = [answer_of(model, processor, row) for row in rows]
    loss = sum(pictures.summed_loss(model, row).item() for row in rows) / oracle.label_count(rows)
    common = [str(adapter), "device=cpu", "--max-new-tokens", "3"]

    wrong = tmp_path / "wrong.jsonl"
    eval_command.main([*common, f"dataset.path={made.data}", "dataset.split=[:5]", "--wrong", str(wrong), "--json"])
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(loss, rel=1e-5)
    written = [json.loads(line)["answer"] for line in wrong.read_text().split("\n")[:-1]]
    assert written == [answer.strip() for answer in answers]

    generate.main([*common, "--prompt", "Both?", *(f"--image={made.folder / name}" for name in ("2.png", "3.png"))])
    assert capsys.readouterr().out == answers[3] + "\n"

    merge.main([str(adapter), str(out := tmp_path / "out")])
    assert pictures.summed_loss(oracle.load_base(out), rows[3]).item() == pytest.approx(
        pictures.summed_loss(model, rows[3]).item(), rel=1e-5
    )
    assert (out / "processor_config.json").exists() and transformers.AutoTokenizer.from_pretrained(out).chat_template
