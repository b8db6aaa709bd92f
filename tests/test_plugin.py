"""The manual's example op, installed from outside the package, and names that are taken."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from davsim import InputError, find_op
from davsim_ops.trans_data import TRANS_DATA
from support import cli
from support.plugins import installed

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


@pytest.mark.parametrize("name", ["TransData", "aclnn_trans_data"])
def test_an_op_cannot_take_a_built_in_name(tmp_path, caplog, name):
    source = (EXAMPLE / "davsim_reverse.py").read_text()
    with installed(tmp_path, "a_plugin", source, ops={name: "REVERSE"}):
        assert find_op(name) is find_op("TransData") is TRANS_DATA
    assert caplog.messages == [
        f"davsim: warning: {name} of the package a_plugin is left out of davsim.ops: "
        "davsim already has TransData"
    ]


def test_an_op_cannot_call_itself_by_a_built_in_name(tmp_path):
    source = (EXAMPLE / "davsim_reverse.py").read_text().replace('"Reverse"', '"TransData"')
    plugin = installed(tmp_path, "a_plugin", source, ops={"Reverse": "REVERSE"})
    with plugin, pytest.raises(InputError, match="calls its op TransData"):
        find_op("Reverse")


@pytest.mark.parametrize("name", ["verify", "kit"])
def test_a_command_cannot_take_a_built_in_name(tmp_path, caplog, name):
    source = "import click\nCOMMAND = click.Command('other', help='An impostor.')"
    with installed(tmp_path, "a_plugin", source, commands={name: "COMMAND"}):
        assert f"davsim {name}" in cli.davsim(name, "--help").out
    assert f"{name} of the package a_plugin is left out of davsim.commands" in caplog.text
