"""The sample files, against what other tools' readers got from them."""

import hashlib
import json
import shutil

import pytest

from davsim import DType
from support.cli import davsim

UNREADABLE = ("cut_header", "Damaged.empty", "legacy_v1")


def test_inspect_agrees_with_the_other_readers(shared):
    samples = shared / "samples"
    found = {each["path"]: each for each in davsim("inspect", samples, "--json").objects}
    for name, facts in json.loads((samples / "expected.json").read_text()).items():
        result = found[str(samples / name)]
        assert (result["kind"] is None) == any(word in name for word in UNREADABLE), name
        listed = facts.get("tensors") or facts.get("regions") or facts.get("recoverable")
        wanted = listed or [facts] * ("sha256" in facts)
        assert list(result["details"].get("tiling_keys", [])) == facts.get("tiling_keys", [])
        if result["kind"] is None or not wanted:
            continue
        for tensor, want in zip(result["tensors"], wanted, strict=True):
            for key in {"name", "format", "shape", "size", "sha256"} & want.keys():
                assert tensor[key] == want[key], (name, key)
            assert "dtype" not in want or tensor["dtype"] == DType.parse(want["dtype"]), name


def test_the_complete_tensor_of_a_cut_file_is_recovered(shared):
    (path,) = (shared / "samples/synthetic/damaged").glob("*cut_payload*")
    ran = davsim("inspect", path, "--json")
    data = path.read_bytes()
    weight = data[8 + int.from_bytes(data[:8], "little") :][:3072]
    digests = [tensor["sha256"] for tensor in ran.object["tensors"]]
    assert (ran.status, digests) == (2, [hashlib.sha256(weight).hexdigest(), None, None])


@pytest.mark.parametrize("name", ["tcg_nz", "tcg_nz_padded", "tcg_transposed", "graph"])
def test_verify_matches_and_catches_one_nibble_in_any_output(shared, tmp_path, name):
    folder = shutil.copytree(shared / "samples/synthetic" / name, tmp_path / name)
    ran = davsim("verify", folder, "--json")
    assert (ran.status, ran.object["verdict"]) == (0, "match")
    flips = 0
    for file in davsim("inspect", folder, "--json").objects:
        path = folder / file["path"]
        path.chmod(0o644)
        original = path.read_bytes()
        end = len(original)
        for tensor in reversed(file["tensors"] if not path.name.startswith("Cast") else []):
            if tensor["role"] == "output":
                path.write_bytes(
                    original[: end - 1] + bytes([original[end - 1] ^ 16]) + original[end:]
                )
                ran = davsim("verify", folder, "--json")
                (wrong,) = (each for each in ran.object["tensors"] if not each["equal"])
                assert (ran.status, wrong["first"]["byte"]) == (1, tensor["size"] - 1)
                flips += 1
            end -= tensor["size"]
        path.write_bytes(original)
    assert flips
