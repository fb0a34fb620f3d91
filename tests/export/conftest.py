import os
import shutil

import pytest

from tests.data.tiny import VOCABULARY, byte_tokenizer
from tests.support.zoo import tiny_model

SYSTEM = "Answer briefly."
ROWS = [{"prompt": f"secret question {number}", "completion": "yes"} for number in range(12)]


@pytest.fixture(scope="session")
def chat_base(tmp_path_factory):
    """Its end token is not the one with which its template ends an answer."""
    tiny_model("llama", vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=1).save_pretrained(
        folder := tmp_path_factory.mktemp("chat_base")
    )
    byte_tokenizer().save_pretrained(folder)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    return folder


@pytest.fixture(scope="session")
def chat_run(cases, chat_base):
    """The folder of a run that has learned to answer `yes` and stop."""
    keys = (f"model.path={chat_base}", "lora.init_from=null", f"dataset.system_prompt={SYSTEM}")
    learning = ("optimizer.lr=0.03", "train.max_steps=40", "train.epochs=40", "dataset.val_fraction=0.2")
    return cases.train("llama", 1, *keys, *learning, "lora.target_modules=[all-linear,lm_head]", rows=ROWS).folder


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """An empty folder at the start of the PATH, from which every folder with a real engine is taken out."""
    engines = ("llama-server", "llama-quantize", "ollama", "vllm")
    kept = [each for each in os.get_exec_path() if not any(shutil.which(name, path=each) for name in engines)]
    (folder := tmp_path / "programs").mkdir()
    monkeypatch.setenv("PATH", os.pathsep.join([str(folder), *kept]))
    monkeypatch.delenv("FTKIT_LLAMA_CPP", raising=False)
    return folder
