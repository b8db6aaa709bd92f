"""Tensor files as people really save them."""

import io
import json
import struct

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from davsim import Descriptor, DType, Format, InputError, open_tensor, storage_for
from support.dump_files import NZ, atb_bytes, noise, to_nz, write

CODES = np.random.default_rng(0).integers(0, 16, (20, 40), np.uint8)
PACKED = CODES[:, ::2] | CODES[:, 1::2] << 4
FP4 = CODES.view(ml_dtypes.float4_e2m1fn)
WEIGHT = Descriptor.of("fp4", (20, 40))


@pytest.fixture
def stored(tmp_path):
    def save(content, name="权重 a.bin"):
        if isinstance(content, np.ndarray):
            np.save(buffer := io.BytesIO(), content)
            content = buffer.getvalue()
        return open_tensor(write(tmp_path / name, content))

    return save


@pytest.mark.parametrize(
    "content",
    [
        PACKED.tobytes(),
        PACKED.tobytes() + noise(16),
        PACKED.tobytes() + noise(112),
        CODES.tobytes(),
        PACKED,
        PACKED.ravel(),
        PACKED.view(np.int8),
        PACKED.view(np.int32),
        np.asfortranarray(PACKED),
        CODES,
        FP4,
        FP4.astype(np.float32),
        np.asfortranarray(FP4.astype(np.float64).astype(">f8")),
    ],
    ids=range(13),
)
def test_every_way_to_save_fp4_gives_the_same_storage(stored, content):
    assert storage_for(stored(content), WEIGHT).tobytes() == PACKED.tobytes()


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
def test_ml_dtypes_arrays_as_themselves_as_integers_and_widened(stored, name):
    values = np.array([0.5, 2, 64, np.nan], np.float32).astype(getattr(ml_dtypes, name))
    for content in (values, values.view(f"u{values.itemsize}"), values.astype(np.float32)):
        assert storage_for(stored(content), Descriptor.of(name, [4])).tobytes() == values.tobytes()


def test_int4_values_as_int8(stored):
    values = np.array([-8, 7, -1, 0, 3], np.int8)
    for content in (values, values.tobytes()):
        assert storage_for(stored(content), Descriptor.of("int4", [5])).tolist() == [0x78, 15, 3]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([1, 0.1], "bf16"), ([1, 7.0], "fp4"), ([1, 1.5], "int8"), ([1, 2**24 + 1], "float32")],
)
def test_nothing_is_rounded(stored, values, dtype):
    with pytest.raises(InputError, match=r"element 1 is .* cannot hold exactly"):
        storage_for(stored(np.array(values)), Descriptor.of(dtype, [2]))


def test_a_transposed_view_takes_its_storage_or_its_values(stored):
    codes, packed, tensor = CODES[:12], PACKED[:12], Descriptor.of("fp4", (40, 12), (1, 40))
    for content in (packed, codes, codes.T, np.ascontiguousarray(codes.T), packed.T):
        assert storage_for(stored(content), tensor).tobytes() == packed.tobytes()


def test_an_array_that_could_be_either_is_the_storage(stored):
    assert storage_for(stored(PACKED), WEIGHT.T).tobytes() == PACKED.tobytes()
    square = Descriptor.of("uint8", (20, 20)).T
    assert storage_for(stored(PACKED), square).tobytes() == PACKED.tobytes()


def test_an_nz_descriptor_takes_its_storage_or_its_values(stored):
    tiled = to_nz(PACKED.tobytes(), 20, 16)
    for content in (tiled, CODES, PACKED, np.frombuffer(tiled, np.uint8).reshape(2, 2, 16, 16)):
        tensor = WEIGHT.as_nz(Format.FRACTAL_NZ_C0_32)
        assert storage_for(stored(content), tensor).tobytes() == tiled


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CODES.T, "the transpose of"),
        (PACKED.reshape(40, 10), "the transpose of"),
        (PACKED.reshape(10, 40), "packed down the columns"),
        (noise(800), "would be one FLOAT4_E2M1 code each, but byte"),
        (noise(1600), r"1,600 bytes, but .* \(400 bytes\): that is 4 times the size"),
        (noise(380), r"would fit shape \[19, 40\]"),
        (noise(399), "cut short"),
        (np.zeros(7), "7 DOUBLE values"),
    ],
    ids=range(8),
)
def test_a_file_that_does_not_fit_says_why(stored, content, message):
    with pytest.raises(InputError, match=f"权重 a.bin: .*{message}"):
        storage_for(stored(content), WEIGHT)


def test_a_wider_dtype_is_not_taken_for_padding(stored):
    with pytest.raises(InputError, match="2 times the size"):
        storage_for(stored(noise(512)), Descriptor.of("fp16", [128]))


def test_a_descriptor_names_the_flags_that_it_lacks(stored):
    with pytest.raises(InputError, match="give --dtype and --shape"):
        stored(bytes(4)).descriptor()
    with pytest.raises(InputError, match=r"its dtype: give --dtype$"):
        stored(FP4).descriptor()
    assert stored(PACKED).descriptor("fp4") == stored(CODES).descriptor("fp4") == WEIGHT


def test_safetensors_by_name(tmp_path):
    save_file({"a:b": PACKED, "other": np.ones(2)}, path := tmp_path / "m:1.safetensors")
    assert (
        storage_for(open_tensor(f"{path.name}:a:b", tmp_path), WEIGHT).tobytes() == PACKED.tobytes()
    )
    with pytest.raises(InputError, match="did you mean 'other'"):
        open_tensor(f"{path}:othr")
    with pytest.raises(InputError, match="2 tensors; pick one with FILE:NAME"):
        open_tensor(path)


def test_safetensors_f4_counts_elements(stored):
    header = json.dumps({"w": {"dtype": "F4", "shape": [20, 40], "data_offsets": [0, 400]}})
    data = struct.pack("<Q", len(header)) + header.encode() + PACKED.tobytes()
    assert stored(data).descriptor() == WEIGHT
    with pytest.raises(InputError, match="the file is cut"):
        stored(data[:-1])


def test_msaccucmp_widens_and_spells_nan_as_480(stored):
    name = "Cast.c.5.2.1790000000024000.output.0.3.float8_e4m3fn.ND.bin"
    tensor = stored(np.array([1, 480, -480.0]).tobytes(), name)
    assert (tensor.dtype, tensor.descriptor().dtype) == (DType.DOUBLE, DType.FLOAT8_E4M3FN)
    assert storage_for(tensor, tensor.descriptor()).tolist() == [0x38, 0x7F, 0xFF]


def test_atb_uses_acl_numbers(stored):
    tensor = stored(atb_bytes(noise(512), 1, NZ, (1, 1, 16, 16)), "outtensor0.bin")
    assert (tensor.dtype, tensor.format, tensor.role) == ("FLOAT16", "FRACTAL_NZ", "output")
    assert tensor.payload().tobytes() == noise(512)


def test_a_large_payload_is_mapped_read_only(stored):
    array = np.frombuffer(noise(1 << 20), np.uint8)
    payload = stored(array).payload()
    assert np.array_equal(payload, array)
    assert not payload.flags.writeable


@pytest.mark.parametrize(
    ("content", "message"), [(b"", "is empty"), (np.array([{}]), "objects, text or records")]
)
def test_files_without_numbers(stored, content, message):
    with pytest.raises(InputError, match=message):
        stored(content)
