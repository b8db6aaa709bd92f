import enum
import os
import pickle
import shutil
import zipfile
import zlib
from argparse import Namespace
from collections import Counter, defaultdict, deque
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from davsim import Descriptor, DType, InputError, open_file, open_tensor, storage_for
from support.cli import davsim
from support.dump_files import noise, write
from support.pt_files import msprobe_item, pt_bytes, tensor_pickle, write_msprobe


def saved(tmp_path, *args, **options):
    return open_file(write(tmp_path / "t.pt", pt_bytes(*args, **options)))


def test_what_torch_saves_reads_back(tmp_path):
    torch = pytest.importorskip("torch")
    base = torch.arange(48.0).reshape(6, 8)
    tensors = {
        "bf16": base.bfloat16().t(),
        "slice": base.long()[1:, 2::3],
        "fp8": base.to(torch.float8_e4m3fn)[2],
        "parameter": torch.nn.Parameter(base.half()),
        "expanded": base[:1].expand(3, 8),
        "empty": base[:0],
    }
    for protocol in (2, 4):
        torch.save({"model": tensors, "step": 3}, tmp_path / "t.pt", pickle_protocol=protocol)
        file = open_file(tmp_path / "t.pt")
        for name, tensor in tensors.items():
            stored = file.tensor(f"model.{name}")
            rows = tensor.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
            assert stored.payload().tobytes() == rows.view(torch.uint8).numpy().tobytes()
            assert (stored.shape, stored.dtype) == (tensor.shape, DType.parse(tensor.dtype))


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_offset_and_strides_are_resolved(tmp_path, compression):
    data = tensor_pickle("float8_e4m3fn", (3, 2), (1, 4), 1)
    stored = saved(tmp_path, data, bytes(range(8)), compression).tensor()
    assert (stored.payload().tolist(), stored.logical) == ([1, 5, 2, 6, 3, 7], True)


def test_packed_fp4_keeps_its_pairs_when_the_view_is_transposed(tmp_path):
    storage = noise(8)
    stored = saved(tmp_path, tensor_pickle("float4_e2m1fn_x2", (2, 4), (1, 2)), storage).tensor()
    assert (stored.shape, stored.element_shape) == ((2, 4), (4, 4))
    assert storage_for(stored, Descriptor.of("fp4", (4, 4), (1, 4))).tobytes() == storage
    codes = np.stack([(b := np.frombuffer(storage, np.uint8)) & 15, b >> 4], -1).reshape(4, 4).T
    rows = codes[:, ::2] | codes[:, 1::2] << 4
    assert storage_for(stored, stored.descriptor()).tobytes() == rows.tobytes()


def test_an_nz_tensor_of_torch_npu_is_nd(tmp_path):
    data = tensor_pickle("int8", (2, 2), (2, 1), facts=["npu_format_/FRACTAL_NZ"])
    stored = saved(tmp_path, data, bytes(4)).tensor()
    assert (stored.format, stored.note) == (None, "FRACTAL_NZ on the device, saved as ND")


def test_pickled_code_never_runs(tmp_path):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file = saved(tmp_path, pickle.dumps(Makes(), 2))
    assert (file.tensors, file.warnings[0].endswith(".mkdir")) == ((), True)
    with pytest.raises(InputError, match="holds no tensors; passed over"):
        file.tensor()
    assert not (tmp_path / "ran").exists()


class Phase(enum.Enum):
    DECODE = 1


def other_objects():
    loop = Namespace()
    loop.parent = (loop, loop, loop, loop)
    return [
        *(np.float32(1), np.arange(3), {1}, frozenset("a"), bytearray(2), 1j, 10**5000, range(3)),
        *(Phase.DECODE, Path("p"), deque([1]), Counter("ab"), partial(max, 1), "".join, loop),
        {Phase.DECODE: 1, (1, (2,)): 2, None: 3},
    ]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_any_object_is_passed_over(tmp_path, protocol):
    file = saved(tmp_path, pickle.dumps(other_objects(), protocol))
    assert (file.tensors, len(file.warnings), file.damage) == ((), 1, None)


@pytest.mark.parametrize("protocol", [2, 4])
def test_tensors_are_found_among_other_objects(tmp_path, protocol):
    torch = pytest.importorskip("torch")
    plain, tagged = torch.tensor([1, 2], dtype=torch.uint8), torch.tensor([3], dtype=torch.uint8)
    parameter = torch.nn.Parameter(plain[1:], requires_grad=False)
    tagged.axis = parameter.axis = Phase.DECODE
    contents = {
        "others": other_objects(),
        "tagged": tagged,
        "parameter": parameter,
        "lists": defaultdict(list, a=[plain]),
        "args": Namespace(w=plain),
        "queue": deque([None, plain]),
        "experts": {(0, 1): tagged, Phase.DECODE: plain},
    }
    torch.save(contents, tmp_path / "t.pt", pickle_protocol=protocol)
    file = open_file(tmp_path / "t.pt")
    assert "the attributes of tensors" in file.warnings[0]
    found = {each.name: each.payload().tolist() for each in file.tensors}
    assert found == {
        "tagged": [3],
        "parameter": [2],
        "lists.a.0": [1, 2],
        "args.w": [1, 2],
        "queue.1": [1, 2],
        "experts.(0, 1)": [3],
        "experts.#1": [1, 2],
    }


def test_a_tensor_that_cannot_be_read_leaves_a_comparison_open(tmp_path):
    torch = pytest.importorskip("torch")
    sparse, path = torch.eye(2).to_sparse(), tmp_path / "t.pt"
    torch.save({"dense": torch.ones(2), "mask": sparse}, path)
    assert open_tensor(path).name == "dense"
    ran = davsim("compare", path, shutil.copy(path, tmp_path / "u.pt"))
    assert (ran.status, "mask" in ran.out) == (2, True)
    torch.save(sparse, path)
    with pytest.raises(InputError, match=r"dense copy of t \(.*sparse"):
        open_file(path)


def shared_lists():
    item = []
    for _ in range(60):
        item = [item] * 20
    return item


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (tensor_pickle("int8", (3, 3), (3, 1)), "leaves its storage of 8 bytes"),
        (tensor_pickle("int8", (2**30, 2**30), (0, 0)), "the limit is"),
        (pickle.dumps([1], 0), "uses LIST"),
        (pickle.dumps(shared_lists(), 2), "pass the limit"),
    ],
    ids=range(4),
)
def test_refusals_name_their_cause(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        saved(tmp_path, data, bytes(8))


def test_the_format_before_zip_says_how_to_save_again(tmp_path):
    with pytest.raises(InputError, match=r"torch\.save"):
        open_file(write(tmp_path / "old", bytes.fromhex("80028a0a6cfc9c46f9206aa85019")))


def test_msprobe_lists_checksums_and_finds_files_beside_its_json(tmp_path):
    data = noise(4)
    items = [
        msprobe_item("int8", [4], data_name="f.input.0.pt", md5=f"{zlib.crc32(data):08x}"),
        [None, msprobe_item("float4_e2m1fn_x2", [2, 2], md5="0x00000000000000ff", Max=np.nan)],
        msprobe_item("int8", [4], data_name="../../../outside.pt"),
        {"type": "int", "value": 3},
    ]
    path = write_msprobe(tmp_path, {"f": (items, [msprobe_item("bfloat16", [])])})
    pt = pt_bytes(tensor_pickle("int8", (4,), (1,)), data)
    write(path.parent / "dump_tensor_data" / "f.input.0.pt", pt)
    write(tmp_path / "outside.pt", pt)
    _, nested, outside, output = open_file(path).tensors
    first = open_tensor(f"{path}:f.input.0")
    assert (first.payload().tobytes(), first.digest) == (data, ("crc32", zlib.crc32(data)))
    assert (nested.name, nested.size, nested.digest) == ("f.input.1.1", 4, ("xor", 255))
    assert outside.load is None
    assert (output.role, output.dtype, output.size) == ("output", DType.BF16, 2)
