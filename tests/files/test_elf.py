import struct

import pytest

from davsim import DType, InputError, open_file
from support.dump_files import Entry, core_bytes, kernel_json, kernel_object_bytes, tcg, write

HASH = "0123456789abcdef" * 2


def core(**options):
    (weight, _), (out, _) = tcg()
    arguments = Entry(struct.pack("<3Q", 0, weight.address, out.address), role=101, address=0x10)
    regions = [arguments, weight.but(role=1), out.but(role=1), Entry(bytes(8), role=4, address=9)]
    return core_bytes("TransData", regions, kernel_json("TransData", [7]), **options), regions


def test_a_core_dump_gives_its_regions_with_roles_and_dtypes(tmp_path):
    data, regions = core(unreadable=[3])
    file = open_file(write(tmp_path / "any", data))
    _, source, target, workspace = file.tensors
    assert (file.kind, file.origin.kernel, file.origin.tiling_keys) == (
        "core dump",
        "TransData",
        (7,),
    )
    assert (file.details["chip"], file.details["stalled_vector_cores"]) == ("Ascend 950", [2, 64])
    assert (source.role, source.dtype, source.shape) == ("input", DType.FLOAT4_E2M1, (64, 96))
    assert (target.role, target.arg_index, target.address) == ("output", 2, 0x3000)
    assert target.payload().tobytes() == regions[2].data
    with pytest.raises(InputError, match="could not be read"):
        workspace.payload()


def test_the_keys_of_a_core_dump_come_from_the_binary_in_it(tmp_path):
    data, _ = core(binary=kernel_object_bytes({f"TransData_{HASH}_21000": []}))
    assert open_file(write(tmp_path / "any", data)).origin.tiling_keys == (21000,)


def test_a_cut_core_dump_says_that_nothing_can_be_located(tmp_path):
    with pytest.raises(InputError, match="cut short: its section table lies at the end"):
        open_file(write(tmp_path / "k.core", core()[0][:-1]))


def test_a_kernel_object_gives_keys_and_argument_roles(tmp_path):
    arguments = struct.pack(">HH2Q", 5, 2, 1 << 16 | 2, 2**64 - 1)
    arguments += struct.pack(">HH5Q", 5, 5, 3, 24, 2, 3, 4) + struct.pack(">HH2Q", 5, 2, 7, 48)
    metas = {
        f"Op_{HASH}_high_performance_21000": [
            (1, struct.pack("<I", 3)),
            (99, b"?"),
            (4, arguments),
        ],
        f"Op_{HASH}_5_mix_aiv": [(14, struct.pack("<B3xQ", 0x80, 9))],
        f"Op_{HASH}_6": [(14, struct.pack("<B3xQ", 0, 2**40))],
        "te_op_1f__kernel0": [],
    }
    file = open_file(write(tmp_path / "k.o", kernel_object_bytes(metas)))
    assert (file.kind, file.origin.tiling_keys) == ("kernel object", (21000, 5, 2**40))
    assert file.details["variants"][0]["core"] == "vector"
    assert file.details["variants"][0]["arguments"] == [
        {"role": "input", "size": None, "shape": None},
        {"role": "output", "size": 24, "shape": [3, 4]},
        {"role": "tiling", "size": 48, "shape": None},
    ]


def test_an_elf_file_of_another_machine_is_refused(tmp_path):
    data = kernel_object_bytes({})
    with pytest.raises(InputError, match="no Ascend ELF file"):
        open_file(write(tmp_path / "a.out", data[:18] + b"\x3e\0" + data[20:]))
