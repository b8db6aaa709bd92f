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

from support.pages import BLOCK, run_console, run_python, start_shell

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_flow_on_the_pages_is_the_examples_own():
    source = (ROOT / "docs/examples/plugin/davsim_a8w8.py").read_text()
    shown = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/plugins.md").read_text(), re.M | re.S)
    assert shown and all(block in source for block in shown)
