"""The manual's Python blocks run, its links lead somewhere, and its reference is complete."""

import ast
import importlib
import os
import re
from pathlib import Path

import pytest

from tests.ranks import run_ranks

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PUBLIC_MODULES = ["zerorng", "zerorng.optim", "zerorng.rng", "zerorng.nn", "zerorng.data", "zerorng.comm"]


def run_page(page, folder):
    """One page's blocks, in order, as one script."""
    os.chdir(folder)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    blocks = list(BLOCK.finditer(text))
    for block in blocks:
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], str(page), "exec"), namespace)
    return len(blocks)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path):
    assert run_ranks(1, run_page, page, tmp_path, limit_s=240) == [page.read_text().count("```python")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_the_reference_lists_every_public_name(module):
    reference = (ROOT / "docs" / "api.md").read_text()
    names = importlib.import_module(module).__all__
    assert [name for name in names if not re.search(rf"[`.]{name}\b", reference)] == []


def test_troubleshooting_quotes_real_messages():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "zerorng").rglob("*.py")]
    texts = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "troubleshooting.md").read_text(), re.MULTILINE)
    quotes = [quote for cell in cells for quote in re.findall(r"`(.*?)`", cell)]
    assert len(quotes) > 20 and [quote for quote in quotes if quote not in texts] == []
