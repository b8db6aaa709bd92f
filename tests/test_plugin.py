"""The manual's example op, installed from outside the package."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "docs/examples/plugin"


def test_the_example_plugin_works_in_every_job(tmp_path):
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--target", site, source]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline], check=True)

    def davsim(*args):
        ran = subprocess.run(
            [sys.executable, "-m", "davsim", *args, "--json"],
            env=os.environ | {"PYTHONPATH": str(site)},
            cwd=tmp_path,
            capture_output=True,
            check=True,
        )
        return json.loads(ran.stdout.splitlines()[0])

    assert davsim("run", source / "reverse.json", "-o", "trace")["unmet"] == []
    assert davsim("replay", "trace")["equal"]
    assert davsim("locate", "trace", "dst", "--byte", "0")["origin"]["elements"] == [[3]]
    davsim("export", "trace", "-o", "dump")
    assert davsim("verify", "dump")["verdict"] == "match"
