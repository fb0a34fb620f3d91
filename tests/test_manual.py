"""The manual points only at what exists, and its Python runs."""

import ast
import contextlib
import pkgutil
import re
import shlex
import shutil
from pathlib import Path

import pytest

import ftkit
from ftkit.cli import merge
from ftkit.config.compose import compose
from ftkit.runtime import hub
from tests.data.tiny import VOCABULARY, byte_tokenizer
from tests.support.cases import run_ftkit
from tests.support.zoo import tiny_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# The run that a page's Python loads.
TRAINED_FIRST = {
    "classifiers": ("lora_classifier_distributed", "runs/topics"),
    "reward-models": ("lora_reward_distributed", "runs/judge"),
}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert not [page.name for page in PAGES[1:] if f"{page.relative_to(ROOT)})" not in readme]


def test_troubleshooting_quotes_real_messages():
    trees = [ast.parse(file.read_bytes()) for file in (ROOT / "src").rglob("*.py")]
    texts = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    quoted = re.findall(r"^\| `(.+?)` \|", (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert quoted and not [message for message in quoted if message not in texts]


@pytest.mark.parametrize(
    "name", ["adapters", "classifiers", "distillation", "dpo", "grpo", "images", "masked-lm", "qlora", "reward-models"]
)
def test_the_commands_of_a_recipes_page_compose(name):
    text = (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8").replace("\\\n", " ")
    commands = re.findall(r"^ *(?:ftkit run|torchrun .* -m ftkit.run) (.*)", text, re.MULTILINE)
    assert commands
    for command in commands:
        compose(shlex.split(command, comments=True))


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def run_page(page, folder):
    """Run a page's Python blocks in order, like a notebook's cells, and train on a recipe that one declares.

    Every hub id stands for a tiny model, as do the folder `merged` and the name `model`.
    """
    (model := tiny_model("llama", vocab_size=VOCABULARY, max_position_embeddings=2048)).save_pretrained(folder / "base")
    byte_tokenizer().save_pretrained(folder / "base")
    shutil.copytree(folder / "base", folder / "merged")
    names = {"model": model, "__name__": "__main__"}
    with pytest.MonkeyPatch.context() as patch, contextlib.chdir(folder):
        patch.setattr(hub, "_fetch", lambda *_, **__: folder / "base")
        if page.stem in TRAINED_FIRST:
            recipe, run = TRAINED_FIRST[page.stem]
            quick = ["device=cpu", "train.max_steps=1", "train.self_check=off"]
            run_ftkit([f"recipe={recipe}", f"model.path={folder / 'base'}", f"output_dir={run}", *quick])
            merge.main([run, f"{Path(run).name}-model"])
        for block in python_blocks(page):
            exec(block, names)
            if names.pop("recipe", None):
                Path(file := re.match(r"# (\w+\.py)", block)[1]).write_text(block)
                assert len(block.splitlines()) < 40
                run_ftkit([f"recipe={file}", "device=cpu", "train.max_steps=1", "train.self_check=off"])


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_the_python_of_a_page_runs(ranks, page, tmp_path):
    ranks.run(1, run_page, page, tmp_path)


def test_the_manual_names_each_public_name_and_no_other():
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert all(getattr(ftkit, name) for name in ftkit.__all__)
    assert not [name for name in ftkit.__all__ if not re.search(rf"\b{name}\b", text)]
    for path in set(re.findall(r"`(ftkit(?:\.\w+)+)[`(]", text)) - {"ftkit.yaml"}:
        pkgutil.resolve_name(path)
