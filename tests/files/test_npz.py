import zipfile

import numpy as np
import pytest

from davsim import DType, InputError, open_file, open_tensor
from support.cli import davsim
from support.formulas import tcg_case, write_cases

VALUES = np.arange(24).reshape(4, 6)
ARRAYS = {
    "plain": VALUES.astype("<f2"),
    "layer/权重": np.asfortranarray(VALUES.astype(">i4")),
    "scalar": np.float64(2.5),
    "empty": np.zeros((0, 3), np.uint8),
    "mapped": np.arange(1 << 17, dtype=np.uint32),
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_what_numpy_saves_reads_back_under_any_name(tmp_path, save):
    save("a.npz", **ARRAYS, note="text", ragged=np.array([[1], None], object))
    file = open_file((tmp_path / "a.npz").rename("a.bin"))
    assert (file.kind, [each.name for each in file.tensors]) == ("npz", list(ARRAYS))
    assert file.warnings[0].endswith("passed over: note, ragged")
    for stored, array in zip(file.tensors, ARRAYS.values(), strict=True):
        little = array.astype(array.dtype.newbyteorder("<"))
        assert stored.payload().tobytes() == little.tobytes()
        assert (stored.shape, stored.dtype) == (array.shape, DType.of_array(little.dtype))


def test_each_command_takes_it_like_npy(tmp_path):
    weight, scale = np.arange(64 * 20).astype(np.uint8).reshape(64, 20), np.ones((2, 40), "f2")
    np.savez_compressed("a.npz", w=weight, s=scale)
    np.save("w.npy", weight)
    np.save("s.npy", scale)
    digests = davsim("preprocess", "w.npy", "s.npy", "-o", "t", "--json").object["sha256"]
    assert (
        davsim("preprocess", "a.npz:w", "a.npz:s", "-o", "u", "--json").object["sha256"] == digests
    )
    case = tcg_case()
    case["tensors"]["weight"]["file"], case["tensors"]["weightScale"]["file"] = "a.npz:w", "a.npz:s"
    assert (
        davsim("run", write_cases(tmp_path / "c.json", case), "--json").object["sha256"] == digests
    )
    assert davsim("extract", "a.npz", "s", "-o", "back.npy").status == 0
    np.testing.assert_array_equal(np.load("back.npy"), scale)
    assert [each["name"] for each in davsim("inspect", "a.npz", "--json").object["tensors"]] == [
        *"ws"
    ]
    for status, arrays in enumerate([{"s": scale}, {"s": -scale}, {}]):
        np.savez("b.npz", w=weight, **arrays)
        assert davsim("compare", "a.npz", "b.npz").status == status


def test_a_member_that_is_no_array_leaves_a_comparison_open():
    for name in ("a.npz", "b.npz"):
        np.savez(name, w=VALUES)
        with zipfile.ZipFile(name, "a") as archive:
            archive.writestr("out.bin", name)
    assert open_tensor("a.npz").name == "w"
    ran = davsim("compare", "a.npz", "b.npz")
    assert (ran.status, "out.bin" in ran.out) == (2, True)


def test_a_cut_file_or_member_is_refused(tmp_path):
    np.save("w.npy", VALUES)
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.writestr("w.npy", (tmp_path / "w.npy").read_bytes()[:-1])
    with pytest.raises(InputError, match=r"a\.npz: w\.npy: the file is cut"):
        open_file("a.npz")
    (tmp_path / "b.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:200])
    with pytest.raises(InputError, match="damaged or cut short"):
        open_file("b.npz")


def test_a_cut_file_in_a_compared_folder_leaves_the_verdict_open(tmp_path):
    for folder in (tmp_path / "a", tmp_path / "b"):
        folder.mkdir()
        np.savez(folder / "whole.npz", w=VALUES)
    assert davsim("compare", "a", "b").status == 0
    (tmp_path / "a/cut.npz").write_bytes((tmp_path / "a/whole.npz").read_bytes()[:200])
    assert davsim("compare", "a", "b").status == 2
