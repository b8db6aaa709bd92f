"""The HTML reports, as files and in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from davsim import Descriptor, Format
from support import dump_files
from support.cli import davsim
from support.formulas import nibbles, random_bytes, tcg_case, tcg_nz, write_cases

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "<img src=x onerror=document.title='run'>&\"<!--<script>"
K, N = 64, 72
CODES = nibbles(random_bytes(K * N // 2)).reshape(K, N)

# The page runs in a frame, under its own policy. This points at one element in each picture.
DRIVER = """<!DOCTYPE html><iframe src="report.html" width=1200 height=1200></iframe><pre></pre>
<script>onload = () => {
  const page = frames[0].document, places = %s;
  const pointed = [...page.querySelectorAll("canvas")].slice(0, 2).map((canvas, number) => {
    const box = canvas.getBoundingClientRect(), [y, x] = places[number];
    const at = {clientX: box.left + x * box.width, clientY: box.top + y * box.height};
    canvas.dispatchEvent(new MouseEvent("mousemove", at));
    const pixel = canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 1, 1);
    return {tip: page.getElementById("tip").innerText, colour: [...pixel.data]};
  });
  const images = page.images.length, text = page.body.innerText;
  document.querySelector("pre").textContent = JSON.stringify({pointed, images, text});
};</script>"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def report(folder, *args):
    status = davsim(*args, "--html", "report.html").status
    page = (folder / "report.html").read_text()
    assert len(page.encode()) < 2_000_000
    assert not re.search(r"https?:|<link|<img|url\(|@import", page)
    return status, page


def in_browser(folder, places=()):
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed")
    (folder / "driver.html").write_text(DRIVER % json.dumps(places))
    command = [
        CHROMIUM,
        "--headless",
        *["--no-sandbox"] * (os.geteuid() == 0),
        f"--user-data-dir={folder / 'profile'}",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-gpu",
        "--no-first-run",
        "--allow-file-access-from-files",
        "--dump-dom",
        (folder / "driver.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom, re.DOTALL)[1]))


def test_pointing_at_a_cell_gives_its_index_codes_values_and_core(folder):
    case = tcg_case(K, N)
    codes = CODES.copy()
    codes[29, 57] = 0x3
    case["tensors"]["weight"]["hex"] = (codes[:, 0::2] | codes[:, 1::2] << 4).tobytes().hex()
    davsim("run", write_cases(folder / "case.json", case), "-o", "t")
    codes[29, 57] = 0xC
    tcg_nz(codes).tofile("bad.bin")
    assert report(folder, "compare", "t", "bad.bin")[0] == 1
    core = davsim("locate", "t", "outWeight", "--index", "29,57", "--json").object["core"]
    # Padded, the matrix is 64 x 96. In storage the element is in tile [1, 1] of 3 x 4.
    seen = in_browser(folder, [(29.5 / 64, 57.5 / 96), ((16 + 13.5) / 48, (32 + 25.5) / 128)])
    assert len(seen["pointed"]) == 2
    for pointed in seen["pointed"]:
        for part in ("[29, 57]", "byte 1,500, high", "0x3 (1.5)", "0xc (-2)", f"core {core}"):
            assert part in pointed["tip"]
        red, green, _, _ = pointed["colour"]
        assert red > 3 * green
    for part in ("DIFFERENT", "isolated-bits", "Launches", "TransData", "GM map", "weightScale"):
        assert part in seen["text"]


def test_names_stay_text(folder):
    np.arange(64, dtype=np.uint8).tofile(f"{MARKUP}.bin")
    np.ones(64, np.uint8).tofile("other.bin")
    report(folder, "compare", f"{MARKUP}.bin", "other.bin")
    seen = in_browser(folder, [(0.5, 0.5)] * 2)
    assert (seen["images"], MARKUP in seen["text"]) == (0, True)
    assert all(pointed["tip"] for pointed in seen["pointed"])


@pytest.mark.parametrize(
    ("dtype", "shape", "format"),
    [
        ("fp4", "2000x3000", "NZ_C0_32"),
        ("bf16", "512x512", "NZ"),
        ("double", "256x256", "ND"),
        ("fp32", "2x2x2x2x2x2x2x2x2x2x64x64", "ND"),
        ("int8", "1000003", "ND"),
    ],
)
def test_a_page_is_small_whatever_the_tensor(folder, dtype, shape, format):
    tensor = Descriptor.of(dtype, shape)
    tensor = tensor if format == "ND" else tensor.as_nz(Format.parse(format))
    for seed, name in enumerate(("a.bin", "b.bin")):
        random_bytes(tensor.nbytes, seed).tofile(name)
    flags = ("--dtype", dtype, "--shape", shape, "--format", format)
    status, page = report(folder, "compare", "a.bin", "b.bin", *flags)
    assert (status, page.count("<canvas")) == (1, 2)


def test_verify_and_inspect_have_pages(folder):
    inputs, outputs, *_ = dump_files.tcg()
    for number in range(12):
        wrong = [outputs[0].flipped(number), *outputs[1:]]
        dump_files.write_call(folder / "dump", inputs, wrong, n=number)
    status, page = report(folder, "verify", "dump")
    assert status == 1
    for part in ("MISMATCH", "isolated-bits", "<canvas", "Launches", "TransData", "GM map"):
        assert part in page
    davsim("run", write_cases(folder / "case.json", tcg_case()), "-o", "t")
    status, page = report(folder, "inspect", "t")
    assert status == 0
    for part in ("FRACTAL_NZ_C0_32", "Launches", "TransData", "GM map"):
        assert part in page


def test_json_is_the_same_with_a_page():
    for seed, name in enumerate(("a.bin", "b.bin")):
        random_bytes(64, seed).tofile(name)
    plain = davsim("compare", "a.bin", "b.bin", "--json").object
    assert davsim("compare", "a.bin", "b.bin", "--json", "--html", "r.html").object == plain
