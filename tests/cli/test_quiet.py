"""The commands print no warning of another library's."""

import json
import re
import subprocess
import sys

import pytest

from tests.data.tiny import VOCABULARY, byte_tokenizer, chat
from tests.support.cases import write_rows
from tests.support.ranks import TIMEOUT
from tests.support.zoo import tiny_model

# In one new process, since a library warns only once, and pytest changes the filters.
_RUN_ALL = "import json, sys; from ftkit.cli.main import _dispatch; list(map(_dispatch, json.loads(sys.argv[1])))"


@pytest.mark.full
def test_from_preparing_to_merging(tmp_path):
    tiny_model("llama", vocab_size=VOCABULARY).save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    # Many repositories still name code of their own, though transformers now has the model.
    config = json.loads((tmp_path / "base/config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    write_rows(tmp_path / "rows.jsonl", [chat("q", str(number)) for number in range(4)])
    keys = ["model.path=base", "dataset.path=rows.jsonl", "device=cpu", "train.max_steps=1"]
    commands = [
        *([name, *keys] for name in ("prepare", "data", "plan")),
        ["run", *keys, "output_dir=run"],
        ["eval", "run", "dataset.path=rows.jsonl", "--generate", "--max-new-tokens=2"],
        ["generate", "run", "--prompt=q", "--max-new-tokens=2"],
        ["merge", "run", "merged"],
    ]
    command = [sys.executable, "-c", _RUN_ALL, json.dumps(commands)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", timeout=TIMEOUT)
    said = done.stdout + done.stderr
    assert done.returncode == 0 and (tmp_path / "merged/config.json").exists(), said
    assert not re.findall(r".*(?:Warning|WARNING|\[transformers\]|\[W\d|torchao|trust_remote_code).*", said)
