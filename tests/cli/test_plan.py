"""`ftkit plan` as users call it."""

import json
import math
import os
import subprocess
import sys

import pytest

from ftkit.cli.plan import main
from ftkit.errors import UserError
from tests.support.zoo import tiny_config, tiny_model


@pytest.mark.full
def test_a_gated_model_is_planned_with_no_network_and_no_cache(tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    words = ["plan", "model=llama3_1_8b", "--world-size", "8", "--device-memory", "80", "--json"]
    done = subprocess.run([sys.executable, "-m", "ftkit.cli.main", *words], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    answer = json.loads(done.stdout)
    assert answer["fits"] is True and 2 < answer["peak_memory_gib"] < 80
    assert (answer["total_parameters"], answer["trainable_parameters"]) == (8_030_261_248, 41_943_040)
    assert math.prod(answer["parallel"][name] for name in ("dp_replicate", "dp_shard", "cp", "tp")) == 8
    assert sum(answer["memory_gib"].values()) == pytest.approx(answer["peak_memory_gib"], rel=1e-3)
    assert answer["recommended"]["fits"] and "dataset.max_seq_len" in answer["lengths"]


def test_a_run_that_does_not_fit_is_an_answer(tmp_path, capsys):
    tiny_config("llama").save_pretrained(tmp_path)
    words = [f"model.path={tmp_path}", "dataset.max_seq_len=64", "--world-size", "2", "--device-memory", "1e-5"]
    main([*words, "--json"])
    answer = json.loads(capsys.readouterr().out)
    assert answer["fits"] is False and answer["recommended"] is None and answer["parallel"]["dp_shard"] == 2
    assert answer["total_parameters"] == tiny_model("llama").num_parameters()


def test_the_text_gives_overrides_that_fit(tmp_path, capsys):
    tiny_config("llama", num_hidden_layers=3).save_pretrained(tmp_path)
    words = [f"model.path={tmp_path}", "dataset.max_seq_len=128", "device=cpu", "--device-memory", "0.005"]
    main([*words, "train.micro_batch_tokens=2048", "train.activation_checkpointing=false"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[-3].startswith("The run does not fit") and lines[-2].startswith("Recommended")
    main([*words, *lines[-1].split(), "--json"])
    assert json.loads(capsys.readouterr().out)["fits"] is True


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--world-size 0 --device-memory 80", "--world-size 0 is not"),
        ("--device-memory nan", "--device-memory nan is not"),
        ("--device-memory 80GB", "invalid float value"),
        ("device=abacus --device-memory 80", "device=abacus is no kind of device"),
        ("model=llama3_1_8b parallel.tp=3 --world-size 8 --device-memory 80", "product must be the number of ranks"),
    ],
)
def test_mistakes_are_named(words, message):
    with pytest.raises(UserError, match=message):
        main(words.split())


def test_nodes_that_only_torchrun_knows_are_asked_for():
    with pytest.raises(UserError, match=r"parallel\.dp_replicate=NODES"):
        main(["parallel=hsdp", "--world-size", "64", "--device-memory", "80"])
