"""Each fast kernel against its index formula: the bytes, and who writes them from where."""

import itertools
from math import prod

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from davsim import SOCS, Descriptor, Device, DType, Fault, Format, NotModelled, Soc, Tensor
from davsim_ops.trans_data import plan_trans_data
from davsim_ops.trans_data.pairs import FROM_NZ, TO_NZ
from davsim_ops.view_copy import route_copy
from support.formulas import random_bytes

socs = st.sampled_from(sorted(SOCS))
PAIRS = [
    (dtype, format, to_nz)
    for to_nz, table in ((True, TO_NZ), (False, FROM_NZ))
    for dtype, formats in table.items()
    for format in formats
]


def launch(soc, op, src, dst):
    """The source, the destination before and after, and the provenance of every written byte."""
    device = Device(soc)
    source, before = random_bytes(src.nbytes, 1), random_bytes(dst.nbytes, 2)
    outcome = device.call(
        op, {"src": device.upload(src, source), "dst": device.upload(dst, before)}
    )
    (kernel,) = outcome.plan.launches
    origin = kernel.provenance(np.arange(kernel.output.size))
    return source, before, outcome.outputs["dst"].raw(), kernel, origin


def check_trans_data(soc, dtype, format, to_nz, batch, rows, units):
    per_unit, width = max(1, 8 // dtype.bits), max(1, dtype.bits // 8)
    nd = Descriptor.of(dtype, [batch, rows, units * per_unit])
    nz = nd.as_nz(format)
    source, _, after, _, origin = launch(soc, "TransData", *((nd, nz) if to_nz else (nz, nd)))

    c0 = nz.storage_shape[-1] // per_unit
    b, r, c, byte = np.indices((batch, rows, units, width)).reshape(4, -1)
    plain = ((b * rows + r) * units + c) * width + byte
    tiled = (
        ((b * -(-units // c0) + c // c0) * -(-rows // 16) * 16 + r) * c0 + c % c0
    ) * width + byte
    came_from = np.full(after.size, -1)
    came_from[tiled if to_nz else plain] = plain if to_nz else tiled
    np.testing.assert_array_equal(after, np.where(came_from < 0, 0, source[came_from]))
    np.testing.assert_array_equal(origin.source, came_from)
    unit = np.arange(after.size) // width
    np.testing.assert_array_equal(origin.core, unit // 512 % SOCS[soc].vector_cores)
    np.testing.assert_array_equal(origin.thread, unit % 512)


def test_there_are_39_pairs():
    assert len(PAIRS) == 39


@pytest.mark.parametrize("pair", PAIRS, ids=str)
@settings(max_examples=8)
@given(socs, st.integers(1, 3), st.integers(1, 70), st.integers(1, 140))
def test_trans_data(pair, soc, batch, rows, units):
    check_trans_data(soc, *pair, batch, rows, units)


@pytest.mark.parametrize("to_nz", [True, False])
def test_trans_data_across_blocks_and_threads(to_nz):
    fp4 = DType.FLOAT4_E2M1
    check_trans_data("Ascend950DT_950x", fp4, Format.FRACTAL_NZ_C0_32, to_nz, 2, 1001, 2203)


@pytest.mark.parametrize(("rows", "key", "threads"), [(65520, 21000, 512), (65536, 21001, 256)])
def test_two_gibibytes_take_the_other_tiling_key(rows, key, threads):
    nd = Descriptor.of("fp4", [rows, 65536])
    plan = plan_trans_data("src", nd, "dst", nd.as_nz(Format.FRACTAL_NZ_C0_32), Soc.named())
    (kernel,) = plan.launches
    assert (kernel.tiling["tiling_key"], kernel.tiling["tNum"]) == (key, threads)
    assert kernel.provenance(np.array([2_000_000_000])).core == 2_000_000_000 // threads % 72


def test_an_unregistered_pair_is_flagged_or_not_modelled():
    device = Device()
    nd = Descriptor.of("INT32", [16, 32])
    plan = device.call("TransData", {"src": nd, "dst": nd.as_nz(Format.FRACTAL_NZ_C0_32)}).plan
    assert "pair-not-registered" in [warning.rule for warning in plan.warnings]
    nd = Descriptor.of("INT64", [16, 32])
    with pytest.raises(NotModelled, match="INT64 from ND to FRACTAL_NZ_C0_32"):
        device.call("TransData", {"src": nd, "dst": nd.as_nz(Format.FRACTAL_NZ_C0_32)})


@st.composite
def views(draw, dtype, shape, broadcast):
    """A slice, with steps, of a permuted array."""
    strides, pitch = [0] * len(shape), 1
    for axis in draw(st.permutations(range(len(shape))) | st.just(range(len(shape))[::-1])):
        step = draw(st.sampled_from([1, 1, 1, 2] + [0] * broadcast))
        strides[axis] = pitch * step
        pitch *= shape[axis] * max(step, 1) + draw(st.sampled_from([0, 0, 3]))
    offset = draw(st.integers(0, 9))
    return Descriptor.of(dtype, shape, strides, offset, storage_shape=[pitch + offset])


@settings(max_examples=150)
@given(socs, st.sampled_from(["UINT8", "BF16", "FLOAT", "INT64"]), st.data())
def test_view_copy(soc, dtype, data):
    sizes = st.lists(st.sampled_from([1, 2, 3, 5, 17, 40, 150]), min_size=1, max_size=5)
    shape = data.draw(sizes.filter(lambda shape: prod(shape) < 9000))
    src, dst = (data.draw(views(dtype, shape, broadcast)) for broadcast in (True, False))
    try:
        source, before, after, kernel, origin = launch(soc, "ViewCopy", src, dst)
    except NotModelled:
        assume(False)
    width = src.dtype.bits // 8
    index = np.indices((*shape, width)).reshape(len(shape) + 1, -1).T
    read, written = (
        (view.offset + index[:, :-1] @ np.array(view.strides)) * width + index[:, -1]
        for view in (src, dst)
    )
    before[written] = source[read]
    np.testing.assert_array_equal(after, before)
    written -= kernel.output.start
    assert np.flatnonzero(origin.written).tolist() == sorted(written)
    np.testing.assert_array_equal(origin.source[written] + kernel.inputs[0].start, read)

    # Tiles follow view order, so a unit's number in that order decides its core and thread.
    tiling = kernel.tiling
    unit = np.arange(len(index)) // (tiling["tiling_key"] % 10)
    dims = [size for size in tiling.get("pureDstSize", ()) if size]
    if not dims:
        dims = ([size for size in shape if size > 1] or [1]) + [2] * (width == 8)
    axis = tiling["ubDim"] if "ubDim" in tiling else tiling["blockFusedDimsNumber"] - 1
    outer, along, inner = np.unravel_index(
        unit, (prod(dims[:axis]), dims[axis], prod(dims[axis + 1 :]))
    )
    tile = outer * tiling["uo"] + along // tiling["ubFactor"]
    np.testing.assert_array_equal(origin.core[written], tile // tiling["blockFactor"])
    assert origin.core[written].max() + 1 == tiling["block_dim"]
    if tiling["tiling_key"] // 100 == 2:
        place = along % tiling["ubFactor"] * prod(dims[axis + 1 :]) + inner
        np.testing.assert_array_equal(
            origin.thread[written], place % (1024 if len(dims) == 2 else 512)
        )
    else:
        assert origin.thread is None


def test_the_pitch_defect_is_not_modelled():
    src = Descriptor.of("UINT16", [3, 8], [16, 2], storage_shape=[48])
    dst = Descriptor.of("UINT16", [3, 8], [96, 1], storage_shape=[288])
    with pytest.raises(NotModelled, match="one pitch and reads it with another"):
        Device().call("ViewCopy", {"src": src, "dst": dst})


@pytest.mark.parametrize("strides", [[0, 1], [1, 1], [3, 2]])
def test_a_destination_that_aliases_itself_faults(strides):
    dst = Descriptor.of("INT8", [3, 4], strides, storage_shape=[64])
    with pytest.raises(Fault, match="writes some elements of dst twice"):
        Device().call("ViewCopy", {"src": Descriptor.of("INT8", [3, 4]), "dst": dst})


def test_a_view_that_passes_tiling_can_still_leave_its_storage():
    dst = Descriptor.of("INT8", [3, 4], [4, 1], storage_shape=[8])
    with pytest.raises(Fault, match=r"ViewCopy writes bytes \[0, 12\) of dst, whose storage has 8"):
        Device().call("ViewCopy", {"src": Descriptor.of("INT8", [3, 4]), "dst": dst})


def test_overlap_is_judged_element_by_element():
    device = Device()
    whole = device.tensor(np.arange(8, dtype=np.int8))

    def every_other(offset):
        return Tensor(
            device, whole.allocation, 0, Descriptor.of("INT8", [3], [2], offset, storage_shape=[8])
        )

    device.call("ViewCopy", {"src": every_other(0), "dst": every_other(0)})
    device.call("ViewCopy", {"src": every_other(0), "dst": every_other(1)})
    assert whole.numpy().tolist() == [0, 0, 2, 2, 4, 4, 6, 7]
    with pytest.raises(Fault, match="depends on timing"):
        device.call("ViewCopy", {"src": every_other(0), "dst": every_other(2)})


@pytest.mark.parametrize(
    ("soc", "count", "block_dim", "per_core"),
    [
        ("Ascend950PR_9599", 100, 1, 100),
        ("Ascend950PR_9599", 72 * 4096, 72, 4096),
        ("Ascend950PR_9599", 400_001, 71, 5664),  # 400001 // 71, rounded up to 32 bytes
        ("Ascend950PR_950z", 3_000_000, 8, 3 * 126976),  # 24 chunks of half the UB
    ],
)
def test_tensor_move(soc, count, block_dim, per_core):
    flat = Descriptor.of("UINT8", [count])
    source, _, after, kernel, origin = launch(soc, "TensorMove", flat, flat)
    np.testing.assert_array_equal(after, source)
    assert kernel.tiling == {"tiling_key": 1, "block_dim": block_dim}
    np.testing.assert_array_equal(origin.core, np.arange(count) // per_core)


@pytest.mark.parametrize(("count", "kernel"), [(200_000, "memcpy"), (200_001, "TensorMove")])
def test_routing_switches_at_400000_bytes(count, kernel):
    flat = Descriptor.of("FLOAT16", [count])
    assert [each.name for each in route_copy("x", flat, "y", flat, Soc.named()).launches] == [
        kernel
    ]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_routing_transposes_into_a_dense_permutation(order):
    source = np.arange(24, dtype=np.uint16).reshape(2, 3, 4)
    target = np.zeros([source.shape[axis] for axis in order], np.uint16)
    view = target.transpose(np.argsort(order))
    x = Descriptor.of("UINT16", source.shape)
    y = x.replace(strides=tuple(stride // 2 for stride in view.strides))
    (kernel,) = route_copy("x", x, "y", y, Soc.named()).launches
    assert kernel.name == ("memcpy" if order == (0, 1, 2) else "Transpose")
    read, written = (each.reshape(-1).view(np.uint8) for each in (source, target))
    kernel.run([read], written)
    np.testing.assert_array_equal(view, source)
    np.testing.assert_array_equal(read[kernel.provenance(np.arange(48)).source], written)


def test_a_huge_destination_whose_strides_interleave_is_not_listed():
    side = 1 << 17
    src = Descriptor.of("int8", (side, side))
    dst = src.replace(strides=(side + 1, side + 3), storage_shape=(4 * side * side,))
    with pytest.raises(NotModelled, match="interleave"):
        Device().call("ViewCopy", {"src": src, "dst": dst})
