"""The model learns, and learns to stop; an example that the memory cannot hold is refused while planning."""

import json
import re
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

from ftkit.checkpoint import token_rows
from ftkit.cli import eval as eval_command
from ftkit.cli import merge
from ftkit.config.compose import compose
from ftkit.config.schema import ModelConfig
from ftkit.data.prepare import prepare_data
from ftkit.data.tokenizer import load_tokenizer
from ftkit.errors import UserError
from ftkit.models.description import describe_model
from ftkit.plan.planner import make_plan
from ftkit.plan.workload import measure_workload
from ftkit.runtime.world import World
from ftkit.train.workload_checks import checked_workload
from tests.data.tiny import CHATML, VOCABULARY, byte_tokenizer, chat, trl_template
from tests.support import oracle, resuming
from tests.support.cases import write_rows
from tests.support.hub import Hub
from tests.support.shipping import ATTENTION, peft_adapter
from tests.support.zoo import tiny_model

START, END = 2, 3  # <|im_start|> and <|im_end|>
ROWS = [chat("1", "one"), chat("22", "two")]


def base_model(folder, family="llama", untrained=True, **changes):
    """It has a ChatML template, its end token is </s>, and 14 more tokens are reserved."""
    model = tiny_model(family, vocab_size=VOCABULARY + 14, eos_token_id=1, **changes)
    head = model.get_output_embeddings().weight.data
    head *= 3  # or no token could get most of the probability
    if untrained:
        head[[START, END, *range(VOCABULARY, VOCABULARY + 14)]] = head[START].clone()
    model.save_pretrained(folder)
    (tokenizer := byte_tokenizer()).add_special_tokens({"extra_special_tokens": [f"<r{n}>" for n in range(14)]})
    tokenizer.save_pretrained(folder)
    return folder


def checked(tmp_path, base, *words, rows=ROWS, memory=2**30):
    config = compose([f"model.path={base}", f"dataset.path={write_rows(tmp_path / 'rows.jsonl', rows)}", *words]).config
    tokenizer, model = load_tokenizer(config), describe_model(config.model)
    work = measure_workload(config, prepare_data(config, tokenizer), tokenizer)
    run = SimpleNamespace(config=config, checkpoint=None, world=World(1, torch.device("cpu"), memory, False))
    work = checked_workload(run, model, work)
    return make_plan(config, model, work, run.world)


def test_a_base_model_learns_its_chat_tokens_and_the_merged_model_stops(cases, tmp_path, capsys):
    base = base_model(tmp_path / "base")
    words = (f"model.path={base}", "lora.init_from=null", "train.max_steps=60", "optimizer.weight_decay=0")
    words += ("checkpoint.every_steps=58",)
    run = cases.train("llama", 1, *words, rows=ROWS)
    assert run.column("loss")[-1] < 0.1  # with 16 equal rows, it could not get below ln(16) / 4

    stopped = resuming.died_after(cases, run, 58)
    resuming.assert_identical(cases.train("llama", 1, *words, *resuming.auto(stopped), rows=ROWS), run)
    data = f"dataset.path={write_rows(tmp_path / 'rows.jsonl', ROWS)}"
    eval_command.main([str(run.folder), data, "device=cpu", "train.self_check=off", "--json"])
    assert json.loads(capsys.readouterr().out)["loss"] < 0.1
    assert checked(tmp_path, base, f"lora.init_from={run.folder}").targets.tokens == (END,)

    merge.main([str(run.folder), str(out := tmp_path / "merged")])
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    prompt = tokenizer.apply_chat_template(ROWS[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt")
    merged = transformers.AutoModelForCausalLM.from_pretrained(out)
    answer = merged.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "one<|im_end|>"
    assert (tokenizer.eos_token_id, merged.config.eos_token_id) == (END, END)
    adapted = peft.PeftModel.from_pretrained(oracle.load_base(base), run.folder / "adapter")
    torch.testing.assert_close(adapted(**prompt).logits, merged(**prompt).logits, atol=1e-4, rtol=1e-4)


def test_which_rows_are_trained(tmp_path):
    base = base_model(tmp_path / "base", "llama_tied")
    assert checked(tmp_path, base).targets.tokens == (START, END)
    for words in (["lora.train_chat_tokens=false"], ["dataset.chat_template=builtin:tools"]):
        assert checked(tmp_path, base, *words).targets.tokens == ()
    assert checked(tmp_path, base, rows=[{"text": "a<|im_end|>"}]).targets.tokens == ()
    assert checked(tmp_path, base_model(tmp_path / "instruct", untrained=False)).targets.tokens == ()


def test_where_the_rows_cannot_be_trained_the_cure_works(tmp_path):
    base = base_model(tmp_path / "base", "mamba", tie_word_embeddings=False)
    with pytest.raises(UserError, match=r"never learned the chat tokens <\|im_end\|>.*modules_to_save=\[lm_head\]"):
        checked(tmp_path, base)
    assert checked(tmp_path, base, "lora.modules_to_save=[lm_head]").targets.saved == ("lm_head",)
    peft_adapter(oracle.load_base(base := base_model(tmp_path / "llama")), tmp_path / "first", target_modules=ATTENTION)
    with pytest.raises(UserError, match="has none for them"):
        checked(tmp_path, base, f"lora.init_from={tmp_path / 'first'}")


def test_from_the_hub_only_those_rows_are_fetched(tmp_path):
    weights = (base := base_model(tmp_path / "base")) / "model.safetensors"
    with Hub() as hub, hub.in_this_process(tmp_path / "home"):
        hub.push("owner/base", base)
        head = token_rows.StoredTable.find(ModelConfig("owner/base"), "lm_head")
        assert head.untrained([1, END], range(4)) == {END}
    assert weights.name not in hub.downloads and 0 < hub.bytes_in_ranges < weights.stat().st_size / 10


@pytest.mark.parametrize(
    ("template", "added", "end", "also"),
    [
        ("{{ eos_token }}" + CHATML, [], "<|im_end|>", []),
        (CHATML.replace("<|im_end|>", "<stop>"), ["<stop>"], "<stop>", []),
        (trl_template("glm4moe"), ["<|user|>", "<|observation|>"], "<|user|>", ["<|observation|>"]),
    ],
    ids=["another end token", "an added one", "GLM"],
)
def test_the_end_of_an_answer_goes_wherever_servers_look(tmp_path, template, added, end, also):
    tiny_model("llama", vocab_size=VOCABULARY + 2, eos_token_id=1).save_pretrained(base := tmp_path / "base")
    (before := byte_tokenizer(template)).add_special_tokens({"extra_special_tokens": added})
    before.save_pretrained(base)
    peft_adapter(oracle.load_base(base), tmp_path / "adapter", target_modules=ATTENTION)
    merge.main([str(tmp_path / "adapter"), str(out := tmp_path / "out")])
    files = {name: json.loads((out / f"{name}.json").read_bytes()) for name in ("config", "generation_config")}
    assert files["generation_config"]["eos_token_id"] == before.convert_tokens_to_ids(["</s>", end, *also])
    assert files["config"]["eos_token_id"] == before.convert_tokens_to_ids(end)
    after = transformers.AutoTokenizer.from_pretrained(out)
    assert after.eos_token == end
    assert after.apply_chat_template(ROWS[0]["messages"]) == before.apply_chat_template(ROWS[0]["messages"])


def test_a_run_on_plain_text_keeps_the_end_token_that_it_trained(cases, tmp_path):
    words = (f"model.path={base_model(tmp_path / 'base')}", "lora.init_from=null", "train.max_steps=1")
    merge.main([str(cases.train("llama", 1, *words, rows=[{"text": "a b"}]).folder), str(out := tmp_path / "out")])
    assert transformers.AutoTokenizer.from_pretrained(out).eos_token == "</s>"
    assert json.loads((out / "config.json").read_bytes())["eos_token_id"] == 1


def test_a_warm_up_as_long_as_the_run_is_told(tmp_path, capsys):
    base = base_model(tmp_path / "base", untrained=False)
    for steps, told in ((5, True), (6, False)):
        checked(tmp_path, base, "lr_scheduler.warmup_steps=5", f"train.max_steps={steps}")
        assert ("never reaches optimizer.lr" in capsys.readouterr().err) == told


def test_an_example_that_is_too_long_for_the_memory_is_refused_with_a_length_that_fits(tmp_path):
    base = base_model(tmp_path / "base", untrained=False, max_position_embeddings=131_072)
    memory = checked(tmp_path, base, "train.activation_checkpointing=true", rows=[chat("q", "a" * 9000)]).memory
    rows = [*ROWS * 10, chat("q", "a" * 60_000)]
    with pytest.raises(UserError, match=r"rows.jsonl:21 has 60,022 tokens.*dataset.max_seq_len=(\d+)") as refusal:
        checked(tmp_path, base, rows=rows, memory=memory)
    advice = re.search(r"dataset.max_seq_len=\d+", str(refusal.value))[0]
    assert 9000 <= int(advice.partition("=")[2]) < 60_000
    assert checked(tmp_path, base, advice, rows=rows, memory=memory).memory <= memory
