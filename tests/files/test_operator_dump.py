import struct

import pytest

from davsim import DType, Format, InputError, open_file, open_tensor, storage_for
from support.dump_files import (
    C0_32,
    TIME,
    Entry,
    dump_bytes,
    kernel_json,
    noise,
    tcg,
    write,
    write_dump,
    write_fault,
)

A, B, C = (Entry(noise(8, seed), "INT32", (2,)) for seed in range(3))
NAME = f"Add.add.1.2.{TIME}"


def opened(tmp_path, data, name=NAME):
    return open_file(write(tmp_path / name, data))


def payloads(file):
    return [tensor.load and tensor.load().tobytes() for tensor in file.tensors]


def test_payloads_follow_in_the_order_inputs_outputs_workspaces(tmp_path):
    file = opened(tmp_path, dump_bytes([A, B], [C], "net/a.b", spaces=[b"ws"]), "renamed.bin")
    assert [t.name for t in file.tensors] == ["input.0", "input.1", "output.0", "workspace.0"]
    assert payloads(file) == [A.data, B.data, C.data, b"ws"]
    assert (file.kind, file.origin.op_name, file.origin.time) == ("operator dump", "net/a.b", TIME)
    assert not file.origin.synthetic


@pytest.mark.parametrize(
    ("code", "dtype"),
    [
        *{1: "FLOAT", 4: "UINT8", 5: "INT16", 7: "INT32", 9: "UINT32", 11: "BOOL"}.items(),
        *{12: "DOUBLE", 16: "COMPLEX64", 27: "BF16", 28: "INT4", 33: "HIFLOAT8"}.items(),
        (39, "FLOAT4_E2M1"),
    ],
    ids=str,
)
def test_dtype_codes_are_the_dumps_own(tmp_path, code, dtype):
    assert opened(tmp_path, dump_bytes([A.but(dtype=code)])).tensor().dtype is DType[dtype]


@pytest.mark.parametrize("name", ["output.0", "Output0", "output:0", "output[0]", "output_0"])
def test_a_tensor_is_picked_by_any_usual_spelling(tmp_path, name):
    path = write_dump(tmp_path, "Add", "add", [A], [C])
    assert open_tensor(f"{path}:{name}").payload().tobytes() == C.data


@pytest.mark.parametrize("keep", [0, 5, 20])
def test_a_cut_header_is_named(tmp_path, keep):
    with pytest.raises(InputError, match=rf"{NAME}: the header is cut"):
        opened(tmp_path, dump_bytes([A])[:keep])


def test_a_cut_file_keeps_its_complete_tensors(tmp_path):
    file = opened(tmp_path, dump_bytes([A, B], [C])[:-9])
    assert payloads(file) == [A.data, None, None]
    assert "cut short, from input.1 on" in file.damage


def test_a_null_tensor_is_skipped_only_if_the_sizes_bear_it_out(tmp_path):
    null = Entry(b"", "INT32", (4,), address=0, size=16)
    data = dump_bytes([null, B], [C])
    assert payloads(opened(tmp_path, data)) == [None, B.data, C.data]
    assert opened(tmp_path, data[:-1]).damage


def test_trailing_bytes_are_a_warning(tmp_path):
    file = opened(tmp_path, dump_bytes([A]) + b"xyz")
    assert (payloads(file), file.damage) == ([A.data], None)
    assert file.warnings == ("3 bytes follow the last payload and are ignored",)


@pytest.mark.parametrize(
    ("entry", "shape", "used"),
    [
        (Entry(bytes(4), "FLOAT"), (), 4),
        (Entry(bytes(12), "FLOAT"), (3,), 12),
        (Entry(b"", "FLOAT16", (0, 8)), (0, 8), 0),
        (Entry(bytes(5), "FLOAT4_E2M1", (3, 3)), (3, 3), 5),
        (Entry(bytes(64), "FLOAT16", (5,)), (5,), 10),
        (Entry(bytes(6), "FLOAT16", (5,)), None, 6),
        (Entry(bytes(6), "FLOAT16", (-1, 3)), None, 6),
        (Entry(bytes(6), 200, (3,)), (3,), 6),
    ],
)
def test_odd_shapes(tmp_path, entry, shape, used):
    tensor = opened(tmp_path, dump_bytes([entry])).tensor()
    assert (tensor.shape, tensor.used_size, tensor.payload().size) == (shape, used, len(entry.data))


def test_an_unknown_format_does_not_pass_for_nd(tmp_path):
    tensor = opened(tmp_path, dump_bytes([A.but(format=77)])).tensor()
    assert (tensor.format, tensor.stated["format"]) == (Format.UNDEFINED, "77")


def test_a_format_word_is_masked(tmp_path):
    _, (out, _) = tcg()
    tensor = opened(tmp_path, dump_bytes([out.but(format=C0_32 | 6 << 24)])).tensor()
    assert tensor.format is Format.FRACTAL_NZ_C0_32


def test_an_nz_payload_takes_its_logical_shape_from_the_header_or_the_caller(tmp_path):
    _, (out, _) = tcg(72, 40)
    stored = opened(tmp_path, dump_bytes([out.but(original=(72, 40))])).tensor()
    assert stored.descriptor() == stored.descriptor(shape="72x40")
    assert (stored.descriptor().shape, stored.descriptor().c0_axis) == ((72, 40), -1)
    with pytest.raises(InputError, match="in format FRACTAL_NZ_C0_32"):
        storage_for(stored, stored.descriptor(shape=(80, 64), format="ND"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n\x031.0\x1a\x00", "version 1"),
        (struct.pack("<Q", 4) + b"ZZZZ", "Nano"),
        (struct.pack("<Q", 2**62) + b"\n\x032.0", "header is cut"),
        (dump_bytes([A.but(shape=(1,) * 26)]), "26 dimensions; the limit is 25"),
        (dump_bytes([Entry(b"")] * 65_537), "the limit is 65,536"),
    ],
    ids=range(5),
)
def test_refusals_name_their_cause(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        opened(tmp_path, data, "any")


def test_a_huge_size_allocates_nothing(tmp_path):
    assert payloads(opened(tmp_path, dump_bytes([A.but(size=2**63)]))) == [None]


def test_mapping_csv_gives_a_long_name_and_is_only_text(tmp_path):
    write(tmp_path / "mapping.csv", f"\ufeff12,Cast.long.5.2.{TIME}\r\n13,../../x\r\n".encode())
    assert opened(tmp_path, dump_bytes([A]), "12").origin.op_type == "Cast"
    assert payloads(opened(tmp_path, dump_bytes([B]), "13")) == [B.data]


def test_statistics_hold_no_bytes_and_name_the_setting(tmp_path):
    rows = "Input/Output,Index,Data Size,Data Type,Format,Shape,Max Value\n"
    rows += (
        "Output,0,3072,-,-,3x4x16x32,\nInput,1,576,DT_FLOAT16,ND,3x96,1\nInput,2,4,UNKNOW,NA,,\n"
    )
    file = opened(tmp_path, rows.encode(), f"{NAME}.csv")
    assert [(t.name, t.dtype, t.shape, t.size) for t in file.tensors] == [
        ("output.0", None, (3, 4, 16, 32), 3072),
        ("input.1", DType.FLOAT16, (3, 96), 576),
        ("input.2", None, None, 4),
    ]
    with pytest.raises(InputError, match="dump_data"):
        file.tensor("input.1").payload()


def test_a_brief_exception_dump_is_labelled_by_the_json_beside_it(tmp_path):
    (weight, _), (out, _) = tcg()
    path = write_fault(tmp_path, weight, out, tiling=bytes(40))
    bare = open_file(path)
    assert [(t.role, t.dtype, t.format) for t in bare.tensors] == [
        (role, None, None) for role in ("input", "tiling", "output")
    ]
    write(tmp_path / "k.json", kernel_json("TransData_k", [21000]))
    file = open_file(path)
    assert (file.kind, file.origin.tiling_keys) == ("exception dump", (21000,))
    assert file.tensor("output.0").descriptor(shape=(64, 96)).format is Format.FRACTAL_NZ_C0_32
    write(tmp_path / "k.json", kernel_json("TransData_k", dtype_match_mode="DtypeByte"))
    assert open_file(path).tensor("input.0").dtype is None


@pytest.mark.parametrize("row", ["12;{}", "12\t{}", '"12","{}"', "12, {},"])
def test_mapping_csv_may_have_been_through_a_spreadsheet(tmp_path, row):
    write(tmp_path / "mapping.csv", row.format(f"Cast.a,b.5.2.{TIME}").encode())
    file = open_file(write(tmp_path / "12", dump_bytes()))
    assert file.details["name"] == f"Cast.a,b.5.2.{TIME}"


@pytest.mark.parametrize("separator", [",", ";", "\t", ", "])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_statistics_may_have_been_through_a_spreadsheet(tmp_path, separator, encoding):
    rows = ["Layer 3", '"INDEX",Input/Output,Data Size,Data Type,Format,Shape', ",,,,,", " "]
    rows += ["1, Output ,576.0,DT_FLOAT16,ND,3x96", "1,Total,576,,,"]
    text = "\r\n".join(rows).replace(",", separator)
    (tensor,) = open_file(write(tmp_path / "stats.CSV", text.encode(encoding))).tensors
    assert (tensor.name, tensor.size, tensor.shape) == ("output.1", 576, (3, 96))
