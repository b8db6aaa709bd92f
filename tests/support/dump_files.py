"""Builds the files that come off a device, field by field and without davsim's own writer."""

import json
import struct
from dataclasses import dataclass, replace

import numpy as np

DUMP_DTYPES = {"FLOAT": 1, "FLOAT16": 2, "INT8": 3, "UINT8": 4, "INT32": 7, "INT64": 8, "BF16": 27}
DUMP_DTYPES |= {None: 0, "INT4": 28, "FLOAT8_E4M3FN": 35, "FLOAT8_E8M0": 36, "FLOAT4_E2M1": 39}
ND, NZ, C0_16, C0_32, C0_2, C0_4 = 2, 29, 50, 51, 52, 53
TIME = 1_790_000_000_000_000


@dataclass(frozen=True)
class Entry:
    data: bytes
    dtype: str | int | None = None
    shape: tuple = ()
    format: int = ND
    original: tuple = ()
    address: int = 0x1000
    role: int = 0
    arg_index: int = 0
    size: int | None = None

    def but(self, **fields):
        return replace(self, **fields)

    def flipped(self, byte=0):
        data = bytearray(self.data)
        data[byte] ^= 0x10
        return self.but(data=bytes(data))

    def unlabelled(self, role=0):
        return self.but(dtype=None, format=0, address=0, role=role)


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def to_nz(data, rows, strip_bytes):
    """Rows of bytes as strips, padded with zeros."""
    matrix = np.frombuffer(data, np.uint8).reshape(rows, -1)
    matrix = np.pad(matrix, ((0, -rows % 16), (0, -matrix.shape[1] % strip_bytes)))
    return matrix.reshape(len(matrix), -1, strip_bytes).transpose(1, 0, 2).tobytes()


def varint(number):
    number %= 2**64
    low = bytes([number & 0x7F | 0x80 * (number > 0x7F)])
    return low + (varint(number >> 7) if number > 0x7F else b"")


def _message(fields):
    encoded = b""
    for number, value in fields:
        if isinstance(value, bytes):
            encoded += varint(number << 3 | 2) + varint(len(value)) + value
        elif value:
            encoded += varint(number << 3) + varint(value)
    return encoded


def _entry(entry, numbers):
    shape, original = (
        _message([(1, b"".join(map(varint, dims)))]) for dims in (entry.shape, entry.original)
    )
    size = len(entry.data) if entry.size is None else entry.size
    dtype = DUMP_DTYPES.get(entry.dtype, entry.dtype)
    values = (
        dtype,
        entry.format,
        shape,
        size,
        original,
        entry.address,
        entry.arg_index,
        entry.role,
    )
    return _message(zip(numbers, values, strict=False))


def dump_bytes(inputs=(), outputs=(), op_name="", time=TIME, spaces=(), log=b""):
    header = _message(
        [(1, b"2.0"), (2, time)]
        + [(3, _entry(each, (1, 2, 3, 6, 7, 9, 12))) for each in outputs]
        + [(4, _entry(each, (1, 2, 3, 5, 6, 8, 10, 11))) for each in inputs]
        + [(6, op_name.encode()), (9, log), (99, b"a field from the future")]
        + [(8, _message([(3, len(space))])) for space in spaces]
    )
    payloads = [each.data for each in (*inputs, *outputs)] + list(spaces)
    return b"".join([struct.pack("<Q", len(header)), header, *payloads])


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def write_dump(folder, op_type, op_name, inputs=(), outputs=(), time=0):
    path = folder / f"{op_type}.{op_name}.1.2.{TIME + time}"
    return write(path, dump_bytes(inputs, outputs, op_name, TIME + time))


def write_call(folder, inputs, outputs, kernels=(), op="aclnnWeightQuantPreprocess", n=0, time=0):
    """Returns the L2 files of a call and the L0 files of each (name, inputs, outputs), in order."""
    steps = [("L2", op, inputs, ())]
    for name, read, written in kernels:
        steps += [("L0", name, read, ()), ("L0", name, (), written)]
    steps.append(("L2", op, (), outputs))
    return [
        write_dump(folder, f"{op}_{n}_{level}", name, read, written, 1000 * n + time + place)
        for place, (level, name, read, written) in enumerate(steps)
        if read or written
    ]


def tcg(k=64, n=96, seed=0):
    """The inputs and outputs of a non-transposed T-CG call."""
    weight = Entry(noise(k * n // 2, seed), "FLOAT4_E2M1", (k, n))
    groups = -(-k // 32)
    scale = Entry(noise(groups * n * 2, seed + 1), "FLOAT16", (groups, n), address=0x2000)
    storage = (-(-n // 32), -(-k // 16), 16, 32)
    out = Entry(to_nz(weight.data, k, 16), "FLOAT4_E2M1", storage, C0_32, storage, 0x3000)
    return [weight, scale], [out, scale.but(address=0x4000)]


def write_fault(folder, source, target, tiling=None, name="exception_info.2.7"):
    """A brief exception dump."""
    inputs = [source.unlabelled(2)]
    if tiling is not None:
        inputs.append(Entry(tiling + b"\xa5" * 8, arg_index=3).unlabelled(7))
    return write(folder / f"{name}.20260921141500000", dump_bytes(inputs, [target.unlabelled()]))


def kernel_json(name, keys=(), dtype="float4_e2m1", formats=("ND", "FRACTAL_NZ_C0_32"), **extra):
    source, target = (
        {"name": word, "dtype": dtype, "format": format, **extra}
        for word, format in zip(("src", "dst"), formats, strict=True)
    )
    return json.dumps(
        {
            "kernelName": name,
            "kernelList": [{"kernelName": f"{name}_{key}"} for key in keys],
            "supportInfo": {"inputs": [[source], None], "outputs": [target]},
        }
    ).encode()


def elf_bytes(kind, sections):
    """`sections` holds (name, type, data), and for a symbol table also (link, entry size)."""
    sections = [("", 0, b""), *sections]
    names = b"".join(each[0].encode() + b"\0" for each in sections) + b".shstrtab\0"
    body = table = b""
    name_at = 0
    for name, type, data, *rest in [*sections, (".shstrtab", 3, names)]:
        link, entry_size = rest or (0, 0)
        place = (64 + len(body), len(data))
        table += struct.pack("<IIQQQQIIQQ", name_at, type, 0, 0, *place, link, 0, 1, entry_size)
        body, name_at = body + data, name_at + len(name) + 1
    counts = (64, 0, 0, 64, len(sections) + 1, len(sections))
    header = struct.pack("<HHIQQQI6H", kind, 0x1029, 1, 0, 0, 64 + len(body), 0, *counts)
    return b"\x7fELF\x02\x01\x01".ljust(16, b"\0") + header + body + table


def core_bytes(kernel, regions, description=b"", unreadable=(), binary=b""):
    """`regions` are entries with a role and an address."""
    user, rows = 0x8000_0000, b""
    for index, each in enumerate(regions):
        size, dims = len(each.data) | (index in unreadable) << 63, (*each.shape, *[0] * 25)[:25]
        row = (each.address, size, index + 1, each.role, len(each.shape), *dims)
        rows += struct.pack("<QQIH2xI4x25Q", *row)
    return elf_bytes(
        4,
        [(".ascend.global", user + 1, each.data) for each in regions]
        + [
            (".ascend.auxinfo.global", user + 5, rows),
            (".ascend.devtbl", user + 4, struct.pack("<4QII", 0, 0, 0b100, 1, 3, 15)),
            (".ascend.file_kernel_object", user + 8, binary),
            (".ascend.file_kernel_json", user + 9, description),
            (".ascend.kernel_info", user + 10, struct.pack("<I", len(kernel)) + kernel.encode()),
        ],
    )


def kernel_object_bytes(metas):
    """`metas` maps each global function to its (type, value) records."""
    names, symbols = b"\0", bytes(24)
    for symbol in metas:
        symbols += struct.pack("<IBBHQQ", len(names), 0x12, 0, 1, 0, 0)
        names += symbol.encode() + b"\0"
    notes = [
        (f".ascend.meta.{name}", 7, b"".join(struct.pack("<HH", t, len(v)) + v for t, v in meta))
        for name, meta in metas.items()
    ]
    return elf_bytes(2, [(".strtab", 3, names), (".symtab", 2, symbols, 1, 24), *notes])


def atb_bytes(data, dtype, format, dims):
    keys = f"format={format}\ndtype={dtype}\ndims={','.join(map(str, dims))}\n"
    sizes = f"$Object.Count=1\n$Object.Length={len(data)}\n"
    return f"$Version=1.0\n{sizes}{keys}$Object.data=0,{len(data)}\n$End=1\n".encode() + data
