"""Every `console` and `python` block of the manual runs, in a copy of docs/examples."""

import multiprocessing
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from davsim.cli.group import davsim as program
from support.pages import BLOCK, run_console, run_python, start_shell

ROOT = Path(__file__).parents[1]
README, CHINESE = ROOT / "README.md", ROOT / "docs/README.zh.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
WITH_EXAMPLES = [page for page in PAGES if BLOCK.search(page.read_text(encoding="utf-8"))]


@pytest.fixture
def examples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "docs/examples", tmp_path / "examples"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_of_a_page(page, examples, request, monkeypatch):
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    code = "".join(block for _, block in blocks)
    if "davsim python" in code or "import torch" in code:
        pytest.importorskip("torch")
    if "acl-home" in code and not (shutil.which("g++") and sys.platform == "linux"):
        pytest.skip("the C++ examples need Linux and g++")
    if "pip install" in code:  # The shim for a plugin in a temporary folder is of no further use.
        monkeypatch.setenv("DAVSIM_CACHE", str(Path("cache").absolute()))
    if "smollm2.safetensors" in code:
        Path("smollm2.safetensors").symlink_to(request.getfixturevalue("smollm2"))
    spawn = multiprocessing.get_context("spawn")
    with start_shell() as shell, ProcessPoolExecutor(1, spawn) as python:
        for language, block in blocks:
            if language == "python":
                python.submit(run_python, block).result()
            else:
                run_console(shell, block)


def test_the_demo_explains_a_broken_model_and_a_wrong_kernel(examples):
    output = subprocess.run(["sh", "demo.sh"], check=True, capture_output=True, text=True).stdout
    assert output.index("EQUAL") < output.index("DIFFERENT") < output.index("blocks-swapped")
    assert re.search("^MISMATCH: aclnnQuantMatmulWeightNz_15 .* scale-transposed", output, re.M)
    assert Path("report.html").exists() and Path("model.html").exists()


def prose(page):
    """A page without its code blocks."""
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors(page):
    """Those that GitHub gives the headings: lower case, no punctuation, and hyphens for spaces."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\(([^):]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / (file or page.name)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_a_link_to_a_lost_file_or_heading_is_found(tmp_path):
    (tmp_path / "b.md").write_text("## 1. A call's `inputs`\n```sh\n# comment\n```\n")
    page = tmp_path / "a.md"
    good = ["b.md", "b.md#1-a-calls-inputs", "#top", "https://example.org/#x"]
    bad = ["c.md", "b.md#top", "b.md#comment", "#lost"]
    page.write_text("# Top\n" + " ".join(f"[text]({link})" for link in good + bad))
    assert broken_links(page) == bad


def test_the_readme_lists_every_page():
    manual = prose(README).partition("## Manual")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in manual] == []


def test_the_chinese_readme_has_the_same_commands_and_pages():
    english, chinese = prose(README), prose(CHINESE)
    command = re.compile(r"`(davsim[ .].*?)`")
    assert command.findall(chinese) == command.findall(english)
    others = [page for page in PAGES[1:] if page != CHINESE]
    assert [page.name for page in others if f"({page.name})" not in chinese] == []


def test_the_page_on_the_command_line_lists_every_command():
    listed = re.findall(r"^\| \[`([a-z-]+)`\]", prose(ROOT / "docs/commands.md"), re.M)
    assert sorted(listed) == program.list_commands(None)


def test_the_flow_on_the_pages_is_the_examples_own():
    source = (ROOT / "docs/examples/plugin/davsim_a8w8.py").read_text()
    shown = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/plugins.md").read_text(), re.M | re.S)
    assert shown and all(block in source for block in shown)
