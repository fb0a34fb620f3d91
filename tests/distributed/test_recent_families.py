"""Each recent family as a user meets it: a new adapter with no key set, QLoRA, added tokens, a merge and a plan."""

import pytest
import torch
import transformers

from ftkit.cli import generate, merge, plan
from tests.data.tiny import byte_tokenizer, chat
from tests.support import oracle
from tests.support.cases import SETTINGS, SHARDED, Result, run_ftkit, write_rows
from tests.support.zoo import LISTED, tiny_model

pytestmark = pytest.mark.full
FAMILIES = ("qwen3_5", "qwen3_5_moe", "gemma4", "gemma4_moe", "lfm2", "nemotron_h", "deepseek_v3", "glm4_moe_lite")


@pytest.mark.parametrize("recipe", ["lora_distributed", "qlora_distributed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_merged_model_has_the_runs_validation_loss(cases, tmp_path, family, recipe):
    paths = (f"model.path={cases.model(family)}", f"dataset.path={cases.data}", f"dataset.val_path={cases.data}")
    words = [f"recipe={recipe}", *SETTINGS, *paths, f"output_dir={tmp_path / 'run'}", "train.self_check=error"]
    cases.ranks.run(1, run_ftkit, words)
    result = Result(tmp_path / "run")
    assert result.plan["path"]["value"] == "fast"
    merge.main([str(result.folder), str(tmp_path / "merged")])
    merged = oracle.load_base(tmp_path / "merged")
    assert oracle.mean_loss(merged, cases.rows) == pytest.approx(result.column("eval_loss")[-1], rel=1e-4)
    if recipe == "lora_distributed":
        # `all-linear` changes every matrix of the blocks but the routers and Mamba's output projection.
        before = oracle.load_base(cases.model(family)).state_dict()
        matrices = {
            name: each
            for name, each in merged.state_dict().items()
            if ".layers." in name and each.ndim > 1 and "conv1d" not in name and "conv.conv" not in name
        }
        unchanged = {name.split(".")[-2] for name, each in matrices.items() if torch.equal(each, before[name])}
        assert unchanged <= {"gate", "shared_expert_gate", "proj", *(["out_proj"] if family == "nemotron_h" else [])}


@pytest.mark.parametrize("preset", ["qwen3_5_0_8b", "qwen3_vl_2b", "gemma4_e2b", "lfm2_350m", "nemotron3_nano_30b_a3b"])
def test_a_preset_is_planned_offline(capsys, monkeypatch, preset):
    monkeypatch.setattr("ftkit.dry_run.model_files.cached_folder", lambda _: None)
    plan.main([f"model={preset}", "--device-memory", "141", "dataset.max_seq_len=1024"])
    assert "The run fits" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "size", "layout"),
    [("gemma4", 1, "parallel.tp=1"), ("gemma4", 2, "parallel.tp=2"), ("qwen3_5", 2, SHARDED)],
)
def test_added_tokens_are_trained_merged_and_generated_from(cases, capsys, tmp_path, family, size, layout):
    """Gemma 4 has a second table, of per-layer embeddings, which needs the new rows too.

    Qwen3.5's tokenizer adds a token of its own, for which the table has no row.
    """
    tokenizer, (kind, settings) = byte_tokenizer(), LISTED[family]
    sizes = {key: len(tokenizer) for key in ("vocab_size", "vocab_size_per_layer_input")}
    changes = sizes if kind == "gemma4_text" else {"text_config": settings["text_config"] | sizes}
    for part in (tiny_model(family, **changes), tokenizer):
        part.save_pretrained(tmp_path / "base")
    rows = [chat(f"Is {number} <odd>?", "<yes>" if number % 2 else "no") for number in range(5)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    paths = (f"model.path={tmp_path / 'base'}", f"dataset.path={data}", f"dataset.val_path={data}")
    words = [*SETTINGS, *paths, f"output_dir={tmp_path / 'run'}", "dataset.added_tokens=['<odd>','<yes>']", layout]
    cases.ranks.run(size, run_ftkit, words)

    merge.main([str(tmp_path / "run"), str(tmp_path / "merged")])
    merged = oracle.load_base(tmp_path / "merged")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    prompts = [
        tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)["input_ids"] for row in rows
    ]
    answers = [tokenizer.encode(row["messages"][1]["content"] + "<|im_end|>") for row in rows]
    assert answers[1][0] == len(tokenizer) - 1 == merged.get_input_embeddings().num_embeddings - 1
    examples = [{"input_ids": a + b, "labels": [-100] * len(a) + b} for a, b in zip(prompts, answers, strict=True)]
    expected = Result(tmp_path / "run").column("eval_loss")[-1]
    assert oracle.mean_loss(merged, examples) == pytest.approx(expected, rel=1e-4)

    capsys.readouterr()
    generate.main([str(tmp_path / "run"), "device=cpu", "--max-new-tokens", "1", "--prompt", "Is 1 <odd>?"])
    token = merged(torch.tensor([prompts[1]]), use_cache=False).logits[0, -1].argmax()
    assert capsys.readouterr().out.strip() == tokenizer.decode([token]).replace("<|im_end|>", "").strip()
