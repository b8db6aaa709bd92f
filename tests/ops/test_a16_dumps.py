"""What the dump of an A16 matmul holds, and what `verify` makes of right and of wrong ones."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import davsim
from davsim import Descriptor
from support.a16 import BIAS, FORMS, FP4, OFFSET, SCALE, A16Layer, all_extras, filled
from support.layer import overwrite_outputs

BOTH = "L2 and L0"


def dump(folder, layer, levels=BOTH, output=None, flat=True, change=lambda device: {}):
    """Dump a call. `output` is what a device would have computed in its place."""
    device = davsim.Device(observers=[davsim.DumpWriter(folder)])
    layer.call(device, flat, **change(device))
    for level in ("L2", "L0"):
        if level not in levels:
            for path in list(folder.rglob(f"*_{level}.*")):
                path.unlink()
    if output is not None:
        overwrite_outputs(folder, output.astype(layer.x.dtype), "*.*BatchMatmul*")
    return folder


def verified(folder, **given):
    (call,) = davsim.verify(folder, given={k.replace("_", "."): v for k, v in given.items()}).calls
    return call


def headers(folder, level):
    files = sorted(folder.rglob(f"*_{level}.*"), key=lambda path: path.suffix)
    return [
        (t.dtype.name, t.format.number, list(t.shape), list(t.original_shape))
        for file in files
        for t in davsim.open_file(file).tensors
    ]


def nd(*shape, dtype="FLOAT16"):
    return (dtype, 2, list(shape), list(shape))


@pytest.mark.parametrize(
    ("form", "weight", "scale"),
    [
        (("INT4", "nd", 64), nd(160, 48, dtype="INT4"), nd(3, 48)),
        (("INT4", "nd-t", 64), nd(48, 160, dtype="INT4"), nd(48, 3)),
        (("INT4", "nz", 64), ("INT4", 29, [3, 10, 16, 16], [160, 48]), nd(3, 48)),
        (("INT8", "nz-t", "channel"), ("INT8", 29, [5, 3, 16, 32], [48, 160]), nd(48)),
    ],
)
def test_l0_has_upstreams_order_and_views(tmp_path, form, weight, scale):
    dump(tmp_path, A16Layer.random(*form, extras="offset bias"))
    assert headers(tmp_path, "L0") == [nd(5, 160), weight, scale, scale, nd(48), nd(5, 48)]
    assert headers(tmp_path, "L2")[-1] == nd(240)


@pytest.mark.parametrize("levels", [BOTH, "L2", "L0"])
@pytest.mark.parametrize(
    ("view", "in_l0"), [(((160, 6), None), "nd"), (((20, 48), (1, 20)), "nd-t")]
)
def test_a_carrier_is_unpacked_only_in_l0(tmp_path, view, in_l0, levels):
    layer = A16Layer.random("INT4", in_l0, 32)

    def carrier(device):
        data = layer.tensors(device)["weight"].raw()
        return {"weight": filled(device, Descriptor.of("INT32", *view), data)}

    dump(tmp_path, layer, levels, change=carrier)
    for level, dtype in (("L2", "INT32"), ("L0", "INT4")):
        assert level not in levels or headers(tmp_path, level)[1][0] == dtype
    assert verified(tmp_path).verdict == "match"


@pytest.mark.parametrize(("index", "form"), list(enumerate(FORMS)), ids=str)
def test_fp32_sums_pass_and_one_wrong_element_does_not(tmp_path, index, form):
    levels, half = [BOTH, "L2", "L0"][index % 3], ["FLOAT16", "BF16"][index % 2]
    layer = A16Layer.random(*form, half, extras=all_extras(form[0]))
    terms = layer.x.astype(np.float32)[:, :, None] * layer.weights().astype(np.float32)
    sums = terms[:, ::-1].cumsum(axis=1)[:, -1] + layer.bias.astype(np.float32)
    assert verified(dump(tmp_path / "right", layer, levels, sums)).verdict in ("match", "close")
    sums[3, 7] += np.abs(sums).max() / 16
    assert verified(dump(tmp_path / "wrong", layer, levels, sums)).verdict == "mismatch"


SQUARE = A16Layer.random("INT8", "nd-t", "channel", k=48)
WITH_BIAS = A16Layer.random("INT8", "nz", "channel", extras="bias")
WITH_OFFSET = A16Layer.random("INT8", "nz", "channel", extras="offset")
GROUPS = A16Layer.random("INT4", "nz", 128)


@pytest.mark.parametrize(
    ("layer", "named", "right", "wrong"),
    [
        (SQUARE, "is transposed", {"weight_strides": "1,48"}, {"weight_strides": "48,1"}),
        (WITH_BIAS, f"input is {BIAS}", {f"{BIAS}_shape": "48"}, {f"{OFFSET}_shape": "48"}),
        (WITH_OFFSET, f"input is {OFFSET}", {f"{OFFSET}_shape": "48"}, {f"{BIAS}_shape": "48"}),
        (GROUPS, "size is 128", {"antiquantGroupSize": "128"}, {"antiquantGroupSize": "96"}),
        (
            GROUPS.but(group=96),
            "size is 96",
            {"antiquantGroupSize": "96"},
            {"antiquantGroupSize": "128"},
        ),
    ],
)
def test_the_reading_that_matches_is_named_or_given(tmp_path, layer, named, right, wrong):
    found = verified(dump(tmp_path, layer))
    assert found.verdict == "match"
    assert named in " ".join(found.assumptions)
    assert verified(tmp_path, **right).verdict == "match"
    assert verified(tmp_path, **wrong).verdict == "mismatch"


def misread(layer):
    """The result if the bytes of a transposed weight and its scales are taken for row-major."""
    codes, scale = (each.T.reshape(each.shape) for each in (layer.codes, layer.scale))
    return layer.but(codes=codes, scale=scale).result()


@pytest.mark.parametrize(
    ("scales", "k", "levels", "flat"),
    [
        ("channel", 160, BOTH, True),
        ("channel", 160, "L0", True),
        ("channel", 160, "L2", False),
        (32, 48, BOTH, True),
        (32, 48, "L2", False),
    ],
)
def test_a_transposition_that_the_dump_rules_out_excuses_nothing(tmp_path, scales, k, levels, flat):
    layer = A16Layer.random("INT8", "nd-t", scales, k=k)
    assert verified(dump(tmp_path, layer, levels, misread(layer), flat)).verdict == "mismatch"


def test_a_bias_that_cannot_be_the_offset_is_not_taken_for_it(tmp_path):
    def as_a_row(device):
        return {BIAS: device.tensor(WITH_BIAS.bias[None])}

    as_offset = WITH_BIAS.but(offset=WITH_BIAS.bias, bias=None).result()
    assert (
        verified(dump(tmp_path, WITH_BIAS, BOTH, as_offset, change=as_a_row)).verdict == "mismatch"
    )


@pytest.mark.parametrize(
    ("name", "view", "given"),
    [
        (SCALE, ((48,), (2,), 0, "ND", (96,)), {"shape": "48", "strides": "2"}),
        (SCALE, ((48,), (1,), 0, "ND", (96,)), {"shape": "48"}),
        (SCALE, ((48,), (3,), 0, "ND", (142,)), {"shape": "48", "strides": "3"}),
        (SCALE, ((1,), (1,), 0, "ND", (48,)), {"shape": "1"}),
        ("x", ((5, 160), (160, 1), 0, "ND", (3200,)), {"shape": "5x160"}),
    ],
)
def test_a_slice_never_convicts(tmp_path, name, view, given):
    """Most of these storages have a size that fits another call."""
    layer, tensor = A16Layer.random("INT8", "nd", "channel"), Descriptor.of("FLOAT16", *view)
    values = np.random.default_rng(1).uniform(0.01, 0.1, tensor.storage_numel).astype(np.float16)
    for levels, verdict in ((BOTH, "match"), ("L2", "skipped")):
        folder = tmp_path / levels
        dump(folder, layer, levels, change=lambda device: {name: filled(device, tensor, values)})
        assert verified(folder).verdict == verdict
    assert f"--given {name}.shape" in verified(tmp_path / "L2").reason
    said = {f"{name}_{field}": value for field, value in given.items()}
    assert verified(tmp_path / "L2", **said).verdict == "match"


LAYER = A16Layer.random("INT4", "nz", 32, extras="offset bias")
W, X = LAYER.values, LAYER.x
S, OFF = (LAYER.per_weight(each) for each in (LAYER.scale, LAYER.offset))
NEXT = {name: np.roll(getattr(LAYER, name), -1, axis=0) for name in ("scale", "offset")}
SWAPPED = LAYER.codes.reshape(160, 24, 2)[:, :, ::-1].reshape(160, 48)
FAULTS = {
    "offset-missing": LAYER.but(offset=None).result(),
    "offset-subtracted": LAYER.but(offset=-LAYER.offset).result(),
    "offset-and-scale-exchanged": LAYER.but(offset=LAYER.scale, scale=LAYER.offset).result(),
    "weight-read-unsigned": LAYER.result((LAYER.codes.astype(np.float16) + OFF) * S),
    "weight-dtype-misread": LAYER.but(dtype=FP4).result(),
    "weight-not-rounded": LAYER.result((W + OFF.astype(np.float32)) * S.astype(np.float32)),
    "weight-nibbles-swapped": LAYER.but(codes=SWAPPED).result(),
    "group-size-wrong": LAYER.but(group=64).result(),
    "scale-read-per-tensor": LAYER.result((W.astype(np.float16) + OFF[0, 0]) * S[0, 0]),
    "scale-off-by-a-group": LAYER.but(**NEXT).result(),
    "bias-missing": LAYER.but(bias=None).result(),
    "bias-doubled": LAYER.but(bias=2 * LAYER.bias).result(),
    "k-tail-dropped": LAYER.but(x=np.where(np.arange(160) < 128, X, 0).astype(X.dtype)).result(),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_mistake_is_named(tmp_path, fault):
    found = verified(dump(tmp_path, LAYER, output=FAULTS[fault]))
    assert (found.verdict, found.tensors[-1].faults) == ("mismatch", (fault,))


def test_a_transposed_weight_that_is_read_row_major_is_named(tmp_path):
    layer = A16Layer.random("INT8", "nd-t", "channel")
    found = verified(dump(tmp_path, layer, output=misread(layer)))
    assert found.tensors[-1].faults == ("weight-read-transposed",)


def test_the_goldens_second_rounding_passes_where_the_kernel_has_none(tmp_path):
    layer = A16Layer.random("INT8", "nz", "channel", "BF16", extras="offset bias")
    found = verified(dump(tmp_path, layer, output=layer.but(layout="nd").result()))
    assert (found.verdict, found.tensors[-1].distance.behaviour) == ("close", "as-the-golden")


def test_an_overflow_may_saturate_but_may_not_give_anything(tmp_path):
    layer = A16Layer.random("INT8", "nd", "channel")
    layer = layer.but(x=(layer.x / 4096).astype(np.float16), scale=np.full(48, 600, np.float16))
    with np.errstate(over="ignore"):
        weights = layer.weights()
    for limit, verdict in ((65504, "close"), (32768, "mismatch")):
        output = layer.result(np.clip(weights, -limit, limit))
        assert verified(dump(tmp_path / verdict, layer, output=output)).verdict == verdict


def test_scales_read_in_the_other_16_bit_dtype_are_named(tmp_path):
    layer = A16Layer.random("INT8", "nd", "channel", "BF16")
    scale = layer.scale.view(np.float16).astype(np.float32)
    output = layer.result((layer.values * scale).astype(bfloat16))
    assert (
        "scale-dtype-misread" in verified(dump(tmp_path, layer, output=output)).tensors[-1].faults
    )
