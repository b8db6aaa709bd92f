"""Links between calls: the same bug is named in a dump, in a trace, and while the program runs."""

import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

from davsim import Device, DumpWriter, LinkWatcher, check_file, open_file, verify
from davsim_ops.npu_format_cast import npu_format_cast
from davsim_ops.weight_quant_preprocess import preprocess
from support import models
from support.cli import davsim, error_of
from support.models import LAYOUTS, Layer, multiplied, prepared, run_model, with_bytes

BUGS = {
    models.transpose_scale: ("part-damaged", "scale-transposed"),
    models.take_another_weight: ("parts-of-different-calls", "x2 is the weight of"),
    models.swap_nibbles: ("part-damaged", "nibbles-swapped"),
    models.overwrite_some_weights: ("part-changed", "from byte 10"),
    models.pass_plain_ones: ("yscale-not-packed", "plain integers"),
    models.pass_zeros: ("yscale-zero", "yScale is 0"),
}
HARMLESS = [
    None,
    models.share_a_layer,
    models.load_an_unknown_weight,
    models.replace_both_in_place,
    models.update_by_a_copy,
]


def links_everywhere(folder, program):
    """The links of each matmul, which all four ways must agree on, and `verify`'s result."""
    live, dump, trace = [], folder / "dump", folder / "trace"
    with Device(trace=trace, observers=[DumpWriter(dump), LinkWatcher(live.append)]) as device:
        program(device)
    result = verify(dump)
    ways = [result.calls, list(check_file(dump)), list(check_file(trace))]
    found = [[each.links for each in way if "Matmul" in each.op] for way in ways]
    rules = [[[(e.rule, e.proven) for e in links] for links in way] for way in found]
    assert rules[0] == rules[1] == rules[2]
    assert [(e.rule, e.proven) for e in live] == [each for links in rules[0] for each in links]
    for way in ways:
        assert all(each.exit_status == 1 for each in way if any(e.proven for e in each.links))
    return found[0], result


@pytest.mark.parametrize(
    ("bug", "layout"),
    [
        pytest.param(bug, layout, id=f"{bug.__name__}-{layout}")
        for bug, (rule, _) in BUGS.items()
        for layout in LAYOUTS
        if layout != "mx" or not rule.startswith("yscale")
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_one_bug_in_one_layer_blames_that_layers_matmul(tmp_path, seed, bug, layout):
    rule, words = BUGS[bug]
    seed = seed * 100 + list(BUGS).index(bug) * 10 + LAYOUTS.index(layout)
    layers = 2 + seed % 4
    where = int(np.random.default_rng(seed).integers(layers))
    links, result = links_everywhere(
        tmp_path, lambda device: run_model(device, seed, layout, bug, where, layers)
    )
    assert [[each.rule for each in own] for own in links] == [
        [rule] if layer == where else [] for layer in range(layers)
    ]
    (wrong,) = (call for call in result.calls if not call)
    assert (result.exit_status, wrong.verdict, words in wrong.reason) == (1, "mismatch", True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("change", HARMLESS, ids=lambda change: getattr(change, "__name__", "none"))
def test_what_is_no_finding(tmp_path, change, layout):
    links, result = links_everywhere(tmp_path, lambda device: run_model(device, 7, layout, change))
    assert (links, result.exit_status, result.other_files) == ([()] * 3, 0, 0)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(2))
def test_a_matmul_that_wrote_zeros_is_the_one_mismatch(tmp_path, seed, layout):
    with Device(observers=[writer := DumpWriter(tmp_path)]) as device:
        run_model(device, seed, layout)
    matmuls = [path for path in writer.written if "Matmul" in path.name]
    number = matmuls[4 * seed].name.split("_")[1]
    for path in (each for each in matmuls if f"_{number}_" in each.name):
        (last,) = open_file(path).tensors[-1:]
        if last.role == "output":
            path.write_bytes(path.read_bytes()[: -last.size] + bytes(last.size))
    (wrong,) = (call for call in verify(tmp_path).calls if not call)
    assert (wrong.verdict, wrong.path.split("_")[-1]) == ("mismatch", number)
    assert "output-zero" in wrong.tensors[0].faults


def one_matmul(tmp_path, layout, change, k=128, n=128):
    def program(device):
        random = np.random.default_rng(0)
        layer = prepared(device, random, layout, k, n)
        multiplied(change(layer, random) or layer, random.normal(size=(2, k)))

    (links,), _ = links_everywhere(tmp_path, program)
    return [(each.rule, each.proven) for each in links]


@pytest.mark.parametrize(("written", "read"), [("mx", "nz"), ("nz", "mx")])
def test_one_tag_hides_the_axis_of_c0_when_k_is_n(tmp_path, written, read):
    def cross(layer, random):
        other = prepared(layer.weight.device, random, read, 128, 128)
        weight = layer.weight.view(other.weight.descriptor)
        scale = with_bytes(other.scale, np.sort(other.scale.raw().view("u2")))
        return Layer(weight, scale, other.y_scale)

    assert one_matmul(tmp_path, written, cross) == [("part-read-otherwise", True)]


def test_a_scale_that_is_relabelled_is_wrong_and_one_that_is_converted_is_not(tmp_path):
    def relabel(layer, random):
        layer.scale = layer.scale.view(layer.scale.descriptor.replace(dtype=half.dtype))

    def convert(layer, random):
        layer.scale = layer.scale.device.tensor(layer.scale.numpy().astype(np.float16))

    half = Device().tensor(np.ones(1, np.float16))
    assert one_matmul(tmp_path / "a", "nz", relabel) == [("part-read-otherwise", True)]
    assert one_matmul(tmp_path / "b", "nz", convert) == []


def test_a_scale_may_be_transposed_into_the_order_that_the_matmul_reads(tmp_path):
    def mend(layer, random):
        device, factors = layer.weight.device, layer.scale.numpy()
        weight = device.tensor(random.integers(0, 256, 128 * 20, np.uint8), "fp4", (128, 40))
        out = preprocess(weight, device.tensor(factors.T.copy()[::-1].copy()).T)
        return Layer(out.weight, device.tensor(out.scale.numpy()), layer.y_scale)

    assert one_matmul(tmp_path, "nz", mend, n=40) == []


def test_a_weight_replaced_beside_its_old_scale_is_only_a_note(tmp_path):
    def replace_weight(layer, random):
        layer.weight.allocation.host_write(0, random.permutation(layer.weight.raw()))

    assert one_matmul(tmp_path, "nz", replace_weight) == [("part-changed", False)]
    assert verify(tmp_path / "dump")


def test_a_constant_scale_of_unknown_origin_is_no_fault(tmp_path):
    def ones(layer, random):
        layer.scale = with_bytes(layer.scale, np.full_like(layer.scale.raw(), 127))

    assert one_matmul(tmp_path, "mx", ones) == []


def test_a_weight_from_the_format_cast_is_followed_too(tmp_path):
    def cast(layer, random):
        codes = random.integers(0, 256, 64 * 128, np.uint8)
        plain = layer.weight.device.tensor(codes, "fp4", (128, 128))
        layer.weight = npu_format_cast(plain, additional_dtype="e4m3")
        models.overwrite_some_weights(layer, None, random)

    assert one_matmul(tmp_path, "nz", cast) == [("part-changed", True)]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (
            np.float32([1] * 128).view("u4").astype("u8"),
            [],
        ),  # The kernel needs no marker.
        (np.float64([1] * 128), [("yscale-not-packed", True)]),
        (np.float32([1] * 256), [("yscale-not-packed", False)]),
        (np.float32([0] + [1] * 127).view("u4").astype("u8"), [("yscale-zero", False)]),
    ],
    ids=["bare bits", "doubles", "two floats", "one zero"],
)
def test_y_scales_made_by_hand(tmp_path, words, expected):
    def by_hand(layer, random):
        layer.y_scale = with_bytes(layer.y_scale, words)

    assert one_matmul(tmp_path, "nz", by_hand) == expected


@pytest.mark.parametrize(
    ("bug", "rule"),
    [(models.swap_nibbles, "part-damaged"), (models.overwrite_some_weights, "part-changed")],
)
def test_a_running_program_follows_a_large_weight_by_a_sample(bug, rule):
    links, random = [], np.random.default_rng(0)
    with Device(observers=[LinkWatcher(links.append)]) as device:
        layer = prepared(device, random, "nz", 2048, 1056)
        written = layer.weight  # It stays in memory, as it does in a loader.
        multiplied(layer, np.ones((1, 2048)))
        bug(layer, None, random)
        multiplied(layer, np.ones((1, 2048)))
    assert ([each.rule for each in links], written.raw().size > 1 << 20) == ([rule], True)


def test_each_device_has_its_own_writers(tmp_path):
    """Ranks have the same addresses, and other data."""
    for rank in (0, 1):
        with Device(observers=[DumpWriter(tmp_path, device_id=rank, clock=lambda: 1e9)]) as device:
            run_model(device, 3, "nz", models.swap_nibbles if rank else None)
    result = verify(tmp_path)
    (wrong,) = (call for call in result.calls if not call)
    assert "/1/aclnnQuantMatmulWeightNz_7" in wrong.path
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert verify(tmp_path, executor=pool) == result


def test_a_device_that_repeats_another_but_for_one_call_is_incomplete(tmp_path):
    with Device(observers=[writer := DumpWriter(tmp_path)]) as device:
        run_model(device, 3, "nz")
    twin = shutil.copytree(writer.folder, writer.folder.with_name("1"))
    assert verify(tmp_path)
    for path in twin.glob("*_8_*"):
        path.unlink()
    result = verify(tmp_path)
    assert (result.exit_status, result.calls[-1].path) == (2, str(twin))


def test_check_holds_a_dumped_call_against_the_contract_of_its_consumer(tmp_path):
    with Device(observers=[writer := DumpWriter(tmp_path)]) as device:
        prepared(device, np.random.default_rng(0), "nz", 64, 36)
    ran = davsim("check", tmp_path, "--json")
    assert [each["rule"] for each in ran.objects[0]["violations"]] == ["nz-n-align"]
    assert (ran.status, ran.objects[1]["exit_status"]) == (1, 0)
    assert "give its folder" in error_of("check", writer.written[0])
    writer.written[0].unlink()
    ran = davsim("check", tmp_path)
    assert (ran.status, "cannot be rebuilt" in ran.out) == (2, True)
