"""Builds and runs C and C++ programs against the shim."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "docs/examples"
LIBRARIES = ("-lopapi_math", "-lopapi_nn", "-lascendcl", "-lnnopbase")


def build(home, source, program, *flags, compiler="g++", libraries=LIBRARIES):
    folders = (f"-I{home}/include", f"-I{EXAMPLES}", f"-L{home}/lib64")
    command = [compiler, "-Wall", "-Wextra", "-Werror", source, "-o", program, *flags]
    ran = subprocess.run([*command, *folders, *libraries], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return program


def run(*command, cwd=None, **variables):
    """With only these variables in the environment: a program must need no others."""
    environment = {name: os.fspath(value) for name, value in variables.items()}
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=120
    )


def unwrapped(text):
    return " ".join(text.split())
