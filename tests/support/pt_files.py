"""Builds .pt files and msprobe folders without torch."""

import io
import json
import struct
import zipfile

from .dump_files import write


def _text(text):
    return b"X" + struct.pack("<I", len(text)) + text.encode()


def _numbers(numbers):
    return b"(" + b"".join(b"J" + struct.pack("<i", number) for number in numbers) + b"t"


def tensor_pickle(dtype, shape, strides, offset=0, facts=()):
    storage = _text("storage") + b"ctorch.storage\nUntypedStorage\n" + _text("0") + _text("npu:0")
    view = b"J" + struct.pack("<i", offset) + _numbers(shape) + _numbers(strides)
    rest = b"\x89ccollections\nOrderedDict\n)R" + f"ctorch\n{dtype}\n".encode()
    metadata = b"}(" + b"".join(_text(fact) + b"\x88" for fact in facts) + b"u"
    arguments = b"((" + storage + b"K\0tQ" + view + rest + metadata + b"t"
    return b"\x80\x02ctorch._utils\n_rebuild_tensor_v3\n" + arguments + b"R."


def pt_bytes(pickle, storage=b"", compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in (("data.pkl", pickle), ("byteorder", b"little"), ("data/0", storage)):
            archive.writestr(zipfile.ZipInfo(f"any name/{name}"), data, compression)
    return buffer.getvalue()


def msprobe_item(dtype, shape, **keys):
    return {"type": "torch.Tensor", "dtype": f"torch.{dtype}", "shape": list(shape), **keys}


def write_msprobe(folder, calls):
    """`calls` maps a name to its lists of inputs and outputs."""
    data = {
        name: {"input_args": i, "input_kwargs": {}, "output": o} for name, (i, o) in calls.items()
    }
    document = {"task": "tensor", "level": "L1", "dump_data_dir": "/elsewhere", "data": data}
    return write(folder / "step0" / "rank0" / "dump.json", json.dumps(document).encode())
