"""What `verify` and `compare` say of one exported call with each of its files damaged.

damaged_dump.jsonl only guards against change. `make golden` writes it again.
"""

import json
import os
from pathlib import Path

from support.cli import davsim
from support.cpp import EXAMPLES

RECORDED = Path(__file__).with_name("damaged_dump.jsonl")
FILES = ("L2 inputs", "L0 inputs", "L0 outputs", "L2 outputs")
DAMAGE = {
    "deleted": lambda data: None,
    "emptied": lambda data: b"",
    "cut": lambda data: data[:-1],
    "flipped": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
}


def told(*command):
    ran = davsim(*command, "--json")
    tensors = [tensor for each in ran.objects for tensor in each["tensors"]]
    return {
        "status": ran.status,
        "verdicts": [each["verdict"] for each in ran.objects],
        "tensors": {each["name"]: each["verdict"] for each in tensors},
    }


def verdicts(folder):
    trace, dump = folder / "trace", folder / "dump"
    davsim("run", EXAMPLES / "tcg.json", "-o", trace)
    paths = map(Path, davsim("export", trace, "-o", dump, "--json").object["files"])
    for file, path in zip(FILES, paths, strict=True):
        whole = path.read_bytes()
        for damage, damaged in DAMAGE.items():
            path.unlink()
            if (data := damaged(whole)) is not None:
                path.write_bytes(data)
            said = {"verify": told("verify", dump), "compare": told("compare", trace, dump)}
            yield {"file": file, "damage": damage} | said
            path.write_bytes(whole)


def test_the_golden_verdicts(tmp_path):
    found = list(verdicts(tmp_path))
    if os.environ.get("DAVSIM_UPDATE_GOLDEN"):
        RECORDED.write_text("".join(json.dumps(row) + "\n" for row in found))
    assert found == [json.loads(line) for line in RECORDED.read_text().splitlines()]
