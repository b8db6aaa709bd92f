"""Seeded mutations of one file of each type: only our own error may come out."""

import io
import json
import random
import struct
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from safetensors.numpy import save

from davsim import DavsimError, inspect, open_file, storage_for, verify
from davsim.report import inspect_lines, to_json
from support import dump_files as build
from support.pt_files import msprobe_item, pt_bytes, tensor_pickle

INPUTS, OUTPUTS = build.tcg(2, 4)
DUMP_NAME = f"TransData.t.1.2.{build.TIME}"
PICKLE = tensor_pickle("float4_e2m1fn_x2", (2, 4), (1, 2), facts=["npu_format_/ND"])
REGIONS = [INPUTS[0].but(role=2), OUTPUTS[0].but(role=3), build.Entry(bytes(48), role=7)]
BINARY = build.kernel_object_bytes(
    {"k_1": [(4, struct.pack(">HH2Q", 5, 2, 2, 8)), (14, bytes(12))]}
)
CALLS = {"f": {"input_args": [[msprobe_item("int8", [2], md5="0" * 8, data_name="a.pt")]]}}
np.save(NPY := io.BytesIO(), np.asfortranarray(np.ones((2, 3), ">f2")))
np.savez(NPZ := io.BytesIO(), a=np.ones(3, "u1"), b=np.array("text"))
np.savez_compressed(DEFLATED := io.BytesIO(), a=np.ones((2, 3), ">f2"))

SEEDS = {
    DUMP_NAME: build.dump_bytes(INPUTS[:1], OUTPUTS[:1], "t"),
    "k.core": build.core_bytes("TransData", REGIONS, build.kernel_json("k", [1]), binary=BINARY),
    "k.o": BINARY,
    "k.json": build.kernel_json("k", [1]),
    "dump.json": json.dumps({"task": "tensor", "data": CALLS}).encode(),
    "a.npy": NPY.getvalue(),
    "a.npz": NPZ.getvalue(),
    "deflated.npz": DEFLATED.getvalue(),
    "a.safetensors": save({"a": np.ones((2, 3), np.float16)}),
    "a.pt": pt_bytes(PICKLE, bytes(8)),
    "pickle": PICKLE,
    "atb.bin": build.atb_bytes(bytes(8), 1, 2, (2, 2)),
    f"{DUMP_NAME}.csv": b"Input/Output,Index,Data Size,Data Type,Format,Shape\nInput,0,8,-,ND,2\n",
}
TOKENS = [b"\xff" * 8, b"\xff" * 9 + b"\x01", bytes(4), b"-1", b"9" * 30, b"[" * 9, b"null", b"{}"]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4))):
        at, token = rng.randrange(len(data) or 1), rng.choice(TOKENS)
        kind = rng.random()
        if kind < 0.6:
            data[at : at + 1] = rng.randbytes(1)
        elif kind < 0.9:
            data[at : at + rng.choice((0, 1, len(token), len(token)))] = token
        else:
            del data[at:]
    return bytes(data)


def use(path):
    result = inspect(path)
    assert list(inspect_lines(result)) and to_json(result)
    for tensor in open_file(path).tensors:
        with suppress(DavsimError):
            storage_for(tensor, tensor.descriptor())
    verify(path)


@pytest.mark.parametrize("name", SEEDS)
def test_a_damaged_file_gives_our_own_error_and_takes_little_memory(tmp_path, name):
    rng, refused, rounds = random.Random(name), 0, 100
    wrap = (lambda data: pt_bytes(data, bytes(8))) if name == "pickle" else bytes
    use(path := build.write(tmp_path / name, wrap(SEEDS[name])))
    tracemalloc.start()
    try:
        for _ in range(rounds):
            try:
                use(build.write(path, wrap(mutated(SEEDS[name], rng))))
            except DavsimError as error:
                assert name in str(error)
                refused += 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0 < refused < rounds
    assert peak < 64 << 20
