import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from davsim import SOCS, Descriptor, DType, Format, InputError, Layout, Soc, parse_shape


@pytest.mark.parametrize(
    "spelling",
    [
        "FLOAT4_E2M1",
        "fp4",
        " ACL_FLOAT4_E2M1",
        "ge::DT_FLOAT4_E2M1",
        "torch.float4_e2m1fn_x2",
        40,
        "40",
    ],
)
def test_dtype_spellings(spelling):
    assert DType.parse(spelling) is DType.FLOAT4_E2M1


@pytest.mark.parametrize(
    "spelling", ["ACL_FORMAT_FRACTAL_NZ_C0_32", "nz_c0_32", "FORMAT_FRACTAL_NZ_C0_32", 51]
)
def test_format_spellings(spelling):
    assert Format.parse(spelling) is Format.FRACTAL_NZ_C0_32


def test_no_spelling_means_two_things():
    for member in (*DType, *Format):
        for spelling in (member.name, member.number, *member.aliases):
            assert type(member).parse(spelling) is member


@pytest.mark.parametrize(
    "text",
    ["64x40", [64.0, "40"], "64, 40", "[64 40]", "(64,40,)", "64\u00d740", "torch.Size([64, 40])"],
)
def test_shape_spellings(text):
    assert parse_shape(text) == (64, 40)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DType.parse("flaot16"), "unknown dtype 'flaot16'; did you mean 'FLOAT16'"),
        (lambda: Descriptor.of("INT8", [2, -1]), "sizes cannot be negative"),
        (lambda: Descriptor.of("INT8", [2, 2], [1]), r"needs 2 strides, not \[1\]"),
        (lambda: Descriptor.of("INT8", [1] * 26), "at most 25 dimensions"),
        (lambda: Descriptor.of("INT8", [2**64]), "64 bits"),
        (lambda: Descriptor.of("INT8", [1.5]), "not a list of whole numbers"),
        (lambda: Descriptor.of("INT8", [True]), "not a list of whole numbers"),
        (lambda: Descriptor.of("INT8", "1,024x40"), "may separate sizes or mark thousands"),
        (lambda: Soc.named("Ascend910B"), "Ascend910B is not modelled"),
        (lambda: Soc.named(vector_cores=0), "1 to 65535, not 0"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_socs():
    assert len(SOCS) == 35
    assert (Soc.named().vector_cores, Soc.named().gm_bytes) == (72, 128 << 30)
    assert Soc.named("ascend950dt_950y") == Soc.named("950y") == SOCS["Ascend950DT_950y"]
    assert Soc.named("9579", vector_cores=3).vector_cores == 3


@given(
    st.lists(st.integers(1, 3), max_size=1),
    st.integers(1, 35),
    st.integers(1, 40),
    st.sampled_from([each for each in Format if each.is_nz]),
    st.sampled_from([-1, -2]),
)
def test_nz_layout_is_the_plain_formula(batch, rows, columns, format, axis):
    c0 = format.named_c0 or 16
    tensor = Descriptor.of("UINT16", [*batch, rows, columns]).as_nz(format)
    r1, c1 = -(-rows // 16), -(-columns // c0)
    b, r, c = np.indices((np.prod(batch, dtype=int), rows, columns))
    elements = (((b * c1 + c // c0) * 16 * r1 + r) * c0 + c % c0).reshape(tensor.shape)
    if axis == -2:
        tensor, elements = tensor.T, elements.swapaxes(-1, -2)
    layout, storage = Layout.of(tensor), np.arange(tensor.storage_numel, dtype=np.uint16)
    np.testing.assert_array_equal(layout.read(storage.view(np.uint8), DType.UINT16), elements)
    index, real = layout.indices(storage)
    assert np.flatnonzero(real).tolist() == sorted(elements.flat)
    np.testing.assert_array_equal(elements[tuple(index[real].T)], storage[real])
    written = layout.write(elements, DType.UINT16, storage.size).view(np.uint16)
    np.testing.assert_array_equal(written, np.where(real, storage, 0))


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(-7, 7)), max_size=3))
def test_any_strides_invert(dims):
    shape, strides = tuple(size for size, _ in dims), tuple(stride for _, stride in dims)
    addressed = {70 + np.dot(i, strides) for i in itertools.product(*map(range, shape))}
    layout = Layout.strided(shape, strides, 70)
    index, real = layout.indices(np.arange(140))
    assert set(np.flatnonzero(real)) == addressed
    np.testing.assert_array_equal(layout.elements(index[real]), np.flatnonzero(real))
    assert layout.overlaps_itself == (len(addressed) < np.prod(shape))


def test_a_square_nz_tensor_must_say_where_c0_runs():
    square = Descriptor.of("fp4", [64, 64], format=51, storage_shape=[2, 4, 16, 32])
    with pytest.raises(InputError, match="fits both axes"):
        Layout.of(square)
    oblong = Descriptor.of("fp4", [64, 40], format=51, storage_shape=[2, 4, 16, 32])
    assert Layout.of(oblong).elements([17, 35]) == 2 * 1297 + 1
