"""The manual points only at what exists."""

import ast
import re
import shlex
from pathlib import Path

import pytest

from ftkit.config.compose import compose

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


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


@pytest.mark.parametrize("name", ["adapters", "distillation", "dpo", "images", "masked-lm", "qlora"])
def test_the_commands_of_a_recipes_page_compose(name):
    text = (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8").replace("\\\n", " ")
    commands = re.findall(r"^ *(?:ftkit run|torchrun .* -m ftkit.run) (.*)", text, re.MULTILINE)
    assert commands
    for command in commands:
        compose(shlex.split(command, comments=True))
