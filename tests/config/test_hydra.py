"""What works as in any Hydra app. Where Hydra can compose the same files by itself, it is the oracle."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import hydra
import pytest
import yaml

from ftkit.cli import run
from ftkit.cli.arguments import ConfigParser
from ftkit.config.compose import compose, to_yaml
from ftkit.config.decode import walk_keys
from ftkit.config.other_tools import _RENAMED
from ftkit.config.presets import BUNDLED
from ftkit.config.schema import Config
from ftkit.errors import UserError

GLOBAL = "# @package _global_\n"
TEAM = {
    "config.yaml": "defaults: [base, {model: qwen3_8b}, {cluster: small}, _self_]\nlora: {alpha: 8}",
    "self_first.yaml": "defaults: [_self_, base, {model: llama4_scout}]\nlora: {rank: 64, alpha: 1}\nseed: 1",
    "base.yaml": "root: /data\nseed: 5\nlora: {rank: 4, alpha: 4}\ndataset: {val_path: '${root}/val.jsonl'}",
    "cluster/small.yaml": GLOBAL + "parallel: {tp: 1}",
    "cluster/big.yaml": GLOBAL + "parallel: {tp: 4}",
    "lora/wide.yaml": "rank: 128",
    "experiment/big.yaml": GLOBAL + "defaults: [{override /cluster: big}, {override /model: phi3_mini}]\nseed: 9",
    "experiment/other.yaml": GLOBAL + "defaults: [{override /model: phi3_mini}]\nseed: 9",
    "experiment/headless.yaml": "lora: {rank: 2}",
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_files(files):
        for name, text in files.items():
            Path(name).parent.mkdir(exist_ok=True, parents=True)
            Path(name).write_text(text, encoding="utf-8")

    write_files({f"conf/{name}": text for name, text in TEAM.items()})
    return write_files


def composed(*argv):
    return ConfigParser("ftkit", "").parse_config(list(argv))[1]


def config(*argv):
    return composed(*argv).config


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("config", []),
        ("config", ["+experiment=big", "root=/other"]),
        ("config", ["+experiment=big", "cluster=small", "model=mistral_7b", "+lora=wide"]),
        ("self_first", []),
    ],
)
def test_a_teams_files_compose_as_in_hydra(write, name, words):
    with hydra.initialize_config_dir(str(Path("conf").absolute()), version_base="1.3"):
        theirs = hydra.compose(name, [*words, f"hydra.searchpath=['file://{BUNDLED / 'configs'}']"])
        ours = config("--config-path", "conf", "--config-name", name, *words)  # it works inside a Hydra app, too
    assert (ours.model.path, ours.seed) == (theirs.model.path, theirs.seed)
    assert (ours.lora.rank, ours.lora.alpha) == (theirs.lora.rank, theirs.lora.alpha)
    assert ours.parallel.tp == theirs.get("parallel", {"tp": 1})["tp"]
    assert name == "self_first" or ours.dataset.val_path == theirs.dataset.val_path
    assert ours == config("--config", f"conf/{name}.yaml", *words)


def test_each_key_names_its_file(write):
    origins = composed("-cp", "conf", "+experiment=big").origins
    assert [origins[key] for key in ("model.path", "lora.rank", "lora.alpha", "seed")] == [
        "model=phi3_mini",
        "--config conf/config.yaml (base)",
        "--config conf/config.yaml",
        "experiment=big",
    ]


def test_an_experiment_needs_no_primary_config(write):
    ours = config("--config-dir", "conf", "+experiment=other", "recipe=lora_dpo_distributed")
    assert (ours.model.path, ours.seed, ours.optimizer.lr) == (config("model=phi3_mini").model.path, 9, 5e-6)


def test_presets_in_a_defaults_list_keep_their_rules(write):
    write({"a.yaml": "defaults: [{model: llama4_scout}, {recipe: lora_dpo_distributed}, {dataset: sample}, _self_]"})
    typed = ("model=llama4_scout", "recipe=lora_dpo_distributed", "dataset=sample")
    assert config("--config", "a.yaml") == config(*typed)
    write({"mine.py": "import ftkit\nrecipe = ftkit.Recipe(objective=ftkit.NextTokenLoss)"})
    assert config("--config", "a.yaml", "recipe=mine.py") == config(*typed, "recipe=mine.py")


def test_several_files_are_merged_each_with_its_own_neighbours(write):
    write(
        {
            "other/base.yaml": "seed: 7\ndataset: {chat_template_kwargs: {b: 2}}",
            "other/b.yaml": "defaults: [base, {model: phi3_mini}, _self_]",
            "a.yaml": "model: llama4_scout\ndataset: {chat_template_kwargs: {a: 1}}",
        }
    )
    ours = config("--config", "conf/config.yaml", "--config", "a.yaml", "--config", "other/b.yaml")
    assert (ours.seed, ours.lora.rank, ours.dataset.chat_template_kwargs) == (7, 4, {"a": 1, "b": 2})
    assert (ours.model.path, ours.optimizer.lr) == (config("model=phi3_mini").model.path, Config().optimizer.lr)


def test_helper_keys_are_not_stored(write):
    write({"a.yaml": "paths: {root: /d, spare: '${oc.env:UNSET}'}\n_note: x\noutput_dir: ${paths.root}/r${lora.rank}"})
    ours = config("--config", "a.yaml", "+n=8", "lora.rank=${n}", "paths.root=/e")
    assert (ours.output_dir, ours.lora.rank) == ("/e/r8", 8) and "paths" not in to_yaml(ours)


def test_the_environment_gives_each_key_its_type(monkeypatch):
    values = {"lora.rank": "8", "optimizer.lr": "1e-4", "lora.use_dora": "true", "dataset.system_prompt": "007"}
    values |= {"lora.target_modules": "[q_proj,v_proj]", "train.max_steps": "null", "train.compile": "auto"}
    for number, value in enumerate(values.values()):
        monkeypatch.setenv(f"V{number}", value)
    words = [f"{name}=${{oc.env:V{number}}}" for number, name in enumerate(values)]
    assert compose(words).config == compose([f"{name}={value}" for name, value in values.items()]).config
    assert compose(["seed=${oc.decode:${oc.env:UNSET,4}}"]).config.seed == 4


def test_an_override_reaches_into_a_list(write, monkeypatch):
    monkeypatch.setenv("W", "3")
    write({"a.yaml": "dataset: {mix: [{path: a, weight: 1}, {path: b}, {path: c, weight: '${oc.env:W}'}]}"})
    mix = config(
        "--config", "a.yaml", "dataset.mix.0.weight=2", "dataset.mix[2].path=007", "~dataset.mix.1"
    ).dataset.mix
    assert [(each.path, each.weight) for each in mix] == [("a", 2), ("007", 3)]
    with pytest.raises(UserError, match="has 3 entries"):
        config("--config", "a.yaml", "dataset.mix.3.weight=2")
    with pytest.raises(UserError, match=r"Did you mean dataset\.mix\.0\.weight"):
        config("--config", "a.yaml", "dataset.mix.0.wieght=2")


def test_hydras_folder_is_the_runs(write):
    assert config("hydra.run.dir=runs/a b").output_dir == "runs/a b"
    write({"a.yaml": "hydra: {run: {dir: 'r/${hydra:runtime.choices.model}-${now:%Y}'}, job: {chdir: false}}"})
    assert config("--config", "a.yaml", "model=qwen3_8b").output_dir.startswith("r/qwen3_8b-2")
    assert config("--config", "a.yaml", "output_dir=typed").output_dir == "typed"
    write({"b.yaml": to_yaml(Config()), "c.yaml": "output_dir: mine\nhydra: {run: {dir: '${output_dir}'}}"})
    assert config("--config", "b.yaml", "hydra.run.dir=typed").output_dir == "typed"
    assert config("--config", "c.yaml").output_dir == "mine"


@pytest.mark.parametrize("flags", [["--resolve"], ["--cfg", "job", "--resolve"], ["-c", "all", "--resolve"]])
def test_resolve_prints_values(flags, capsys):
    run.main([*flags, "lora.alpha=${lora.rank}"])
    assert yaml.safe_load(capsys.readouterr().out)["lora"]["alpha"] == 16


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 11))
REPEATS = "output_dir: ${a10}\na0: x\n" + "".join(f"a{n}: {f'${{a{n - 1}}}' * 10}\n" for n in range(1, 11))


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ("lora: " + "[" * 5000 + "]" * 5000, [], "more than 32 levels"),
        ("seed: 1", ["dataset.mix=" + "[" * 5000 + "]" * 5000], "more than 32 levels"),
        ("lora: &a {rank: *a}", [], "a cycle"),
        (ALIASES, [], "more than 10,000 values"),
        (REPEATS, [], "too many interpolations"),
        ("seed: ${lora.rank}\nlora: {rank: '${seed}'}", [], "Cannot resolve"),
        ("defaults: [a]", [], "leads back to its own file"),
        ("defaults: [nowhere]", [], "no config nowhere.yaml"),
        ("defaults: [{model: qwen3}]", [], "Did you mean qwen3_8b"),
        ("defaults: 3", [], "must be a list"),
        ("# nothing\n", [], "is empty"),
        ("dataset: {system_prompt: no}", [], "Put the text in quotes"),
        ("output_dir: 12:30", [], "12:30.*Put the text in quotes"),
        ("lora:\n\xa0\xa0rank: 8", [], "Line 2 of a.yaml has a no-break space"),
        ("seed: 1\noutput_dir:\xa0runs\n", [], "Line 2 of a.yaml has a no-break space"),
        ("dataset:\n  path: ???", [], "must be set"),
        ("seed: 1", ["model="], "names no preset"),
        ("seed: 1", ["hydra.launcher=submitit_slurm"], "write hydra/launcher=submitit_slurm"),
        ("optimizer: adamw_8bit", [], "optimizer.name. Use adamw"),
        ("sed: 3", [], "Did you mean seed"),
        ("seed: 1", ["-cd", "conf", "+experiment=headless"], "@package _global_"),
        ("seed: 1", ["-cd", "conf", "+experiment=bgi"], "Did you mean big"),
        ("seed: 1", ["-cd", "conf", "experiment=big"], r"type \+"),
        ("seed: 1", ["-cn", "confg", "-cp", "conf"], "Did you mean config"),
        ("hydra: {callbacks: {a: {_target_: b}}}", [], "has no effect"),
        ("hydra: {job: {chdir: true}}", [], "has no effect"),
        ("gradient_accumulation_steps: 4", [], "train.global_batch_size"),
        ("seed: 1", ["model.load_in_4bit=true"], "model.quantization=nf4"),
        ("seed: 1", ["optimizer.name=adamw_8bit"], "Use adamw"),
        ("seed: 1", ["optimizer.betas=[0.9]"], "a list of 2 numbers"),
        ("seed: 1", ["optimizer.betas=[0.9,1]"], "below 1"),
        ("seed: 1", ["train.micro_batch_tokens=0"], "at least 1"),
        ("seed: 1", ["dataset.mix=[{weight:1}]"], r"dataset\.mix\[0\]\.path is missing"),
        ("seed: 1", ["lora.rank=1000000000"], "at most 16,384"),
        ("seed: 1", ["lora.alpha=1e308"], "It must be at most"),
        ("seed: 1", ["parallel.timeout_minutes=1e30"], "It must be at most"),
        ("seed: 1", ["lora.target_modules=(.*.*)*(.*)*X"], "takes too long"),
        ("lora: {rank_pattern: {'.*q_proj': 2, '(.*.*)*(.*)*X': 4}}", [], r"\)\*X takes too long"),
        ("seed: 1", ["train.max_steps=1e308"], "It must be at most"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_mistake_names_its_cure(write, text, words, message):
    write({"a.yaml": text})
    with pytest.raises(UserError, match=message):
        config("--config", "a.yaml", *words)


def test_the_later_of_a_warm_ups_steps_and_ratio_counts(write):
    assert config("model=llama4_scout", "lr_scheduler.warmup_ratio=0.1").lr_scheduler.warmup_steps == "auto"
    write({"a.yaml": "lr_scheduler: {warmup_ratio: 0.1}"})
    assert config("--config", "a.yaml", "lr_scheduler.warmup_steps=5").lr_scheduler.warmup_ratio is None
    with pytest.raises(UserError, match="both set"):
        config("lr_scheduler.warmup_steps=5", "lr_scheduler.warmup_ratio=0.1")


def test_the_hints_for_other_tools_name_real_keys():
    assert {name.partition("=")[0] for name in _RENAMED} <= {name for name, _, _ in walk_keys(Config)}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ftkit pl", "plan"),
        ("ftkit run lora.ran", "lora.rank= lora.rank_pattern."),
        ("ftkit plan --world-size 8 model=qwen3_8", "model=qwen3_8b"),
        ("ftkit run --config-dir conf +experiment=o", "+experiment=other"),
    ],
)
def test_completion(write, monkeypatch, capsys, line, expected):
    monkeypatch.setenv("COMP_LINE", line)
    run.main(["-sc", "query=bash"])
    assert capsys.readouterr().out.strip() == expected


@pytest.mark.skipif(not shutil.which("ftkit", path=Path(sys.executable).parent), reason="ftkit is not installed")
def test_completion_in_bash():
    script = """eval "$(ftkit -sc install=bash)"; COMP_LINE='ftkit run optimizer.be'; COMP_CWORD=2
    hydra_bash_completion; echo "${COMPREPLY[@]}"; complete -p ftkit"""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=os.environ | {"PATH": path})
    assert done.stdout.startswith("optimizer.betas.\ncomplete "), done.stderr
