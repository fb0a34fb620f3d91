"""What `ftkit merge` ships: a dtype that holds the update, the trained prompt, the needed files, the best step."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from ftkit.cli import merge
from ftkit.errors import UserError
from ftkit.evaluate.settings import read_settings
from ftkit.export.template_defaults import template_with_defaults
from tests.data.tiny import VOCABULARY, byte_tokenizer, trl_template
from tests.support import oracle
from tests.support.cases import make_row, write_rows
from tests.support.shipping import ATTENTION, peft_adapter
from tests.support.zoo import tiny_model

AWKWARD = 'Say "{{ 1 + 1 }}" {% raw %} \\n é 🙂\r\n\'s %}'


def merged(adapter, out, *words):
    merge.main([str(adapter), str(out), *words])
    return out


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize(("dtype", "alpha"), [(torch.bfloat16, 0.05), (torch.bfloat16, 0.3), (torch.float16, 0.05)])
def test_float32_is_written_where_rounding_would_exceed_a_quarter_of_the_update(tmp_path, dtype, alpha):
    tiny_model("llama").to(dtype).save_pretrained(base := tmp_path / "base")
    adapted = peft_adapter(oracle.load_base(base), tmp_path / "adapter", target_modules=ATTENTION, lora_alpha=alpha)
    exact, before = adapted.merge_and_unload().state_dict(), weights(base)
    update = sum((exact[key] - before[key]).square().sum() for key in exact).sqrt()
    error = sum((exact[key] - exact[key].to(dtype)).square().sum() for key in exact).sqrt()
    assert (error > update / 4) == (dtype == torch.bfloat16 and alpha == 0.05)
    expected = torch.float32 if error > update / 4 else dtype
    out = merged(tmp_path / "adapter", tmp_path / "out")
    torch.testing.assert_close(weights(out), {key: each.to(expected) for key, each in exact.items()})
    assert transformers.AutoModelForCausalLM.from_pretrained(out).dtype == expected


def test_the_room_for_float32_is_checked_before_anything_is_written(tmp_path, monkeypatch):
    tiny_model("llama_tied").bfloat16().save_pretrained(base := tmp_path / "base")
    options = {"target_modules": [*ATTENTION, "embed_tokens"], "lora_alpha": 0.01}  # it unties the head
    peft_adapter(oracle.load_base(base), adapter := tmp_path / "adapter", **options)
    size = sum(each.nbytes for each in weights(merged(adapter, tmp_path / "first")).values())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**40, free=size - 1))
    with pytest.raises(UserError, match="GiB free"):
        merged(adapter, tmp_path / "new" / "out")
    assert not (tmp_path / "new").exists()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**40, free=size))
    merged(adapter, tmp_path / "new" / "out")


@pytest.mark.parametrize(
    ("name", "switches", "others"),
    [
        ("qwen3", {"enable_thinking": False}, {"enable_thinking": True}),
        ("gptoss", {"reasoning_effort": "low"}, {"reasoning_effort": "high"}),
        ("llama3", {}, {}),
        ("gemma3", {}, {}),
    ],
)
def test_the_system_prompt_and_switches_are_defaults_that_a_request_overrides(name, switches, others):
    original, shipped = byte_tokenizer(trl_template(name)), byte_tokenizer(trl_template(name))
    shipped.chat_template = template_with_defaults(original, AWKWARD, switches)

    def prompt(tokenizer, system=None, **options):
        messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": "Hi"}]
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)

    assert prompt(shipped) == prompt(original, AWKWARD, **switches) != prompt(original)
    assert prompt(shipped, "Other.", **others) == prompt(original, "Other.", **others)


@pytest.fixture
def base(tmp_path):
    """A base model as people keep one: with private files, remote code, and its template in two places."""
    tiny_model("llama", vocab_size=VOCABULARY).save_pretrained(folder := tmp_path / "base")
    (tokenizer := byte_tokenizer()).save_pretrained(folder)
    for name in ("credentials.json", "notes.txt", "LICENSE_KEYS.json", "tokenizer_notes.txt", "my.model", "old.jinja"):
        (folder / name).write_text("{}")
    for name in ("tokenizer.model", "LICENSE"):
        (folder / name).write_text("kept")
    for name, more in (("config.json", {}), ("tokenizer_config.json", {"chat_template": tokenizer.chat_template})):
        remote = {"auto_map": {"AutoModel": "modeling_mine.Mine"}}
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | remote | more))
    return folder


@pytest.mark.parametrize("added", ["[]", "['<new>']"])
def test_a_run_ships_its_prompt_and_only_the_files_that_the_model_needs(cases, base, tmp_path, added):
    keys = (
        f"model.path={base}",
        "lora.init_from=null",
        "dataset.system_prompt=Brief.",
        f"dataset.added_tokens={added}",
    )
    run = cases.train("llama", 1, *keys, rows=[{"prompt": "a", "completion": "b"}] * 3)
    out = merged(run.folder, tmp_path / "out")
    assert {each.name for each in out.iterdir()} == {
        *("config.json", "generation_config.json", "model.safetensors", "LICENSE", "README.md"),
        *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "chat_template.jinja"),
    }
    assert not {"auto_map", "chat_template"} & {
        key for file in out.glob("*.json") for key in json.loads(file.read_text())
    }
    system, question = {"role": "system", "content": "Brief."}, {"role": "user", "content": "a<new>"}
    ours, trained = map(transformers.AutoTokenizer.from_pretrained, (out, run.folder / "adapter"))
    assert ours.apply_chat_template([question]) == trained.apply_chat_template([system, question])


def test_both_files_of_the_processor_have_the_trained_settings(cases, base, tmp_path):
    peft_adapter(oracle.load_base(base), adapter := tmp_path / "adapter", target_modules=ATTENTION)
    (base / "preprocessor_config.json").write_text(json.dumps({"do_image_splitting": True, "auto_map": {}}))
    (adapter / "processor_config.json").write_text(json.dumps({"image_processor": {"do_image_splitting": False}}))
    out = merged(adapter, tmp_path / "out")
    nested = json.loads((out / "processor_config.json").read_text())["image_processor"]
    assert json.loads((out / "preprocessor_config.json").read_text()) == nested == {"do_image_splitting": False}


def test_a_run_that_keeps_its_best_adapter_stands_for_it(cases, capsys):
    held_out = write_rows(cases.fresh_path(".jsonl"), [make_row(20, 19, seed) for seed in "abc"])
    keys = (f"dataset.val_path={held_out}", "eval.every_steps=1", "checkpoint.keep_best=true", "optimizer.lr=0.3")
    run = cases.train("llama", 1, *keys)
    best = 1 + (losses := run.column("eval_loss")).index(min(losses))
    last = run.folder / "checkpoints" / "step_000003"
    assert best < 3 and read_settings(str(last)).folder == last / "adapter"
    for _ in range(2):  # with and without its checkpoints
        assert read_settings(str(run.folder)).folder == run.folder / "best"
        assert f"from step {best}," in capsys.readouterr().err
        shutil.rmtree(last.parent, ignore_errors=True)
