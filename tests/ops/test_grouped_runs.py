"""The grouped matmul on a device, in traces and in dumps."""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest

import davsim
from davsim import Descriptor, Device, Fault
from davsim_ops.grouped_matmul import grouped_matmul
from davsim_ops.weight_quant_preprocess import WEIGHT_QUANT_PREPROCESS
from support.dump_files import Entry, dump_bytes
from support.experts import E4M3, E8M0, FP4, GROUP_LIST, NZ, Moe, grouped_case, list_of
from support.layer import overwrite_outputs

LEVELS = ["L2 and L0", "L2", "L0"]
BOTH_FORMS = pytest.mark.parametrize("listed", [False, True], ids=["stacked", "listed"])


def assert_near(out, expected):
    found = out.numpy()[: len(expected)]
    assert np.abs(found.view(np.int16) - expected.view(np.int16).astype(int)).max(initial=0) <= 1


@contextmanager
def dumping(folder, levels="L2 and L0"):
    yield Device(observers=[davsim.DumpWriter(folder)])
    for level in ("L2", "L0"):
        for path in list(folder.rglob(f"*Grouped*_{level}.*")) if level not in levels else ():
            path.unlink()


def verified(folder, **given):
    (call,) = (each for each in davsim.verify(folder, given=given).calls if each.op == NZ)
    return call


def overwrite(folder, values):
    overwrite_outputs(folder, values, "*GroupedMatmul*")


@BOTH_FORMS
@pytest.mark.parametrize("totals", [False, True])
def test_rows_that_no_group_covers_stay_never_written(listed, totals):
    moe = Moe.random(m=11, dtype="FLOAT16")
    out = moe.call(Device(), listed, totals)
    assert_near(out, moe.formula())
    assert list(out.unwritten) == [(8 * 128, 11 * 128)]


def test_only_what_a_row_reads_can_make_it_arbitrary():
    moe, device = Moe.random(m=10), Device()
    x = device.empty(Descriptor.of(E4M3, moe.x.shape))
    x.allocation.host_write(128, moe.x[1:8].view(np.uint8).ravel())
    operands = moe.operands(device, listed=True)
    for expert in (1, 2):  # One has no rows, and the other has row 3.
        operands["weight"][expert] = device.empty(operands["weight"][expert].descriptor)
    out = moe.call(device, x=x, **operands)
    assert [(start // 128, stop // 128) for start, stop in out.unwritten] == [
        (0, 1),
        (3, 4),
        (8, 10),
    ]


@pytest.mark.parametrize(
    ("values", "list_type", "cause"),
    [
        ((2, 2, 6), 1, "ends expert 2 at row 10 of 6; the values look like running totals"),
        ((2, 0, 4), 0, "gives expert 1 -2 rows; the values look like row counts"),
        ((2, -1, 4), 1, "gives expert 1 -1 rows"),
        ((2**63 - 1, 2**63 - 1, 2), 1, "ends expert 0 at row"),
    ],
)
def test_a_list_that_leaves_the_tensors_is_a_fault(tmp_path, values, list_type, cause):
    case = grouped_case(attrs={"groupListType": list_type}, **{GROUP_LIST: list_of(*values)})
    assert cause in davsim.run_case(davsim.parse_case(case), tmp_path / "t").fault
    assert davsim.replay(tmp_path / "t")


def test_a_list_that_nobody_wrote_is_a_fault():
    device = Device()
    with pytest.raises(Fault, match="outside x and out"):
        Moe.random().call(device, group_list=device.empty(Descriptor.of("INT64", (4,))))


def test_a_trace_names_items_and_knows_who_wrote_each_row(tmp_path):
    moe = Moe.random(m=9)
    with Device(trace=tmp_path / "t") as device:
        moe.call(device, listed=True)
    assert davsim.replay(tmp_path / "t")
    davsim.extract(tmp_path / "t", "4:biasOptional[2]", tmp_path / "bias.bin")
    assert (tmp_path / "bias.bin").read_bytes() == moe.bias[2].tobytes()
    writers = [davsim.locate(tmp_path / "t", "4:out", index=(row, 0)).kernel for row in (7, 8)]
    assert writers == ["GroupedMatmul", None]


def test_a_null_item_is_kept_in_the_trace(tmp_path):
    case = davsim.parse_case(grouped_case(biasOptional=[None]))
    assert davsim.run_case(case, tmp_path / "t").rule == "list-element-null"
    assert davsim.replay(tmp_path / "t")
    assert [each.rule for each in davsim.check_file(tmp_path / "t")] == ["list-element-null"]


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({GROUP_LIST: [list_of(6)]}, "groupListOptional is one tensor, and not a list"),
        ({"weight[5]": None}, r"weight\[1\] is missing"),
        ({"x[0]": None}, r"x\[0\] is given twice"),
        ({"x": [[None]]}, r"x\[0\] is \[null\]; it must be an object"),
        ({"x": ["auto"]}, r"x\[0\] is an input"),
    ],
)
def test_a_malformed_list_is_named(tensors, cause):
    with pytest.raises(davsim.InputError, match=cause):
        davsim.check_case(davsim.parse_case(grouped_case(**tensors)))


def test_a_dump_has_upstreams_order_and_views(tmp_path):
    with dumping(tmp_path) as device:
        Moe.random((1, 2)).call(device, listed=True)
    l2, l0 = (
        [
            (each.dtype.name, *(each.original_shape or each.shape))
            for path in sorted(tmp_path.rglob(f"*Grouped*_{level}.*"), key=lambda path: path.suffix)
            for each in davsim.open_file(path).tensors
        ]
        for level in ("L2", "L0")
    )
    x, bias, groups, x_scale = (E4M3, 3, 128), ("BF16", 64), ("INT64", 2), (E8M0, 3, 2, 2)
    weight, scale, out = (FP4, 64, 128), (E8M0, 64, 2, 2), ("BF16", 3, 64)
    assert l0 == [x, weight, weight, bias, bias, scale, scale, groups, x_scale, out]
    dtypes = ["INT64", E4M3, FP4, FP4, "BF16", "BF16", E8M0, E8M0, E8M0, "BF16"]
    assert [each[0] for each in l2] == dtypes


@BOTH_FORMS
@pytest.mark.parametrize("levels", LEVELS)
def test_verify_passes_the_formula_and_fails_one_wrong_element(tmp_path, listed, levels):
    moe = Moe.random(m=10)
    with dumping(tmp_path, levels) as device:
        moe.call(device, listed, totals=listed)
    result = np.vstack([moe.formula(), moe.formula()[:2]])  # Any bytes may lie in the last rows.
    overwrite(tmp_path, result)
    assert verified(tmp_path).verdict in ("match", "close")
    result[7, 5] = 1e9
    overwrite(tmp_path, result)
    assert verified(tmp_path).verdict == "mismatch"


@pytest.mark.parametrize("levels", LEVELS)
def test_a_list_that_fits_both_types_hides_no_wrong_row(tmp_path, levels):
    """As running totals, [4, 4] leaves the last four rows unwritten."""
    moe = Moe.random((4, 4))
    with dumping(tmp_path, levels) as device:
        moe.call(device)
    result = moe.formula()
    result[6, 0] = 1e9
    overwrite(tmp_path, result)
    assert verified(tmp_path).verdict == "mismatch"
    result[4:] = 1
    overwrite(tmp_path, result)
    unsure = verified(tmp_path)
    assert (unsure.verdict, "--given groupListType" in unsure.reason) == ("skipped", True)
    assert verified(tmp_path, groupListType="1").verdict == "mismatch"
    assert verified(tmp_path, groupListType="0").verdict in ("match", "close")


def test_running_totals_are_known_by_the_expert_of_a_row(tmp_path):
    with dumping(tmp_path) as device:
        Moe.random((2, 1, 1), m=9).call(device, totals=True)
    call = verified(tmp_path)
    assert (call.verdict, call.assumptions) == ("match", ("the group list holds running totals",))


def test_a_strided_out_is_found_from_its_copy_or_given(tmp_path):
    moe = Moe.random()
    with dumping(tmp_path) as device:
        assert_near(moe.call(device, out=moe.strided_out(device)), moe.formula())
    assert verified(tmp_path).verdict == "match"
    for path in tmp_path.rglob("*Grouped*_L0.*"):
        path.unlink()
    assert "out[0].shape" in verified(tmp_path).reason
    assert verified(tmp_path, **{"out[0].strides": "80,1"}).verdict == "match"
    assert verified(tmp_path, **{"out.strides": "80,1"}).verdict == "match"


def test_an_input_without_an_address_is_not_taken_for_a_gathered_one(tmp_path):
    """Only the scale of x is gathered here, so x must be what the kernel read."""
    moe = Moe.random()
    with dumping(tmp_path) as device:
        wide = device.tensor(moe.x_scales.repeat(2).ravel(), E8M0)
        view = wide.descriptor.replace(shape=moe.paired_x_shape, strides=(8, 4, 2))
        assert_near(moe.call(device, x_scale=wide.view(view)), moe.formula())
    assert verified(tmp_path).verdict == "match"
    path = min(tmp_path.rglob("*Grouped*_L2.*"), key=lambda path: path.suffix)
    entries = [
        Entry(each.payload().tobytes(), each.dtype.name, each.shape, each.format.number, address=0)
        for each in davsim.open_file(path).tensors
    ]
    entries[1] = entries[1].but(data=b"\x01" + entries[1].data[1:])
    path.write_bytes(dump_bytes(inputs=entries, op_name=NZ, time=int(path.suffix[1:])))
    assert verified(tmp_path).verdict == "mismatch"


MOE = Moe.random()
ROWS = np.repeat(np.arange(4), MOE.counts)
WRONG = {
    "expert-off-by-one": lambda: MOE.formula((ROWS + 1) % 4),
    "empty-groups-not-skipped": lambda: MOE.formula(ROWS - (ROWS > 0)),
    "first-expert-for-all": lambda: MOE.but(scales=MOE.scales[[0] * 4]).formula(),
    "bias-missing": lambda: MOE.but(bias=None).formula(),
    "weight-nibbles-swapped": lambda: MOE.but(codes=MOE.codes[..., np.arange(128) ^ 1]).formula(),
    # The totals 3, 3, 4, 8 as counts.
    "group-list-misread": lambda: MOE.formula([0, 0, 0, 1, 1, 1, 2, 2]),
}


@pytest.mark.parametrize("mistake", WRONG)
def test_a_mistake_is_named(tmp_path, mistake):
    with dumping(tmp_path, "L2") as device:
        MOE.call(device, totals=True)
    overwrite(tmp_path, WRONG[mistake]())
    assert verified(tmp_path).tensors[-1].faults == (mistake,)


def test_a_listed_weight_belongs_with_its_own_scale(tmp_path):
    moe = Moe.random()
    with dumping(tmp_path) as device:
        operands = moe.operands(device, listed=True)
        scales = operands["weight_scale"]
        scales[2], scales[3] = scales[3], scales[2]
        moe.call(device, **operands)
    call = verified(tmp_path)
    assert call.verdict == "mismatch"
    assert [(each.rule, each.message[:9]) for each in call.links] == [
        ("parts-of-different-calls", "weight[2]"),
        ("parts-of-different-calls", "weight[3]"),
    ]


def test_a_stack_that_changed_since_it_was_prepared_is_a_link():
    links, moe = [], Moe.random()
    device = Device(observers=[davsim.LinkWatcher(links.append)])
    operands = moe.operands(device)
    moe.call(device, **operands)
    assert links == []
    operands["weight"][0].allocation.host_write(100, np.arange(50, dtype=np.uint8))
    moe.call(device, **operands)
    assert [each.rule for each in links] == ["part-changed"]


def scale_views(stored):
    """Ways to pass scales that are stored as [E, N, P, 2]. Only some are right."""
    turned = stored.swapaxes(1, 2)
    return [turned, turned, turned, stored, turned.copy(), stored.reshape(*stored.shape[:2], -1)]


def test_whenever_check_passes_the_chain_it_runs_right_and_verifies(tmp_path):
    random, passed = np.random.default_rng(13), 0
    for seed in range(40):
        k, n = random.choice([64, 128, 192, 96], 2, p=[0.3, 0.3, 0.3, 0.1]).tolist()
        counts = random.integers(0, 4, random.integers(1, 4)) + np.array(seed % 2)
        dtype = random.choice(["BF16", "FLOAT16"])
        moe = Moe.random([*counts.tolist(), 1], None, k, n, seed % 3, str(dtype), seed)
        stored = moe.scales.reshape(len(moe.counts), n, -1, 2)
        scale = scale_views(stored)[random.integers(6)]
        with Device(trace=tmp_path / "t") as device:
            pairs = moe.codes[..., 0::2] | moe.codes[..., 1::2] << 4
            tensors = {
                "weight": device.tensor(pairs, FP4, moe.codes.shape).T,
                "weightScale": device.tensor(
                    scale.ravel("K"), E8M0, scale.shape, strides=scale.strides
                ),
                "biasOptional": None if moe.bias is None else device.tensor(moe.bias),
                **dict.fromkeys(("outWeight", "outWeightScale", "outBiasOptional"), "auto"),
            }
            attrs = {"xDtype": E4M3, "xScaleDtype": E8M0, "kGroupSize": 32}
            made = device.attempt(WEIGHT_QUANT_PREPROCESS, tensors, attrs)
            specs = {name: davsim.TensorSpec(each) for name, each in made.call.tensors.items()}
            if not davsim.check_case(
                davsim.Case(id="", op=made.op.name, tensors=specs, attrs=attrs)
            ):
                continue
            out = grouped_matmul(
                device.tensor(moe.x),
                made.outputs["outWeight"],
                made.outputs["outWeightScale"],
                x_scale=device.tensor(moe.x_scales.ravel(), E8M0, moe.paired_x_shape),
                group_list=device.tensor(np.array(moe.counts, np.int64)),
                bias=made.outputs.get("outBiasOptional"),
                out_dtype=moe.dtype,
            )
        assert_near(out, moe.formula())
        davsim.export_dump(tmp_path / "t", tmp_path / "d")
        assert [each.verdict for each in davsim.verify(tmp_path / "d").calls] == ["match"] * 2
        shutil.rmtree(tmp_path / "d")
        passed += 1
    assert 10 < passed < 35
