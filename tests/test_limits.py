"""Input just past each limit of docs/limits.md is refused, under a cap on memory and time.

The large files are sparse, so they cost no disk and no time to make.
"""

import json
import os
import resource
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.cli import davsim, error_of
from support.dump_files import Entry, dump_bytes, elf_bytes, write
from support.pt_files import pt_bytes, tensor_pickle

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
MEMORY_BYTES, CPU_SECONDS = 768 * MIB, 15
DUMP = "Op.name.1.2.1790000000000000"
CASE = json.loads((Path(__file__).parents[1] / "docs/examples/tcg.json").read_text())


def file(name, data, size=0):
    path = write(Path(name), data)
    os.truncate(path, max(size, len(data)))
    return path


def with_header(name, length, start, before=b"", width=8):
    return file(name, before + length.to_bytes(width, "little") + start, length + KIB)


def npy(shape):
    header = repr({"descr": "|u1", "fortran_order": False, "shape": shape}).encode()
    return with_header("a.npy", len(header), header, b"\x93NUMPY\1\0", 2)


def dump_with_inputs(count):
    header = b"\n\x032.0" + b"\x22\0" * count
    return with_header(DUMP, len(header), header)


def pt(pickle, storage=b"\0"):
    return file("a.pt", pt_bytes(pickle, storage))


def pt_that_claims(member, size, pickle):
    with zipfile.ZipFile("a.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", pickle)
        archive.writestr("a/data/0", b"\0")
        archive.getinfo(f"a/{member}").file_size = size
    return "a.pt"


def npz_that_claims(size):
    with zipfile.ZipFile("a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", b"")
        archive.getinfo("a.npy").file_size = size
    return "a.npz"


def elf_with_sections(count):
    """A count too large for the ELF header stands in the first section's size."""
    data = bytearray(elf_bytes(2, []))
    (table,) = struct.unpack_from("<Q", data, 40)
    struct.pack_into("<H", data, 60, 0)
    struct.pack_into("<Q", data, table + 32, count)
    return file("a.o", data, table + 64 * count)


def elf_with_symbols(count):
    sections = [(".strtab", 3, b"\0"), (".symtab", 2, bytes(24 * count), 1, 24)]
    return file("a.o", elf_bytes(2, sections))


def case(k=96, n=72, group=32, **weight):
    tensors = {
        "weight": {"dtype": "FLOAT4_E2M1", "shape": [k, n]} | weight,
        "weightScale": {"dtype": "BF16", "shape": [k // 32, n]},
    }
    changed = {"tensors": CASE["tensors"] | tensors, "attrs": CASE["attrs"] | {"kGroupSize": group}}
    return file("case.json", json.dumps(CASE | changed).encode())


def trace():
    assert davsim("run", case(), "-o", "trace").status == 0
    return Path("trace/trace.jsonl")


def trace_with_a_record_of(size):
    header = trace().read_bytes().splitlines(keepends=True)[0]
    return file("trace/trace.jsonl", header, len(header) + size)


def trace_with_records(count):
    header = trace().read_bytes().splitlines(keepends=True)[0]
    return file("trace/trace.jsonl", header + b"{}\n" * (count - 1))


def cases(count):
    return file("cases.json", b"[" + b",".join([b'{"op":"TransData","tensors":{}}'] * count) + b"]")


def inspect(make, *args):
    return lambda: ("inspect", make(*args))


PAST_A_LIMIT = {
    "rank of a file": (inspect(npy, (1,) * 26), "25"),
    "rank in a dump": (inspect(file, DUMP, dump_bytes([Entry(b"1", "INT8", (1,) * 26)])), "25"),
    "rank in a case": (lambda: ("run", case(shape=[1] * 26)), "25"),
    "npy header": (
        inspect(with_header, "a.npy", 64 * KIB + 1, b"{", b"\x93NUMPY\2\0", 4),
        64 * KIB,
    ),
    "dump header": (inspect(with_header, DUMP, 4 * MIB + 1, b"\n\x032.0"), 4 * MIB),
    "dump tensors": (inspect(dump_with_inputs, 65_537), 65_536),
    "safetensors header": (inspect(with_header, "a.safetensors", 100 * MIB + 1, b"{"), 100 * MIB),
    "pickle": (inspect(pt_that_claims, "data.pkl", 100 * MIB + 1, b"N."), 100 * MIB),
    "json": (inspect(file, "dump.json", b'{"data":', 512 * MIB + 1), 512 * MIB),
    "nesting": (inspect(pt, b"\x80\2N" + b"\x85" * 100_000 + b"."), "64 levels"),
    "nesting in a case": (lambda: ("run", file("case.json", b"[" * 100_000)), "nested"),
    "items": (inspect(pt, b"\x80\2(" + b"N" * 1_000_001 + b"t."), "1000000 items"),
    "broadcast view": (inspect(pt, tensor_pickle("uint8", [GIB + 1], [0])), GIB),
    "compressed storage": (
        inspect(pt_that_claims, "data/0", GIB + 1, tensor_pickle("uint8", [GIB + 1], [1])),
        GIB,
    ),
    "compressed array": (inspect(npz_that_claims, GIB + 1), GIB),
    "elf sections": (inspect(elf_with_sections, 100_001), 100_000),
    "elf symbols": (inspect(elf_with_symbols, 100_001), 100_000),
    "size": (lambda: ("run", case(n=1 << 64)), "64 bits"),
    "stride": (lambda: ("run", case(strides=[1 << 64, 1])), "64 bits"),
    "attribute": (lambda: ("run", case(group=1 << 64)), "64 bits"),
    "gm": (lambda: ("run", case(1 << 19, 1 << 20)), "GM"),
    "case file": (lambda: ("run", file("case.json", b"{", GIB + 1)), GIB),
    "cases": (lambda: ("run", cases(1_000_001)), "1000000 cases"),
    "record size": (lambda: ("replay", trace_with_a_record_of(256 * MIB + 1)), 256 * MIB),
    "records": (lambda: ("replay", trace_with_records(10_000_001)), "10000000 records"),
    "kit": (lambda: ("kit", case(1 << 17, 1 << 17), "-o", "kit"), 16 * GIB),
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def capped(*args):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))

    return subprocess.run(
        [sys.executable, *map(str, args)],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "DAVSIM_THREADS": "1"},  # Each takes memory.
        preexec_fn=cap,
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.parametrize("what", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_by_that_limit(what):
    arguments, limit = PAST_A_LIMIT[what]
    ran = capped("-m", "davsim", *arguments())
    assert ran.returncode == 2, ran
    assert str(limit) in (ran.stdout + ran.stderr).replace(",", "")
    assert "Traceback" not in ran.stderr


def test_a_view_whose_strides_interleave_is_not_listed_past_the_limit():
    side = 1 << 13
    src = {"dtype": "INT8", "shape": [side, side]}
    dst = src | {"strides": [side + 1, side + 3], "storage_shape": [4 * side * side]}
    text = json.dumps({"op": "ViewCopy", "tensors": {"src": src, "dst": dst}})
    ran = capped("-m", "davsim", "run", file("case.json", text.encode()))
    assert ran.returncode == 2 and str(1 << 25) in ran.stdout + ran.stderr


def test_too_many_never_written_ranges_are_not_listed():
    ran = capped("-c", "import davsim; davsim.Ranges.from_runs([(0, 1, 2**24 + 1, 2)])")
    assert f"InputError: a tensor can have at most {2**24}" in ran.stderr


@pytest.mark.parametrize(
    ("args", "limit"),
    [
        ("run case.json --vector-cores 65536", "65535"),
        ("verify . --jobs 1025", "1024"),
        ("checkpoint . --tp 4097", "4096"),
    ],
)
def test_a_flag_past_its_limit_is_refused(args, limit):
    case()
    assert limit in error_of(*args.split()).replace(",", "")
